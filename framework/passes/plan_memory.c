/* The memory planner. An output takes over the memory of an input that dies at its node, where the
 * op allows. The remaining buffers are packed into arenas by their lifetimes. */
#include <stdlib.h>

#include "graph/usage.h"
#include "ops/parts.h"
#include "passes/pack.h"
#include "passes/passes.h"

typedef struct {
    bt_program *program;
    bt_graph *g;
    bt_usage *usage;
    struct value_state {
        bool overwritten;   /* another has taken its memory, or shares it */
        int32_t read_until; /* a collective on another stream may read it before that node */
        bt_value whole;     /* of which it is a part, by a join */
        int index;          /* of that part */
    } * values;
} planning;

static bool is_hoisted(const planning *p, int32_t index)
{
    return index != BT_BEFORE_GRAPH && !p->g->nodes.items[index].op->communicates &&
           p->g->nodes.items[index].schedule.only_in == BT_FIRST_MICRO_BATCH;
}

/* May the node's output be written over the value in `slot`? */
static bool may_overwrite(const planning *p, int32_t index, int output, int slot)
{
    const bt_node *node = &p->g->nodes.items[index];
    bt_value value = node->in[slot];
    if (!value || p->values[value].overwritten || p->usage[value].last_use != index ||
        p->values[value].read_until > index ||
        is_hoisted(p, index) != is_hoisted(p, p->usage[value].producer))
        return false;
    return bt_node_may_overwrite(node, output, value);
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
            p->values[input].overwritten = true;
            p->program->values[value] = (bt_place){BT_IN_IO, .index = io};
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
            places[p->g->ios.items[i].in] = (bt_place){BT_IN_IO, .index = i};
    for (size_t i = 0; i < p->g->ios.count; i++) {
        const bt_graph_io *io = &p->g->ios.items[i];
        if (!io->out)
            continue;
        if (io->in && chain_to_io(p, io->out, i))
            continue;
        bool is_free = !io->in || p->usage[io->in].last_use < p->usage[io->out].producer;
        if (is_free && places[io->out].where == BT_NOWHERE)
            places[io->out] = (bt_place){BT_IN_IO, .index = i};
        else if (!io->in)
            bt_graph_fail(p->g, "the result %s is also an input or another result", io->name.text);
        else
            bt_graph_fail(p->g, "%s cannot be updated in place", io->name.text);
    }
}

static bt_place new_buffer(const planning *p, size_t bytes, int32_t first, int32_t last)
{
    if (BT_PUSH(p->program->buffers, (bt_buffer){.bytes = bytes, .first = first, .last = last}))
        return (bt_place){BT_IN_BUFFER, .index = p->program->buffers.count - 1};
    bt_graph_fail_allocation(p->g);
    return (bt_place){0};
}

static void keep_until(const planning *p, bt_place place, int32_t last)
{
    if (place.where == BT_IN_BUFFER)
        p->program->buffers.items[place.index].last =
            BT_MAX(p->program->buffers.items[place.index].last, last);
}

static size_t bytes_of(const planning *p, bt_value value)
{
    return bt_type_bytes(bt_type_of(p->g, value));
}

/* Vector loads and TMA need 16 bytes' alignment, so other parts are copies and not views. */
static bool is_aligned_part(const planning *p, bt_value part)
{
    return bytes_of(p, part) % 16 == 0;
}

/* The whole gets its memory when its first part is made. */
static bt_place place_in_whole(const planning *p, int32_t index, bt_value part)
{
    const bt_value whole = p->values[part].whole;
    bt_place *place = &p->program->values[whole];
    if (place->where == BT_NOWHERE)
        *place = new_buffer(p, bytes_of(p, whole), index, p->usage[whole].last_use);
    keep_until(p, *place, p->usage[part].last_use);
    p->values[part].overwritten = true;
    return (bt_place){place->where, place->index,
                      place->offset + (size_t)p->values[part].index * bytes_of(p, part)};
}

static bt_place place_output(const planning *p, int32_t index, int output)
{
    const bt_node *node = &p->g->nodes.items[index];
    bt_value value = node->out[output];
    bt_place viewed = p->program->values[node->in[0]];
    if (node->op->on_host & BT_BIT(output)) {
        p->program->host_bytes += bytes_of(p, value);
        return (bt_place){BT_ON_HOST, .offset = p->program->host_bytes - bytes_of(p, value)};
    }
    if (p->values[value].whole)
        return place_in_whole(p, index, value);
    if (node->op == &bt_op_part && is_aligned_part(p, value)) {
        p->values[node->in[0]].overwritten = p->values[value].overwritten = true;
        keep_until(p, viewed, p->usage[value].last_use);
        viewed.offset += bt_part_offset(node);
        return viewed;
    }
    if (node->op->views && viewed.where == BT_IN_BUFFER && !may_overwrite(p, index, output, 0)) {
        /* A view and its base are both read from here on, so neither may be overwritten. */
        p->values[node->in[0]].overwritten = p->values[value].overwritten = true;
        keep_until(p, viewed, p->usage[value].last_use);
        return viewed;
    }
    for (int slot = 0; slot < BT_INPUT_SLOTS; slot++) {
        bt_place place = p->program->values[node->in[slot]];
        /* The parts of a whole may outlive it. */
        if (place.where == BT_IN_BUFFER && may_overwrite(p, index, output, slot) &&
            p->program->buffers.items[place.index].last <= index) {
            p->values[node->in[slot]].overwritten = true;
            p->program->buffers.items[place.index].last = p->usage[value].last_use;
            return place;
        }
    }
    return new_buffer(p, bytes_of(p, value), index, p->usage[value].last_use);
}

/* Later micro-batches read what the first one left. */
static void keep_hoisted_inputs(const planning *p, int32_t index)
{
    const bt_node *node = &p->g->nodes.items[index];
    for (int i = 0; i < BT_INPUT_SLOTS && !is_hoisted(p, index); i++) {
        const bt_place place = p->program->values[node->in[i]];
        if (place.where != BT_IN_BUFFER || !is_hoisted(p, p->usage[node->in[i]].producer))
            continue;
        p->values[node->in[i]].overwritten = true;
        p->program->buffers.items[place.index].first = 0;
        keep_until(p, place, (int32_t)p->g->nodes.count - 1);
    }
}

static void place_node(const planning *p, int32_t index)
{
    const bt_node *node = &p->g->nodes.items[index];
    keep_hoisted_inputs(p, index);
    for (int i = 0; i < BT_MAX_OUTPUTS; i++)
        if (node->out[i] && p->program->values[node->out[i]].where == BT_NOWHERE)
            p->program->values[node->out[i]] = place_output(p, index, i);
    size_t bytes = bt_call_workspace(bt_call_describe(p->g, node, p->program->target));
    if (bytes > 0)
        p->program->workspaces[index] = new_buffer(p, bytes, index, index);
    if (!node->schedule.stream)
        return;
    const int32_t last = node->schedule.awaited_at - 1;
    keep_until(p, p->program->workspaces[index], last);
    for (int i = 0; i < BT_INPUT_SLOTS; i++) {
        keep_until(p, p->program->values[node->in[i]], last);
        p->values[node->in[i]].read_until = BT_MAX(p->values[node->in[i]].read_until, last + 1);
    }
    for (int i = 0; i < BT_MAX_OUTPUTS; i++)
        keep_until(p, p->program->values[node->out[i]], last);
}

static void find_parts(const planning *p)
{
    BT_EACH(node, p->g->nodes)
        for (int i = 0; node->op == &bt_op_join && i < BT_PARTS_MAX && node->in[i]; i++)
            if (!p->values[node->in[i]].whole && is_aligned_part(p, node->in[i]))
                p->values[node->in[i]] = (struct value_state){.whole = node->out[0], .index = i};
}

void bt_plan_memory(bt_program *program)
{
    bt_graph *g = program->graph;
    planning p = {program, g, bt_usage_find(g), calloc(g->types.count, sizeof *p.values)};
    program->values = calloc(g->types.count, sizeof *program->values);
    program->workspaces = calloc(g->nodes.count + 1, sizeof *program->workspaces);
    if (p.usage && p.values && program->values && program->workspaces) {
        find_parts(&p);
        place_ios(&p);
        for (int32_t index = 0; index < (int32_t)g->nodes.count && !bt_graph_failed(g); index++)
            place_node(&p, index);
        if (!bt_pack_buffers(program))
            bt_graph_fail_allocation(g);
    } else {
        bt_graph_fail_allocation(g);
    }
    free(p.usage);
    free(p.values);
}
