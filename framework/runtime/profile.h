/* The profiler: each op's time in a step, beside its roofline bound. */
#ifndef BT_RUNTIME_PROFILE_H
#define BT_RUNTIME_PROFILE_H

#include "runtime/executable.h"

typedef struct {
    const bt_graph *graph;
    const bt_node *node;
    double seconds;
} bt_profile_event;

/* Start it as {0}. It borrows the programs that it has timed. */
typedef BT_ARRAY(bt_profile_event) bt_profile;

/* Runs one part of a program once, timing each node. */
bt_status bt_profile_run(bt_profile *profile, bt_executable *executable, bt_segment_id segment,
                         bt_error *err);

/* Logs a table of the ops, slowest first, and writes a trace that Perfetto opens. */
bt_status bt_profile_report(const bt_profile *profile, bt_device *device, bt_precision precision,
                            const char *trace_path, bt_error *err);

void bt_profile_release(bt_profile *profile);

#endif
