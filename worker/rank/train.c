#include <inttypes.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "planner/estimate.h"
#include "proto/reporter.h"
#include "spec/budget.h"
#include "train/run.h"
#include "worker/commands.h"
#include "worker/json_memory.h"
#include "worker/rank/attempt_log.h"
#include "worker/rank/measure.h"
#include "worker/rank/watchdog.h"

typedef struct {
    const char *spec_path;
    bt_words overrides;
    bool json, measures;
    bt_run_options options;
    bt_world world;
    bt_watchdog *watchdog;
    bt_reporter *reporter;
    bt_attempt_log attempt_log;
    bt_spec *spec;
    bt_run_result result;
} command;

static volatile sig_atomic_t stop_requested;

static void request_stop(int signal_number)
{
    (void)signal_number;
    stop_requested = 1;
}

/* Schedulers send any of these, some of them twice. A closed terminal must not end a run. */
static void catch_signals(void)
{
    static const int stops[] = {SIGTERM, SIGUSR1, SIGINT};
    struct sigaction action = {.sa_handler = request_stop, .sa_flags = SA_RESTART};
    sigset_t unblocked;
    sigemptyset(&unblocked);
    for (size_t i = 0; i < BT_COUNT(stops); i++) {
        sigaction(stops[i], &action, NULL);
        sigaddset(&unblocked, stops[i]);
    }
    sigprocmask(SIG_UNBLOCK, &unblocked, NULL);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN); /* so that a file size limit is an error with a message */
}

static bt_status report_beginning(void *listener, const bt_job *job, int attempt, bt_error *err)
{
    command *c = listener;
    return bt_attempt_log_begin(&c->attempt_log, job, attempt, err);
}

static void report_step(void *listener, const bt_metrics *metrics)
{
    command *c = listener;
    bt_attempt_log_step(&c->attempt_log, metrics);
    bt_step_report report = {
        .step = metrics->step,
        .steps = c->result.end,
        .tokens = metrics->tokens,
        .memory_bytes = metrics->memory_bytes,
        .loss = metrics->loss,
        .grad_norm = metrics->grad_norm,
        .lr = metrics->lr,
        .step_ms = metrics->step_ms,
        .tokens_per_s = metrics->tokens_per_s,
        .validated = metrics->validated,
        .validation_loss = metrics->validation_loss,
        .mfu = bt_attempt_log_mfu(&c->attempt_log, metrics),
        .straggling = c->attempt_log.straggling,
        .named = metrics->named,
    };
    bt_reporter_step(c->reporter, &report);
    bt_watchdog_note_step(c->watchdog);
}

static void report_checkpoint(void *listener, int64_t step)
{
    const command *c = listener;
    bt_tensorboard_sync(&c->attempt_log.board);
    bt_reporter_checkpoint(c->reporter, step);
}

/* For the GPU that this rank has, whatever the cluster calls it. */
static bt_status choose_layout(bt_spec *spec, bt_error *err)
{
    bt_spec planned = *spec;
    bt_estimate forecast;
    planned.resources.gpu_type = NULL;
    planned.train.batch = bt_largest_batch(&spec->train);
    BT_TRY(err, bt_estimate_job(&planned, &forecast, err));
    spec->parallel = planned.parallel;
    bt_log(BT_LOG_INFO, "chose %s: %s", bt_mesh_text(&forecast.mesh).text, forecast.reason);
    return BT_OK;
}

static bt_status parse(command *c, char **arguments, bool *helped, bt_error *err)
{
    const bt_flag flags[] = {
        {"SPEC", NULL, "the job spec", .text = &c->spec_path},
        {"--set", "KEY=VALUE", "overrides a key of the spec", .words = &c->overrides},
        {"--stop-at", "STEP", "saves that step and ends", .count = &c->options.stop_at},
        {"--allow-change", NULL, "resumes with another seed, data, optimizer or batch",
         .present = &c->options.allow_change},
        {"--profile", NULL, "times one step op by op", .present = &c->options.profile},
        {"--no-checkpoints", NULL, "saves nothing, for a benchmark",
         .present = &c->options.saves_nothing},
        {"--measure", NULL, "then measures the devices and links, into the run's hardware.yaml",
         .present = &c->measures},
        {"--json", NULL, "prints the outcome as JSON", .present = &c->json},
        {0},
    };
    const bt_usage_text usage = {"bt-worker train", "Trains as one rank of a job.",
                                 "mpirun -n 2 --bind-to none bt-worker train job.yaml", flags};
    return bt_flags_parse(&usage, arguments, helped, err);
}

static bt_status print_outcome(const command *c, bt_error *err)
{
    const bt_metrics *last = &c->result.last;
    json_t *outcome = json_pack("{s:s, s:s, s:I, s:b, s:o?, s:o?}", "name", c->spec->name, "output",
                                c->spec->output, "step", (json_int_t)c->result.step, "finished",
                                c->result.step >= c->spec->train.steps, "loss",
                                last->step > 0 ? json_real(last->loss) : NULL, "validation_loss",
                                last->validated ? json_real(last->validation_loss) : NULL);
    return bt_print_json(outcome, err);
}

static bt_status train(command *c, bt_error *err)
{
    BT_TRY(err, bt_world_check_size(&c->world, err));
    bt_status loaded =
        bt_spec_load(c->spec_path, c->overrides.items, c->overrides.count, &c->spec, err);
    BT_TRY(err, bt_world_agree(&c->world, loaded, err));
    BT_TRY(err, bt_run(c->spec, &c->world, &c->options, &c->result, err));
    if (c->measures && !c->result.interrupted)
        BT_TRY(err, bt_measure_hardware(c->spec, &c->world, err));
    if (c->result.interrupted && !c->options.saves_nothing)
        bt_log(BT_LOG_INFO, "stopped after step %" PRId64 ": the same spec goes on from there",
               c->result.step);
    return c->json && c->world.rank == 0 ? print_outcome(c, err) : BT_OK;
}

static int run_rank(command *c)
{
    bt_json_exit_without_memory();
    c->attempt_log.started_at = bt_clock_date();
    c->watchdog = bt_watchdog_start();
    catch_signals();
    bt_world_join(&c->world);
    if (c->world.rank > 0)
        bt_log_set_threshold(BT_LOG_ERROR);
    else
        c->reporter = bt_watchdog_open_reporter(c->watchdog);

    bt_error err = {0};
    bt_status status = train(c, &err);
    /* A failure that every rank knows is reported once. */
    if (status != BT_OK && (c->world.rank == 0 || !c->world.failure_is_shared)) {
        if (c->world.size > 1 && !c->world.failure_is_shared)
            bt_error_prefix(&err, "rank %d", c->world.rank);
        bt_error_report(&err);
    }
    bool stopped = status == BT_OK && c->result.interrupted;
    int exit_status = stopped ? BT_EXIT_STOPPED : bt_exit_status(status);
    const char *failure = status == BT_OK ? "" : err.message;
    bt_attempt_log_end(&c->attempt_log, c->result.step, exit_status, failure);
    bt_reporter_close(c->reporter);
    if (c->result.diverged)
        bt_watchdog_note_divergence(c->watchdog);
    if (c->result.culprit >= 0)
        bt_watchdog_note_culprit(c->watchdog, c->result.culprit);
    bt_watchdog_record_exit(c->watchdog, exit_status, failure,
                            status != BT_OK && c->world.size > 1 && !c->world.failure_is_shared);
    bt_spec_destroy(c->spec);
    bt_world_leave(&c->world, status != BT_OK, exit_status);
    bt_watchdog_stop(c->watchdog);
    return exit_status;
}

int bt_train_command(char **arguments)
{
    command c = {.options = {BT_NEVER, .stop_requested = &stop_requested,
                             .choose_layout = choose_layout, .on_begin = report_beginning,
                             .on_step = report_step, .on_checkpoint = report_checkpoint,
                             .listener = &c},
                 .result.culprit = -1};
    bt_error err = {0};
    bool helped;
    int exit_status = BT_EXIT_DONE;
    if (parse(&c, arguments, &helped, &err) != BT_OK)
        exit_status = bt_error_report(&err);
    else if (!helped)
        exit_status = run_rank(&c);
    free(c.overrides.items);
    return exit_status;
}
