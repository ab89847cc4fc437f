/* bt checkpoint: a run's checkpoints, their checksums, and keeping one for good. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/units.h"
#include "io/checkpoint/history.h"
#include "worker/commands.h"
#include "worker/json_memory.h"

typedef struct {
    const char *action, *run;
    int64_t step; /* or -1 for all, which to `pin` means the newest */
    bool json, has_damage;
    bt_step_list steps;
    json_t *rows;
} command;

static json_int_t bytes_of(const bt_checkpoint *checkpoint)
{
    json_int_t bytes = 0;
    const char *name;
    json_t *file;
    json_object_foreach(json_object_get(checkpoint->manifest, "files"), name, file)
        bytes += json_integer_value(json_object_get(file, "bytes"));
    return bytes;
}

static void examine(command *c, int64_t step, bool verifies)
{
    bt_path path = bt_checkpoint_path(c->run, step);
    bt_checkpoint checkpoint = {0};
    bt_error damage = {0};
    bool whole = bt_checkpoint_open(path.text, verifies, &checkpoint, &damage) == BT_OK;
    json_int_t bytes = bytes_of(&checkpoint);
    const char *fault = checkpoint.is_damaged ? "  damaged" : "  unreadable";
    bt_checkpoint_close(&checkpoint);
    bool pinned = bt_file_exists(bt_checkpoint_pin_path(c->run, step).text);
    c->has_damage |= verifies && !whole;
    if (!whole)
        bt_log(BT_LOG_WARNING, "%s", damage.message);
    if (c->json)
        json_array_append_new(c->rows, json_pack("{sI ss sI sb ss?}", "step", (json_int_t)step,
                                                 "path", path.text, "bytes", bytes, "pinned",
                                                 pinned, "damage", whole ? NULL : damage.message));
    else
        printf("step %-10" PRId64 " %10s%s%s\n", step, bt_bytes_text((double)bytes).text,
               !whole     ? fault
               : verifies ? "  whole"
                          : "",
               pinned ? "  pinned" : "");
}

static bt_status select_steps(command *c, bool pins, bt_error *err)
{
    if (!bt_file_exists(bt_path_format("%s/spec.yaml", c->run).text))
        return BT_FAIL(err, BT_BAD_INPUT, "%s is not a run folder, which holds a spec.yaml",
                       c->run);
    BT_TRY(err, bt_history_list(c->run, &c->steps, err));
    if (pins && c->step < 0 && c->steps.count)
        c->step = c->steps.items[0];
    if ((pins || c->step >= 0) && !bt_folder_exists(bt_checkpoint_path(c->run, c->step).text))
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s has no such checkpoint; `bt checkpoint list` shows them", c->run);
    return BT_OK;
}

static bt_status act(command *c, bt_error *err)
{
    bool pins = !strcmp(c->action, "pin"), verifies = !strcmp(c->action, "verify");
    if (!pins && !verifies && strcmp(c->action, "list") != 0)
        return BT_FAIL(err, BT_BAD_INPUT, "expected list, verify or pin, not '%s'", c->action);
    BT_TRY(err, select_steps(c, pins, err));
    bt_path pin = bt_checkpoint_pin_path(c->run, c->step);
    if (pins && !bt_file_claim(pin.text) && errno != EEXIST)
        return BT_FAIL(err, BT_FAILED, "cannot write %s: %m", pin.text);
    for (size_t i = c->steps.count; i-- > 0;)
        if (c->step < 0 || c->step == c->steps.items[i])
            examine(c, c->steps.items[i], verifies);
    return c->json ? bt_print_json(json_incref(c->rows), err) : BT_OK;
}

int bt_checkpoint_command(char **arguments)
{
    bt_json_exit_without_memory();
    command c = {.step = -1, .rows = json_array()};
    const bt_flag flags[] = {
        {"ACTION", NULL, "list; verify every checksum; or pin one, to keep it for good",
         .text = &c.action},
        {"RUN", NULL, "a run folder", .text = &c.run},
        {"--step", "STEP", "that checkpoint alone; pin otherwise takes the newest",
         .count = &c.step},
        {"--json", NULL, "prints one JSON value and nothing else", .present = &c.json},
        {0},
    };
    const bt_usage_text usage = {"bt checkpoint", "Lists, verifies or pins a run's checkpoints.",
                                 "bt checkpoint pin runs/job --step 500", flags};
    bt_error err = {0};
    bool helped;
    bt_status status = bt_flags_parse(&usage, arguments, &helped, &err);
    if (status == BT_OK && !helped)
        status = act(&c, &err);
    free(c.steps.items);
    json_decref(c.rows);
    if (status != BT_OK)
        return bt_error_report(&err);
    return c.has_damage ? BT_EXIT_FAILED : BT_EXIT_DONE;
}
