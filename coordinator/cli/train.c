/* bt train: a run in the foreground. */
#include "base/launch.h"
#include "coordinator/cli/command.h"
#include "coordinator/cli/secrets.h"
#include "coordinator/ranks.h"
#include "spec/spec.h"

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
    bt_status status =
        ranks == 1 ? bt_process_become(&command, err)
                   : bt_ranks_run(&command, &(bt_ranks_control){0}, &call->exit_status, err);
    bt_strings_clear(&command);
    return status;
}
