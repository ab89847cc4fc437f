/* Reads off a node's signature whether it fits the rows and columns of a generated kernel. */
#include <string.h>

#include "codegen/region.h"
#include "graph/signature.h"

/* A GPU keeps a row in one block's registers while it reduces it. */
enum { REDUCED_COLUMNS_MAX = 16384 };

/* Dims of one element make no difference to where anything lies. */
static bt_term term_of(const bt_node *node, int slot)
{
    bt_term term = bt_signature_term(node, slot);
    char *end = term.letters;
    for (const char *letter = term.letters; *letter; letter++)
        if (bt_node_extent(node, *letter) > 1)
            *end++ = *letter;
    *end = '\0';
    return term;
}

/* False unless the tensor has all of the visited dims, none, the first ones or the last ones. */
static bool find_span(const bt_node *node, int slot, const char *visited, bt_demand *demand,
                      bt_tensor_span *span)
{
    bt_term term = term_of(node, slot);
    size_t all = strlen(visited), own = strlen(term.letters);
    if ((!bt_dtype_is_native(term.dtype) && term.dtype != BT_BOOL) || own > all)
        return false;
    *span = own == all ? BT_PER_ELEMENT : BT_PER_KERNEL;
    if (own == all || own == 0)
        return strncmp(term.letters, visited, own) == 0;
    *span = strncmp(term.letters, visited, own) == 0 ? BT_PER_ROW : BT_PER_COLUMN;
    const char *column_letters = visited + (*span == BT_PER_ROW ? own : all - own);
    int64_t columns = (int64_t)bt_node_volume(node, column_letters), earlier = demand->columns;
    demand->columns = columns;
    return (*span == BT_PER_ROW || strcmp(term.letters, column_letters) == 0) &&
           (earlier == 0 || earlier == columns);
}

static bool can_reduce(const bt_node *node, const bt_demand *demand)
{
    if (demand->result == BT_PER_ROW)
        return demand->columns <= REDUCED_COLUMNS_MAX;
    return demand->result == BT_PER_COLUMN && node->op->linear;
}

static bool is_reduction(const bt_node *node)
{
    bt_formula f = {0};
    return f.steps[node->op->formula(&f, node, (bt_step_id[BT_MAX_OPERANDS]){0})].kind ==
           BT_STEP_REDUCE;
}

bt_demand bt_demand_of(const bt_graph *g, const bt_node *node)
{
    const bt_demand none = {0};
    if (!node->op->formula)
        return none;
    bool reduces = is_reduction(node);
    bt_term visited = term_of(node, reduces ? 0 : BT_RESIDUAL(0));
    bt_shape shape = bt_shape_of(g, reduces ? node->in[0] : node->out[0]);
    bt_demand demand = {.elements = bt_shape_elements(&shape)};
    for (int dim = 0; dim < shape.rank; dim++)
        if (shape.dims[dim].size > 1)
            demand.last_role = shape.dims[dim].role;
    for (int slot = 0; slot < BT_INPUT_SLOTS; slot++)
        if (node->in[slot] && !find_span(node, slot, visited.letters, &demand, &demand.spans[slot]))
            return none;
    bool fits = find_span(node, BT_RESIDUAL(0), visited.letters, &demand, &demand.result);
    return fits && (!reduces || can_reduce(node, &demand)) ? demand : none;
}
