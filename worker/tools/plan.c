#include "worker/tools/plan.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/units.h"
#include "planner/choice.h"
#include "planner/emulator.h"
#include "spec/budget.h"
#include "state/hardware.h"
#include "state/model.h"
#include "worker/commands.h"

typedef struct {
    const char *spec_path;
    bt_words overrides;
    bool json, check, emulates;
    bt_emulation emulation;
    bt_spec *spec;
    bt_estimate estimate;
    bt_estimate of_1f1b; /* for the text of a ZB-V job */
    char advice[320];    /* for a job that does not fit */
} command;

/* The data axis is reported as the replicas, which have its traffic. */
static const bt_axis communicating_axes[] = {
    BT_AXIS_REPLICAS, BT_AXIS_TENSOR,          BT_AXIS_CONTEXT, BT_AXIS_PIPELINE, BT_AXIS_EMBEDDING,
    BT_AXIS_EXPERT,   BT_AXIS_EXPERT_REPLICAS, BT_AXIS_SHARD,   BT_AXIS_REPLICATE};

static bt_status parse(command *c, char **arguments, bool *helped, bt_error *err)
{
    const bt_flag flags[] = {
        {"SPEC", NULL, "the job spec", .text = &c->spec_path},
        {"--set", "KEY=VALUE", "overrides a key of the spec", .words = &c->overrides},
        {"--check", NULL, "also compiles every rank, and proves that none can deadlock",
         .present = &c->check},
        {"--emulate", NULL,
         "also times one real rank on this machine's GPU, with modelled communication",
         .present = &c->emulates},
        {"--json", NULL, "prints the plan as JSON", .present = &c->json},
        {0},
    };
    const bt_usage_text usage = {
        "bt plan", "Says what a job will need, with no GPU, data or weights at hand.",
        "bt plan job.yaml --set resources.ranks=64 --set parallel.zero=3", flags};
    return bt_flags_parse(&usage, arguments, helped, err);
}

/* The estimate is of a step of the largest batch. It is 0 for epochs, which depend on the data. */
static double run_seconds(const command *c)
{
    const bt_spec_train *train = &c->spec->train;
    return train->epochs
               ? 0
               : c->estimate.step_seconds * bt_samples_after(train, 0) / (double)train->batch;
}

static double gpu_hours(const command *c)
{
    return run_seconds(c) * (double)c->spec->resources.ranks / 3600;
}

static double tokens_per_second(const command *c, double step_seconds)
{
    return (double)(c->spec->train.batch * bt_tokens_per_sample(c->spec)) / step_seconds;
}

/* As a run reports it, so activation checkpointing does not count as work. */
static double mfu(const command *c, double step_seconds)
{
    const bt_spec *spec = c->spec;
    if (c->estimate.machine.peak_is_unknown)
        return NAN;
    return tokens_per_second(c, step_seconds) *
           bt_flops_per_token(&spec->model, spec->data.sequence) /
           ((double)spec->resources.ranks * c->estimate.machine.flops);
}

static json_t *estimates_json(const command *c)
{
    if (c->estimate.machine.flops == 0)
        return NULL;
    return json_pack("{s:f, s:o?, s:f, s:o?, s:f}", "step_seconds", c->estimate.step_seconds,
                     "gpu_hours", c->spec->train.epochs ? NULL : json_real(gpu_hours(c)),
                     "tokens_per_s", tokens_per_second(c, c->estimate.step_seconds), "mfu",
                     json_real(mfu(c, c->estimate.step_seconds)), "exposed_communication_seconds",
                     c->estimate.exposed_seconds);
}

static json_t *emulation_json(const command *c)
{
    const bt_emulation *e = &c->emulation;
    return json_pack("{s:s, s:i, s:f, s:f, s:f, s:f, s:f, s:o?}", "device", e->device, "rank",
                     e->rank, "step_seconds", e->step_seconds, "compute_seconds",
                     e->compute_seconds, "bubble_seconds", e->bubble_seconds, "scaling_efficiency",
                     e->compute_seconds / e->step_seconds, "tokens_per_s",
                     tokens_per_second(c, e->step_seconds), "mfu",
                     json_real(mfu(c, e->step_seconds)));
}

static void print_emulation(const command *c)
{
    const bt_emulation *e = &c->emulation;
    printf(
        "Emulated, with rank %d on %s and modelled communication: %.3g s a step, and %s tokens/s",
        e->rank, e->device, e->step_seconds,
        bt_count_text(tokens_per_second(c, e->step_seconds)).text);
    if (isfinite(mfu(c, e->step_seconds)))
        printf(", at an MFU of %.0f%%", 100 * mfu(c, e->step_seconds));
    printf(".\nWith free communication and no bubble it takes %.3g s: an emulated scaling "
           "efficiency of %.1f%%.\n",
           e->compute_seconds, 100 * e->compute_seconds / e->step_seconds);
}

static json_t *plan_json(const command *c)
{
    const bt_estimate *f = &c->estimate;
    const int *sizes = f->mesh.sizes;
    json_t *sent = json_object();
    for (size_t i = 0; i < BT_COUNT(communicating_axes); i++)
        json_object_set_new(sent, bt_axis_name(communicating_axes[i]),
                            json_integer((json_int_t)f->sent[communicating_axes[i]]));
    json_t *layout = json_pack(
        "{s:i, s:i, s:i, s:i, s:i, s:i, s:i, s:o?}", "data", sizes[BT_AXIS_DATA], "tensor",
        sizes[BT_AXIS_TENSOR], "context", sizes[BT_AXIS_CONTEXT], "pipeline",
        sizes[BT_AXIS_PIPELINE], "interleave", f->mesh.interleave, "expert", f->mesh.expert, "zero",
        f->mesh.zero, "shard", f->mesh.shard ? json_integer(f->mesh.shard) : NULL);
    json_t *memory =
        json_pack("{s:I, s:I, s:I, s:I}", "weights", (json_int_t)f->memory.weights, "gradients",
                  (json_int_t)f->memory.gradients, "optimizer", (json_int_t)f->memory.optimizer,
                  "activations", (json_int_t)f->memory.activations);
    return json_pack(
        "{s:I, s:s, s:s, s:o, s:s?, s:I, s:s, s:b, s:s?, s:I, s:I, s:o, s:I, s:o, s:f, s:I, s:I, "
        "s:I, s:o?}",
        "parameters", (json_int_t)f->parameters, "device", f->machine.name, "precision",
        bt_precision_name(bt_precision_of(c->spec)), "layout", layout, "reason",
        f->reason[0] ? f->reason : NULL, "micro_batch", (json_int_t)c->spec->train.micro_batch,
        "recompute", bt_recompute_name(c->spec), "fits", f->fits, "advice",
        f->fits ? NULL : c->advice, "memory_bytes", (json_int_t)f->memory_bytes, "context_bytes",
        (json_int_t)bt_context_bytes(c->spec), "memory", memory, "offloaded_bytes",
        (json_int_t)f->offloaded_bytes, "bytes_sent", sent, "pipeline_bubble", f->bubble,
        "checkpoint_bytes", (json_int_t)f->checkpoint_bytes, "peak_disk_bytes",
        (json_int_t)f->peak_disk_bytes, "peak_activation_bytes",
        (json_int_t)f->peak_activation_bytes, "estimates", estimates_json(c));
}

static void print_bytes(FILE *out, const char *label, double bytes)
{
    fprintf(out, "  %-24s%s\n", label, bt_bytes_text(bytes).text);
}

static void print_plan(const command *c, FILE *out)
{
    const bt_estimate *f = &c->estimate;
    fprintf(out, "%s with %s parameters, in %s on %" PRId64 " x %s\n", c->spec->model.arch,
            bt_count_text((double)f->parameters).text, bt_precision_name(bt_precision_of(c->spec)),
            c->spec->resources.ranks, f->machine.name);
    fprintf(out, "%s; micro-batch %" PRId64 ", recompute %s\n\n", bt_mesh_text(&f->mesh).text,
            c->spec->train.micro_batch, bt_recompute_name(c->spec));
    if (f->reason[0])
        fprintf(out, "Why: %s.\n", f->reason);
    fprintf(out, "The fullest rank needs %s of %s: %s.\n",
            bt_bytes_text((double)f->memory_bytes).text,
            bt_bytes_text((double)bt_machine_room(&f->machine, c->spec)).text,
            f->fits ? "it fits" : c->advice);
    print_bytes(out, "weights", (double)f->memory.weights);
    print_bytes(out, "gradients", (double)f->memory.gradients);
    print_bytes(out, "optimizer state", (double)f->memory.optimizer);
    print_bytes(out, "activations", (double)f->memory.activations);
    if (f->offloaded_bytes > 0)
        fprintf(out, "It keeps %s of offloaded state in the host's memory.\n",
                bt_bytes_text((double)f->offloaded_bytes).text);
    if (c->spec->resources.ranks > 1)
        fputs("A rank sends in each step, by axis:\n", out);
    for (size_t i = 0; i < BT_COUNT(communicating_axes); i++)
        if (f->sent[communicating_axes[i]] > 0)
            print_bytes(out, bt_axis_name(communicating_axes[i]), f->sent[communicating_axes[i]]);
    if (f->bubble > 0)
        fprintf(out, "The pipeline bubble is %.1f%% of a step.\n", 100 * f->bubble);
    fprintf(out, "A checkpoint takes %s, and the run at most %s of disk.\n",
            bt_bytes_text(f->checkpoint_bytes).text, bt_bytes_text(f->peak_disk_bytes).text);
    if (f->machine.flops > 0 && c->spec->train.epochs)
        fprintf(out, "Estimated, not measured: %.3g s a step; the data decides how many.\n",
                f->step_seconds);
    else if (f->machine.flops > 0)
        fprintf(out, "Estimated, not measured: %.3g s a step, %s in all, %.3g GPU-hours.\n",
                f->step_seconds, bt_seconds_text(run_seconds(c)).text, gpu_hours(c));
    if (f->machine.flops > 0 && !isnan(mfu(c, c->estimate.step_seconds)))
        fprintf(out, "That is %s tokens/s, at an MFU of %.0f%%.\n",
                bt_count_text(tokens_per_second(c, c->estimate.step_seconds)).text,
                100 * mfu(c, c->estimate.step_seconds));
    if (f->machine.flops > 0 && f->exposed_seconds > 0)
        fprintf(out, "Communication is exposed for %.3g s of the step.\n", f->exposed_seconds);
    if (c->of_1f1b.fits)
        fprintf(out, "parallel.schedule: 1f1b is %s: %.3g s a step.\n",
                c->of_1f1b.step_seconds < f->step_seconds ? "faster" : "no faster",
                c->of_1f1b.step_seconds);
    if (c->check)
        fputs("Every rank's collectives match, and none can wait for ever: no deadlock.\n", out);
}

static bt_status advise(command *c, bt_error *err)
{
    bt_spec free_to_choose = *c->spec;
    free_to_choose.train.micro_batch = BT_SPEC_AUTO;
    free_to_choose.train.recompute = BT_SPEC_RECOMPUTE_AUTO;
    bt_choice choice;
    BT_TRY(err, bt_choose_layout(&free_to_choose, &c->estimate.machine, &choice, err));
    const bt_spec_parallel *p = &choice.spec.parallel;
    if (choice.estimate.fits)
        snprintf(c->advice, sizeof c->advice,
                 "it does not fit, but would with parallel: {zero: %" PRId64 ", tensor: %" PRId64
                 ", context: %" PRId64 ", pipeline: %" PRId64 ", expert: %" PRId64
                 "%s} and micro_batch and recompute on auto",
                 p->zero, p->tensor, p->context, p->pipeline, p->expert,
                 c->spec->parallel.shard ? ", shard: all" : "");
    else
        snprintf(c->advice, sizeof c->advice,
                 "it does not fit, so use more ranks, a shorter data.sequence or a smaller model%s",
                 bt_target_of(c->spec) == BT_TARGET_CUDA && !c->spec->optimizer.offload
                     ? ", or try optimizer.offload"
                     : "");
    return BT_OK;
}

/* ZB-V is the slower schedule for many jobs, which nothing in the spec shows. */
static bt_status compare_with_1f1b(command *c, bt_error *err)
{
    bt_spec plain = *c->spec;
    plain.parallel.schedule = BT_SPEC_1F1B;
    c->of_1f1b.machine = c->estimate.machine;
    return bt_estimate_layout(&plain, &c->of_1f1b, err);
}

static bt_status estimate(command *c, bt_error *err)
{
    BT_TRY(err, bt_estimate_job(c->spec, &c->estimate, err));
    if (!c->estimate.fits)
        return advise(c, err);
    const bool prints_seconds = !c->json && c->estimate.machine.flops > 0;
    return prints_seconds && c->estimate.mesh.zero_bubble ? compare_with_1f1b(c, err) : BT_OK;
}

bt_status bt_plan_describe(bt_spec *spec, json_t *result, bt_error *err)
{
    command c = {.spec = spec};
    BT_TRY(err, estimate(&c, err));
    char *text = NULL;
    size_t size;
    FILE *out = open_memstream(&text, &size);
    if (out)
        print_plan(&c, out);
    bool made = out && fclose(out) == 0 &&
                json_object_set_new(result, "text", json_string(text)) == 0 &&
                json_object_set_new(result, "plan", plan_json(&c)) == 0;
    free(text);
    return made ? BT_OK : BT_OUT_OF_MEMORY(err);
}

static bt_status plan(command *c, char **arguments, bt_error *err)
{
    bool helped;
    BT_TRY(err, parse(c, arguments, &helped, err));
    if (helped)
        return BT_OK;
    BT_TRY(err, bt_spec_load_without_data(c->spec_path, c->overrides.items, c->overrides.count,
                                          &c->spec, err));
    BT_TRY(err, estimate(c, err));
    if (c->check)
        BT_TRY(err, bt_check_layout(c->spec, &c->estimate.machine, c->estimate.mesh, err));
    if (c->emulates && !c->estimate.fits)
        return BT_FAIL(err, BT_BAD_INPUT, "there is nothing to emulate: %s", c->advice);
    if (c->emulates)
        BT_TRY(err, bt_emulate(c->spec, &c->estimate, &c->emulation, err));
    if (c->json) {
        json_t *result = plan_json(c);
        if (c->emulates)
            json_object_set_new(result, "emulated", emulation_json(c));
        return bt_print_json(result, err);
    }
    print_plan(c, stdout);
    if (c->emulates)
        print_emulation(c);
    return BT_OK;
}

int bt_plan_command(char **arguments)
{
    command c = {0};
    bt_error err = {0};
    bt_status status = plan(&c, arguments, &err);
    bt_spec_destroy(c.spec);
    free(c.overrides.items);
    return status == BT_OK ? BT_EXIT_DONE : bt_error_report(&err);
}
