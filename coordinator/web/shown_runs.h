/* Run folders that the dashboard lists although they have no job, such as those of `bt train`. Each
 * is a symbolic link in BT_HOME/shown, and the link's name is its id. */
#ifndef BT_COORDINATOR_WEB_SHOWN_RUNS_H
#define BT_COORDINATOR_WEB_SHOWN_RUNS_H

#include "coordinator/job/home.h"
#include "coordinator/job/job.h"
#include "coordinator/job/process.h"

bt_status bt_shown_run_add(const bt_home *home, const char *run, bt_path *id, bt_error *err);
void bt_shown_run_remove(const bt_home *home, const char *id);
void bt_shown_run_list(const bt_home *home, bt_strings *ids);

/* What the folder's record would be if it were a job, or NULL if it is gone. The caller frees it.
 */
Bt__Job *bt_shown_run_read(const bt_home *home, const char *id);

#endif
