#include "train/run_folder.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/log.h"
#include "train/run_files.h"

static bt_path path_in(const bt_run_folder *folder, const char *name)
{
    return bt_path_format("%s/%s", folder->place.path.text, name);
}

static bt_path log_name(int attempt)
{
    return bt_path_format("logs/attempt-%d.log", attempt);
}

/* Other errors mean a file system without locks, which must not keep anyone from training. */
static bool try_lock(bt_run_folder *folder)
{
    folder->lock = fopen(path_in(folder, BT_RUN_LOCK_FILE).text, "a+e");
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
    unlink(path_in(folder, BT_RUN_LOCK_FILE).text);
    return try_lock(folder);
}

static bt_status lock(bt_run_folder *folder, bt_error *err)
{
    const char *path = folder->place.path.text, *job = getenv(BT_JOB_FOLDER_VARIABLE);
    if (bt_folder_create(path_in(folder, "logs").text, err) != BT_OK)
        return BT_FAIL(err,
                       bt_errno_is_lasting(errno) || errno == EEXIST ? BT_BAD_INPUT : BT_FAILED,
                       "%s: set output to a folder that you can write", err->message);
    if ((folder->handle = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC)) < 0)
        return BT_FAIL_ERRNO(err, "cannot open %s: %m", path);
    bt_path_refresh(path_in(folder, BT_RUN_LOCK_FILE).text);
    bool locked = try_lock(folder) || (folder->lock && take_lock_over(folder, job));
    if (!folder->lock) {
        bt_status status =
            BT_FAIL_ERRNO(err, "cannot write in %s (%m): set output to another folder", path);
        close(folder->handle);
        return status;
    }
    if (!locked)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "another run is using %s: stop it, or give this one its own name or output",
                       path);
    if (ftruncate(fileno(folder->lock), 0) != 0 || fputs(job ? job : "", folder->lock) == EOF ||
        fflush(folder->lock) != 0)
        return BT_FAIL(err, BT_FAILED, "cannot write %s: %m",
                       path_in(folder, BT_RUN_LOCK_FILE).text);
    return BT_OK;
}

/* Fences off an earlier attempt, which may still have live ranks if it did not close its folder.
 * All that they publish passes through that folder, so a plain file in its place stops them for
 * good. */
static bt_status fence_off(const bt_run_folder *folder, int attempt, bt_error *err)
{
    bt_path path = bt_fence_folder(&folder->place, attempt);
    bt_path remains = bt_attempt_path(&folder->place, "remains");
    for (bt_path_kind kind;;) {
        bt_path_refresh(path.text);
        BT_TRY(err, bt_path_probe(path.text, &kind, err));
        if (kind != BT_PATH_FOLDER)
            return BT_OK;
        if (rename(path.text, remains.text) != 0 && errno != ENOENT)
            return BT_FAIL(err, BT_FAILED, "cannot move %s away: %m", path.text);
        if (!bt_file_claim(path.text) && errno != EEXIST)
            return BT_FAIL(err, BT_FAILED, "cannot write %s: %m", path.text);
        /* NFS cannot remove a file that such a rank has open, which must not stop this attempt. */
        if (bt_folder_remove(remains.text, &(bt_error){0}) != BT_OK)
            BT_TRY(err, bt_file_move(remains.text,
                                     bt_path_format("%s-%d", remains.text, attempt).text, err));
    }
}

/* Creating its log claims an attempt number. Where the logs were removed, a fence may still hold
 * one. */
static bt_status claim_number(bt_run_folder *folder, bt_error *err)
{
    for (int *attempt = &folder->place.attempt;;) {
        bt_path log = path_in(folder, log_name(++*attempt).text);
        bool claimed = bt_file_claim(log.text);
        if (!claimed && errno != EEXIST)
            return BT_FAIL(err, BT_FAILED, "cannot write %s: %m", log.text);
        bt_path_kind fence = BT_PATH_FILE;
        if (claimed)
            BT_TRY(err, bt_path_probe(bt_fence_folder(&folder->place, *attempt).text, &fence, err));
        if (fence == BT_PATH_MISSING)
            return bt_log_copy_to(log.text, err);
    }
}

static bt_status take_attempt(bt_run_folder *folder, bt_error *err)
{
    bt_run_place *place = &folder->place;
    if (getrandom(&place->nonce, sizeof place->nonce, 0) != sizeof place->nonce)
        return BT_FAIL(err, BT_FAILED, "cannot draw a random number: %m");
    BT_TRY(err, claim_number(folder, err));
    BT_TRY(err, bt_folder_create(bt_private_folder(place).text, err));
    for (int older = 1; older < place->attempt; older++)
        BT_TRY(err, fence_off(folder, older, err));
    return BT_OK;
}

bt_status bt_run_folder_open(const char *path, bool profiles, bt_run_folder *folder, bt_error *err)
{
    *folder = (bt_run_folder){.place.path = bt_path_format("%s", path)};
    BT_TRY(err, bt_run_files_check(path, profiles, err));
    BT_TRY(err, lock(folder, err));
    return take_attempt(folder, err);
}

void bt_run_folder_close(bt_run_folder *folder)
{
    const bt_run_place *place = &folder->place;
    if (folder->lock && bt_folder_exists(bt_private_folder(place).text))
        bt_folder_remove(bt_fence_folder(place, place->attempt).text, &(bt_error){0});
    if (folder->metrics)
        fclose(folder->metrics);
    if (folder->completions)
        fclose(folder->completions);
    if (folder->lock) {
        fclose(folder->lock);
        close(folder->handle);
    }
    *folder = (bt_run_folder){0};
}

/* Whether the path still names the open file. A transient error says nothing, so it counts as
 * yes. */
static bool is_at(int descriptor, const char *path)
{
    struct stat held, found;
    if (stat(path, &found) != 0)
        return errno != ENOENT && errno != ENOTDIR;
    if (fstat(descriptor, &held) != 0)
        return errno != ESTALE && errno != ENOENT;
    return held.st_dev == found.st_dev && held.st_ino == found.st_ino;
}

bt_folder_fate bt_run_folder_follow(bt_run_folder *folder)
{
    if (!folder->lock || is_at(folder->handle, folder->place.path.text))
        return BT_FOLDER_IN_PLACE;
    bt_path now;
    if (!realpath(bt_path_format("/proc/self/fd/%d", folder->handle).text, now.text) ||
        !is_at(folder->handle, now.text))
        return BT_FOLDER_GONE;
    folder->place.path = now;
    return BT_FOLDER_MOVED;
}

bt_status bt_run_folder_check_in_place(const bt_run_folder *folder, bt_error *err)
{
    const char *path = folder->place.path.text;
    return is_at(folder->handle, path) ? BT_OK
                                       : BT_FAIL(err, BT_BAD_INPUT, "%s is no longer there", path);
}

/* The step that ends the last line that says "saved /.../step-N", or -1. */
static int64_t last_saved_in(const bt_mapping *log)
{
    static const char start[] = " " BT_SAVED_LOG_WORD "/", name[] = "/checkpoints/step-";
    const char *at = (const char *)log->bytes, *end = at + log->size, *line_end;
    int64_t step = -1;
    for (; at && (at = memmem(at, (size_t)(end - at), start, strlen(start))); at = line_end) {
        if (!(line_end = memchr(at, '\n', (size_t)(end - at))))
            break;
        const char *digits = line_end;
        while (digits[-1] >= '0' && digits[-1] <= '9')
            digits--;
        if (digits < line_end && (size_t)(digits - at) > strlen(name) &&
            memcmp(digits - strlen(name), name, strlen(name)) == 0)
            step = strtoll(digits, NULL, 10);
    }
    return step;
}

bt_status bt_run_folder_last_saved(const bt_run_folder *folder, int64_t *step, bt_error *err)
{
    *step = -1;
    for (int attempt = folder->place.attempt - 1; attempt > 0 && *step < 0; attempt--) {
        bt_mapping log;
        BT_TRY(err, bt_run_file_map(folder->place.path.text, log_name(attempt).text, &log, err));
        *step = log.size ? last_saved_in(&log) : -1;
        bt_file_unmap(&log);
    }
    return BT_OK;
}

/* The run's own complete lines of metrics.jsonl up to `step`, in memory that the caller frees. */
static char *lines_through(const bt_mapping *metrics, bool (*is_ours)(const bt_mapping *),
                           int64_t step, size_t *size)
{
    const char *text = (const char *)metrics->bytes, *end;
    char *kept = malloc(metrics->size + 1);
    *size = 0;
    for (size_t at = 0;
         kept && at < metrics->size && (end = memchr(text + at, '\n', metrics->size - at));
         at = (size_t)(end + 1 - text)) {
        const bt_mapping line = {metrics->bytes + at, .size = (size_t)(end + 1 - text) - at};
        if (memchr(line.bytes, '\0', line.size) || !is_ours(&line))
            continue;
        if (strtoll(text + at + strlen(BT_METRICS_LINE_START), NULL, 10) > step)
            break;
        memcpy(kept + *size, line.bytes, line.size);
        *size += line.size;
    }
    return kept;
}

/* Moves a file from this attempt's folder into the run's, which fails once it is fenced off. */
static bt_status publish(const bt_run_folder *folder, const char *staged, const char *name,
                         bt_error *err)
{
    bt_path path = path_in(folder, name);
    if (rename(bt_attempt_path(&folder->place, staged).text, path.text) != 0)
        return BT_FAIL(err, BT_FAILED, "cannot write %s: %m", path.text);
    return bt_folder_sync(folder->place.path.text, err);
}

static bt_status write_staged(const bt_run_folder *folder, const char *name, const void *bytes,
                              size_t size, bt_error *err)
{
    return bt_file_replace(bt_attempt_path(&folder->place, name).text, bytes, size, err);
}

static bt_status keep_edited(const bt_run_folder *folder, const char *name, const bt_mapping *old,
                             bt_error *err)
{
    bt_path copy = bt_path_format("%s.edited-%d", name, folder->place.attempt);
    BT_TRY(err, write_staged(folder, copy.text, old->bytes, old->size, err));
    BT_TRY(err, publish(folder, copy.text, copy.text, err));
    bt_log(BT_LOG_WARNING, "%s has been edited, and each attempt writes it anew: it is kept as %s",
           path_in(folder, name).text, copy.text);
    return BT_OK;
}

static bt_status stage_lines(const bt_run_folder *folder, const char *name, const bt_mapping *old,
                             int64_t step, bt_error *err)
{
    bool (*is_ours)(const bt_mapping *) =
        strcmp(name, BT_RUN_METRICS_FILE) == 0 ? bt_is_run_metrics : bt_is_run_completions;
    if (!is_ours(old))
        BT_TRY(err, keep_edited(folder, name, old, err));
    size_t size;
    char *kept = lines_through(old, is_ours, step, &size);
    bt_status status = kept ? write_staged(folder, name, kept, size, err) : BT_OUT_OF_MEMORY(err);
    free(kept);
    return status;
}

/* A file with a line for each step is replaced, not truncated: what a rank of an old attempt still
 * writes then leads nowhere. */
static bt_status rewind_lines(const bt_run_folder *folder, const char *name, FILE **file,
                              int64_t step, bt_error *err)
{
    bt_mapping old;
    BT_TRY(err, bt_run_file_map(folder->place.path.text, name, &old, err));
    bt_status status = stage_lines(folder, name, &old, step, err);
    bt_file_unmap(&old);
    BT_TRY(err, status);
    if (!(*file = fopen(bt_attempt_path(&folder->place, name).text, "ae")))
        return BT_FAIL(err, BT_FAILED, "cannot write %s: %m", path_in(folder, name).text);
    return publish(folder, name, name, err);
}

static bt_status store_spec(const bt_run_folder *folder, const bt_spec *spec, bt_error *err)
{
    bt_mapping old;
    BT_TRY(err, bt_run_file_map(folder->place.path.text, BT_RUN_SPEC_FILE, &old, err));
    bt_status status = !old.size || bt_is_stored_spec(&old)
                           ? BT_OK
                           : keep_edited(folder, BT_RUN_SPEC_FILE, &old, err);
    bt_file_unmap(&old);
    BT_TRY(err, status);
    char *text;
    BT_TRY(err, bt_spec_format(spec, &text, err));
    status = write_staged(folder, BT_RUN_SPEC_FILE, text, strlen(text), err);
    free(text);
    BT_TRY(err, status);
    return publish(folder, BT_RUN_SPEC_FILE, BT_RUN_SPEC_FILE, err);
}

bt_status bt_run_folder_begin(bt_run_folder *folder, const bt_spec *spec, int64_t step,
                              bt_error *err)
{
    BT_TRY(err, bt_run_folder_check_in_place(folder, err));
    BT_TRY(err, rewind_lines(folder, BT_RUN_METRICS_FILE, &folder->metrics, step, err));
    if (spec->data.of_prompts)
        BT_TRY(err, rewind_lines(folder, BT_RUN_COMPLETIONS_FILE, &folder->completions, step, err));
    return store_spec(folder, spec, err);
}

bt_status bt_run_folder_record(const bt_run_folder *folder, const bt_metrics *metrics,
                               bt_error *err)
{
    if (metrics->sample && (fprintf(folder->completions, BT_METRICS_LINE_START "%" PRId64 ", %s}\n",
                                    metrics->step, metrics->sample) < 0 ||
                            fflush(folder->completions) != 0))
        return BT_FAIL(err, BT_FAILED, "cannot write %s: %m",
                       path_in(folder, BT_RUN_COMPLETIONS_FILE).text);
    char *named = NULL;
    if (metrics->named.count)
        BT_TRY(err, bt_metric_list_to_json(&metrics->named, &named, err));
    FILE *file = folder->metrics;
    fprintf(file,
            BT_METRICS_LINE_START
            "%" PRId64 ", \"loss\": %.9g, \"grad_norm\": %.9g, \"lr\": %.9g, \"tokens\": %" PRId64
            ", \"step_ms\": %.9g, \"tokens_per_s\": %.9g, \"memory_bytes\": %" PRId64,
            metrics->step, metrics->loss, metrics->grad_norm, metrics->lr, metrics->tokens,
            metrics->step_ms, metrics->tokens_per_s, metrics->memory_bytes);
    if (metrics->validated)
        fprintf(file, ", \"validation_loss\": %.9g", metrics->validation_loss);
    if (metrics->skipped_batches)
        fprintf(file, ", \"skipped_batches\": %d", metrics->skipped_batches);
    if (named)
        fprintf(file, ", %s", named);
    free(named);
    if (fputs("}\n", file) == EOF || fflush(file) != 0)
        return BT_FAIL(err, BT_FAILED, "cannot write %s: %m",
                       path_in(folder, BT_RUN_METRICS_FILE).text);
    return BT_OK;
}

/* Someone who clears checkpoints/ to make room must not cost the run its next checkpoint. Only the
 * lock's holder makes the folder again, and a fence in its place makes that fail. */
static bt_status mend_private_folder(const bt_run_folder *folder, bt_error *err)
{
    bt_path path = bt_private_folder(&folder->place);
    bt_path_kind kind;
    BT_TRY(err, bt_path_probe(path.text, &kind, err));
    if (kind == BT_PATH_FOLDER)
        return BT_OK;
    bt_path lock_path = path_in(folder, BT_RUN_LOCK_FILE);
    bt_path fence = bt_fence_folder(&folder->place, folder->place.attempt);
    bt_path_refresh(lock_path.text);
    bt_path_refresh(fence.text);
    if (bt_file_exists(fence.text))
        return BT_FAIL(err, BT_FAILED, "cannot save in %s: a later attempt has taken it over",
                       folder->place.path.text);
    if (!is_at(fileno(folder->lock), lock_path.text))
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s has been emptied while the run was using it, so the run has stopped",
                       folder->place.path.text);
    bt_log(BT_LOG_WARNING, "%s/checkpoints has been cleared while the run was using it",
           folder->place.path.text);
    return bt_folder_create(path.text, err);
}

bt_status bt_run_folder_prepare_save(const bt_run_folder *folder, bt_error *err)
{
    BT_TRY(err, bt_run_folder_check_in_place(folder, err));
    BT_TRY(err, mend_private_folder(folder, err));
    if (fsync(fileno(folder->metrics)) != 0)
        return BT_FAIL(err, BT_FAILED, "cannot write %s: %m",
                       path_in(folder, BT_RUN_METRICS_FILE).text);
    return BT_OK;
}
