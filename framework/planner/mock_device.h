/* A mock device, on which a step runs and nothing is computed. What a plan says of memory is thus
 * what the real code asks for. */
#ifndef BT_PLANNER_MOCK_DEVICE_H
#define BT_PLANNER_MOCK_DEVICE_H

#include "device/backend.h"

/* A back end whose allocations are only addresses. Each stream is a `double`: the time at which its
 * queued work ends. Only a mock GPU has more streams than one. */
bt_backend bt_mock_backend(bt_target target);

#endif
