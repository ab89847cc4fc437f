#include "train/plan.h"

#include <inttypes.h>

#include "base/units.h"
#include "compiler/compile.h"
#include "graph/autodiff.h"
#include "train/hardware.h"
#include "train/update.h"

/* Past these sizes, a larger micro-batch takes more memory and is no faster. */
enum { GPU_MICRO_BATCH_TOKENS = 32768, CPU_MICRO_BATCH_TOKENS = 2048 };

static const bt_recompute recompute_policies[] = {
    [BT_SPEC_RECOMPUTE_NONE] = BT_RECOMPUTE_NONE,
    [BT_SPEC_RECOMPUTE_CHEAP] = BT_RECOMPUTE_CHEAP,
    [BT_SPEC_RECOMPUTE_BLOCK] = BT_RECOMPUTE_BLOCK,
};

int64_t bt_rows_per_rank(const bt_spec *spec, int ranks)
{
    return bt_ceil_div(spec->train.batch, ranks);
}

static void trace_micro_batch(bt_graph *g, const bt_spec *spec, const bt_model *model, bool learn)
{
    bt_shape tokens = bt_token_shape(spec->train.micro_batch, spec->data.sequence);
    bt_value targets = bt_input(g, "targets", BT_I32, tokens);
    bt_value loss_scale = bt_input(g, "loss_scale", BT_F32, BT_SCALAR);
    bt_value total = bt_input(g, "loss", BT_F32, BT_SCALAR);
    if (learn)
        g->sample_keys = bt_input(g, "sample_keys", BT_U64, BT_DIMS(tokens.dims[0]));

    bt_prediction prediction = bt_model_trace(model, g, tokens);
    bt_value loss = bt_head_loss(g, prediction.hidden, prediction.head, targets, loss_scale);
    bt_overwrite(g, total, bt_add(g, total, loss));
    if (learn)
        bt_differentiate(g, loss, BT_NONE);
}

static bt_status compile_program(bt_plan *plan, const bt_spec *spec, int ranks,
                                 bt_program_kind kind, bt_error *err)
{
    static const char *const names[] = {"evaluate", "learn", "update"};
    bt_model model;
    bt_graph *g;
    BT_TRY(err, bt_model_from_spec(&spec->model, &model, err));
    BT_TRY(err, bt_graph_create(bt_precision_of(spec), &g, err));
    if (kind == BT_PROGRAM_UPDATE)
        bt_update_trace(g, &plan->weights, &spec->optimizer);
    else
        trace_micro_batch(g, spec, &model, kind == BT_PROGRAM_LEARN);

    bt_compile_options options = {
        .name = names[kind],
        .target = spec->train.device == BT_SPEC_DEVICE_CUDA ? BT_TARGET_CUDA : BT_TARGET_CPU,
        .ranks = ranks,
        .recompute = recompute_policies[spec->train.recompute],
        .fuse = spec->train.compile,
    };
    BT_TRY(err, bt_compile(g, &options, &plan->programs[kind], err));
    plan->arena_bytes = BT_MAX(plan->arena_bytes, plan->programs[kind]->arena_bytes);
    return BT_OK;
}

static bt_status compile_plan(bt_plan *plan, const bt_spec *spec, bt_plan_request request,
                              bt_error *err)
{
    bt_plan_release(plan);
    BT_TRY(err, compile_program(plan, spec, request.ranks, BT_PROGRAM_EVALUATE, err));
    const bt_graph *forward = plan->programs[BT_PROGRAM_EVALUATE]->graph;
    BT_TRY(err, bt_weights_lay_out(&plan->weights, forward, request.training, err));
    for (int kind = BT_PROGRAM_LEARN; request.training && kind < BT_PROGRAM_COUNT; kind++)
        BT_TRY(err, compile_program(plan, spec, request.ranks, kind, err));
    return BT_OK;
}

/* The size that cuts `rows` into equal micro-batches of at most `limit`, with the least padding. */
static int64_t even_micro_batch(int64_t rows, int64_t limit)
{
    return bt_ceil_div(rows, bt_ceil_div(rows, BT_MAX(limit, 1)));
}

/* Makes the settings that were left to us lighter, if any still can be. A smaller micro-batch
 * costs less time than recomputing does, so that goes first. */
static bool lighten(bt_spec_train *train, const bt_spec_train *asked, int64_t rows, int64_t largest)
{
    if (asked->micro_batch == BT_SPEC_AUTO && train->micro_batch > 1) {
        train->micro_batch = even_micro_batch(rows, train->micro_batch / 2);
        return true;
    }
    if (asked->recompute != BT_SPEC_RECOMPUTE_AUTO || train->recompute == BT_SPEC_RECOMPUTE_BLOCK)
        return false;
    train->recompute++;
    train->micro_batch = largest;
    return true;
}

static bt_status refuse(const bt_plan *plan, const bt_spec_train *train, size_t room, bt_error *err)
{
    size_t state = bt_weights_bytes(&plan->weights);
    const char *remedy = "shorten data.sequence, or choose a smaller model";
    if (state > room)
        remedy = "choose a smaller model, or a device with more memory";
    else if (train->micro_batch > 1)
        remedy = "lower train.micro_batch, or set it to auto";
    else if (train->recompute != BT_SPEC_RECOMPUTE_BLOCK)
        remedy = "set train.recompute to block or auto";
    return BT_FAIL(err, BT_NO_MEMORY,
                   "the job needs %s of memory on each rank and %s is free (%s for the state of %s "
                   "parameters, %s for a micro-batch of %" PRId64 "): %s",
                   bt_bytes_text((double)(state + plan->arena_bytes)).text,
                   bt_bytes_text((double)room).text, bt_bytes_text((double)state).text,
                   bt_count_text((double)plan->weights.count).text,
                   bt_bytes_text((double)plan->arena_bytes).text, train->micro_batch, remedy);
}

bt_status bt_plan_create(bt_spec *spec, bt_plan_request request, bt_plan *plan, bt_error *err)
{
    bt_spec_train *train = &spec->train, asked = *train;
    int64_t rows = bt_rows_per_rank(spec, request.ranks);
    int64_t tokens =
        train->device == BT_SPEC_DEVICE_CUDA ? GPU_MICRO_BATCH_TOKENS : CPU_MICRO_BATCH_TOKENS;
    int64_t largest = asked.micro_batch == BT_SPEC_AUTO
                          ? even_micro_batch(rows, tokens / spec->data.sequence)
                          : BT_MIN(asked.micro_batch, rows);
    train->micro_batch = largest;
    if (asked.recompute == BT_SPEC_RECOMPUTE_AUTO)
        train->recompute = BT_SPEC_RECOMPUTE_NONE;

    size_t state;
    do {
        BT_TRY(err, compile_plan(plan, spec, request, err));
        state = bt_weights_bytes(&plan->weights);
        if (state + plan->arena_bytes <= request.room)
            return BT_OK;
    } while (state <= request.room && lighten(train, &asked, rows, largest));
    return refuse(plan, train, request.room, err);
}

void bt_plan_release(bt_plan *plan)
{
    for (int kind = 0; kind < BT_PROGRAM_COUNT; kind++)
        bt_program_destroy(plan->programs[kind]);
    bt_weights_release(&plan->weights);
    *plan = (bt_plan){0};
}
