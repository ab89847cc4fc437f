/* Jobs in Prometheus' text format. Only active jobs and those that have just stopped have series,
 * and no label names a rank or a step, so their number stays bounded. */
#ifndef BT_WEB_PROMETHEUS_H
#define BT_WEB_PROMETHEUS_H

#include <stdio.h>

#include "coordinator/daemon/store.h"

enum { BT_STOPPED_JOBS_SCRAPED = 100 }; /* at most */

void bt_prometheus_write(const bt_job_list *jobs, FILE *out);

#endif
