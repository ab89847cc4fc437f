#include "ops/head_chunks.h"

bool bt_head_take_shard(bt_node *node, const bt_split *split)
{
    if (split->letter == 'v') {
        node->attributes[BT_HEAD_FIRST_CLASS].integer = split->first;
        node->attributes[BT_HEAD_ALL_CLASSES].integer = split->whole;
        node->attributes[BT_HEAD_AXIS].integer = split->axis;
        node->attributes[BT_HEAD_PARTS].integer = split->parts;
    }
    return true;
}

/* Every chunk reads and writes the head's whole gradient, so chunks have a least size. A frozen
 * head's only have to fill the GPU. There the size also makes the hidden states' gradient whole
 * waves of 66 tiles of 256 x 256. */
static int64_t least_chunk_rows(const bt_call *call)
{
    if (call->target == BT_TARGET_CPU)
        return 256;
    int64_t wave_rows = 256 * BT_MAX(1, 66 / bt_ceil_div(bt_size(call, 'd'), 256));
    const bool is_frozen =
        call->node->op == &bt_op_head_loss && !call->node->out[BT_HEAD_LOSS_D_HEAD];
    return bt_round_up(is_frozen ? 1024 : 4096, BT_MIN(wave_rows, 8192));
}

int64_t bt_head_chunk_rows(const bt_call *call)
{
    int64_t least_rows = least_chunk_rows(call);
    int64_t budget_bytes = call->target == BT_TARGET_CUDA ? 256 << 20 : 8 << 20;
    /* Shards of unequal size must still cut the rows alike. */
    const bt_attribute *shard = call->node->attributes;
    int64_t parts = shard[BT_HEAD_PARTS].integer;
    int64_t widest =
        parts ? bt_ceil_div(shard[BT_HEAD_ALL_CLASSES].integer, parts) : bt_size(call, 'v');
    int64_t row_bytes = widest * (int64_t)bt_real_bytes(call->type);
    int64_t rows_in_budget = budget_bytes / row_bytes / least_rows * least_rows;
    int64_t rows = BT_MIN(bt_size(call, 'A'), BT_MAX(least_rows, rows_in_budget));
    return call->graph->logit_rows ? BT_MIN(rows, call->graph->logit_rows) : rows;
}

bt_head_loss_args bt_head_chunk(const bt_call *call, int64_t first, void *d_hidden, int d_head)
{
    size_t offset = (size_t)(first * bt_size(call, 'd')) * bt_real_bytes(call->type);
    bt_head_loss_args args = {
        .type = call->type,
        .tf32 = call->tf32,
        .rows = BT_MIN(bt_head_chunk_rows(call), bt_size(call, 'A') - first),
        .width = bt_size(call, 'd'),
        .classes = bt_size(call, 'v'),
        .hidden = (char *)call->in[BT_HEAD_HIDDEN] + offset,
        .head = call->in[BT_HEAD_WEIGHT],
        .targets = (const int32_t *)call->in[BT_HEAD_TARGETS] + first,
        .d_hidden = d_hidden ? (char *)d_hidden + offset : NULL,
    };
    if (d_head != BT_NO_OUTPUT) {
        args.d_head = call->out[d_head];
        args.d_head_addend = first == 0 ? call->in[BT_RESIDUAL(d_head)] : call->out[d_head];
    }
    return args;
}

double bt_logit_cap_of(const bt_graph *g, bt_value head)
{
    return head == g->frozen_model.head ? g->frozen_model.logit_cap : g->logit_cap;
}

bt_value bt_head_gather(bt_graph *g, const bt_mesh *mesh, const bt_node *node, int output)
{
    const bt_dim rows = {bt_shape_elements(&bt_type_of(g, node->out[output])->shape), BT_ROLE_NONE};
    const bt_dim parts = {node->attributes[BT_HEAD_PARTS].integer, BT_ROLE_NONE};
    const bt_collective gather = {&bt_op_all_gather,
                                  (bt_axis)node->attributes[BT_HEAD_AXIS].integer, BT_NO_DIM,
                                  .gathered = 0};
    bt_value own = bt_reshape(g, node->out[output], BT_DIMS({1, BT_ROLE_NONE}, rows));
    return bt_communicate(g, mesh, gather, own, BT_DIMS(parts, rows));
}

bt_value bt_head_joint_logsumexp(bt_graph *g, bt_value gathered)
{
    bt_value largest = bt_max(g, gathered, 0, true);
    bt_value sum = bt_sum(g, bt_exp(g, bt_subtract(g, gathered, largest)), 0, true);
    return bt_add(g, largest, bt_log_e(g, sum));
}

void bt_head_finish(bt_graph *g, bt_value result, bt_value whole)
{
    bt_graph_redirect(g, bt_reshape(g, result, bt_shape_of(g, whole)), whole);
}
