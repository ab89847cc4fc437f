/* The ops' speeds, as fractions of a large GEMM's, are those of our kernels on an H100. */
#include "passes/cost.h"

#include <math.h>

#include "ops/collective.h"
#include "ops/dispatch.h"
#include "ops/experts.h"
#include "ops/head_chunks.h"
#include "ops/primitive.h"
#include "ops/row_pool.h"

/* Short sequences lose more to the tiles on the diagonal. */
static double attention_efficiency(const bt_node *node, double best, double half_at)
{
    const double keys = (double)BT_MAX(bt_node_extent(node, 't'), bt_node_extent(node, 's'));
    return best * keys / (keys + half_at);
}

static bool is_packed_attention_backward(const bt_op *op)
{
    return op == &bt_op_attention_backward || op == &bt_op_attention_rope_backward;
}

/* The backward pass computes the scores twice, unless it can store their gradient. */
static bool stores_score_gradients(const bt_node *node)
{
    return is_packed_attention_backward(node->op) && bt_node_extent(node, 'd') > 96 &&
           bt_node_extent(node, 't') <= 16384;
}

/* The dispatch and the combine weigh less in wide experts, unless biases keep the activation out
 * of the GEMMs. */
static double experts_efficiency(const bt_node *node)
{
    const double width = node->in[BT_EXPERTS_BIASES] ? 0 : (double)bt_node_extent(node, 'f');
    return fmax(0.76, width / (width + 400));
}

static double flop_efficiency(const bt_node *node)
{
    const bt_op *op = node->op;
    if (op == &bt_op_attention || op == &bt_op_attention_unpacked)
        return attention_efficiency(node, op == &bt_op_attention ? 0.92 : 0.83, 700);
    if (is_packed_attention_backward(op) || op == &bt_op_attention_unpacked_backward)
        return stores_score_gradients(node) ? attention_efficiency(node, 0.82, 700)
                                            : attention_efficiency(node, 0.68, 600);
    if (op == &bt_op_experts || op == &bt_op_experts_backward || op == &bt_op_experts_up_gradient)
        return experts_efficiency(node);
    return op == &bt_op_delta_rule || op == &bt_op_delta_rule_backward ? 0.28 : 1;
}

static double fp8_speed(const bt_graph *g, const bt_node *node)
{
    for (int i = 0; g->precision == BT_PRECISION_FP8 && i < BT_MAX_OPERANDS; i++)
        if (node->in[i] && bt_dtype_of(g, node->in[i]) == BT_F8)
            return node->op == &bt_op_head_loss ? 1.25 : 1.7;
    return 1;
}

/* A lookup touches only its own rows of the table. */
static double bytes_moved(const bt_graph *g, const bt_node *node)
{
    if (node->op == &bt_op_part || node->op == &bt_op_join || node->op->views ||
        bt_node_is_conditional(node))
        return 0;
    if (node->op == &bt_op_embedding ||
        (node->op == &bt_op_embedding_backward && node->in[BT_RESIDUAL(0)]))
        return 8 * bt_node_volume(node, "Ad");
    if (node->op == &bt_op_concatenate_slices)
        return 2 * bt_node_volume(node, "AwB") * (double)bt_dtype_bytes(node->shared_dtype);
    if (node->op == &bt_op_pool_rows || node->op == &bt_op_unpool_rows)
        return 2 * (double)bt_pooled_mean_rows(node) * bt_exchange_row_bytes(node);
    /* Rows have room for the worst routing. A token seldom goes to more than five ranks. */
    if (node->op == &bt_op_scatter_rows || node->op == &bt_op_combine_rows)
        return bt_node_volume(node, "Aw") * (double)bt_dtype_bytes(node->shared_dtype) *
               (bt_shape_of(g, node->in[1]).rank > 2
                    ? 1 + fmin(bt_node_volume(node, "r") / bt_node_volume(node, "A"), 5)
                    : 1.5);
    return bt_node_bytes(g, node);
}

/* Against the usual memory-bound op. An addition or a cast is as fast as a copy, but a primitive
 * that no generated kernel took runs in a kernel for any strides and dtypes. */
static double bandwidth_efficiency(const bt_node *node)
{
    const bt_op *op = node->op;
    if (op == &bt_op_add || op == &bt_op_to_bf16 || op == &bt_op_to_f32)
        return 1.22;
    if (op == &bt_op_sum || op == &bt_op_maximum)
        return 0.38;
    return bt_is_map(node) ? 0.76 : 1;
}

/* Each chunk of logits reads the head again, and adds to its gradient. Only chunks of the usual
 * size hide that behind their GEMMs. */
static double small_chunks_bytes(const bt_graph *g, const bt_node *node)
{
    if (!g->logit_rows || node->op->take_shard != bt_head_take_shard)
        return 0;
    const int64_t chunks = bt_ceil_div(bt_node_extent(node, 'A'), g->logit_rows);
    return (double)(chunks - 1) * bt_node_bytes(g, node);
}

bt_cost bt_node_cost(const bt_graph *g, const bt_node *node)
{
    bt_axis axis;
    if (bt_node_is_collective(node, &axis))
        return (bt_cost){0};
    if (node->op->flops)
        return (bt_cost){.flops =
                             node->op->flops(node) / (flop_efficiency(node) * fp8_speed(g, node)),
                         .bytes = small_chunks_bytes(g, node)};
    return (bt_cost){.bytes = bytes_moved(g, node) / bandwidth_efficiency(node)};
}

double bt_precision_slowdown(bt_precision precision)
{
    return precision == BT_PRECISION_FP32 ? 6.6 : precision == BT_PRECISION_TF32 ? 2.2 : 1;
}

double bt_nominal_seconds(const bt_graph *g, bt_cost cost)
{
    return cost.flops * bt_precision_slowdown(g->precision) / 650e12 + cost.bytes / 2.4e12;
}

static const double link_rate = 320e9, nic_rate = 38e9, least_latency = 30e-6;

double bt_nominal_transfer_seconds(const bt_mesh *mesh, double bytes)
{
    const bool in_node =
        bt_mesh_size_in_node(mesh, BT_AXIS_PIPELINE) == mesh->sizes[BT_AXIS_PIPELINE];
    return least_latency + bytes / (in_node ? link_rate : nic_rate);
}

double bt_nominal_collective_seconds(const bt_graph *g, const bt_mesh *mesh, const bt_node *node)
{
    bt_axis axis;
    if (bt_node_is_conditional(node))
        return 0;
    bt_node_is_collective(node, &axis);
    const int size = bt_mesh_size(mesh, axis), in_node = bt_mesh_size_in_node(mesh, axis);
    const bool is_exchange =
        node->op == &bt_op_all_to_all_rows || node->op == &bt_op_exchange_counts;
    const int nics =
        is_exchange || node->op == &bt_op_all_to_all || node->op == &bt_op_swap ? 1 : in_node;
    const double sent =
        is_exchange ? bt_hop_expected_rows(bt_hop_of(node), 1).remote * bt_exchange_row_bytes(node)
                    : bt_collective_bytes_sent(g, mesh, node);
    /* A long ring has more hops. */
    const double latency = least_latency + 1e-6 * BT_MAX(size - 8, 0);
    return latency + sent / (in_node == size ? link_rate : fmin(link_rate, nics * nic_rate));
}
