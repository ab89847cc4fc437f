/* What the dashboard's server needs of the coordinator. Its own thread makes the calls. */
#ifndef BT_COORDINATOR_WEB_BACKEND_H
#define BT_COORDINATOR_WEB_BACKEND_H

#include "coordinator/job/home.h"
#include "coordinator/job/job.h"
#include "coordinator/job/latest_metrics.h"

typedef struct {
    const bt_home *home;
    const char *owner_token, *metrics_token;

    /* Answers a request as if from the coordinator's own account. The caller clears the list either
     * way. */
    bt_status (*ask)(void *context, const Bt__Request *request, bt_job_list *jobs, bt_error *err);
    /* A copy, whose values the caller releases. It is empty for a job that is not active. */
    bt_latest_metrics (*copy_metrics)(void *context, int64_t job);
    void *context;
} bt_web_backend;

#endif
