/* The smoke test of `bt doctor --slurm`: a few steps of a tiny model on two nodes, submitted like
 * any other job, whose ranks then measure the hardware. */
#ifndef BT_COORDINATOR_CLI_SMOKE_TEST_H
#define BT_COORDINATOR_CLI_SMOKE_TEST_H

#include "base/files.h"
#include "coordinator/cli/command.h"
#include "spec/hardware_file.h"

typedef struct {
    bool found;
    bt_path detail;
} bt_finding;

typedef struct {
    const char *name, *fix;
    bt_finding result;
} bt_smoke_test_finding;

enum { BT_SMOKE_TEST_FINDINGS = 6 };

/* Waits for the job. Its folder, below the working folder, stays only if it fails. `measured` gains
 * an entry if the ranks have made one. */
bt_status bt_smoke_test_run(const bt_invocation *call,
                            bt_smoke_test_finding findings[BT_SMOKE_TEST_FINDINGS],
                            bt_hardware_entries *measured, bt_error *err);

#endif
