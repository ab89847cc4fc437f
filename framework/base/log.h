/* Log lines, on standard error. Control characters in them are shown as '?'. */
#ifndef BT_BASE_LOG_H
#define BT_BASE_LOG_H

#include "base/error.h"

typedef enum { BT_LOG_INFO, BT_LOG_WARNING, BT_LOG_ERROR } bt_log_level;

void bt_log(bt_log_level level, const char *format, ...) BT_PRINTF(2);

/* Logs an error, with its frames if BT_TRACE is set, and returns the exit status for it. */
int bt_error_report(const bt_error *err);

/* Drops lines below `level`, as every rank but the first does. */
void bt_log_set_threshold(bt_log_level level);

/* From now on also appends each line, with the time, to the file at `path`. */
bt_status bt_log_copy_to(const char *path, bt_error *err);

/* Shows how far some work has come: a bar redrawn in place on a terminal, a plain line otherwise.
 * The caller chooses how often. */
void bt_log_progress(double fraction, const char *format, ...) BT_PRINTF(2);

#endif
