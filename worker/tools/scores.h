/* What `bt eval` says of a classifier. */
#ifndef BT_WORKER_TOOLS_SCORES_H
#define BT_WORKER_TOOLS_SCORES_H

#include "train/job.h"

/* Classifies the validation rows of an open job, and prints the scores with the given loss. */
bt_status bt_scores_report(const bt_job *job, double loss, bool json, bt_error *err);

#endif
