/* What clients and jobs can ask of the job table. Every request is safe to repeat. */
#ifndef BT_COORDINATOR_DAEMON_REQUESTS_H
#define BT_COORDINATOR_DAEMON_REQUESTS_H

#include "coordinator/daemon/job_table.h"

/* For an account that has access. Fills an empty list with copies of the jobs concerned, as they
 * are afterwards. */
bt_status bt_request_answer(bt_job_table *table, int64_t uid, const Bt__Request *request,
                            bt_job_list *jobs, bt_error *err);

/* A report is authenticated by its job's token, not by an account. */
void bt_request_take_report(bt_job_table *table, const Bt__Report *report);

#endif
