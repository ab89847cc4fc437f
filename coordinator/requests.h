/* What clients and workers can ask of the ledger. Every request is safe to repeat. */
#ifndef BT_COORDINATOR_REQUESTS_H
#define BT_COORDINATOR_REQUESTS_H

#include "coordinator/ledger.h"

/* Fills an empty list with copies of the jobs concerned, as they are afterwards. */
bt_status bt_request_answer(bt_ledger *ledger, const Bt__Request *request, bt_job_list *jobs,
                            bt_error *err);

#endif
