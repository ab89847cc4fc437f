#include "train/run_folder.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "base/log.h"

static const char line_start[] = "{\"step\": ";

bt_path bt_attempt_path(const char *run, int attempt, const char *name)
{
    return bt_path_format("%s/checkpoints/.attempt-%d/%s", run, attempt, name);
}

static bt_path metrics_path(const bt_run_folder *folder)
{
    return bt_path_format("%s/metrics.jsonl", folder->path);
}

static bt_status lock(bt_run_folder *folder, bt_error *err)
{
    if (bt_folder_create(bt_path_format("%s/logs", folder->path).text, err) != BT_OK)
        return BT_FAIL(err, BT_BAD_INPUT, "%s: set output to a folder that you can write",
                       err->message);
    folder->lock = fopen(bt_path_format("%s/.lock", folder->path).text, "ae");
    if (!folder->lock)
        return BT_FAIL(err, BT_BAD_INPUT, "cannot write in %s (%m): set output to another folder",
                       folder->path);
    /* Other errors mean a file system without locks, which must not keep anyone from training. */
    if (flock(fileno(folder->lock), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "another run is using %s: stop it, or give this one its own name or output",
                       folder->path);
    return BT_OK;
}

/* Creating its log claims a number. What earlier attempts left half-written goes. */
static bt_status take_attempt(bt_run_folder *folder, bt_error *err)
{
    for (int attempt = 1;; attempt++) {
        bt_path log = bt_path_format("%s/logs/attempt-%d.log", folder->path, attempt);
        BT_TRY(err, bt_folder_remove(bt_attempt_path(folder->path, attempt, "").text, err));
        int descriptor = open(log.text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
        if (descriptor < 0 && errno == EEXIST)
            continue;
        if (descriptor >= 0)
            close(descriptor);
        folder->attempt = attempt;
        return bt_log_copy_to(log.text, err);
    }
}

bt_status bt_run_folder_open(const char *path, bt_run_folder *folder, bt_error *err)
{
    *folder = (bt_run_folder){.path = path};
    BT_TRY(err, lock(folder, err));
    return take_attempt(folder, err);
}

void bt_run_folder_close(bt_run_folder *folder)
{
    bt_error ignored;
    if (folder->attempt > 0)
        bt_folder_remove(bt_attempt_path(folder->path, folder->attempt, "").text, &ignored);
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

/* The file is replaced, not cut: what a rank of an old attempt still writes then leads nowhere. */
static bt_status rewind_metrics(bt_run_folder *folder, int64_t step, bt_error *err)
{
    bt_path path = metrics_path(folder);
    bt_mapping old = {0};
    if (bt_file_exists(path.text))
        BT_TRY(err, bt_file_map(path.text, &old, err));
    bt_status status = bt_file_replace(path.text, old.bytes, bytes_through(&old, step), err);
    bt_file_unmap(&old);
    if (status == BT_OK && !(folder->metrics = fopen(path.text, "ae")))
        status = BT_FAIL(err, BT_FAILED, "cannot write %s: %m", path.text);
    return status;
}

bt_status bt_run_folder_begin(bt_run_folder *folder, const bt_spec *spec, int64_t step,
                              bt_error *err)
{
    BT_TRY(err, bt_folder_create(bt_attempt_path(folder->path, folder->attempt, "").text, err));
    BT_TRY(err, rewind_metrics(folder, step, err));
    char *text;
    BT_TRY(err, bt_spec_format(spec, &text, err));
    bt_path path = bt_path_format("%s/spec.yaml", folder->path);
    bt_status status = bt_file_replace(path.text, text, strlen(text), err);
    free(text);
    return status;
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
