/* A program on a device, with memory behind every value. Running it allocates nothing. */
#ifndef BT_RUNTIME_EXECUTABLE_H
#define BT_RUNTIME_EXECUTABLE_H

#include "comm/group.h"
#include "runtime/program.h"
#include "tensor/tensor.h"

typedef struct bt_executable bt_executable;

/* Everything passed in is borrowed. Programs that never run at once may share an arena; with NULL
 * the executable takes its own. `group` may be NULL for a program with no collectives. */
bt_status bt_executable_create(const bt_program *program, bt_device *device, const bt_group *group,
                               void *arena, bt_executable **out, bt_error *err);
void bt_executable_destroy(bt_executable *executable); /* accepts NULL */

const bt_program *bt_executable_program(const bt_executable *executable);

/* Gives a port its memory, before the first run. A port that the program lacks is passed over, so
 * one set of tensors can serve several programs. */
bt_status bt_executable_bind(bt_executable *executable, const char *name, bt_port_kind kind,
                             const bt_tensor *tensor, bt_error *err);

/* Queues the program. On a GPU the second run records a CUDA graph, which later runs replay: the
 * first has then loaded the kernels and connected the ranks, which cannot be recorded. */
bt_status bt_executable_run(bt_executable *executable, bt_error *err);

/* Runs it once, waits, and gives each node's time. */
bt_status bt_executable_time(bt_executable *executable, double *node_seconds, bt_error *err);

#endif
