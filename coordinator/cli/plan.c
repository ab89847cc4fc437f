#include "coordinator/cli/plan.h"

#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "base/units.h"

/* A CPU plan counts the memory that is free on this machine now. The job may instead get a Slurm
 * node, or this machine once other jobs have ended. */
static bool may_find_more_memory(const bt_submission *submission, double rank_bytes)
{
    double installed = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
    return bt_launcher_named(submission->message.launcher)->leaves_machine ||
           rank_bytes * (double)submission->spec->resources.ranks < installed;
}

bt_status bt_plan_check(const bt_submission *submission, bt_error *err)
{
    const char *device, *advice;
    double bytes;
    if (!json_is_false(json_object_get(submission->plan, "fits")) ||
        json_unpack(submission->plan, "{ss ss sF}", "device", &device, "advice", &advice,
                    "memory_bytes", &bytes) != 0)
        return BT_OK;
    bool is_cpu = strncmp(device, "CPU", strlen("CPU")) == 0;
    bool is_assumed =
        !is_cpu && !submission->spec->resources.gpu_type && !submission->gpus.list.count;
    bt_status status =
        BT_FAIL(err, BT_BAD_INPUT, "%s needs %s on a rank, too much for the %s: %s%s",
                submission->spec->name, bt_bytes_text(bytes).text, device, advice,
                is_assumed ? "; if the nodes have another GPU, set resources.gpu_type" : "");
    if (!is_cpu || !may_find_more_memory(submission, bytes))
        return status;
    bt_log(BT_LOG_WARNING, "%s; queuing it, as it may have more memory when it runs", err->message);
    return BT_OK;
}

void bt_plan_print(const bt_submission *submission)
{
    const char *text = json_string_value(submission->plan_text);
    for (size_t length; text && *(text += strspn(text, "\n")); text += length) {
        length = strcspn(text, "\n");
        printf("# %s\n", bt_printable(bt_path_format("%.*s", (int)length, text).text).text);
    }
    if (text)
        puts("#");
}
