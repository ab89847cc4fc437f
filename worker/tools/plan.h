/* What `bt plan` says of a job, for another command to pass on. */
#ifndef BT_WORKER_TOOLS_PLAN_H
#define BT_WORKER_TOOLS_PLAN_H

#include "base/json.h"
#include "spec/spec.h"

/* Sets "plan" in `result` to what --json prints, and "text" to what is printed otherwise. It
 * settles what the spec left to `auto`. */
bt_status bt_plan_describe(bt_spec *spec, json_t *result, bt_error *err);

#endif
