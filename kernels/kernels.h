/* The table of kernels that a back end fills, and each back end's entries. */
#ifndef BT_KERNELS_KERNELS_H
#define BT_KERNELS_KERNELS_H

/* Ahead of the C linkage below, which their C++ forms cannot have. */
#include <math.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "kernels/attention.h"
#include "kernels/batch_norm.h"
#include "kernels/causal_conv.h"
#include "kernels/class_loss.h"
#include "kernels/decoding.h"
#include "kernels/delta_rule.h"
#include "kernels/dispatch.h"
#include "kernels/embedding.h"
#include "kernels/gemm.h"
#include "kernels/generated.h"
#include "kernels/head.h"
#include "kernels/labelled_rows.h"
#include "kernels/launch.h"
#include "kernels/loss.h"
#include "kernels/lstm.h"
#include "kernels/moe.h"
#include "kernels/newton_schulz.h"
#include "kernels/nf4.h"
#include "kernels/norm.h"
#include "kernels/optim.h"
#include "kernels/pad.h"
#include "kernels/pointwise.h"
#include "kernels/qk_norm_rope.h"
#include "kernels/quantize.h"
#include "kernels/reduce.h"
#include "kernels/stand_in.h"
#include "kernels/strided.h"
#include "kernels/window.h"

typedef struct bt_kernels {
/* NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a member's name. */
#define BT_KERNEL(name) bt_fault (*name)(const bt_##name##_args *args, const bt_launch *launch);
#include "kernels/kernels.def"
#undef BT_KERNEL
} bt_kernels;

#define BT_KERNEL(name)                                                                            \
    bt_fault bt_cpu_##name(const bt_##name##_args *args, const bt_launch *launch);                 \
    bt_fault bt_cuda_##name(const bt_##name##_args *args, const bt_launch *launch);
#include "kernels/kernels.def"
#undef BT_KERNEL

/* The vector instructions that the CPU kernels chose: "avx512", "avx2" or "portable". */
const char *bt_cpu_instruction_set(void);

/* Makes and frees launch->library, once per device, with that device current. */
bt_fault bt_cuda_library_open(bt_launch *launch);
void bt_cuda_library_close(bt_launch *launch);

/* The CUDA back end's `increment`. */
bt_fault bt_cuda_increment(const bt_launch *launch, volatile uint64_t *counter);

#ifdef __cplusplus
}
#endif

#endif
