/* What `bt watch` shows of a job: progress, time left and a sparkline of the loss. */
#ifndef BT_COORDINATOR_CLI_WATCH_H
#define BT_COORDINATOR_CLI_WATCH_H

#include "coordinator/job/job.h"

/* Start it as {0}. */
typedef struct {
    bt_path sparkline;
    double sampled_at;
    int lines_drawn;
} bt_watch;

/* The loss over the whole run so far, or "" if its files cannot be read. */
const char *bt_watch_sparkline(bt_watch *watch, const Bt__Job *job);

/* Draws a few lines on the terminal of standard error, over those that it drew last. */
void bt_watch_draw(bt_watch *watch, const Bt__Job *job, const char *progress);

#endif
