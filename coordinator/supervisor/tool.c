#include "coordinator/supervisor/tool.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "coordinator/launchers/ranks.h"

/* A tool has no checkpoint to wait for, and USR1 ends it. */
static bt_order decide(void *context)
{
    const bt_supervision *s = context;
    bool stops = bt_requested_state_read(s->folder) != BT__STATE__RUNNING ||
                 bt_allocation_is_running_out(s->allocation) || bt_supervision_is_superseded(s);
    return stops ? BT_ORDER_STOP : BT_ORDER_RUN;
}

/* The tool's standard error is the job's log. */
static bt_path last_error(const bt_supervision *s)
{
    static const char label[] = "error: ";
    bt_path cause = {"the tool failed; see `bt logs`"};
    FILE *log = fopen(bt_job_log_path(s->folder).text, "re");
    for (bt_path line; log && fgets(line.text, sizeof line.text, log);)
        if (strncmp(line.text, label, strlen(label)) == 0)
            cause = bt_path_format("%.*s", (int)strcspn(line.text + strlen(label), "\n"),
                                   line.text + strlen(label));
    if (log)
        fclose(log);
    return cause;
}

bt_verdict bt_supervision_run_tool(bt_supervision *s)
{
    bt_error err = {0};
    if (bt_supervision_claim_attempt(s, &(bt_attempt){0}, &err) != BT_OK)
        return (bt_verdict){BT_EXIT_FAILED, .cause = bt_path_format("%s", err.message)};
    unsetenv(BT_JOB_FOLDER_VARIABLE); /* which marks the ranks of a training job */
    bt_supervision_publish(s);

    bt_strings command = {0};
    bt_strings_add(&command, "%s", bt_installed_path("bin/bt-worker").text);
    for (size_t i = 0; i < s->job_info->n_command; i++)
        bt_strings_add(&command, "%s", s->job_info->command[i]);
    bt_ranks_control control = {decide, s, .signal = s->signal};
    int exit_status = BT_EXIT_FAILED;
    bt_status status = bt_ranks_run(&command, &control, &exit_status, &err);
    bt_strings_clear(&command);
    s->signal = control.signal;
    if (status != BT_OK) /* the remedy after the semicolon is for training */
        return (bt_verdict){
            BT_EXIT_FAILED,
            .cause = bt_path_format("%.*s", (int)strcspn(err.message, ";"), err.message)};
    return (bt_verdict){exit_status, .cause = last_error(s)};
}
