/* Checks on a command's output: that its path harms no run, and that standard output was written.
 */
#ifndef BT_BASE_OUTPUT_H
#define BT_BASE_OUTPUT_H

#include "base/files.h"

/* Gives the absolute path, without links, "." or "..", of a file or folder that need not exist yet.
 * Refuses a place among a run's checkpoints, which the run would misread or prune. */
bt_status bt_output_resolve(const char *path, bt_path *resolved, bt_error *err);

/* Fails if anything written to standard output so far has been lost. */
bt_status bt_stdout_flush(bt_error *err);

/* For the end of main(): turns success into BT_EXIT_FAILED if standard output was lost. */
int bt_stdout_finish(int exit_status);

#endif
