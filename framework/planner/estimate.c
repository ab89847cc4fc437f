#include "planner/estimate.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "data/corpus_tokenizer.h"
#include "planner/choice.h"
#include "tokenizer/tokenizer.h"
#include "train/auto_micro_batch.h"
#include "train/hardware.h"
#include "train/tables.h"

static bt_status settle_vocab(bt_spec *spec, bt_error *err)
{
    if (spec->model.vocab != BT_SPEC_AUTO)
        return BT_OK;
    bt_tokenizer *tokenizer;
    const bt_spec_paths *texts = &spec->data.train;
    BT_TRY(err, bt_corpus_tokenizer_open(
                    spec->data.tokenizer ? spec->data.tokenizer : "bytes",
                    (bt_documents){(const char *const *)texts->items, .count = texts->count},
                    &tokenizer, err));
    spec->model.vocab = bt_tokenizer_vocab(tokenizer);
    bt_tokenizer_destroy(tokenizer);
    return BT_OK;
}

static bt_status settle_table(bt_spec *spec, bt_error *err)
{
    if (spec->model.features != BT_SPEC_AUTO && spec->model.classes != BT_SPEC_AUTO)
        return BT_OK;
    bt_encoding *encoding;
    bt_status status = bt_tables_open_encoding(spec, NULL, &encoding, err);
    bt_encoding_destroy(encoding);
    return status;
}

static bt_status add_stage(const bt_spec *spec, int stage, bt_estimate *out, bt_error *err)
{
    bt_mesh mesh = out->mesh;
    mesh.rank = bt_mesh_rank_at(&mesh, BT_AXIS_PIPELINE, stage);
    int threads = bt_cpu_threads(spec, (int)(spec->resources.ranks / spec->resources.nodes));
    bt_simulated_step rank;
    bt_status status = bt_simulate_step(spec, mesh, threads, &rank, err);
    free(rank.messages.items);
    BT_TRY(err, status);

    if (rank.memory_bytes > out->memory_bytes) {
        out->memory_bytes = rank.memory_bytes;
        out->memory = rank.memory;
    }
    for (bt_axis axis = 0; axis < BT_AXIS_COUNT; axis++)
        out->sent[axis] = fmax(out->sent[axis], rank.sent[axis]);
    out->bubble = fmax(out->bubble, rank.bubble);
    out->step_seconds = fmax(out->step_seconds, bt_step_seconds(&out->machine, spec, &mesh, &rank));
    return BT_OK;
}

/* The newest is written before an old one goes. */
static double most_checkpoints(const bt_spec *spec)
{
    const bt_spec_checkpoint *policy = &spec->checkpoint;
    int64_t steps = spec->train.steps;
    int64_t saved = policy->every_steps ? bt_ceil_div(steps, policy->every_steps) : steps;
    int64_t spared = policy->keep_every ? steps / policy->keep_every : 0;
    return (double)BT_MIN(saved, policy->keep + 1 + spared);
}

/* A checkpoint has the masters and the optimizer's state, all in fp32. */
static bt_status measure_checkpoint(const bt_spec *spec, bt_estimate *out, bt_error *err)
{
    bt_model model;
    bt_graph *g;
    BT_TRY(err, bt_model_from_spec(&spec->model, &model, err));
    BT_TRY(err, bt_graph_create(BT_PRECISION_FP32, &g, err));
    bt_model_trace(&model, g, bt_token_shape(1, 1));
    bt_weights weights = bt_weights_start(BT_MESH_OF_ONE, BT_PRECISION_FP32, &spec->optimizer);
    bt_status status = bt_weights_add(&weights, g, err);
    bt_weights_lay_out(&weights);
    const int64_t *elements = weights.elements;
    out->checkpoint_bytes =
        sizeof(float) * (double)(elements[BT_SLOT_MASTER] + elements[BT_SLOT_EXP_AVG] +
                                 elements[BT_SLOT_EXP_AVG_SQ]);
    out->peak_disk_bytes = out->checkpoint_bytes * most_checkpoints(spec);
    bt_weights_release(&weights);
    bt_graph_destroy(g);
    return status;
}

bt_status bt_estimate_layout(bt_spec *spec, bool only_if_fits, bt_estimate *out, bt_error *err)
{
    out->mesh = bt_mesh_of(spec, (int)spec->resources.ranks, 0);
    size_t room = bt_machine_room(&out->machine, spec);
    if (bt_target_of(spec) == BT_TARGET_CUDA)
        room -= BT_MIN(room, bt_groups_device_bytes(&out->mesh));
    bt_status fitted = bt_auto_micro_batch(spec, out->mesh, true, room, err);
    if (fitted != BT_OK && fitted != BT_NO_MEMORY)
        return fitted;
    out->fits = fitted == BT_OK;

    /* The stages between the second and the last do no more than the second. */
    int stages = out->mesh.sizes[BT_AXIS_PIPELINE];
    for (int stage = 0; stage < stages && (out->fits || !only_if_fits); stage++)
        if (stage < 2 || stage == stages - 1)
            BT_TRY(err, add_stage(spec, stage, out, err));
    return BT_OK;
}

bt_status bt_estimate_job(bt_spec *spec, bt_estimate *out, bt_error *err)
{
    *out = (bt_estimate){0};
    BT_TRY(err, bt_machine_choose(spec, &out->machine, err));
    BT_TRY(err, (bt_spec_classifies(&spec->model) ? settle_table : settle_vocab)(spec, err));
    if (spec->layout == BT_SPEC_LAYOUT_AUTO) {
        bt_choice choice = bt_choose_layout(spec, &out->machine);
        if (choice.found)
            spec->parallel = choice.parallel;
        else if (!bt_spec_layout_works(spec, spec->parallel, spec->resources.ranks, err))
            return bt_error_prefix(err, "%s", choice.reason);
        snprintf(out->reason, sizeof out->reason, "%s", choice.reason);
    }
    BT_TRY(err, bt_estimate_layout(spec, false, out, err));
    out->parameters = bt_parameter_count(&spec->model);
    return measure_checkpoint(spec, out, err);
}
