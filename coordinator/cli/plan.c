#include "coordinator/cli/plan.h"

#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "base/units.h"

enum { PLAN_BYTES_MAX = 16 << 10 };

static bt_status run_planner(const bt_draft *draft, const char *flag, char output[PLAN_BYTES_MAX],
                             bt_error *err)
{
    bt_strings command = {0};
    bt_strings_append(&command, BT_WORDS(bt_installed_path("bin/bt-worker").text, "plan"));
    BT_EACH(word, draft->source.list)
        bt_strings_add(&command, "%s", *word);
    bt_strings_append(&command, BT_WORDS(flag));
    bt_status status = command.incomplete || draft->source.incomplete
                           ? BT_OUT_OF_MEMORY(err)
                           : bt_process_read((const char *const *)command.list.items, NULL, output,
                                             PLAN_BYTES_MAX, err);
    bt_strings_clear(&command);
    return status;
}

bt_status bt_plan_make(bt_draft *draft, bt_error *err)
{
    char output[PLAN_BYTES_MAX];
    bt_status status = run_planner(draft, "--json", output, err);
    if (status == BT_OK)
        draft->plan = json_loads(output, 0, NULL);
    if (status != BT_BAD_INPUT || !strstr(err->message, "resources.gpu_type"))
        return status;
    bt_log(BT_LOG_WARNING, "the planner does not know the GPU '%s', so the job may not fit",
           draft->spec->resources.gpu_type);
    return BT_OK;
}

/* A plan for a CPU counts the memory that is free here and now. The job may get a node instead, or
 * this machine once other jobs have left it. */
static bool may_find_more_memory(const bt_draft *draft, double rank_bytes)
{
    double installed = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
    return bt_launcher_named(draft->message.launcher)->leaves_machine ||
           rank_bytes * (double)draft->spec->resources.ranks < installed;
}

bt_status bt_plan_check(const bt_draft *draft, bt_error *err)
{
    const char *device, *advice;
    double bytes;
    if (!json_is_false(json_object_get(draft->plan, "fits")) ||
        json_unpack(draft->plan, "{ss ss sF}", "device", &device, "advice", &advice, "memory_bytes",
                    &bytes) != 0)
        return BT_OK;
    bool is_cpu = strncmp(device, "CPU", strlen("CPU")) == 0;
    bool is_assumed = !is_cpu && !draft->spec->resources.gpu_type && !draft->gpus.list.count;
    bt_status status =
        BT_FAIL(err, BT_BAD_INPUT, "%s needs %s on a rank, too much for the %s: %s%s",
                draft->spec->name, bt_bytes_text(bytes).text, device, advice,
                is_assumed ? "; if the nodes have another GPU, set resources.gpu_type" : "");
    if (!is_cpu || !may_find_more_memory(draft, bytes))
        return status;
    bt_log(BT_LOG_WARNING, "%s; queuing it, as it may have more memory when it runs", err->message);
    return BT_OK;
}

bt_status bt_plan_print(const bt_draft *draft, bt_error *err)
{
    char output[PLAN_BYTES_MAX];
    if (!draft->plan)
        return BT_OK;
    BT_TRY(err, run_planner(draft, NULL, output, err));
    for (char *rest, *line = strtok_r(output, "\n", &rest); line;
         line = strtok_r(NULL, "\n", &rest))
        printf("# %s\n", line);
    puts("#");
    return BT_OK;
}
