/* The routes that show jobs' records, and those that pause, resume or cancel a job. */
#ifndef BT_COORDINATOR_WEB_RECORDS_H
#define BT_COORDINATOR_WEB_RECORDS_H

#include "coordinator/web/call.h"

bt_web_route bt_route_metrics, bt_route_list, bt_route_run;
bt_web_route bt_route_pause, bt_route_resume, bt_route_cancel, bt_route_hide;

/* Sets the call's `job` from its `id`. */
bt_status bt_web_find_run(bt_web_call *call, bt_error *err);

#endif
