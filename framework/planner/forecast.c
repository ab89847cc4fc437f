#include "planner/forecast.h"

#include <math.h>
#include <stdlib.h>

#include "data/tokenizer.h"
#include "train/fit.h"
#include "train/hardware.h"

/* Masters and Adam's two moments. */
enum { STORED_BYTES_PER_PARAMETER = 12 };

static bt_status settle_vocab(bt_spec *spec, bt_error *err)
{
    if (spec->model.vocab != BT_SPEC_AUTO)
        return BT_OK;
    bt_tokenizer *tokenizer;
    const bt_spec_paths *texts = &spec->data.train;
    BT_TRY(err,
           bt_tokenizer_open(spec->data.tokenizer ? spec->data.tokenizer : "bytes",
                             (const char *const *)texts->items, texts->count, &tokenizer, err));
    spec->model.vocab = bt_tokenizer_vocab(tokenizer);
    bt_tokenizer_destroy(tokenizer);
    return BT_OK;
}

static bt_status add_stage(const bt_spec *spec, int stage, bt_forecast *out, bt_error *err)
{
    bt_mesh mesh = out->mesh;
    mesh.rank = bt_mesh_rank_at(&mesh, BT_AXIS_PIPELINE, stage);
    int threads = bt_cpu_threads(spec, (int)(spec->resources.ranks / spec->resources.nodes));
    bt_rehearsal rank;
    bt_status status = bt_rehearse(spec, mesh, threads, &rank, err);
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

bt_status bt_forecast_job(bt_spec *spec, bt_forecast *out, bt_error *err)
{
    *out = (bt_forecast){.mesh = bt_mesh_of(spec, (int)spec->resources.ranks, 0)};
    BT_TRY(err, bt_machine_choose(spec, &out->machine, err));
    BT_TRY(err, settle_vocab(spec, err));
    bt_status fitted = bt_fit(spec, out->mesh, true, bt_machine_room(&out->machine, spec), err);
    if (fitted != BT_OK && fitted != BT_NO_MEMORY)
        return fitted;
    out->fits = fitted == BT_OK;

    /* The stages between the second and the last do no more than the second. */
    int stages = out->mesh.sizes[BT_AXIS_PIPELINE];
    for (int stage = 0; stage < stages; stage++)
        if (stage < 2 || stage == stages - 1)
            BT_TRY(err, add_stage(spec, stage, out, err));
    out->parameters = bt_parameter_count(&spec->model);
    out->checkpoint_bytes = (double)out->parameters * STORED_BYTES_PER_PARAMETER;
    out->peak_disk_bytes = out->checkpoint_bytes * most_checkpoints(spec);
    return BT_OK;
}

static bool fits_with(bt_spec spec, const bt_machine *machine, bt_spec_parallel parallel)
{
    bt_error ignored;
    spec.parallel = parallel;
    spec.train.micro_batch = 1;
    spec.train.recompute = BT_SPEC_RECOMPUTE_BLOCK;
    return bt_spec_check_layout(&spec, spec.resources.ranks, &ignored) == BT_OK &&
           bt_fit(&spec, bt_mesh_of(&spec, (int)spec.resources.ranks, 0), true,
                  bt_machine_room(machine, &spec), &ignored) == BT_OK;
}

/* ZeRO 1 sends no more than plain data parallelism does. Tensor ranks stay within a node. */
bool bt_find_fitting_layout(const bt_spec *spec, const bt_machine *machine, bt_spec_parallel *out)
{
    static const int zero_stages[] = {1, 3};
    int64_t ranks = spec->resources.ranks, per_node = ranks / spec->resources.nodes;
    for (int64_t replica = 1; replica <= ranks; replica++) {
        int64_t tensor = BT_MIN(replica, BT_MIN(per_node, spec->model.kv_heads));
        while (replica % tensor != 0)
            tensor--;
        for (size_t i = 0; ranks % replica == 0 && i < BT_COUNT(zero_stages); i++) {
            *out = (bt_spec_parallel){.zero = replica < ranks ? zero_stages[i] : 0,
                                      .tensor = tensor,
                                      .pipeline = replica / tensor,
                                      .interleave = 1,
                                      .context = 1,
                                      .expert = 1};
            if (fits_with(*spec, machine, *out))
                return true;
        }
    }
    return false;
}
