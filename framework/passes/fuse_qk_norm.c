/* QK norm is written as slices of the packed heads, two RMS norms, and concatenations. However the
 * model nests those, they come to three parts: queries, the key, and the value. The fused op has
 * its own gradient, so this runs before autodiff; pruning then removes the nodes that it passed. */
#include <stdlib.h>

#include "graph/usage.h"
#include "ops/ops.h"
#include "passes/passes.h"

enum { QUERIES, KEY, VALUE, PARTS };

typedef struct {
    bt_value source, norm_weight; /* the second is BT_NONE for a plain slice */
    int64_t first, count;         /* along the members of a head */
    double epsilon;
} part;

typedef struct {
    const bt_graph *g;
    const bt_usage *usage;
    part parts[PARTS];
    int count; /* may pass PARTS */
} matcher;

static int64_t members_of(const matcher *m, bt_value value)
{
    const bt_shape *shape = &bt_type_of(m->g, value)->shape;
    return shape->dims[shape->rank - 2].size;
}

static const bt_node *producer_of(const matcher *m, bt_value value)
{
    int32_t index = m->usage[value].producer;
    return index == BT_BEFORE_GRAPH ? NULL : &m->g->nodes.items[index];
}

/* Whether the node is a cut or a concatenation, as `op` says, along the members. */
static bool splits_members(const matcher *m, const bt_node *node, const bt_op *op, bt_value output)
{
    return node && node->op == op && members_of(m, node->in[0]) != members_of(m, output);
}

static void collect(matcher *m, bt_value value)
{
    const bt_node *node = producer_of(m, value);
    if (splits_members(m, node, &bt_op_concatenate, value)) {
        for (int i = 0; i < 2 && m->count <= PARTS; i++)
            collect(m, node->in[i]);
        return;
    }
    part found = {value, .count = members_of(m, value)};
    if (node && bt_node_is_rms_norm(node, &found.epsilon)) {
        found.source = node->in[0];
        found.norm_weight = node->in[1];
    }
    while (splits_members(m, node = producer_of(m, found.source), &bt_op_cut, found.source)) {
        if (found.source == node->out[1])
            found.first += members_of(m, node->in[0]) - members_of(m, found.source);
        found.source = node->in[0];
    }
    if (m->count < PARTS)
        m->parts[m->count] = found;
    m->count++;
}

static bool is_qk_norm(const matcher *m)
{
    const part *p = m->parts;
    if (m->count != PARTS)
        return false;
    int64_t next = 0;
    for (int i = 0; i < PARTS; next += p[i++].count)
        if (p[i].source != p[0].source || p[i].first != next || !p[i].norm_weight != (i == VALUE))
            return false;
    return p[KEY].count == 1 && p[VALUE].count == 1 && next == members_of(m, p[0].source) &&
           p[QUERIES].epsilon == p[KEY].epsilon;
}

void bt_fuse_qk_norm(bt_graph *g)
{
    bt_usage *usage = bt_usage_find(g);
    if (!usage)
        return;
    BT_EACH(node, g->nodes) {
        matcher m = {g, .usage = usage};
        if (node->op == &bt_op_rope)
            collect(&m, node->in[0]);
        if (is_qk_norm(&m))
            bt_rope_take_qk_norm(g, node, m.parts[0].source, m.parts[QUERIES].norm_weight,
                                 m.parts[KEY].norm_weight, m.parts[KEY].epsilon);
    }
    free(usage);
}
