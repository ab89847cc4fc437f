/* bt train: a run in the foreground. */
#include "coordinator/cli/command.h"
#include "coordinator/ranks.h"
#include "spec/spec.h"

static void add_flags(bt_words *command, const bt_invocation *call)
{
    BT_EACH(assignment, call->overrides) {
        bt_words_add(command, "--set");
        bt_words_add(command, "%s", *assignment);
    }
    if (call->flags[BT_FLAG_STOP_AT]) {
        bt_words_add(command, "--stop-at");
        bt_words_add(command, "%s", call->flags[BT_FLAG_STOP_AT]);
    }
    if (call->flags[BT_FLAG_ALLOW_CHANGE])
        bt_words_add(command, "--allow-change");
    if (call->flags[BT_FLAG_PROFILE])
        bt_words_add(command, "--profile");
    if (call->flags[BT_FLAG_JSON])
        bt_words_add(command, "--json");
}

bt_status bt_command_train(bt_invocation *call, bt_error *err)
{
    bt_spec *spec;
    BT_TRY(err,
           bt_spec_load(call->operand, call->overrides.items, call->overrides.count, &spec, err));
    int64_t ranks = spec->resources.ranks;
    bt_spec_destroy(spec);

    bt_words command = {0};
    bt_ranks_command(&command, ranks, call->operand);
    add_flags(&command, call);
    bt_status status = ranks == 1 ? bt_process_become(&command, err)
                                  : bt_ranks_run(&command, NULL, NULL, &call->exit_status, err);
    bt_words_clear(&command);
    return status;
}
