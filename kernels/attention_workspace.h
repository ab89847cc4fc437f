/* How attention's backward pass lays out its workspace on each back end. */
#ifndef BT_KERNELS_ATTENTION_WORKSPACE_H
#define BT_KERNELS_ATTENTION_WORKSPACE_H

#include "kernels/attention.h"

/* On a GPU, one kernel leaves another notes on each block of queries; more of them with documents
 * or dropout. */
enum {
    BT_CUDA_ATTENTION_QUERIES = 64,
    BT_CUDA_ATTENTION_NOTE_BYTES = 512,
    BT_CUDA_ATTENTION_EXTRA_NOTE_BYTES = 1536,
};

/* With few KV heads there are too few tiles of keys to fill a GPU, so each GQA group is dealt to
 * this many blocks, whose partial dk and dv follow the notes. It depends on the sizes alone. */
int64_t bt_cuda_attention_splits(const bt_attention_args *args);
size_t bt_cuda_attention_note_bytes(const bt_attention_args *args);

/* Both are whole numbers of register tiles in every instruction set. */
enum { BT_CPU_ATTENTION_QUERIES = 32, BT_CPU_ATTENTION_KEYS = 48 };

/* Each key/value head's queries are dealt to `shares` tasks, so that few heads still fill many
 * threads. A task has `floats` for dk and as many for dv, in rows `stride` apart. */
typedef struct {
    int64_t shares, stride, floats;
} bt_cpu_attention_plan;

static inline bt_cpu_attention_plan bt_cpu_attention_plan_of(const bt_attention_args *args)
{
    enum { WANTED_TASKS = 32, SPARE_ROWS = 8, ROW_UNIT = 32 };
    const int64_t blocks = args->group * bt_ceil_div(args->sequence, BT_CPU_ATTENTION_QUERIES);
    const int64_t wanted = bt_ceil_div(WANTED_TASKS, args->batch * args->heads);
    const int64_t stride = bt_round_up(args->width, ROW_UNIT);
    const bt_cpu_attention_plan plan = {wanted < blocks ? wanted : blocks, stride,
                                        (args->sequence + SPARE_ROWS) * stride};
    return plan;
}

#endif
