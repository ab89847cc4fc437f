/* The jobs' time series for Prometheus. Only active jobs and those that have just stopped have any,
 * and no label names a rank or a step, so their number stays bounded. */
#ifndef BT_COORDINATOR_WEB_JOB_SERIES_H
#define BT_COORDINATOR_WEB_JOB_SERIES_H

#include <stdio.h>

#include "coordinator/web/backend.h"

enum { BT_STOPPED_JOBS_SCRAPED = 100 }; /* at most */

void bt_prometheus_write_jobs(const bt_web_backend *backend, const bt_job_list *jobs, FILE *out);

#endif
