#include "train/run_folder.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "base/log.h"

static const char line_start[] = "{\"step\": ";
static const char metrics_name[] = "metrics.jsonl", spec_name[] = "spec.yaml";

static bt_path attempt_folder(const char *run, int attempt)
{
    return bt_path_format("%s/checkpoints/.attempt-%d", run, attempt);
}

bt_path bt_attempt_path(const char *run, int attempt, const char *name)
{
    return bt_path_format("%s/%s", attempt_folder(run, attempt).text, name);
}

static bt_path metrics_path(const bt_run_folder *folder)
{
    return bt_path_format("%s/%s", folder->path, metrics_name);
}

static bt_path lock_path(const bt_run_folder *folder)
{
    return bt_path_format("%s/.lock", folder->path);
}

/* Other errors mean a file system without locks, which must not keep anyone from training. */
static bool try_lock(bt_run_folder *folder)
{
    folder->lock = fopen(lock_path(folder).text, "a+e");
    return folder->lock &&
           (flock(fileno(folder->lock), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK);
}

/* A rank of this job's last attempt may still hold the lock, on a node that Slurm has given up. */
static bool take_lock_over(bt_run_folder *folder, const char *job)
{
    bt_path holder = {""};
    if (!job || pread(fileno(folder->lock), holder.text, BT_PATH_MAX - 1, 0) < 0 ||
        strcmp(holder.text, job) != 0)
        return false;
    fclose(folder->lock);
    unlink(lock_path(folder).text);
    return try_lock(folder);
}

static bt_status lock(bt_run_folder *folder, bt_error *err)
{
    if (bt_folder_create(bt_path_format("%s/logs", folder->path).text, err) != BT_OK)
        return BT_FAIL(err, errno == ENOSPC || errno == EDQUOT ? BT_FAILED : BT_BAD_INPUT,
                       "%s: set output to a folder that you can write", err->message);
    const char *job = getenv(BT_JOB_FOLDER_VARIABLE);
    bool locked = try_lock(folder) || (folder->lock && take_lock_over(folder, job));
    if (!folder->lock)
        return BT_FAIL(err, BT_BAD_INPUT, "cannot write in %s (%m): set output to another folder",
                       folder->path);
    if (!locked)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "another run is using %s: stop it, or give this one its own name or output",
                       folder->path);
    if (ftruncate(fileno(folder->lock), 0) != 0 || fputs(job ? job : "", folder->lock) == EOF ||
        fflush(folder->lock) != 0)
        return BT_FAIL(err, BT_FAILED, "cannot write %s: %m", lock_path(folder).text);
    return BT_OK;
}

/* An attempt that did not close its folder may yet have ranks. All that they publish passes through
 * that folder, so a plain file in its place stops them for good. */
static bt_status fence_off(const bt_run_folder *folder, int attempt, bt_error *err)
{
    bt_path path = attempt_folder(folder->path, attempt);
    bt_path remains = bt_attempt_path(folder->path, folder->attempt, "remains");
    while (bt_folder_exists(path.text)) {
        if (rename(path.text, remains.text) != 0 && errno != ENOENT)
            return BT_FAIL(err, BT_FAILED, "cannot move %s away: %m", path.text);
        if (!bt_file_claim(path.text) && errno != EEXIST)
            return BT_FAIL(err, BT_FAILED, "cannot write %s: %m", path.text);
        BT_TRY(err, bt_folder_remove(remains.text, err));
    }
    return BT_OK;
}

/* Creating its log claims a number. */
static bt_status take_attempt(bt_run_folder *folder, bt_error *err)
{
    bt_path log;
    do
        log = bt_path_format("%s/logs/attempt-%d.log", folder->path, ++folder->attempt);
    while (!bt_file_claim(log.text) && errno == EEXIST);
    BT_TRY(err, bt_log_copy_to(log.text, err));
    BT_TRY(err, bt_folder_create(attempt_folder(folder->path, folder->attempt).text, err));
    for (int older = 1; older < folder->attempt; older++)
        BT_TRY(err, fence_off(folder, older, err));
    return BT_OK;
}

bt_status bt_run_folder_open(const char *path, bt_run_folder *folder, bt_error *err)
{
    *folder = (bt_run_folder){.path = path};
    BT_TRY(err, lock(folder, err));
    return take_attempt(folder, err);
}

void bt_run_folder_close(bt_run_folder *folder)
{
    if (folder->attempt > 0 && bt_folder_exists(attempt_folder(folder->path, folder->attempt).text))
        bt_folder_remove(attempt_folder(folder->path, folder->attempt).text, &(bt_error){0});
    if (folder->metrics)
        fclose(folder->metrics);
    if (folder->lock)
        fclose(folder->lock);
    *folder = (bt_run_folder){0};
}

/* The bytes taken by the whole lines up to `step`. */
static size_t bytes_through(const bt_mapping *metrics, int64_t step)
{
    const char *text = (const char *)metrics->bytes;
    size_t kept = 0;
    for (const char *end;
         kept < metrics->size && (end = memchr(text + kept, '\n', metrics->size - kept));) {
        const char *line = text + kept, *number = line + strlen(line_start);
        if (number >= end || memcmp(line, line_start, strlen(line_start)) != 0 ||
            strtoll(number, NULL, 10) > step)
            break;
        kept = (size_t)(end + 1 - text);
    }
    return kept;
}

/* Moves a file from this attempt's folder into the run's, which fails once it is fenced off. */
static bt_status publish(const bt_run_folder *folder, const char *name, bt_error *err)
{
    bt_path path = bt_path_format("%s/%s", folder->path, name);
    if (rename(bt_attempt_path(folder->path, folder->attempt, name).text, path.text) != 0)
        return BT_FAIL(err, BT_FAILED, "cannot write %s: %m", path.text);
    return bt_folder_sync(folder->path, err);
}

/* The file is replaced, not cut: what a rank of an old attempt still writes then leads nowhere. */
static bt_status rewind_metrics(bt_run_folder *folder, int64_t step, bt_error *err)
{
    bt_path path = metrics_path(folder);
    bt_path draft = bt_attempt_path(folder->path, folder->attempt, metrics_name);
    bt_mapping old = {0};
    if (bt_file_exists(path.text))
        BT_TRY(err, bt_file_map(path.text, &old, err));
    bt_status status = bt_file_replace(draft.text, old.bytes, bytes_through(&old, step), err);
    bt_file_unmap(&old);
    BT_TRY(err, status);
    if (!(folder->metrics = fopen(draft.text, "ae")))
        return BT_FAIL(err, BT_FAILED, "cannot write %s: %m", path.text);
    return publish(folder, metrics_name, err);
}

bt_status bt_run_folder_begin(bt_run_folder *folder, const bt_spec *spec, int64_t step,
                              bt_error *err)
{
    BT_TRY(err, rewind_metrics(folder, step, err));
    char *text;
    BT_TRY(err, bt_spec_format(spec, &text, err));
    bt_path draft = bt_attempt_path(folder->path, folder->attempt, spec_name);
    bt_status status = bt_file_replace(draft.text, text, strlen(text), err);
    free(text);
    BT_TRY(err, status);
    return publish(folder, spec_name, err);
}

bt_status bt_run_folder_record(const bt_run_folder *folder, const bt_metrics *metrics,
                               bt_error *err)
{
    FILE *file = folder->metrics;
    fprintf(file,
            "%s%" PRId64 ", \"loss\": %.9g, \"grad_norm\": %.9g, \"lr\": %.9g, \"tokens\": %" PRId64
            ", \"step_ms\": %.9g, \"tokens_per_s\": %.9g, \"memory_bytes\": %" PRId64,
            line_start, metrics->step, metrics->loss, metrics->grad_norm, metrics->lr,
            metrics->tokens, metrics->step_ms, metrics->tokens_per_s, metrics->memory_bytes);
    if (metrics->validated)
        fprintf(file, ", \"validation_loss\": %.9g", metrics->validation_loss);
    if (fputs("}\n", file) == EOF || fflush(file) != 0)
        return BT_FAIL(err, BT_FAILED, "cannot write %s: %m", metrics_path(folder).text);
    return BT_OK;
}

bt_status bt_run_folder_sync(const bt_run_folder *folder, bt_error *err)
{
    if (fsync(fileno(folder->metrics)) != 0)
        return BT_FAIL(err, BT_FAILED, "cannot write %s: %m", metrics_path(folder).text);
    return BT_OK;
}
