#include "io/checkpoint/history.h"

#include <errno.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/log.h"
#include "io/checkpoint/manifest.h"
#include "spec/hub.h"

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
    bool is_ours = count == 8 || (count > 8 && count <= 18 && *digits != '0');
    return is_ours && !digits[count] ? strtoll(digits, NULL, 10) : -1;
}

static int newer_first(const void *left, const void *right)
{
    int64_t a = *(const int64_t *)left, b = *(const int64_t *)right;
    return (a < b) - (a > b);
}

static bt_status list_names(const char *run, bt_step_list *steps, bt_error *err)
{
    bt_path path = bt_path_format("%s/checkpoints", run);
    bt_path_kind kind;
    bt_path_refresh(path.text);
    BT_TRY(err, bt_path_probe(path.text, &kind, err));
    bt_names_list names = {0};
    bt_status status = kind == BT_PATH_MISSING ? BT_OK : bt_folder_list(path.text, &names, err);
    BT_EACH(name, names)
        if (status == BT_OK && step_of(*name) >= 0 && !BT_PUSH(*steps, step_of(*name)))
            status = BT_OUT_OF_MEMORY(err);
    bt_names_list_release(&names);
    if (steps->count > 0)
        qsort(steps->items, steps->count, sizeof *steps->items, newer_first);
    return status;
}

/* Whatever its damage, a checkpoint has a file that only we write, or has been emptied. */
static bt_status is_checkpoint(const char *path, bool *answer, bt_error *err)
{
    bt_path_kind kind;
    BT_TRY(err,
           bt_path_probe(bt_path_format("%s/" BT_MANIFEST_CHECKSUM_FILE, path).text, &kind, err));
    if ((*answer = kind == BT_PATH_FILE))
        return BT_OK;
    bt_path_refresh(path);
    BT_TRY(err, bt_path_probe(path, &kind, err));
    if (kind != BT_PATH_FOLDER)
        return BT_OK;
    bt_names_list names = {0};
    bt_status status = bt_folder_list(path, &names, err);
    *answer = !names.count;
    BT_EACH(name, names)
        *answer |= fnmatch("rank-[0-9]*.safetensors", *name, 0) == 0 ||
                   strcmp(*name, BT_MANIFEST_CHECKSUM_FILE) == 0;
    bt_names_list_release(&names);
    return status;
}

bt_status bt_history_list(const char *run, bt_step_list *steps, bt_error *err)
{
    BT_TRY(err, list_names(run, steps, err));
    size_t kept = 0;
    BT_EACH(step, *steps) {
        bool counts;
        BT_TRY(err, is_checkpoint(bt_checkpoint_path(run, *step).text, &counts, err));
        if (counts)
            steps->items[kept++] = *step;
    }
    steps->count = kept;
    return BT_OK;
}

static bt_status open_first_whole(const char *run, const bt_step_list *steps,
                                  const bt_world *helpers, bt_checkpoint *checkpoint, bt_error *err)
{
    for (size_t i = 0; i < steps->count; i++) {
        bt_status status = bt_checkpoint_open_verified(
            bt_checkpoint_path(run, steps->items[i]).text, helpers, checkpoint, err);
        if (!checkpoint->is_damaged)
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

bt_status bt_history_open_newest(const char *run, const bt_world *helpers,
                                 bt_checkpoint *checkpoint, bt_error *err)
{
    *checkpoint = (bt_checkpoint){0};
    bt_step_list steps = {0};
    bt_status status = bt_history_list(run, &steps, err);
    if (status == BT_OK)
        status = open_first_whole(run, &steps, helpers, checkpoint, err);
    free(steps.items);
    return status;
}

bt_status bt_history_open_model(const char *name, const bt_world *helpers,
                                bt_checkpoint *checkpoint, bt_error *err)
{
    bt_path resolved = bt_hub_resolve(name, name);
    const char *path = resolved.text;
    bt_path_kind config, spec, manifest;
    bt_path_refresh(path);
    BT_TRY(err, bt_path_probe(bt_path_format("%s/config.json", path).text, &config, err));
    BT_TRY(err, bt_path_probe(bt_path_format("%s/spec.yaml", path).text, &spec, err));
    BT_TRY(err, bt_path_probe(bt_path_format("%s/" BT_MANIFEST_FILE, path).text, &manifest, err));
    if (bt_hub_check(path, name, err) != BT_OK)
        return bt_error_prefix(err, "there is no checkpoint");
    if (config == BT_PATH_FILE && spec == BT_PATH_MISSING)
        return bt_checkpoint_open(path, false, checkpoint, err);
    if (manifest == BT_PATH_FILE) {
        bt_status status = bt_checkpoint_open_verified(path, helpers, checkpoint, err);
        if (!checkpoint->is_damaged)
            return status;
        return BT_FAIL(err, status, "%s: restore it, or use another checkpoint", err->message);
    }
    BT_TRY(err, bt_history_open_newest(path, helpers, checkpoint, err));
    if (!checkpoint->manifest)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s has no checkpoint: give a run folder that has saved one, or a "
                       "checkpoint's own folder",
                       path);
    return BT_OK;
}

static bt_status clear(const bt_run_place *place, int64_t step, int64_t end, bt_error *err)
{
    bt_path path = bt_checkpoint_path(place->path.text, step);
    bool is_ours;
    BT_TRY(err, is_checkpoint(path.text, &is_ours, err));
    if (!is_ours)
        return step > end ? BT_OK
                          : BT_FAIL(err, BT_BAD_INPUT,
                                    "%s is not a checkpoint, and this run may need its name: move "
                                    "it away, or set output to another folder",
                                    path.text);
    /* The rename goes through the attempt's folder, so that an attempt that is fenced off moves
     * nothing. */
    bt_path passage = bt_attempt_path(place, "damaged");
    BT_TRY(err, bt_file_move(path.text, passage.text, err));
    return bt_file_move(passage.text,
                        bt_path_format("%s.damaged-%d", path.text, place->attempt).text, err);
}

bt_status bt_history_clear_after(const bt_run_place *place, int64_t step, int64_t end,
                                 bt_error *err)
{
    bt_step_list steps = {0};
    bt_status status = list_names(place->path.text, &steps, err);
    for (size_t i = 0; status == BT_OK && i < steps.count && steps.items[i] > step; i++)
        status = clear(place, steps.items[i], end, err);
    free(steps.items);
    return status;
}

static bool is_listed(const bt_checkpoint *checkpoint, const char *name)
{
    return json_object_get(json_object_get(checkpoint->manifest, "files"), name) ||
           !strcmp(name, BT_MANIFEST_FILE) || !strcmp(name, BT_MANIFEST_CHECKSUM_FILE) ||
           fnmatch(".nfs*", name, 0) == 0;
}

/* Leaves `why` empty for a checkpoint that this run wrote, and that nobody has added to. */
static bt_status find_reason_to_spare(const char *path, uint64_t run_id, bt_path *why,
                                      bt_error *err)
{
    bt_checkpoint checkpoint;
    bt_names_list names = {0};
    struct stat info;
    bt_status status = bt_checkpoint_open_manifest(path, &checkpoint, err);
    if (status == BT_OK)
        status = bt_folder_list(path, &names, err);
    BT_EACH(name, names)
        if (!is_listed(&checkpoint, *name))
            *why = bt_path_format("it holds %s, which the run did not write", *name);
    if (status == BT_BAD_INPUT)
        *why = bt_path_format("%s", err->message);
    else if (checkpoint.run_id != run_id)
        *why = bt_path_format("another run wrote it");
    else if (lstat(path, &info) == 0 && S_ISLNK(info.st_mode))
        *why = bt_path_format("it is a link");
    bt_names_list_release(&names);
    bt_checkpoint_close(&checkpoint);
    return status == BT_BAD_INPUT ? BT_OK : status;
}

static bt_status prune_one(const char *run, int64_t step, bt_pruner *pruner, bt_error *err)
{
    BT_EACH(spared, pruner->spared)
        if (*spared == step)
            return BT_OK;
    bt_path path = bt_checkpoint_path(run, step), pin = bt_checkpoint_pin_path(run, step);
    bt_path why = {""};
    bt_path_kind pinned;
    bt_path_refresh(pin.text);
    BT_TRY(err, bt_path_probe(pin.text, &pinned, err));
    if (pinned != BT_PATH_MISSING)
        return BT_OK;
    BT_TRY(err, find_reason_to_spare(path.text, pruner->run_id, &why, err));
    if (!*why.text)
        return bt_trash_put(&pruner->trash, path.text, err);
    bt_log(BT_LOG_WARNING, "%s is not pruned: %s", path.text, why.text);
    return BT_PUSH(pruner->spared, step) ? BT_OK : BT_OUT_OF_MEMORY(err);
}

bt_status bt_history_prune(const char *run, const bt_spec_checkpoint *policy, int64_t newest,
                           bt_pruner *pruner, bt_error *err)
{
    bt_step_list steps = {0};
    bt_status status = bt_history_list(run, &steps, err);
    int64_t kept = 0;
    /* One beyond the newest was put there by someone else, and must not take a place of ours. */
    BT_EACH(step, steps)
        if (status == BT_OK && *step <= newest && ++kept > policy->keep &&
            (policy->keep_every <= 0 || *step % policy->keep_every != 0))
            status = prune_one(run, *step, pruner, err);
    free(steps.items);
    return status;
}

void bt_pruner_release(bt_pruner *pruner)
{
    (void)bt_trash_await_empty(&pruner->trash, &(bt_error){0});
    free(pruner->spared.items);
    pruner->spared = (bt_step_list){0};
}
