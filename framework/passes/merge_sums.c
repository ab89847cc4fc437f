/* bt_sum takes one dim, so a model sums over several with a chain of nodes. Each of those has rows
 * of another length, and no generated kernel could take two. One node over all the dims fits a
 * kernel, and so does its gradient, so this runs before autodiff; pruning removes the inner nodes.
 */
#include <stdlib.h>
#include <string.h>

#include "graph/signature.h"
#include "graph/usage.h"
#include "ops/ops.h"
#include "passes/passes.h"

/* The reduction kernels sum one run of neighbouring dims. */
static bool sums_one_run(const char *operand, const char *result)
{
    operand += strspn(operand, result);
    operand += strcspn(operand, result);
    return operand[strspn(operand, result)] == '\0';
}

static void merge(bt_graph *g, const bt_node *inner, bt_node *outer)
{
    const bt_term x = bt_signature_term(inner, 0), made = bt_signature_term(inner, BT_RESIDUAL(0));
    const bt_term read = bt_signature_term(outer, 0);
    bt_term y = bt_signature_term(outer, BT_RESIDUAL(0));
    for (char *letter = y.letters; *letter; letter++)
        if (*letter != '1')
            *letter = made.letters[strchr(read.letters, *letter) - read.letters];
    if (!sums_one_run(x.letters, y.letters))
        return;
    outer->in[0] = inner->in[0];
    outer->form = (bt_form){0};
    bt_form_add(&outer->form, x.letters, x.dtype);
    bt_form_begin_outputs(&outer->form);
    bt_form_add(&outer->form, y.letters, y.dtype);
    bt_signature_infer(g, outer, &(bt_inference){0}, &g->error);
}

void bt_merge_sums(bt_graph *g)
{
    bt_usage *usage = bt_usage_find(g);
    if (!usage)
        return;
    BT_EACH(node, g->nodes) {
        const bt_usage *operand = &usage[node->in[0]];
        if (node->op != &bt_op_sum || operand->producer < 0 || operand->uses > 1)
            continue;
        const bt_node *inner = &g->nodes.items[operand->producer];
        if (inner->op == &bt_op_sum && inner->origin.block == node->origin.block)
            merge(g, inner, node);
    }
    free(usage);
}
