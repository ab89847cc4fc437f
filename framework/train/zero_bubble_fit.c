#include "train/zero_bubble_fit.h"

#include <math.h>
#include <stdlib.h>

#include "passes/cost.h"
#include "state/hardware.h"

typedef struct {
    const bt_spec *spec;
    bt_mesh mesh;
    bt_trial *trial;
    bt_pipeline_table *table;
    bt_stage_cut cut;
    int stages;
    /* The first stage has the embedding and the head. The others are taken to be like `typical`. */
    int typical;
    bt_trial_result of_first, of_typical;
} fitting;

/* The stage's first rank stands for it. That has the largest shards, and ranks that went by their
 * own could disagree on their collectives' segments. */
static bt_mesh at_stage(bt_mesh mesh, int stage)
{
    mesh.rank = 0;
    mesh.rank = bt_mesh_rank_at(&mesh, BT_AXIS_PIPELINE, stage);
    return mesh;
}

static bt_status try_stage(fitting *f, int stage, bt_savings savings, bt_trial_result *out,
                           bt_error *err)
{
    return f->trial(f->spec, at_stage(f->mesh, stage), savings, &f->cut, f->table, out, err);
}

/* The most activations of a stage under 1F1B, or the first that reach `enough`. */
static bt_status activations_of_1f1b(const fitting *f, size_t enough, size_t *most, bt_error *err)
{
    bt_pipeline_table table = {0};
    fitting plain = {f->spec, f->mesh, f->trial, .table = &table};
    plain.mesh.zero_bubble = false;
    plain.mesh.interleave = 1;
    bt_status status = BT_OK;
    *most = 0;
    for (int stage = 0; stage < f->stages && *most < enough && status == BT_OK; stage++) {
        bt_trial_result memory = {0};
        if (bt_stage_stands_out(&plain.cut, &plain.mesh, stage))
            status = try_stage(&plain, stage, (bt_savings){0}, &memory, err);
        *most = BT_MAX(*most, memory.activations);
    }
    free(plain.cut.loads);
    free(table.actions.items);
    return status;
}

static const bt_trial_result *result_like(const fitting *f, int stage)
{
    return stage == 0 ? &f->of_first : &f->of_typical;
}

static int chunk_like(const fitting *f, int chunk)
{
    return bt_mesh_stage_of_chunk(&f->mesh, chunk) == 0
               ? chunk
               : bt_mesh_chunk(&f->mesh, f->typical, chunk >= f->stages);
}

/* A CPU's transfers block, so there the stages' actions must end together, as equal ones do. */
static bt_status order_actions(const fitting *f, bt_error *err)
{
    if (bt_target_of(f->spec) == BT_TARGET_CPU)
        return bt_pipeline_table_fill(f->table, err);
    bt_chunk_costs *costs = calloc(2 * (size_t)f->stages, sizeof *costs);
    if (!costs)
        return BT_OUT_OF_MEMORY(err);
    for (int chunk = 0; chunk < 2 * f->stages; chunk++) {
        costs[chunk] =
            result_like(f, bt_mesh_stage_of_chunk(&f->mesh, chunk))->costs[chunk >= f->stages];
        const double scale =
            bt_chunk_seconds(&f->cut, chunk) / bt_chunk_seconds(&f->cut, chunk_like(f, chunk));
        for (bt_segment_id segment = 0; segment < BT_SEGMENT_COUNT; segment++)
            costs[chunk].seconds[segment] *= scale;
    }
    const bt_status status = bt_zero_bubble_order(
        f->table, costs, bt_nominal_transfer_seconds(&f->mesh, (double)f->of_first.p2p_buffer),
        err);
    free(costs);
    return status;
}

/* The most rows of logits cost next to no time, and fewer must save a percent. `memory` follows the
 * savings. */
static bt_status lower_logit_rows(fitting *f, size_t limit, bt_savings *savings,
                                  bt_trial_result *memory, bt_error *err)
{
    const int64_t least_rows = bt_target_of(f->spec) == BT_TARGET_CUDA ? 128 : 8;
    const int64_t most_rows = 16 * least_rows;
    for (int64_t rows = most_rows; memory->activations > limit && rows >= least_rows; rows /= 2) {
        bt_trial_result less;
        BT_TRY(err, try_stage(f, 0, (bt_savings){savings->recomputed_share, rows}, &less, err));
        const size_t worthwhile = rows == most_rows ? 0 : memory->activations / 100;
        if (less.activations <= limit || less.activations < memory->activations - worthwhile)
            savings->logit_rows = rows, *memory = less;
    }
    return BT_OK;
}

/* Fusion changes what is saved, so only a compiled program tells whether the savings are enough. */
static bt_status fit_by_recomputing(fitting *f, int stage, bt_savings *savings, bt_error *err)
{
    bt_trial_result memory;
    size_t limit;
    BT_TRY(err, try_stage(f, stage, *savings, &memory, err));
    BT_TRY(err, activations_of_1f1b(f, memory.activations, &limit, err));
    const double stashed = (double)memory.stashed;
    double *share = &savings->recomputed_share;
    while (memory.activations > limit && *share < 1) {
        *share += BT_MAX((double)(memory.activations - limit) / stashed, *share / 2);
        BT_TRY(err, try_stage(f, stage, *savings, &memory, err));
    }
    return stage == 0 ? lower_logit_rows(f, limit, savings, &memory, err) : BT_OK;
}

/* How many of its stashes the stage is over the limit by. Those hold its blocks' inputs. */
static bt_status find_excess(const fitting *f, int stage, size_t limit, double *excess,
                             bt_error *err)
{
    const bt_trial_result *like = result_like(f, stage);
    bt_pipeline_schedule schedule;
    const bt_status status = bt_pipeline_schedule_create(f->table, stage, &schedule, err);
    double stashed = 0, largest = 1;
    BT_EACH(users, schedule.stashes) {
        const int v = *users == BT_BIT(1), chunk = bt_mesh_chunk(&f->mesh, stage, v);
        const double bytes = (double)like->stash[v] * bt_chunk_blocks(&f->cut, chunk) /
                             bt_chunk_blocks(&f->cut, chunk_like(f, chunk));
        stashed += bytes;
        largest = fmax(largest, bytes);
    }
    const size_t others = like->activations - like->stashed - like->buffered +
                          (size_t)schedule.p2p_buffers * like->p2p_buffer;
    *excess = ((double)others + stashed - (double)limit) / largest;
    bt_pipeline_schedule_release(&schedule);
    return status;
}

/* With no weight gradients to put off, just over half of the stashes keep the stages busy. Fewer
 * slow the step, so those go one at a time, down to one for each chunk. Every rank does all of
 * this, since all must arrive at one table. */
static bt_status fit_by_fewer_stashes(fitting *f, int own_stage, bt_savings *savings, bt_error *err)
{
    size_t limit;
    bt_savings first = {0};
    BT_TRY(err, activations_of_1f1b(f, SIZE_MAX, &limit, err));
    BT_TRY(err, lower_logit_rows(f, limit, &first, &f->of_first, err));
    if (own_stage == 0)
        *savings = first;
    const int harmless = f->stages - 1, most = 2 * f->stages - 2;
    for (int *spared = &f->table->spared_stashes;;) {
        double excess = 0;
        BT_TRY(err, order_actions(f, err));
        for (int stage = 0; stage < f->stages; stage++) {
            double own;
            BT_TRY(err, find_excess(f, stage, limit, &own, err));
            excess = fmax(excess, own);
        }
        if (excess == 0 || *spared == most)
            return BT_OK;
        *spared = (int)fmax(fmin(*spared + floor(excess), harmless), *spared + 1);
    }
}

/* After the first stage. A chunk of one block may need less scratch than the others. */
static int stage_of_longest_chunk(const fitting *f)
{
    int longest = 1;
    for (int chunk = 2; chunk < 2 * f->stages - 1; chunk++)
        if (bt_chunk_blocks(&f->cut, chunk) > bt_chunk_blocks(&f->cut, longest))
            longest = chunk;
    return bt_mesh_stage_of_chunk(&f->mesh, longest);
}

static bt_status fit(fitting *f, bt_savings *savings, bt_error *err)
{
    const int stage = bt_mesh_index(&f->mesh, BT_AXIS_PIPELINE);
    BT_TRY(err, try_stage(f, 0, *savings, &f->of_first, err));
    f->typical = stage_of_longest_chunk(f);
    BT_TRY(err, try_stage(f, f->typical, *savings, &f->of_typical, err));
    if (f->spec->train.recompute == BT_SPEC_RECOMPUTE_BLOCK)
        return fit_by_fewer_stashes(f, stage, savings, err);
    BT_TRY(err, order_actions(f, err));
    return fit_by_recomputing(f, stage, savings, err);
}

bt_status bt_zero_bubble_fit(const bt_spec *spec, bt_mesh mesh, bt_trial *trial,
                             bt_pipeline_table *table, bt_savings *savings, bt_error *err)
{
    fitting f = {spec, mesh, trial, table, .stages = mesh.sizes[BT_AXIS_PIPELINE]};
    *savings = (bt_savings){0};
    const bt_status status = mesh.zero_bubble ? fit(&f, savings, err) : BT_OK;
    free(f.cut.loads);
    return status;
}
