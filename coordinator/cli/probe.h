/* Asks bt-worker about this machine's hardware, since bt itself loads no GPU library. */
#ifndef BT_COORDINATOR_CLI_PROBE_H
#define BT_COORDINATOR_CLI_PROBE_H

#include <jansson.h>

#include "coordinator/job/process.h"

/* The output of `bt-worker probe --kernel`. On success the caller releases *probe. */
bt_status bt_probe_machine(json_t **probe, bt_error *err);

/* Adds the visible GPUs, named as CUDA_VISIBLE_DEVICES would name them. */
bt_status bt_probe_gpus(bt_strings *gpus, bt_error *err);

#endif
