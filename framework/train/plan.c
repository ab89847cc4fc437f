#include "train/plan.h"

#include <stdlib.h>

#include "blutrain/signals.h"
#include "graph/autodiff.h"
#include "ops/ops.h"
#include "passes/compile.h"
#include "train/hardware.h"
#include "train/update.h"

static const bt_recompute recompute_policies[] = {
    [BT_SPEC_RECOMPUTE_NONE] = BT_RECOMPUTE_NONE,
    [BT_SPEC_RECOMPUTE_CHEAP] = BT_RECOMPUTE_CHEAP,
    [BT_SPEC_RECOMPUTE_BLOCK] = BT_RECOMPUTE_BLOCK,
};

bt_mesh bt_mesh_of(const bt_spec *spec, int ranks, int rank)
{
    const bt_spec_parallel *parallel = &spec->parallel;
    bt_mesh mesh = {.rank = rank};
    mesh.sizes[BT_AXIS_TENSOR] = (int)parallel->tensor;
    mesh.sizes[BT_AXIS_CONTEXT] = (int)parallel->context;
    mesh.sizes[BT_AXIS_PIPELINE] = (int)parallel->pipeline;
    mesh.sizes[BT_AXIS_DATA] =
        ranks / (int)(parallel->tensor * parallel->context * parallel->pipeline);
    mesh.zero = bt_mesh_size(&mesh, BT_AXIS_REPLICAS) > 1 ? (int)parallel->zero : 0;
    mesh.interleave = parallel->pipeline > 1 ? (int)parallel->interleave : 1;
    mesh.expert = (int)parallel->expert;
    return mesh;
}

int64_t bt_rows_per_rank(const bt_spec *spec, const bt_mesh *mesh)
{
    return bt_ceil_div(spec->train.batch, mesh->sizes[BT_AXIS_DATA]);
}

static bt_value classifier_loss(bt_graph *g, const bt_model *model, bt_value logits,
                                bt_value targets, bt_value scale)
{
    bt_value weights = bt_input(g, "class_weights", BT_F32, BT_DIMS(model->classifier.classes));
    bt_value classes = bt_reshape(g, targets, BT_DIMS(bt_shape_of(g, targets).dims[0]));
    return bt_multiply(g, bt_sum_all(g, bt_cross_entropy(g, logits, classes, weights)), scale);
}

/* For one device that takes every data rank's micro-batch. */
static void trace_micro_batch(bt_graph *g, const bt_spec *spec, const bt_mesh *mesh,
                              const bt_model *model, bt_purpose purpose)
{
    bt_shape tokens =
        bt_token_shape(spec->train.micro_batch * mesh->sizes[BT_AXIS_DATA], spec->data.sequence);
    bt_value targets = bt_input(g, "targets", BT_I32, tokens);
    bt_value loss_scale = bt_input(g, "loss_scale", BT_F32, BT_SCALAR);
    bt_value total = bt_input(g, "loss", BT_F32, BT_SCALAR);
    if (purpose == BT_TRAIN) {
        g->sample_keys = bt_input(g, "sample_keys", BT_I64, BT_DIMS(tokens.dims[0]));
        g->targets = targets;
        g->loss_scale = loss_scale;
        g->loss = total;
    }

    bt_prediction prediction = bt_model_trace(model, g, tokens);
    bt_value loss = model->features
                        ? classifier_loss(g, model, prediction.hidden, targets, loss_scale)
                        : bt_head_loss(g, prediction.hidden, prediction.head, targets, loss_scale);
    bt_accumulate(g, total, loss);
    if (purpose == BT_TRAIN)
        bt_differentiate(g, loss, BT_NONE);
}

static bt_status compile(bt_plan *plan, const bt_spec *spec, bt_graph *g,
                         bt_compile_options options, bt_program **out, bt_error *err)
{
    options.target = bt_target_of(spec);
    options.recompute = recompute_policies[spec->train.recompute];
    options.fuse = options.generate = spec->train.compile;
    BT_TRY(err, bt_compile(g, &options, out, err));
    for (bt_arena arena = 0; arena < BT_ARENA_COUNT; arena++)
        plan->arena_bytes[arena] = BT_MAX(plan->arena_bytes[arena], (*out)->arena_bytes[arena]);
    return BT_OK;
}

static bt_status note_boundary(bt_plan *plan, const bt_graph *g, bt_error *err)
{
    BT_EACH(io, g->ios) {
        if (io->kind != BT_IO_BOUNDARY)
            continue;
        if (plan->boundary.shape.rank && !bt_type_equal(&plan->boundary, bt_graph_io_type(g, io)))
            return BT_FAIL(err, BT_BAD_INPUT,
                           "a pipeline needs blocks that keep their input's type: set "
                           "parallel.pipeline to 1");
        plan->boundary = *bt_graph_io_type(g, io);
    }
    return BT_OK;
}

static bt_status plan_work(bt_plan *plan, const bt_spec *spec, bt_purpose purpose, bt_error *err)
{
    const bt_mesh *mesh = &plan->mesh;
    bt_work *work = &plan->work[purpose];
    int stages = mesh->sizes[BT_AXIS_PIPELINE];
    bt_model model;
    BT_TRY(err, bt_model_from_spec(&spec->model, &model, err));
    model.within_documents = spec->data.packed;
    for (int turn = 0; turn < mesh->interleave; turn++) {
        bt_graph *g;
        BT_TRY(err, bt_graph_create(bt_precision_of(spec), &g, err));
        trace_micro_batch(g, spec, mesh, &model, purpose);
        bt_compile_options options = {
            .name = purpose == BT_TRAIN ? "learn" : "evaluate",
            .mesh = mesh,
            .chunk = turn * stages + bt_mesh_index(mesh, BT_AXIS_PIPELINE),
        };
        BT_TRY(err, compile(plan, spec, g, options, &work->chunks[turn], err));
        BT_TRY(err, note_boundary(plan, work->chunks[turn]->graph, err));
    }
    int64_t micro_batches = bt_ceil_div(bt_rows_per_rank(spec, mesh), spec->train.micro_batch);
    BT_TRY(err, bt_pipeline_schedule_create(mesh, micro_batches, purpose == BT_TRAIN && stages > 1,
                                            &work->timetable, err));
    plan->slots = BT_MAX(plan->slots, work->timetable.slots);
    return BT_OK;
}

static bt_status plan_purposes(const bt_spec *spec, bt_mesh mesh, bt_purpose first, bt_purpose last,
                               bt_plan *plan, bt_error *err)
{
    bool training = last == BT_TRAIN;
    *plan = (bt_plan){mesh, .weights = bt_weights_start(mesh, bt_precision_of(spec),
                                                        training ? &spec->optimizer : NULL)};
    for (bt_purpose purpose = first; purpose <= last; purpose++)
        BT_TRY(err, plan_work(plan, spec, purpose, err));
    for (int turn = 0; turn < mesh.interleave; turn++)
        BT_TRY(err, bt_weights_add(&plan->weights, plan->work[last].chunks[turn]->graph, err));
    bt_weights_lay_out(&plan->weights);
    plan->weights.micro_batches =
        mesh.sizes[BT_AXIS_DATA] *
        bt_ceil_div(bt_rows_per_rank(spec, &mesh), spec->train.micro_batch);
    if (!training)
        return BT_OK;

    if (spec->train.layer_norms)
        BT_TRY(err, bt_layer_norm_names(&spec->model, &plan->metrics, err));
    bt_graph *g;
    BT_TRY(err, bt_graph_create(bt_precision_of(spec), &g, err));
    bt_update_trace(g, &plan->weights, &spec->optimizer, &plan->metrics);
    return compile(plan, spec, g, (bt_compile_options){.name = "update"}, &plan->update, err);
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
        for (int turn = 0; turn < BT_SPEC_INTERLEAVE_MAX; turn++)
            bt_program_destroy(plan->work[purpose].chunks[turn]);
        free(plan->work[purpose].timetable.ticks.items);
    }
    bt_program_destroy(plan->update);
    free(plan->metrics.items);
    bt_weights_release(&plan->weights);
    *plan = (bt_plan){0};
}

bt_memory bt_plan_memory_use(const bt_plan *plan)
{
    const bt_weights *weights = &plan->weights;
    size_t slot =
        plan->arena_bytes[BT_ARENA_KEPT] + BT_BOUNDARY_COUNT * bt_type_bytes(&plan->boundary);
    return (bt_memory){
        .weights = bt_slot_bytes(weights, BT_SLOT_MASTER) + bt_slot_bytes(weights, BT_SLOT_COMPUTE),
        .gradients = bt_slot_bytes(weights, BT_SLOT_GRADIENT),
        .optimizer =
            bt_slot_bytes(weights, BT_SLOT_EXP_AVG) + bt_slot_bytes(weights, BT_SLOT_EXP_AVG_SQ),
        .activations = plan->arena_bytes[BT_ARENA_SCRATCH] + (size_t)plan->slots * slot,
    };
}

size_t bt_memory_total(bt_memory memory)
{
    return memory.weights + memory.gradients + memory.optimizer + memory.activations;
}
