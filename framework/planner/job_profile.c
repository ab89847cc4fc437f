#include "planner/job_profile.h"

#include <math.h>
#include <stdlib.h>

#include "ops/collective.h"
#include "passes/cost.h"

bt_job_profile bt_job_profile_start(const bt_spec *spec, int64_t micro_batch)
{
    bt_job_profile profile = {.spec = *spec};
    profile.spec.train.micro_batch = micro_batch;
    return profile;
}

void bt_job_profile_release(bt_job_profile *profile)
{
    for (size_t i = 0; i < BT_COUNT(profile->by_recompute); i++) {
        free(profile->by_recompute[i].items);
        free(profile->over_experts[i].items);
    }
    for (size_t i = 0; i < BT_COUNT(profile->by_axis); i++)
        free(profile->by_axis[i].items);
    free(profile->matrices.items);
    free(profile->cut.loads);
    bt_store_release(&profile->store);
}

static void count_node(const bt_graph *g, const bt_node *node, double runs, bt_block_work *work)
{
    const bt_cost cost = bt_node_cost(g, node);
    work->flops += runs * cost.flops;
    work->bytes_moved += runs * cost.bytes;
}

static double bytes_of(const bt_graph *g, bt_value value)
{
    return (double)bt_type_bytes(bt_type_of(g, value));
}

static bool has_role(const bt_graph *g, const bt_node *node, bt_role role)
{
    for (int i = 0; i < BT_INPUT_SLOTS + BT_MAX_OUTPUTS; i++) {
        const bt_value value = i < BT_INPUT_SLOTS ? node->in[i] : node->out[i - BT_INPUT_SLOTS];
        if (value && bt_shape_find(&bt_type_of(g, value)->shape, role) >= 0)
            return true;
    }
    return false;
}

static bool is_on_experts_alone(const bt_graph *g, const bt_node *node)
{
    return has_role(g, node, BT_ROLE_EXPERT) && !has_role(g, node, BT_ROLE_BATCH);
}

/* ZeRO does that on a shard. */
static bool adds_to_gradient(const bt_graph *g, const bt_node *node)
{
    const bt_graph_io *io = node->op == &bt_op_add ? bt_graph_io_of(g, node->in[0]) : NULL;
    return io && io->kind == BT_IO_GRADIENT;
}

/* Of two ranks, each sends the smaller side of a collective, or half of an all-to-all's. */
static void add_nodes(const bt_graph *g, double rows, bt_block_cost *costs)
{
    BT_EACH(node, g->nodes) {
        bt_block_cost *cost = &costs[bt_block_of_node(g, node)];
        const bool on_experts = is_on_experts_alone(g, node);
        bt_block_work *work = on_experts ? &cost->on_experts : &cost->per_row;
        if (!adds_to_gradient(g, node))
            count_node(g, node, on_experts ? 1 : 1 / rows, work);
        bt_axis axis;
        if (bt_node_is_collective(node, &axis))
            cost->sent[axis] += fmin(bytes_of(g, node->in[0]), bytes_of(g, node->out[0])) /
                                (node->op == &bt_op_all_to_all ? 2 : 1) / rows;
    }
}

/* Leaves out what a layout may not keep for each row: the LM head's gradient, which is outside the
 * blocks, and the fp8 copies of weights. */
static void add_saved_activations(const bt_program *program, double rows, bt_block_cost *costs)
{
    const bt_graph *g = program->graph;
    int32_t backward = 0;
    while ((size_t)backward < g->nodes.count &&
           g->nodes.items[backward].origin.phase == BT_PHASE_FORWARD)
        backward++;
    BT_EACH(buffer, program->buffers) {
        const bt_node *maker = &g->nodes.items[buffer->first];
        const bt_graph_io *source = bt_graph_io_of(g, maker->in[0]);
        bt_block_cost *cost = &costs[bt_block_of_node(g, maker)];
        if (buffer->first >= backward || buffer->last < backward ||
            maker->origin.block == BT_NO_BLOCK)
            continue;
        if (is_on_experts_alone(g, maker))
            cost->on_experts.saved_bytes += (double)buffer->bytes;
        else if (!source || !bt_graph_io_is_parameter(source))
            cost->per_row.saved_bytes += (double)buffer->bytes / rows;
    }
}

/* `uses` is by value. */
static void find_uses(const bt_graph *g, bt_matrix_use *uses)
{
    BT_EACH(node, g->nodes) {
        for (int slot = 0; slot < BT_INPUT_SLOTS; slot++) {
            bt_matrix_use *use = &uses[node->in[slot]];
            if (!use->read_forward && !use->read_backward)
                use->block = bt_block_of_node(g, node);
            *(node->origin.phase == BT_PHASE_FORWARD ? &use->read_forward : &use->read_backward) =
                true;
        }
    }
}

/* Takes the plan's store. A matrix that memory is too short to list only weakens the bounds. */
static void take_parameters(bt_job_profile *p, bt_plan *plan)
{
    const bt_graph *g = plan->work[BT_TRAIN].chunks[0]->graph;
    p->cut = plan->cut;
    plan->cut.loads = NULL;
    p->store = plan->store;
    plan->store = (bt_store){0};
    bt_block_work update = {0};
    BT_EACH(node, plan->update->graph->nodes)
        count_node(plan->update->graph, node, 1 / (double)BT_MAX(plan->trained_elements, 1),
                   &update);
    p->update_bytes_moved = update.bytes_moved;
    bt_matrix_use *uses = calloc(g->types.count, sizeof *uses);
    if (!uses)
        return;
    find_uses(g, uses);
    BT_EACH(parameter, p->store.parameters) {
        bt_matrix_use use = uses[parameter->io.in];
        use.bucket = &p->store.buckets.items[parameter->bucket];
        if (use.bucket->matrix && use.read_forward && !BT_PUSH(p->matrices, use))
            break;
    }
    free(uses);
}

static const bt_block_cost *compile(bt_job_profile *p, bt_spec *spec, bt_mesh mesh,
                                    struct bt_block_costs *costs)
{
    if (costs->compiled)
        return costs->items;
    costs->compiled = true;
    spec->train.batch = spec->train.micro_batch * mesh.sizes[BT_AXIS_DATA];
    bt_plan plan;
    if (bt_plan_estimate(spec, mesh, &plan, &(bt_error){0}) == BT_OK) {
        const bt_program *program = plan.work[BT_TRAIN].chunks[0];
        costs->items = calloc((size_t)program->graph->blocks + 1, sizeof *costs->items);
        if (costs->items) {
            add_nodes(program->graph, (double)spec->train.micro_batch, costs->items);
            add_saved_activations(program, (double)spec->train.micro_batch, costs->items);
        }
        if (p->store.parameters.count == 0 && bt_mesh_ranks(&mesh) == 1)
            take_parameters(p, &plan);
    }
    bt_plan_release(&plan);
    return costs->items;
}

const bt_block_cost *bt_job_profile_work(bt_job_profile *profile, bt_spec_recompute recompute)
{
    bt_spec spec = profile->spec;
    spec.train.recompute = recompute;
    return compile(profile, &spec, BT_MESH_OF_ONE, &profile->by_recompute[recompute]);
}

const bt_block_cost *bt_job_profile_expert_work(bt_job_profile *profile,
                                                bt_spec_recompute recompute)
{
    bt_spec spec = profile->spec;
    spec.train.recompute = recompute;
    bt_mesh mesh = BT_MESH_OF_ONE;
    mesh.sizes[BT_AXIS_DATA] = mesh.expert = 2;
    mesh.dispatch = BT_DISPATCH_ALL_GATHER;
    return compile(profile, &spec, mesh, &profile->over_experts[recompute]);
}

/* Fusion changes no collective, and recomputation only adds some. */
const bt_block_cost *bt_job_profile_traffic(bt_job_profile *profile, bt_axis axis)
{
    bt_spec spec = profile->spec;
    spec.train.recompute = BT_SPEC_RECOMPUTE_NONE;
    spec.train.compile = false;
    bt_mesh mesh = BT_MESH_OF_ONE;
    mesh.sizes[axis] = 2;
    return compile(profile, &spec, mesh, &profile->by_axis[axis]);
}
