/* Tells the files that a run wrote from a user's files of the same names. It goes by their content,
 * since run folders carry no mark, and may have been copied without their hidden files. */
#ifndef BT_TRAIN_RUN_FILES_H
#define BT_TRAIN_RUN_FILES_H

#include "base/files.h"

#define BT_RUN_SPEC_FILE "spec.yaml"
#define BT_RUN_METRICS_FILE "metrics.jsonl"
#define BT_RUN_COMPLETIONS_FILE "completions.jsonl"
#define BT_RUN_PROFILE_FILE "profile.json"
#define BT_RUN_LOCK_FILE ".lock"
#define BT_METRICS_LINE_START "{\"step\": "

/* Each is false for a file that a user has written, or added to. */
bool bt_is_stored_spec(const bt_mapping *file);
bool bt_is_run_metrics(const bt_mapping *file);
bool bt_is_run_completions(const bt_mapping *file);

/* Refuses a folder without checkpoints in which a run would replace a user's file. It only reads.
 */
bt_status bt_run_files_check(const char *run, bool profiles, bt_error *err);

/* Maps a file that another host may have just replaced. A missing one is mapped as empty. */
bt_status bt_run_file_map(const char *run, const char *name, bt_mapping *out, bt_error *err);

#endif
