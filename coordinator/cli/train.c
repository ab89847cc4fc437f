/* bt train: a run in the foreground. */
#include "base/launch.h"
#include "coordinator/cli/command.h"
#include "coordinator/cli/secrets.h"
#include "coordinator/launchers/ranks.h"
#include "spec/spec.h"

enum { OUTCOME_BYTES_MAX = 64 << 10 };

static void add_flags(bt_strings *command, const bt_invocation *call)
{
    BT_EACH(assignment, call->overrides) {
        bt_strings_add(command, "--set");
        bt_strings_add(command, "%s", *assignment);
    }
    if (call->stop_at) {
        bt_strings_add(command, "--stop-at");
        bt_strings_add(command, "%s", call->stop_at);
    }
    if (call->allow_change)
        bt_strings_add(command, "--allow-change");
    if (call->profile)
        bt_strings_add(command, "--profile");
    if (call->json)
        bt_strings_add(command, "--json");
}

/* mpirun ignores a failed write to its standard output, so the ranks' JSON is captured and printed
 * here. */
static bt_status run_ranks(const bt_strings *command, bt_invocation *call, bt_error *err)
{
    bt_ranks_control control = {.output = call->json ? BT_MAX(bt_capture_open(), 0) : 0};
    bt_status status = bt_ranks_run(command, &control, &call->exit_status, err);
    char outcome[OUTCOME_BYTES_MAX] = "";
    if (control.output)
        bt_capture_read(control.output, outcome, sizeof outcome);
    if (*outcome)
        puts(outcome);
    return status;
}

bt_status bt_command_train(bt_invocation *call, bt_error *err)
{
    bt_spec *spec;
    BT_TRY(err,
           bt_spec_load(call->operand, call->overrides.items, call->overrides.count, &spec, err));
    int64_t ranks = spec->resources.ranks;
    bt_secrets_save(spec);
    bt_spec_destroy(spec);

    bt_strings command = {0};
    bt_ranks_command(&command, ranks, call->operand);
    add_flags(&command, call);
    if (ranks > 1) {
        bt_launch_announce((int)ranks);
        bt_ranks_hold_signals();
    }
    bt_status status = ranks == 1 ? bt_process_exec(&command, err) : run_ranks(&command, call, err);
    bt_strings_clear(&command);
    return status;
}
