/* A program on a device, with memory behind every value. Running it allocates nothing. */
#ifndef BT_RUNTIME_EXECUTABLE_H
#define BT_RUNTIME_EXECUTABLE_H

#include "comm/group.h"
#include "runtime/program.h"
#include "tensor/tensor.h"

typedef struct bt_executable bt_executable;

/* Everything passed in is borrowed. `arenas` has one of each kind, as large as the program asks.
 * `groups` may be NULL for a program with no collectives. */
bt_status bt_executable_create(const bt_program *program, bt_device *device,
                               const bt_groups *groups, void *const arenas[BT_ARENA_COUNT],
                               bt_executable **out, bt_error *err);
void bt_executable_destroy(bt_executable *executable); /* accepts NULL */

const bt_program *bt_executable_program(const bt_executable *executable);

/* Binds a graph input or output to memory, before the first run. A name that the program lacks is
 * ignored, so one set of tensors can serve several programs. */
bt_status bt_executable_bind(bt_executable *executable, const char *name, bt_graph_io_kind kind,
                             const bt_tensor *tensor, bt_error *err);

/* Says which of BT_FIRST_MICRO_BATCH and BT_LAST_MICRO_BATCH the next runs are. */
void bt_executable_set_micro_batch(bt_executable *executable, unsigned first_or_last);
bool bt_executable_skips(const bt_executable *executable, const bt_node *node);

/* Has the next runs leave so many SMs to collectives outside the program. It is 0 or always one
 * number. */
void bt_executable_leave_sms(bt_executable *executable, int sms);

/* Queues the next runs on that stream, and never captures them. */
void bt_executable_use_stream(bt_executable *executable, void *stream);

/* Has `hook` called before each node is queued, with the node's index. The program is then never
 * captured, so the hook may queue work on other streams. */
typedef bt_fault bt_node_hook(void *context, size_t node);
void bt_executable_call_before_nodes(bt_executable *executable, bt_node_hook *hook, void *context);

/* Queues one segment of the program. On a GPU its second run captures a CUDA graph, which later
 * runs replay. The first run loads the kernels, which cannot be captured. */
bt_status bt_executable_run(bt_executable *executable, bt_segment_id segment, bt_error *err);

/* Runs it once, waits, and gives the time of each of its nodes, at that node's index. */
bt_status bt_executable_time(bt_executable *executable, bt_segment_id segment, double *node_seconds,
                             bt_error *err);

#endif
