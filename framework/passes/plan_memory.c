/* The memory planner. An output takes over the memory of an input that dies at its node, where the
 * op allows. The remaining buffers are packed into arenas by their lifetimes. */
#include <stdlib.h>

#include "graph/usage.h"
#include "ops/call.h"
#include "passes/pack.h"
#include "passes/passes.h"

typedef struct {
    bt_program *program;
    bt_graph *g;
    bt_usage *usage;
    bool *overwritten; /* by value: another has taken its memory, or shares it */
} planning;

static unsigned reusable_slots(const bt_node *node, int output)
{
    unsigned slots = node->op->reuses[output];
    for (int i = 0; node->op->may_reuse && i < BT_MAX_OPERANDS; i++)
        if (!node->in[i] || !node->op->may_reuse(node, output, i))
            slots &= ~BT_BIT(i);
    return slots | BT_BIT(BT_RESIDUAL(output));
}

/* May the node's output be written over the value in `slot`? */
static bool may_overwrite(const planning *p, int32_t index, int output, int slot)
{
    const bt_node *node = &p->g->nodes.items[index];
    bt_value value = node->in[slot];
    if (!value || p->overwritten[value] || p->usage[value].last_use != index)
        return false;
    for (int i = 0; i < BT_INPUT_SLOTS; i++)
        if (node->in[i] == value && !(reusable_slots(node, output) & BT_BIT(i)))
            return false;
    return true;
}

/* Puts `value` in a graph input's memory, if a chain of in-place ops leads to it from that
 * input. */
static bool chain_to_io(const planning *p, bt_value value, size_t io)
{
    const bt_usage *usage = &p->usage[value];
    if (usage->producer == BT_BEFORE_GRAPH || p->program->values[value].where != BT_NOWHERE)
        return value == p->g->ios.items[io].in;
    for (int slot = 0; slot < BT_INPUT_SLOTS; slot++) {
        bt_value input = p->g->nodes.items[usage->producer].in[slot];
        if (may_overwrite(p, usage->producer, usage->output, slot) && chain_to_io(p, input, io)) {
            p->overwritten[input] = true;
            p->program->values[value] = (bt_place){BT_IN_IO, io};
            return true;
        }
    }
    return false;
}

static void place_ios(const planning *p)
{
    bt_place *places = p->program->values;
    for (size_t i = 0; i < p->g->ios.count; i++)
        if (p->g->ios.items[i].in)
            places[p->g->ios.items[i].in] = (bt_place){BT_IN_IO, i};
    for (size_t i = 0; i < p->g->ios.count; i++) {
        const bt_graph_io *io = &p->g->ios.items[i];
        if (!io->out)
            continue;
        if (io->in && chain_to_io(p, io->out, i))
            continue;
        bool is_free = !io->in || p->usage[io->in].last_use < p->usage[io->out].producer;
        if (is_free && places[io->out].where == BT_NOWHERE)
            places[io->out] = (bt_place){BT_IN_IO, i};
        else if (!io->in)
            bt_graph_fail(p->g, "the result %s is also an input or another result", io->name.text);
        else
            bt_graph_fail(p->g, "%s cannot be updated in place", io->name.text);
    }
}

static bt_place new_buffer(const planning *p, size_t bytes, int32_t first, int32_t last)
{
    if (BT_PUSH(p->program->buffers, (bt_buffer){.bytes = bytes, .first = first, .last = last}))
        return (bt_place){BT_IN_BUFFER, p->program->buffers.count - 1};
    bt_graph_fail_allocation(p->g);
    return (bt_place){0};
}

static bt_place place_output(const planning *p, int32_t index, int output)
{
    const bt_node *node = &p->g->nodes.items[index];
    bt_value value = node->out[output];
    bt_place viewed = p->program->values[node->in[0]];
    if (node->op->views && viewed.where == BT_IN_BUFFER && !may_overwrite(p, index, output, 0)) {
        /* A view and its base are both read from here on, so neither may be overwritten. */
        p->overwritten[node->in[0]] = p->overwritten[value] = true;
        int32_t *last = &p->program->buffers.items[viewed.index].last;
        *last = BT_MAX(*last, p->usage[value].last_use);
        return viewed;
    }
    for (int slot = 0; slot < BT_INPUT_SLOTS; slot++) {
        bt_place place = p->program->values[node->in[slot]];
        if (place.where == BT_IN_BUFFER && may_overwrite(p, index, output, slot)) {
            p->overwritten[node->in[slot]] = true;
            p->program->buffers.items[place.index].last = p->usage[value].last_use;
            return place;
        }
    }
    return new_buffer(p, bt_type_bytes(bt_type_of(p->g, value)), index, p->usage[value].last_use);
}

static void place_node(const planning *p, int32_t index)
{
    const bt_node *node = &p->g->nodes.items[index];
    for (int i = 0; i < BT_MAX_OUTPUTS; i++)
        if (node->out[i] && p->program->values[node->out[i]].where == BT_NOWHERE)
            p->program->values[node->out[i]] = place_output(p, index, i);
    size_t bytes = bt_call_workspace(bt_call_describe(p->g, node, p->program->target));
    int32_t end = node->overlap.starts ? p->usage[node->out[0]].last_use : index;
    if (bytes > 0)
        p->program->workspaces[index] = new_buffer(p, bytes, index, end);
}

void bt_plan_memory(bt_program *program)
{
    bt_graph *g = program->graph;
    planning p = {program, g, bt_usage_find(g), calloc(g->types.count, sizeof(bool))};
    program->values = calloc(g->types.count, sizeof *program->values);
    program->workspaces = calloc(g->nodes.count + 1, sizeof *program->workspaces);
    if (p.usage && p.overwritten && program->values && program->workspaces) {
        place_ios(&p);
        for (int32_t index = 0; index < (int32_t)g->nodes.count; index++)
            place_node(&p, index);
        if (!bt_pack_buffers(program))
            bt_graph_fail_allocation(g);
    } else {
        bt_graph_fail_allocation(g);
    }
    free(p.usage);
    free(p.overwritten);
}
