#include "train/checkpoint/history.h"

#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "spec/hub.h"
#include "train/checkpoint/manifest.h"
#include "train/run_folder.h"

static const char step_prefix[] = "step-";

bt_path bt_checkpoint_path(const char *run, int64_t step)
{
    return bt_path_format("%s/checkpoints/%s%08" PRId64, run, step_prefix, step);
}

bt_path bt_checkpoint_pin_path(const char *run, int64_t step)
{
    return bt_path_format("%s/pinned", bt_checkpoint_path(run, step).text);
}

/* The step of a checkpoint's name, or -1. */
static int64_t step_of(const char *name)
{
    if (strncmp(name, step_prefix, strlen(step_prefix)) != 0)
        return -1;
    const char *digits = name + strlen(step_prefix);
    size_t count = strspn(digits, "0123456789");
    return count >= 8 && count <= 18 && !digits[count] ? strtoll(digits, NULL, 10) : -1;
}

static int newer_first(const void *left, const void *right)
{
    int64_t a = *(const int64_t *)left, b = *(const int64_t *)right;
    return (a < b) - (a > b);
}

bt_status bt_history_list(const char *run, bt_step_list *steps, bt_error *err)
{
    bt_path path = bt_path_format("%s/checkpoints", run);
    DIR *folder = opendir(path.text);
    if (!folder)
        return errno == ENOENT ? BT_OK
                               : BT_FAIL(err, BT_BAD_INPUT, "cannot read %s: %m", path.text);
    bt_status status = BT_OK;
    for (const struct dirent *entry; status == BT_OK && (entry = readdir(folder));)
        if (step_of(entry->d_name) >= 0 && !BT_PUSH(*steps, step_of(entry->d_name)))
            status = BT_OUT_OF_MEMORY(err);
    closedir(folder);
    if (steps->count > 0)
        qsort(steps->items, steps->count, sizeof *steps->items, newer_first);
    return status;
}

static bt_status open_first_whole(const char *run, const bt_step_list *steps,
                                  bt_checkpoint *checkpoint, bt_error *err)
{
    for (size_t i = 0; i < steps->count; i++) {
        bt_status status = bt_checkpoint_open(bt_checkpoint_path(run, steps->items[i]).text, true,
                                              checkpoint, err);
        if (status != BT_BAD_INPUT || checkpoint->too_new)
            return status;
        bt_checkpoint_close(checkpoint);
        if (i + 1 == steps->count)
            return BT_FAIL(err, BT_BAD_INPUT,
                           "%s, and the run has no whole checkpoint: restore one, or train into "
                           "another output folder",
                           err->message);
        bt_log(BT_LOG_WARNING, "skipping the damaged checkpoint of step %" PRId64 ": %s",
               steps->items[i], err->message);
    }
    return BT_OK;
}

bt_status bt_history_open_newest(const char *run, bt_checkpoint *checkpoint, bt_error *err)
{
    *checkpoint = (bt_checkpoint){0};
    bt_step_list steps = {0};
    bt_status status = bt_history_list(run, &steps, err);
    if (status == BT_OK)
        status = open_first_whole(run, &steps, checkpoint, err);
    free(steps.items);
    return status;
}

bt_status bt_history_open_model(const char *name, bt_checkpoint *checkpoint, bt_error *err)
{
    bt_path resolved = bt_hub_resolve(name, name);
    const char *path = resolved.text;
    if (bt_hub_check(path, name, err) != BT_OK)
        return bt_error_prefix(err, "there is no checkpoint");
    if (bt_file_exists(bt_path_format("%s/config.json", path).text) &&
        !bt_file_exists(bt_path_format("%s/spec.yaml", path).text))
        return bt_checkpoint_open(path, false, checkpoint, err);
    if (bt_file_exists(bt_path_format("%s/" BT_MANIFEST_FILE, path).text)) {
        bt_status status = bt_checkpoint_open(path, true, checkpoint, err);
        if (status != BT_BAD_INPUT || checkpoint->too_new)
            return status;
        return BT_FAIL(err, status, "%s: restore it, or use another checkpoint", err->message);
    }
    BT_TRY(err, bt_history_open_newest(path, checkpoint, err));
    if (!checkpoint->manifest)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s has no checkpoint: give a run folder that has saved one, or a "
                       "checkpoint's own folder",
                       path);
    return BT_OK;
}

bt_status bt_history_set_aside_after(const char *run, int64_t step, int attempt, bt_error *err)
{
    bt_step_list steps = {0};
    bt_status status = bt_history_list(run, &steps, err);
    for (size_t i = 0; status == BT_OK && i < steps.count && steps.items[i] > step; i++) {
        bt_path path = bt_checkpoint_path(run, steps.items[i]);
        /* By way of the attempt's folder, so that an attempt that is fenced off moves nothing. */
        bt_path passage = bt_attempt_path(run, attempt, "damaged");
        status = bt_file_move(path.text, passage.text, err);
        if (status == BT_OK)
            status = bt_file_move(passage.text,
                                  bt_path_format("%s.damaged-%d", path.text, attempt).text, err);
    }
    free(steps.items);
    return status;
}

bt_status bt_history_prune(const char *run, const bt_spec_checkpoint *policy, bt_trash *trash,
                           bt_error *err)
{
    bt_step_list steps = {0};
    bt_status status = bt_history_list(run, &steps, err);
    for (size_t i = (size_t)policy->keep; status == BT_OK && i < steps.count; i++) {
        if ((policy->keep_every > 0 && steps.items[i] % policy->keep_every == 0) ||
            bt_file_exists(bt_checkpoint_pin_path(run, steps.items[i]).text))
            continue;
        status = bt_trash_put(trash, bt_checkpoint_path(run, steps.items[i]).text, err);
    }
    free(steps.items);
    return status;
}
