#include "train/auto_micro_batch.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/units.h"
#include "state/model.h"

/* Past these sizes, a larger micro-batch takes more memory and is no faster. */
enum { GPU_MICRO_BATCH_TOKENS = 32768, CPU_MICRO_BATCH_TOKENS = 2048 };

/* With so many micro-batches for each stage, the pipeline bubble is under a fifth of the step. */
enum { MICRO_BATCHES_PER_STAGE = 4 };

/* The size that cuts `rows` into equal micro-batches of at most `limit`, with the least padding. */
static int64_t even_micro_batch(int64_t rows, int64_t limit)
{
    return bt_ceil_div(rows, bt_ceil_div(rows, BT_MAX(limit, 1)));
}

static int64_t fastest_micro_batch(const bt_spec *spec, const bt_mesh *mesh)
{
    int64_t rows = bt_rows_per_rank(spec, mesh), stages = mesh->sizes[BT_AXIS_PIPELINE];
    if (spec->train.micro_batch != BT_SPEC_AUTO)
        return BT_MIN(spec->train.micro_batch, rows);
    int64_t tokens =
        spec->train.device == BT_SPEC_DEVICE_CUDA ? GPU_MICRO_BATCH_TOKENS : CPU_MICRO_BATCH_TOKENS;
    int64_t limit = tokens * mesh->sizes[BT_AXIS_CONTEXT] / bt_sample_shape_of(spec).length;
    if (stages > 1)
        limit = BT_MIN(limit, rows / (MICRO_BATCHES_PER_STAGE * stages));
    return even_micro_batch(rows, limit);
}

/* The memory of the rank that needs most. Within a stage the first rank has the largest shards. */
static bt_status fullest_rank(const bt_spec *spec, bt_mesh mesh, bool training, bt_memory *most,
                              bt_error *err)
{
    *most = (bt_memory){0};
    mesh.rank = 0;
    const bt_mesh first = mesh;
    bt_stage_cut cut = {0};
    bt_status status = BT_OK;
    for (int stage = 0; stage < first.sizes[BT_AXIS_PIPELINE] && status == BT_OK; stage++) {
        if (!bt_stage_stands_out(&cut, &first, stage))
            continue;
        mesh.rank = bt_mesh_rank_at(&first, BT_AXIS_PIPELINE, stage);
        bt_plan plan;
        status = training ? bt_plan_estimate(spec, mesh, &plan, err)
                          : bt_plan_create(spec, mesh, false, &plan, err);
        if (status == BT_OK && stage == 0 && !bt_stage_cut_copy(&plan.cut, &cut))
            status = BT_OUT_OF_MEMORY(err);
        if (status == BT_OK && bt_memory_total(bt_plan_memory_use(&plan)) > bt_memory_total(*most))
            *most = bt_plan_memory_use(&plan);
        bt_plan_release(&plan);
    }
    free(cut.loads);
    return status;
}

bt_fitting bt_fitting_start(bt_spec *spec, const bt_mesh *mesh)
{
    const bt_fitting fitting = {
        .rows = bt_rows_per_rank(spec, mesh),
        .largest = fastest_micro_batch(spec, mesh),
        .chooses_micro_batch = spec->train.micro_batch == BT_SPEC_AUTO,
        .chooses_recompute = spec->train.recompute == BT_SPEC_RECOMPUTE_AUTO,
        .has_expert_ranks = mesh->expert > 1,
    };
    spec->train.micro_batch = fitting.largest;
    if (fitting.chooses_recompute)
        spec->train.recompute = BT_SPEC_RECOMPUTE_NONE;
    return fitting;
}

/* A smaller micro-batch costs less time than recomputing does, so that goes first. */
bool bt_fitting_lighten(const bt_fitting *fitting, bt_spec_train *train)
{
    if (fitting->chooses_micro_batch && train->micro_batch > 1) {
        train->micro_batch = even_micro_batch(fitting->rows, train->micro_batch / 2);
        return true;
    }
    if (!fitting->chooses_recompute || train->recompute == BT_SPEC_RECOMPUTE_BLOCK)
        return false;
    train->recompute++;
    train->micro_batch = fitting->largest;
    return true;
}

static size_t lasting_bytes(bt_memory memory)
{
    return bt_memory_total(memory) - memory.activations;
}

/* Activations shrink no faster than the micro-batch does, except that an expert rank's odd
 * one has no other half's exchanges in flight. That saves up to a tenth. */
static double largest_that_may_fit(const bt_fitting *fitting, int64_t planned, bt_memory memory,
                                   size_t room)
{
    const double share = (double)(room - lasting_bytes(memory)) / (double)memory.activations;
    return share * (double)planned * (fitting->has_expert_ranks ? 1.15 : 1);
}

/* Planning is slow, so this skips the micro-batches that cannot fit. */
bool bt_fitting_lighten_to_fit(const bt_fitting *fitting, bt_spec_train *train, bt_memory memory,
                               size_t room)
{
    if (lasting_bytes(memory) > room)
        return false;
    const bt_spec_train planned = *train;
    const double largest = largest_that_may_fit(fitting, planned.micro_batch, memory, room);
    bool changed = false;
    while (bt_fitting_lighten(fitting, train)) {
        changed = true;
        if (train->recompute != planned.recompute || (double)train->micro_batch <= largest)
            break;
    }
    return changed;
}

static bt_status refuse(const bt_spec_train *train, bt_memory memory, size_t room, bt_error *err)
{
    const char *remedy = "spread it over more ranks (see `bt plan`), or shorten data.sequence";
    if (lasting_bytes(memory) > room)
        remedy = memory.offloaded
                     ? "spread it over more ranks (see `bt plan`), or choose a smaller model"
                     : "spread it over more ranks (see `bt plan`), set optimizer.offload on a GPU, "
                       "or choose a smaller model";
    else if (train->micro_batch > 1)
        remedy = "lower train.micro_batch, or set it to auto";
    else if (train->recompute != BT_SPEC_RECOMPUTE_BLOCK)
        remedy = "set train.recompute to block or auto";
    return BT_FAIL(err, BT_NO_MEMORY,
                   "the job needs %s of memory on a rank and %s is free (%s for weights, gradients "
                   "and optimizer state, %s for a micro-batch of %" PRId64 "): %s",
                   bt_bytes_text((double)bt_memory_total(memory)).text,
                   bt_bytes_text((double)room).text,
                   bt_bytes_text((double)lasting_bytes(memory)).text,
                   bt_bytes_text((double)memory.activations).text, train->micro_batch, remedy);
}

bt_status bt_auto_micro_batch(bt_spec *spec, bt_mesh mesh, bool training, size_t room,
                              bt_error *err)
{
    const bt_fitting fitting = bt_fitting_start(spec, &mesh);
    bt_memory memory;
    do {
        BT_TRY(err, fullest_rank(spec, mesh, training, &memory, err));
        if (bt_memory_total(memory) <= room)
            return BT_OK;
    } while (bt_fitting_lighten_to_fit(&fitting, &spec->train, memory, room));
    /* The refusal gives the least that the job would need. */
    bool lightened = false;
    while (bt_fitting_lighten(&fitting, &spec->train))
        lightened = true;
    if (lightened)
        BT_TRY(err, fullest_rank(spec, mesh, training, &memory, err));
    return refuse(&spec->train, memory, room, err);
}
