#include "coordinator/job/attempts.h"

#include <stdlib.h>
#include <string.h>

#include "base/nfs.h"

static bt_path summary_path(bt_attempt attempt)
{
    return bt_path_format("%s/summary.json", bt_attempt_folder(attempt).text);
}

void bt_attempt_summary_write(bt_attempt attempt, const json_t *summary)
{
    char *text = json_dumps(summary, 0);
    if (text)
        bt_file_replace(summary_path(attempt).text, text, strlen(text), &(bt_error){0});
    free(text);
}

static bt_path log_path(const char *run, const char *name, int attempt, const char *extension)
{
    return bt_path_format("%s/logs/%s-%d.%s", run, name, attempt, extension);
}

static int count_attempts(const char *run)
{
    int count = 0;
    bt_nfs_revalidate_parent(log_path(run, "attempt", 1, "log").text);
    while (bt_file_exists(log_path(run, "attempt", count + 1, "log").text))
        count++;
    return count;
}

bt_path bt_latest_log_path(const char *run, const char *name, const char *extension)
{
    return log_path(run, name, count_attempts(run), extension);
}

json_t *bt_attempts_to_json(const char *run, const char *job_folder)
{
    json_t *list = json_array();
    bt_nfs_revalidate(job_folder);
    for (bt_attempt attempt = {job_folder, 1};
         *job_folder && bt_folder_exists(bt_attempt_folder(attempt).text); attempt.number++) {
        bt_nfs_revalidate(bt_attempt_folder(attempt).text);
        json_t *summary = json_load_file(summary_path(attempt).text, 0, NULL);
        json_array_append_new(list, summary ? summary : json_object());
    }
    json_int_t supervised = (json_int_t)json_array_size(list);
    for (int attempt = 1, count = count_attempts(run); attempt <= count; attempt++) {
        json_t *summary = json_load_file(log_path(run, "attempt", attempt, "json").text, 0, NULL);
        const char *folder = json_string_value(json_object_get(summary, "job_folder"));
        json_int_t number = json_integer_value(json_object_get(summary, "job_attempt"));
        if (folder && strcmp(folder, job_folder) == 0 && number >= 1 && number <= supervised)
            json_object_update_missing(json_array_get(list, (size_t)number - 1), summary);
        else if (json_is_object(summary))
            json_array_append(list, summary);
        json_decref(summary);
    }
    return list;
}
