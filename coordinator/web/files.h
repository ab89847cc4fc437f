/* The routes that read a run's files. */
#ifndef BT_COORDINATOR_WEB_FILES_H
#define BT_COORDINATOR_WEB_FILES_H

#include "coordinator/web/call.h"

bt_web_route bt_route_curves, bt_route_sparkline, bt_route_csv, bt_route_log;

/* Adds a run's checkpoints, attempts, rank times, spec and log size to its description. */
void bt_web_describe_files(const Bt__Job *job, json_t *description);

#endif
