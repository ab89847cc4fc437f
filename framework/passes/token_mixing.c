/* The token axis is followed from the inputs through the ops' signatures. Roles cannot tell, since
 * a reshape may merge that axis with others and split it out again, which mixes nothing. */
#include "passes/token_mixing.h"

#include <stdlib.h>

#include "graph/usage.h"
#include "ops/primitive.h"
#include "passes/passes.h"

/* Where a value's elements change from one token to the next. */
typedef struct {
    int dim;
    int64_t stride; /* in indices of that dim; 0 for a value that is the same for all tokens */
} token_axis;

typedef struct {
    bt_graph *g;
    bt_role role;
    int64_t tokens;
    token_axis *axes; /* by value */
} analysis;

static int64_t elements_after(bt_shape shape, int dim)
{
    int64_t elements = 1;
    while (++dim < shape.rank)
        elements *= shape.dims[dim].size;
    return elements;
}

static bool follow_reshape(const analysis *a, const bt_node *node)
{
    token_axis from = a->axes[node->in[0]];
    int64_t stride = from.stride * elements_after(bt_shape_of(a->g, node->in[0]), from.dim);
    bt_shape shape = bt_shape_of(a->g, node->out[0]);
    for (int dim = 0; stride && dim < shape.rank; dim++) {
        int64_t inner = elements_after(shape, dim);
        if (stride % inner == 0 && inner * shape.dims[dim].size % (stride * a->tokens) == 0) {
            a->axes[node->out[0]] = (token_axis){dim, stride / inner};
            return true;
        }
    }
    return !stride;
}

static bool same_label(bt_label a, bt_label b)
{
    return a.letter == b.letter && a.position == b.position;
}

/* The operands must agree on the token axis, and each output that is used must keep it. */
static bool follow(const analysis *a, bt_node *node, const bt_usage *usage)
{
    if (node->op == &bt_op_reshape)
        return follow_reshape(a, node);
    if (node->op == &bt_op_map && node->attributes[BT_MAP_FUNCTION].integer == BT_FUNCTION_INDEX)
        return bt_shape_find(&bt_type_of(a->g, node->out[0])->shape, a->role) < 0;
    bt_inference signature;
    bt_signature_infer(a->g, node, &signature, &a->g->error);
    bt_label label = {0};
    int64_t stride = 0;
    /* An op with a decode hook may give its keys a letter of their own. */
    for (int i = 0; i < (node->op->decode ? 1 : BT_MAX_OPERANDS); i++) {
        token_axis axis = a->axes[node->in[i]];
        if (!axis.stride)
            continue;
        bt_label own = signature.operand_labels[i][axis.dim];
        if (stride && (!same_label(own, label) || axis.stride != stride))
            return false;
        label = own;
        stride = axis.stride;
    }
    /* Batch norm lets ranks split its rows, but each row depends on the others all the same. */
    bool cached = node->op->decode && label.letter == 't';
    if (stride && !cached &&
        (!bt_node_may_split(node, label.letter) || node->op == &bt_op_batch_norm))
        return false;
    for (int i = 0; stride && i < BT_MAX_OUTPUTS; i++) {
        int dim = 0;
        while (dim < BT_MAX_RANK && !same_label(signature.output_labels[i][dim], label))
            dim++;
        if (cached && i > 0 && node->out[i] && usage[node->out[i]].uses > 0)
            return false; /* decoding gives only the first output */
        if (node->out[i] && dim < BT_MAX_RANK)
            a->axes[node->out[i]] = (token_axis){dim, stride};
        else if (node->out[i] && usage[node->out[i]].uses > 0)
            return false;
    }
    return true;
}

void bt_check_token_mixing(bt_graph *g, int dim, bt_dim axis)
{
    bt_prune(g);
    bt_usage *usage = bt_usage_find(g);
    analysis a = {g, axis.role, axis.size, calloc(g->types.count, sizeof *a.axes)};
    if (!a.axes)
        bt_graph_fail_allocation(g);
    BT_EACH(io, g->ios)
        if (a.axes && io->kind == BT_IO_DATA && io->in)
            a.axes[io->in] = (token_axis){dim, 1};
    BT_EACH(node, g->nodes) {
        if (!usage || !a.axes || bt_graph_failed(g) || follow(&a, node, usage))
            continue;
        g->origin = node->origin;
        bt_graph_fail(g,
                      "%s works across %s and has no KV cache, so this model cannot generate text: "
                      "mix tokens with attention or Gated DeltaNet alone and take their places "
                      "from `positions`, or measure the model with `bt eval`",
                      node->op->name, axis.role == BT_ROLE_SEQ ? "the sequence" : "the batch");
    }
    free(a.axes);
    free(usage);
}
