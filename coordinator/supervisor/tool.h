/* An attempt of a tool job, such as `bt export`. The tool is one process beside the supervisor, and
 * has no heartbeat. */
#ifndef BT_COORDINATOR_SUPERVISOR_TOOL_H
#define BT_COORDINATOR_SUPERVISOR_TOOL_H

#include "coordinator/supervisor/attempt.h"

bt_verdict bt_supervision_run_tool(bt_supervision *s);

#endif
