#include "train/plan.h"

#include <stdlib.h>

#include "graph/autodiff.h"
#include "ops/ops.h"
#include "passes/compile.h"
#include "passes/pack.h"
#include "state/hardware.h"
#include "state/library.h"
#include "state/model.h"
#include "train/rollouts.h"
#include "train/update.h"
#include "train/zero_bubble_fit.h"

static const bt_recompute recompute_policies[] = {
    [BT_SPEC_RECOMPUTE_NONE] = BT_RECOMPUTE_NONE,
    [BT_SPEC_RECOMPUTE_CHEAP] = BT_RECOMPUTE_CHEAP,
    [BT_SPEC_RECOMPUTE_BLOCK] = BT_RECOMPUTE_BLOCK,
};

/* GPUs that the spec does not place are taken to be in nodes of eight. */
static int ranks_per_node(const bt_spec *spec)
{
    const bt_spec_resources *resources = &spec->resources;
    if (resources->nodes > 1)
        return (int)(resources->ranks / resources->nodes);
    return resources->gpus_per_node || bt_target_of(spec) == BT_TARGET_CPU ? 0 : 8;
}

/* The all-gather is faster while a token's experts are on most of the ranks anyway. */
static bt_dispatch dispatch_of(const bt_spec *spec)
{
    const bt_spec_parallel *parallel = &spec->parallel;
    const bool is_small =
        2 * (parallel->expert - 1) <= bt_model_size(&spec->model, "num_experts_per_tok") &&
        parallel->expert <= 4;
    return parallel->dispatch == BT_SPEC_ALL_GATHER ||
                   (parallel->dispatch == BT_SPEC_DISPATCH_AUTO && is_small)
               ? BT_DISPATCH_ALL_GATHER
               : BT_DISPATCH_ALL_TO_ALL;
}

/* The most context ranks that can share a tensor rank's KV heads, in the frozen model too; 0 if all
 * can. */
static int ulysses_of(const bt_spec *spec)
{
    const bt_spec_parallel *parallel = &spec->parallel;
    const int64_t heads = bt_model_size(&spec->model, "num_key_value_heads");
    const bt_spec_model frozen = bt_frozen_model_spec(spec);
    const int64_t frozen_heads = bt_model_size(&frozen, "num_key_value_heads");
    int64_t ranks = parallel->context;
    while (ranks > 1 && (parallel->context % ranks || heads % (parallel->tensor * ranks) ||
                         frozen_heads % (parallel->tensor * ranks)))
        ranks--;
    return ranks < parallel->context ? (int)ranks : 0;
}

/* An expert rank runs an even micro-batch as two halves, each of which hides the other's exchanges.
 */
static int64_t halves_of(const bt_spec *spec, const bt_mesh *mesh)
{
    return mesh->expert > 1 && mesh->overlap && spec->train.micro_batch % 2 == 0 ? 2 : 1;
}

bt_mesh bt_mesh_of(const bt_spec *spec, int ranks, int rank)
{
    const bt_spec_parallel *parallel = &spec->parallel;
    bt_mesh mesh = {.rank = rank};
    mesh.sizes[BT_AXIS_TENSOR] = (int)parallel->tensor;
    mesh.sizes[BT_AXIS_CONTEXT] = (int)parallel->context;
    mesh.sizes[BT_AXIS_PIPELINE] = (int)parallel->pipeline;
    mesh.sizes[BT_AXIS_DATA] =
        ranks / (int)(parallel->tensor * parallel->context * parallel->pipeline);
    const int replicas = bt_mesh_size(&mesh, BT_AXIS_REPLICAS);
    mesh.zero = replicas > 1 && parallel->shard != 1 ? (int)parallel->zero : 0;
    mesh.shard = mesh.zero && parallel->shard < replicas ? (int)parallel->shard : 0;
    mesh.interleave = (int)bt_spec_virtual_stages(*parallel);
    mesh.zero_bubble = parallel->pipeline > 1 && parallel->schedule == BT_SPEC_ZERO_BUBBLE;
    mesh.expert = (int)parallel->expert;
    mesh.per_node = ranks_per_node(spec);
    mesh.dispatch = dispatch_of(spec);
    mesh.ulysses = ulysses_of(spec);
    /* The gathered keys grow with the group, and beyond two ranks they outweigh the all-to-alls. */
    const int gathering = bt_mesh_size(&mesh, BT_AXIS_KV_GATHER),
              in_node = bt_mesh_size_in_node(&mesh, BT_AXIS_CONTEXT);
    mesh.gathers_in_node =
        gathering > 2 && gathering <= in_node && in_node < mesh.sizes[BT_AXIS_CONTEXT];
    mesh.overlap = parallel->overlap;
    mesh.bf16_reduce = parallel->reduce_dtype == BT_SPEC_REDUCE_BF16;
    return mesh;
}

/* Freezes the parameters that optimizer.groups says to. Each group must match a parameter, so that
 * a mistyped glob does not pass unnoticed. */
static void apply_groups(bt_graph *g, bt_spec_groups groups)
{
    const char *example = NULL;
    bool trains = false;
    for (const bt_spec_group *group = groups.items; group && group < groups.items + groups.count;
         group++) {
        bool matches = false;
        BT_EACH(io, g->ios) {
            if (!bt_graph_io_is_parameter(io) || io->of_frozen_model)
                continue;
            example = !example || io->contracted ? io->name.text : example;
            if (bt_group_of_parameter(groups, io->name.text) != group)
                continue;
            matches = true;
            io->frozen |= group->frozen;
        }
        if (!matches && example)
            bt_graph_fail(g,
                          "optimizer.groups: '%.100s' matches no parameter that an earlier group "
                          "has left; their names are such as %s",
                          group->match, example);
    }
    BT_EACH(io, g->ios)
        trains |= bt_graph_io_is_parameter(io) && !io->frozen && !io->averaged;
    if (groups.count > 0 && !trains)
        bt_graph_fail(g, "optimizer.groups freezes every parameter: leave some to train");
}

/* Traces the objective as if one device took the micro-batches of all data ranks. Sharding comes
 * later. */
static void trace_micro_batch(bt_graph *g, const bt_spec *spec, const bt_mesh *mesh,
                              const bt_model *model, const bt_objective *objective,
                              bt_purpose purpose)
{
    bt_shape tokens =
        bt_token_shape(spec->train.micro_batch / halves_of(spec, mesh) * mesh->sizes[BT_AXIS_DATA],
                       bt_sample_shape_of(spec).length);
    bt_batch_column columns[BT_BATCH_COLUMNS];
    const int count = bt_batch_columns(&spec->model, objective->reads, tokens, columns);
    for (const bt_batch_column *column = columns; column < columns + count; column++)
        bt_input(g, column->name, column->type.dtype, column->type.shape);
    g->labels = bt_batch_input(g, "labels");
    g->loss_scale = bt_input(g, "loss_scale", BT_F32, BT_SCALAR);
    g->scales_per_sample = objective->normalizer == BT_PER_SAMPLE;
    bt_value accumulator = bt_input(g, "loss", BT_F32, BT_SCALAR);
    if (purpose == BT_TRAIN) {
        g->sample_keys = bt_input(g, "sample_keys", BT_I64, BT_DIMS(tokens.dims[0]));
        g->loss = accumulator;
    }

    bt_value loss = objective->loss(g, model, spec->objective.config.fields);
    bt_report_config(g, spec->objective.config.fields, "objective");
    if (!bt_type_equal(bt_type_of(g, bt_required(g, loss, "the objective's loss")),
                       bt_type_of(g, accumulator)))
        bt_graph_fail(g, "an objective's loss is an fp32 scalar, such as a bt_batch_mean, not %s",
                      bt_type_text(bt_type_of(g, loss)).text);
    bt_accumulate(g, accumulator, loss);
    if (purpose == BT_TRAIN) {
        apply_groups(g, spec->optimizer.groups);
        bt_differentiate(g, loss, BT_NONE);
    }
}

static bt_status compile(const bt_spec *spec, bt_graph *g, bt_compile_options options,
                         bt_program **out, bt_error *err)
{
    options.target = bt_target_of(spec);
    options.recompute = recompute_policies[spec->train.recompute];
    options.fuse = options.generate = spec->train.compile;
    return bt_compile(g, &options, out, err);
}

static void note_arenas(bt_plan *plan, const bt_program *program)
{
    for (bt_arena arena = 0; arena < BT_ARENA_COUNT; arena++)
        plan->arena_bytes[arena] = BT_MAX(plan->arena_bytes[arena], program->arena_bytes[arena]);
}

/* ZB-V chooses its weight gradients by an estimate of the stash, before the scheduler and the
 * memory planner have run. If the stash then outgrows 1F1B's, this asks for a wider margin. */
static bool widen_stash_margin(const bt_program *program, bt_compile_options *options)
{
    const size_t growth = bt_stash_growth(program), stash = program->arena_bytes[BT_ARENA_KEPT];
    const bool widens = growth > 0 && options->stash_margin < stash;
    options->stash_margin = 2 * options->stash_margin + BT_MAX(growth, stash / 16);
    return widens;
}

static bt_status note_boundary(bt_plan *plan, const bt_graph *g, bt_error *err)
{
    BT_EACH(io, g->ios) {
        if (io->kind != BT_IO_BOUNDARY)
            continue;
        bt_type *known = &plan->boundaries[strncmp(io->name.text, "gradient", 8) == 0];
        if (known->shape.rank && !bt_type_equal(known, bt_graph_io_type(g, io)))
            return BT_FAIL(err, BT_BAD_INPUT,
                           "a pipeline needs blocks that keep their input's type: set "
                           "parallel.pipeline to 1");
        *known = *bt_graph_io_type(g, io);
    }
    return BT_OK;
}

/* What every rank must know of the whole model, before the pipeline cuts it. */
static bt_status inspect_model(bt_plan *plan, const bt_spec *spec, bt_purpose purpose, bt_graph *g,
                               bt_error *err)
{
    BT_TRY(err, bt_metric_names_collect(&plan->work[purpose].metrics, g, err));
    if (purpose != BT_TRAIN)
        return BT_OK;
    BT_EACH(io, g->ios)
        if (bt_graph_io_is_parameter(io) && !io->frozen && !io->averaged)
            plan->trained_elements += bt_shape_elements(&io->extent.whole);
    return spec->train.layer_norms ? bt_layer_norm_names(g, &plan->layer_norms, err) : BT_OK;
}

/* The first graph decides, so that training and validation have the same blocks on a stage. */
static bt_status cut_stages(bt_plan *plan, bt_graph *g, bt_error *err)
{
    if (plan->cut.loads)
        return BT_OK;
    bt_prune(g);
    BT_TRY(err, bt_graph_status(g, err));
    if (!bt_stage_cut_measure(g, &plan->cut) || !bt_stage_cut_balance(&plan->cut, &plan->mesh))
        return BT_OUT_OF_MEMORY(err);
    return BT_OK;
}

/* ZB-V's table for training may have been filled already. */
static bt_status plan_schedule(bt_plan *plan, bt_purpose purpose, int64_t micro_batches,
                               bt_error *err)
{
    const bt_mesh *mesh = &plan->mesh;
    bt_pipeline_schedule *schedule = &plan->work[purpose].schedule;
    bt_pipeline_table of_validation = {0};
    bt_pipeline_table *table = purpose == BT_TRAIN ? &plan->table : &of_validation;
    bt_status status = BT_OK;
    if (table->actions.count == 0) {
        *table = (bt_pipeline_table){*mesh, micro_batches,
                                     .trains = purpose == BT_TRAIN && bt_mesh_chunks(mesh) > 1};
        status = bt_pipeline_table_fill(table, err);
    }
    if (status == BT_OK)
        status = bt_pipeline_schedule_create(table, bt_mesh_index(mesh, BT_AXIS_PIPELINE), schedule,
                                             err);
    plan->p2p_buffers = BT_MAX(plan->p2p_buffers, schedule->p2p_buffers);
    free(of_validation.actions.items);
    return status;
}

static bt_status plan_work(bt_plan *plan, const bt_spec *spec, bt_purpose purpose, bt_error *err)
{
    const bt_mesh *mesh = &plan->mesh;
    bt_work *work = &plan->work[purpose];
    bt_model model, frozen;
    bt_objective objective;
    BT_TRY(err, bt_model_from_spec(&spec->model, &model, err));
    BT_TRY(err, bt_objective_open(spec, &objective, err));
    model.within_documents = spec->data.packed || objective.reads >= BT_READS_PAIRS;
    const bt_spec_model frozen_spec = bt_frozen_model_spec(spec);
    if (objective.frozen_model) {
        BT_TRY(err, bt_model_from_spec(&frozen_spec, &frozen, err));
        frozen.within_documents = model.within_documents;
        model.frozen = &frozen;
        model.frozen_name = objective.frozen_model;
        model.frozen_is_start = !spec->objective.frozen;
    }
    plan->normalizer = objective.normalizer;
    int64_t micro_batches = bt_ceil_div(bt_rows_per_rank(spec, mesh), spec->train.micro_batch);
    for (int virtual_stage = 0; virtual_stage < mesh->interleave; virtual_stage++) {
        bt_graph *g;
        BT_TRY(err, bt_graph_create(bt_precision_of(spec), &g, err));
        trace_micro_batch(g, spec, mesh, &model, &objective, purpose);
        if (virtual_stage == 0 && (inspect_model(plan, spec, purpose, g, err) != BT_OK ||
                                   cut_stages(plan, g, err) != BT_OK)) {
            bt_graph_destroy(g);
            return err->status;
        }
        bt_compile_options options = {
            .name = purpose == BT_TRAIN ? "learn" : "evaluate",
            .mesh = mesh,
            .chunk = bt_mesh_chunk(mesh, bt_mesh_index(mesh, BT_AXIS_PIPELINE), virtual_stage),
            .cut = &plan->cut,
            .is_half_batch = halves_of(spec, mesh) == 2,
            .micro_batches = purpose == BT_TRAIN && bt_mesh_chunks(mesh) == 1 ? micro_batches : 0,
            .savings = {purpose == BT_TRAIN ? plan->savings.recomputed_share : 0,
                        plan->savings.logit_rows},
            .is_trial = plan->is_trial,
        };
        bt_program **chunk = &work->chunks[virtual_stage];
        BT_TRY(err, compile(spec, g, options, chunk, err));
        while (widen_stash_margin(*chunk, &options)) {
            BT_TRY(err, bt_graph_create(bt_precision_of(spec), &g, err));
            trace_micro_batch(g, spec, mesh, &model, &objective, purpose);
            bt_program_destroy(*chunk);
            BT_TRY(err, compile(spec, g, options, chunk, err));
        }
        note_arenas(plan, *chunk);
        BT_TRY(err, note_boundary(plan, (*chunk)->graph, err));
    }
    return plan_schedule(plan, purpose, micro_batches, err);
}

static bt_status plan_syncs(bt_plan *plan, const bt_spec *spec, bt_error *err)
{
    const bt_mesh *mesh = &plan->mesh;
    if (mesh->sizes[BT_AXIS_PIPELINE] == 1 || bt_mesh_size(mesh, BT_AXIS_REPLICAS) == 1)
        return BT_OK;
    const bt_compile_options options = {"replicas", .target = bt_target_of(spec)};
    for (bt_sync_kind kind = 0; kind < BT_SYNC_KINDS; kind++) {
        for (int v = 0; v < mesh->interleave; v++) {
            bt_graph *g;
            BT_TRY(err, bt_graph_create(bt_precision_of(spec), &g, err));
            bt_trace_replica_collectives(
                g, plan->work[BT_TRAIN].chunks[v]->graph, mesh,
                bt_mesh_chunk(mesh, bt_mesh_index(mesh, BT_AXIS_PIPELINE), v),
                kind == BT_SYNC_GATHER);
            BT_TRY(err, bt_compile(g, &options, &plan->syncs[kind][v], err));
            plan->sync_bytes =
                BT_MAX(plan->sync_bytes, plan->syncs[kind][v]->arena_bytes[BT_ARENA_SCRATCH]);
        }
    }
    return BT_OK;
}

static bt_status start_store(const bt_spec *spec, bt_mesh mesh, bt_precision precision,
                             bt_store *store, bt_error *err)
{
    bt_optimizer optimizer;
    *store = bt_store_start(mesh, precision);
    BT_TRY(err, bt_optimizer_open(spec, &optimizer, err));
    bt_store_train_with(store, &optimizer, &spec->optimizer);
    return BT_OK;
}

/* The parameter store of the whole model on one rank, laid out. The caller releases it either
 * way. */
static bt_status whole_store(const bt_spec *spec, bt_store *store, bt_error *err)
{
    BT_TRY(err, start_store(spec, BT_MESH_OF_ONE, BT_PRECISION_FP32, store, err));
    bt_graph *g;
    bt_status status = bt_trace_parameters(&spec->model, &g, err);
    if (status == BT_OK) {
        apply_groups(g, spec->optimizer.groups);
        status = bt_store_add(store, g, err);
    }
    bt_graph_destroy(g);
    bt_store_lay_out(store);
    store->micro_batches = 1;
    return status;
}

bt_status bt_checkpoint_bytes(const bt_spec *spec, double *bytes, bt_error *err)
{
    bt_store store;
    bt_status status = whole_store(spec, &store, err);
    *bytes = 0;
    for (bt_slot slot = 0; slot < BT_SLOT_COUNT; slot++)
        if (slot == BT_SLOT_MASTER || slot >= BT_SLOT_STATE)
            *bytes +=
                sizeof(float) * (double)(store.elements[slot] + store.offloaded_elements[slot]);
    bt_store_release(&store);
    return status;
}

static bt_status trace_update(bt_plan *plan, const bt_spec *spec, const bt_store *store,
                              bt_graph **out, bt_error *err)
{
    BT_TRY(err, bt_graph_create(bt_precision_of(spec), out, err));
    bt_update_trace(*out, &(bt_update_source){store, &spec->optimizer, &plan->layer_norms,
                                              plan->trained_elements});
    return bt_metric_names_collect(&plan->work[BT_TRAIN].metrics, *out, err);
}

/* A pipeline stage may lack the parameters for which an optimizer reports some metric, and all
 * ranks must sum the same list. Built-in optimizers report none. */
static bt_status collect_optimizer_metrics(bt_plan *plan, const bt_spec *spec, bt_error *err)
{
    if (plan->mesh.sizes[BT_AXIS_PIPELINE] == 1 || !spec->model.library)
        return BT_OK;
    bt_store whole;
    bt_graph *g = NULL;
    bt_status status = whole_store(spec, &whole, err);
    if (status == BT_OK)
        status = trace_update(plan, spec, &whole, &g, err);
    bt_graph_destroy(g);
    bt_store_release(&whole);
    return status;
}

static bt_status plan_update(bt_plan *plan, const bt_spec *spec, bt_error *err)
{
    BT_TRY(err, collect_optimizer_metrics(plan, spec, err));
    bt_graph *g = NULL;
    if (trace_update(plan, spec, &plan->store, &g, err) != BT_OK) {
        bt_graph_destroy(g);
        return err->status;
    }
    BT_TRY(err, compile(spec, g, (bt_compile_options){.name = "update"}, &plan->update, err));
    note_arenas(plan, plan->update);
    return BT_OK;
}

/* The KV cache shares the scratch arena with the activations. */
static bt_status plan_rollouts(bt_plan *plan, const bt_spec *spec, bt_error *err)
{
    size_t bytes, *scratch = &plan->arena_bytes[BT_ARENA_SCRATCH];
    BT_TRY(err, bt_rollouts_measure(spec, bt_rows_per_rank(spec, &plan->mesh), &bytes, err));
    *scratch = BT_MAX(*scratch, bytes);
    plan->host_metrics = BT_ROLLOUT_METRICS;
    return BT_OK;
}

static bt_trial_result result_of(const bt_plan *plan)
{
    const bt_memory memory = bt_plan_memory_use(plan);
    const size_t p2p_buffer = bt_plan_p2p_buffer_bytes(plan);
    bt_trial_result result = {memory.activations, memory.stashed,
                              (size_t)plan->p2p_buffers * p2p_buffer, .p2p_buffer = p2p_buffer};
    for (int v = 0; plan->mesh.zero_bubble && v < plan->mesh.interleave; v++) {
        const bt_program *chunk = plan->work[BT_TRAIN].chunks[v];
        result.stash[v] = chunk->arena_bytes[BT_ARENA_KEPT];
        result.costs[v] = bt_chunk_costs_of(chunk->graph);
    }
    return result;
}

static bt_status plan_trial(const bt_spec *spec, bt_mesh mesh, bt_savings savings,
                            bt_stage_cut *cut, bt_pipeline_table *table, bt_trial_result *out,
                            bt_error *err)
{
    bt_plan plan = {mesh,
                    .store = bt_store_start(mesh, bt_precision_of(spec)),
                    .cut = *cut,
                    .table = *table,
                    .savings = savings,
                    .is_trial = true};
    const bt_status status = plan_work(&plan, spec, BT_TRAIN, err);
    *out = status == BT_OK ? result_of(&plan) : (bt_trial_result){0};
    *cut = plan.cut;
    *table = plan.table;
    plan.cut.loads = NULL;
    plan.table.actions.items = NULL;
    bt_plan_release(&plan);
    return status;
}

static bt_status plan_purposes(const bt_spec *spec, bt_mesh mesh, bt_purpose first, bt_purpose last,
                               bt_plan *plan, bt_error *err)
{
    bool training = last == BT_TRAIN;
    *plan = (bt_plan){mesh, .store = bt_store_start(mesh, bt_precision_of(spec))};
    if (training) {
        BT_TRY(err, start_store(spec, mesh, bt_precision_of(spec), &plan->store, err));
        BT_TRY(err, bt_zero_bubble_fit(spec, mesh, plan_trial, &plan->table, &plan->savings, err));
    }
    for (int purpose = last; purpose >= (int)first; purpose--)
        BT_TRY(err, plan_work(plan, spec, (bt_purpose)purpose, err));
    plan->pass_bytes = bt_plan_memory_use(plan).activations;
    for (int virtual_stage = 0; virtual_stage < mesh.interleave; virtual_stage++)
        BT_TRY(err, bt_store_add(&plan->store, plan->work[last].chunks[virtual_stage]->graph, err));
    bt_store_lay_out(&plan->store);
    if (spec->data.of_prompts)
        BT_TRY(err, plan_rollouts(plan, spec, err));
    plan->store.micro_batches = mesh.sizes[BT_AXIS_DATA] * halves_of(spec, &mesh) *
                                bt_ceil_div(bt_rows_per_rank(spec, &mesh), spec->train.micro_batch);
    if (training) {
        BT_TRY(err, plan_syncs(plan, spec, err));
        BT_TRY(err, plan_update(plan, spec, err));
    }
    return plan->store.offloads
               ? bt_offload_plan_create(&plan->store, plan->update, spec->optimizer.prefetch,
                                        &plan->arena_bytes[BT_ARENA_SCRATCH], &plan->offload, err)
               : BT_OK;
}

bt_status bt_plan_create(const bt_spec *spec, bt_mesh mesh, bool training, bt_plan *plan,
                         bt_error *err)
{
    return plan_purposes(spec, mesh, BT_EVALUATE, training ? BT_TRAIN : BT_EVALUATE, plan, err);
}

bt_status bt_plan_estimate(const bt_spec *spec, bt_mesh mesh, bt_plan *plan, bt_error *err)
{
    return plan_purposes(spec, mesh, BT_TRAIN, BT_TRAIN, plan, err);
}

void bt_plan_release(bt_plan *plan)
{
    for (bt_purpose purpose = 0; purpose < BT_PURPOSE_COUNT; purpose++) {
        for (int virtual_stage = 0; virtual_stage < BT_SPEC_INTERLEAVE_MAX; virtual_stage++)
            bt_program_destroy(plan->work[purpose].chunks[virtual_stage]);
        bt_pipeline_schedule_release(&plan->work[purpose].schedule);
        free(plan->work[purpose].metrics.items);
    }
    for (bt_sync_kind kind = 0; kind < BT_SYNC_KINDS; kind++)
        for (int virtual_stage = 0; virtual_stage < BT_SPEC_INTERLEAVE_MAX; virtual_stage++)
            bt_program_destroy(plan->syncs[kind][virtual_stage]);
    bt_program_destroy(plan->update);
    bt_offload_plan_release(&plan->offload);
    free(plan->layer_norms.items);
    free(plan->cut.loads);
    free(plan->table.actions.items);
    bt_store_release(&plan->store);
    *plan = (bt_plan){0};
}

size_t bt_plan_stashes(const bt_plan *plan)
{
    return BT_MAX(plan->work[BT_TRAIN].schedule.stashes.count, 1);
}

size_t bt_plan_stash_bytes(const bt_plan *plan, size_t stash)
{
    const bt_work *work = &plan->work[BT_TRAIN];
    size_t bytes = 0;
    for (int v = 0; stash < work->schedule.stashes.count && v < plan->mesh.interleave; v++)
        if (work->schedule.stashes.items[stash] & BT_BIT(v))
            bytes = BT_MAX(bytes, work->chunks[v]->arena_bytes[BT_ARENA_KEPT]);
    return bytes;
}

size_t bt_plan_p2p_buffer_bytes(const bt_plan *plan)
{
    return BT_MAX(bt_type_bytes(&plan->boundaries[0]), bt_type_bytes(&plan->boundaries[1]));
}

bt_memory bt_plan_memory_use(const bt_plan *plan)
{
    const bt_store *store = &plan->store;
    size_t activations = plan->arena_bytes[BT_ARENA_SCRATCH] + plan->sync_bytes +
                         (size_t)plan->p2p_buffers * bt_plan_p2p_buffer_bytes(plan);
    size_t stashed = 0;
    for (size_t stash = 0; stash < bt_plan_stashes(plan); stash++)
        stashed += bt_plan_stash_bytes(plan, stash);
    for (bt_boundary boundary = 0; boundary < BT_BOUNDARY_COUNT; boundary++)
        activations += bt_type_bytes(&plan->boundaries[boundary >= BT_GRADIENT_IN]);
    size_t state = plan->offload.rings[BT_RING_OWN].bytes, offloaded = 0;
    for (bt_slot each = 0; each < BT_SLOT_COUNT; each++)
        offloaded += bt_slot_offloaded_bytes(store, each);
    if (plan->update && plan->update->target == BT_TARGET_CPU)
        state += offloaded;
    for (bt_slot each = BT_SLOT_STATE; each < BT_SLOT_COUNT; each++)
        state += bt_slot_bytes(store, each);
    return (bt_memory){
        .weights = bt_slot_bytes(store, BT_SLOT_MASTER) + bt_slot_bytes(store, BT_SLOT_COMPUTE) +
                   bt_slot_bytes(store, BT_SLOT_QUANTIZED) +
                   bt_slot_bytes(store, BT_SLOT_REMAINDER),
        .gradients = bt_slot_bytes(store, BT_SLOT_GRADIENT),
        .optimizer = state,
        .activations = activations + stashed,
        .of_passes = plan->pass_bytes,
        .stashed = stashed,
        .offloaded = offloaded,
    };
}

size_t bt_memory_total(bt_memory memory)
{
    return memory.weights + memory.gradients + memory.optimizer + memory.activations;
}
