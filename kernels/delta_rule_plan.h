/* For back ends: how the chunked delta rule lays out its workspace, and the phases that it runs.
 *
 * A line is one key head of one sample. Each of its chunks has a record of fp32 matrices, padded
 * with zeros to whole tiles. As many lines go at once, in a wave, as a bounded workspace holds. */
#ifndef BT_KERNELS_DELTA_RULE_PLAN_H
#define BT_KERNELS_DELTA_RULE_PLAN_H

#include "kernels/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    BT_DELTA_CHUNK = 64,  /* tokens */
    BT_DELTA_TILE = 32,   /* divides every size of a GEMM */
    BT_DELTA_BLOCKS = 396 /* of a GPU, each with temporaries of its own */
};

/* One value head's gates over a chunk. */
typedef struct {
    float own_log_decay[BT_DELTA_CHUNK];
    int32_t begins[BT_DELTA_CHUNK]; /* whether the token is the first of its document */
    /* The sum of log_decay since the chunk or the document began. Only differences of it are used,
     * which fp32 would leave with few digits under a strong decay. */
    double log_decay[BT_DELTA_CHUNK];
    int32_t document[BT_DELTA_CHUNK]; /* its first token, or -1 if that is before the chunk */
    float beta[BT_DELTA_CHUNK];
    float from_start[BT_DELTA_CHUNK]; /* what is left of the chunk's first state at the token */
    float from_start_beta[BT_DELTA_CHUNK]; /* that times beta */
    float to_end[BT_DELTA_CHUNK]; /* what is left of the token's update at the chunk's end */
} bt_delta_gates;

typedef struct {
    bt_delta_rule_backward_args args;
    bool backward;
    int width, value_width; /* padded */
    int64_t chunks;
    int64_t key_floats, value_floats; /* of a record: its first part, and each value head's */
    int64_t temporary_floats;         /* of a task */
    int64_t first_line, lines;        /* of the wave */
    float *records, *temporaries;     /* the latter only on a GPU */
} bt_delta_plan;

/* The tasks of a phase are independent of one another. */
typedef enum {
    BT_DELTA_PREPARE, /* for each chunk of each line: what needs no state */
    BT_DELTA_SCAN,    /* for each tile of columns of a state, or of its gradient: chunk by chunk */
    BT_DELTA_FINISH,  /* for each chunk of each line: the output, or the gradients */
} bt_delta_phase;

typedef bt_fault bt_delta_runner(const bt_delta_plan *plan, bt_delta_phase phase, int64_t tasks,
                                 const bt_launch *launch);

/* Without `backward`, only args->forward is read. */
bt_fault bt_delta_rule_run(const bt_delta_rule_backward_args *args, bool backward, bt_target target,
                           bt_delta_runner *run, const bt_launch *launch);

/* out = (accumulate ? out : 0) + keep * kept + factor * diag(row_scales) a diag(depth_scales) b^T.
 * `kept` and the scales may be NULL. */
typedef struct {
    int m, n, k;
    bt_gemm_operand a, b;
    float *out;
    int stride; /* of out and kept */
    bool accumulate;
    float factor, keep;
    const float *kept, *row_scales, *depth_scales;
} bt_delta_matmul;

#ifdef __cplusplus
}
#endif

#endif
