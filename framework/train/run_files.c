#include "train/run_files.h"

#include <stdlib.h>
#include <string.h>

#include "io/checkpoint/history.h"

typedef struct {
    const char *text;
    size_t size;
} span;

static span whole(const bt_mapping *file)
{
    return (span){file->size ? (const char *)file->bytes : "", file->size};
}

static bool starts_with(span s, const char *start)
{
    return s.size >= strlen(start) && memcmp(s.text, start, strlen(start)) == 0;
}

static bool contains(span s, const char *part)
{
    return memmem(s.text, s.size, part, strlen(part)) != NULL;
}

/* Takes the next whole line off the text. */
static bool next_line(span *rest, span *line)
{
    const char *end = memchr(rest->text, '\n', rest->size);
    if (!end)
        return false;
    *line = (span){rest->text, (size_t)(end - rest->text)};
    *rest = (span){end + 1, rest->size - line->size - 1};
    return true;
}

/* A stored spec has every section, and no comment. */
bool bt_is_stored_spec(const bt_mapping *file)
{
    span rest = whole(file), line;
    bool is_stored = starts_with(rest, "version: 1\nname: ") && contains(rest, "\nrecovery:\n");
    while (is_stored && next_line(&rest, &line))
        is_stored = !starts_with(line, "#") && (!contains(line, " #") || contains(line, "\""));
    return is_stored && !rest.size;
}

/* A crash may have cut the last line short, or left zeros in its place. */
bool bt_is_run_metrics(const bt_mapping *file)
{
    span rest = whole(file), line;
    while (next_line(&rest, &line))
        if (!memchr(line.text, '\0', line.size) &&
            !(starts_with(line, BT_METRICS_LINE_START) && contains(line, ", \"tokens_per_s\": ")))
            return false;
    size_t compared = BT_MIN(rest.size, strlen(BT_METRICS_LINE_START));
    return !compared || !*rest.text || memcmp(rest.text, BT_METRICS_LINE_START, compared) == 0;
}

static bool is_trace(const bt_mapping *file)
{
    return !file->size || starts_with(whole(file), "[{\"name\":");
}

/* A lock file holds nothing, or the folder of the job that last took it. */
static bool is_lock(const bt_mapping *file)
{
    return !file->size || (starts_with(whole(file), "/") && !contains(whole(file), "\n"));
}

static bool is_never_ours(const bt_mapping *file)
{
    (void)file;
    return false;
}

static bt_status probe(const char *run, const char *name, bt_path_kind *kind, bt_error *err)
{
    bt_path path = bt_path_format("%s/%s", run, name);
    bt_path_refresh(path.text);
    return bt_path_probe(path.text, kind, err);
}

bt_status bt_run_file_map(const char *run, const char *name, bt_mapping *out, bt_error *err)
{
    bt_path_kind kind;
    *out = (bt_mapping){0};
    BT_TRY(err, probe(run, name, &kind, err));
    return kind == BT_PATH_MISSING ? BT_OK
                                   : bt_file_map(bt_path_format("%s/%s", run, name).text, out, err);
}

static bt_status check_file(const char *run, const char *name, bool (*is_ours)(const bt_mapping *),
                            bt_error *err)
{
    bt_mapping file;
    BT_TRY(err, bt_run_file_map(run, name, &file, err));
    bool is_safe = !file.size || is_ours(&file);
    bt_file_unmap(&file);
    if (is_safe)
        return BT_OK;
    return BT_FAIL(err, BT_BAD_INPUT,
                   "%s/%s is not a run's own file, and this run would replace it: set output to a "
                   "new or empty folder, or move the file away",
                   run, name);
}

/* Its last line may have been cut short anywhere. */
bool bt_is_run_completions(const bt_mapping *file)
{
    const char *text = (const char *)file->bytes;
    for (size_t at = 0, length; at < file->size; at += length + 1) {
        const char *end = memchr(text + at, '\n', file->size - at);
        length = end ? (size_t)(end - text) - at : file->size - at;
        const size_t start = strlen(BT_METRICS_LINE_START);
        if (end && (length < start || memcmp(text + at, BT_METRICS_LINE_START, start) != 0))
            return false;
    }
    return true;
}

bt_status bt_run_files_check(const char *run, bool profiles, bt_error *err)
{
    bt_step_list steps = {0};
    bt_status listed = bt_history_list(run, &steps, err);
    free(steps.items);
    BT_TRY(err, listed);
    if (profiles)
        BT_TRY(err, check_file(run, BT_RUN_PROFILE_FILE, is_trace, err));
    if (steps.count)
        return BT_OK;
    bt_path_kind log;
    BT_TRY(err, probe(run, "logs/attempt-1.log", &log, err));
    bool has_run = log == BT_PATH_FILE;
    BT_TRY(err,
           check_file(run, BT_RUN_SPEC_FILE, has_run ? bt_is_stored_spec : is_never_ours, err));
    BT_TRY(err,
           check_file(run, BT_RUN_METRICS_FILE, has_run ? bt_is_run_metrics : is_never_ours, err));
    if (has_run)
        return BT_OK;
    BT_TRY(err, check_file(run, BT_RUN_LOCK_FILE, is_lock, err));
    /* With a spec.yaml in it, the folder would from then on stand for this run. */
    if (bt_file_exists(bt_path_format("%s/config.json", run).text) &&
        (bt_file_exists(bt_path_format("%s/model.safetensors", run).text) ||
         bt_file_exists(bt_path_format("%s/model.safetensors.index.json", run).text)))
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s holds a Hugging Face model: set output to a new or empty folder", run);
    return BT_OK;
}
