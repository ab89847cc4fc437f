/* FP8 training: turns the large GEMMs of a step into E4M3 ones, with per-tensor scales. Each tensor
 * is quantised once, plain and transposed; pruning then drops the copies that nothing reads, and
 * saved activations take a byte an element instead of two. */
#include <stdio.h>
#include <stdlib.h>

#include "graph/signature.h"
#include "ops/experts.h"
#include "ops/primitive.h"
#include "passes/passes.h"

enum { PLAIN, TRANSPOSED, SCALE };
enum { NO_MAXIMUM = 0 };

typedef struct {
    const bt_op *op;
    const char *signature;
    int copies[2];   /* which copy of each operand it reads */
    char columns[2]; /* the letter of each operand's last dims */
    int maximum;     /* the output that gives the amax of the output before it */
} fp8_gemm;

#define SCALES ", :f32, :f32 -> "
static const fp8_gemm gemms[] = {
    {&bt_op_linear, "MK:f8, NK:f8, N:f32?" SCALES "MN:bf16", {PLAIN, PLAIN}, "KK", NO_MAXIMUM},
    {&bt_op_linear_activation,
     "MK:f8, NK:f8, N:f32?" SCALES "MN:bf16, MN:bf16, :f32?",
     {PLAIN, PLAIN},
     "KK",
     2},
    {&bt_op_linear_gated,
     "MK:f8, N2K:f8, N2:f32?" SCALES "MN2:bf16, MN:bf16, :f32?",
     {PLAIN, PLAIN},
     "KK",
     2},
    {&bt_op_linear_input_gradient,
     "MN:f8, KN:f8, MK?" SCALES "MK:bf16",
     {PLAIN, TRANSPOSED},
     "NK",
     NO_MAXIMUM},
    {&bt_op_linear_activation_backward,
     "MN:f8, KN:f8, MK" SCALES "MK, :f32?",
     {PLAIN, TRANSPOSED},
     "NK",
     1},
    {&bt_op_linear_gated_backward,
     "MN:f8, KN:f8, MK2" SCALES "MK2, :f32?",
     {PLAIN, TRANSPOSED},
     "NK",
     1},
    {&bt_op_linear_weight_gradient,
     "KM:f8, NM:f8, N?" SCALES "NK:f32",
     {TRANSPOSED, TRANSPOSED},
     "KN",
     NO_MAXIMUM},
};

typedef struct {
    bt_value copies[SCALE + 1], maximum;
    int columns;
    bool forward;
} quantised;

typedef struct {
    bt_graph *g;
    quantised *known; /* by value */
    bt_fp8_weights weights;
} conversion;

static const quantised *quantise(const conversion *c, bt_value value, int columns)
{
    quantised *q = &c->known[value];
    bool forward = c->g->origin.phase == BT_PHASE_FORWARD;
    const bool is_saved_weight = q->forward != forward && bt_graph_io_of(c->g, value);
    if (q->copies[SCALE] && q->columns == columns &&
        !(is_saved_weight && c->weights == BT_FP8_REQUANTIZE)) {
        if (is_saved_weight && c->weights == BT_FP8_SAVE_PLAIN) {
            const bt_node node = {&bt_op_transpose_fp8, .in = {q->copies[PLAIN]},
                                  .attributes = {{columns}}};
            q->copies[TRANSPOSED] = bt_emit(c->g, node).out[0];
            q->forward = forward;
        }
        return q;
    }
    bt_node node = {&bt_op_quantize, .in = {value, q->maximum}, .attributes = {{columns}}};
    node = bt_emit(c->g, node);
    *q = (quantised){
        {node.out[PLAIN], node.out[TRANSPOSED], node.out[SCALE]}, q->maximum, columns, forward};
    return q;
}

static int rank_of(const bt_label *labels, char letter)
{
    int rank = 0;
    for (int dim = 0; dim < BT_MAX_RANK; dim++)
        rank += labels[dim].letter == letter;
    return rank;
}

/* The fp8 GEMM cannot also sum the bias's gradient, so that becomes a reduction of its own. */
static void append_bias_gradient(bt_graph *g, bt_node *node)
{
    bt_value dy = node->in[1], sum = node->out[1], residual = node->in[BT_RESIDUAL(1)];
    bt_term all = bt_plain_term(bt_type_of(g, dy));
    bt_shape shape = bt_shape_of(g, sum);
    bt_value own =
        bt_sum_to(g, dy, all.letters, all.letters + bt_shape_of(g, dy).rank - shape.rank, shape);
    if (residual)
        own = bt_add(g, residual, own);
    bt_graph_redirect(g, own, sum);
    node->out[1] = node->in[BT_RESIDUAL(1)] = BT_NONE;
}

static void convert(const conversion *c, const fp8_gemm *form, bt_node *node)
{
    bt_inference before;
    bt_signature_infer(c->g, node, &before, &c->g->error);
    if (node->op == &bt_op_linear_weight_gradient && node->out[1])
        append_bias_gradient(c->g, node);
    for (int i = 0; i < 2; i++) {
        const quantised *q =
            quantise(c, node->in[i], rank_of(before.operand_labels[i], form->columns[i]));
        node->in[i] = q->copies[form->copies[i]];
        node->in[BT_LINEAR_SCALES + i] = q->copies[SCALE];
    }
    snprintf(node->form.signature, sizeof node->form.signature, "%s", form->signature);
    if (form->maximum != NO_MAXIMUM)
        node->out[form->maximum] = c->known[node->out[form->maximum - 1]].maximum =
            bt_value_create(c->g, (bt_type){BT_F32, BT_SCALAR});
}

static void convert_experts(const conversion *c, bt_node *node)
{
    bt_fp8_copies weights[2];
    for (int i = 0; i < 2; i++) {
        const bt_value *copies = quantise(c, node->in[BT_EXPERTS_WEIGHTS + i], 1)->copies;
        weights[i] = (bt_fp8_copies){copies[PLAIN], copies[TRANSPOSED], copies[SCALE]};
    }
    bt_experts_use_fp8(node, weights[0], weights[1]);
}

/* Only attention and MLP projections use fp8. Routers and LoRA's adapters stay in bf16. */
static bool is_large(const bt_graph *g, const bt_node *node)
{
    bool of_weight = node->op == &bt_op_linear_weight_gradient;
    bt_shape matrix = bt_shape_of(g, of_weight ? node->out[0] : node->in[BT_LINEAR_WEIGHT]);
    return bt_shape_find(&matrix, BT_ROLE_EMBED) >= 0 &&
           (bt_shape_find(&matrix, BT_ROLE_HEADS) >= 0 || bt_shape_find(&matrix, BT_ROLE_FFN) >= 0);
}

void bt_use_fp8(bt_graph *g, bt_fp8_weights weights)
{
    conversion c = {g, calloc(g->types.count, sizeof *c.known), weights};
    if (!c.known) {
        bt_graph_fail_allocation(g);
        return;
    }
    struct bt_origin outside = g->origin;
    bt_node_list nodes = bt_graph_take_nodes(g);
    BT_EACH(node, nodes) {
        g->origin = node->origin;
        for (size_t i = 0; i < BT_COUNT(gemms); i++)
            if (node->op == gemms[i].op && is_large(g, node))
                convert(&c, &gemms[i], node);
        if ((node->op == &bt_op_experts || node->op == &bt_op_experts_backward) &&
            node->shared_dtype == BT_BF16)
            convert_experts(&c, node);
        if (node->op == &bt_op_head_loss) {
            const quantised *head = quantise(&c, node->in[BT_HEAD_LOSS_HEAD], 1);
            node->in[BT_HEAD_LOSS_FP8] = head->copies[PLAIN];
            node->in[BT_HEAD_LOSS_FP8 + 1] = head->copies[SCALE];
        }
        bt_graph_append(g, *node);
    }
    g->origin = outside;
    bt_graph_recycle_nodes(g, nodes);
    free(c.known);
    bt_prune(g);
}
