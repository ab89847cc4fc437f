/* The programs of a job and the memory that they need, made without a device. */
#ifndef BT_TRAIN_PLAN_H
#define BT_TRAIN_PLAN_H

#include "train/model.h"
#include "train/weights.h"

typedef enum {
    BT_PROGRAM_EVALUATE, /* adds a micro-batch's loss to "loss" */
    BT_PROGRAM_LEARN,    /* adds its gradients too */
    BT_PROGRAM_UPDATE,
    BT_PROGRAM_COUNT,
} bt_program_kind;

typedef struct {
    bt_program *programs[BT_PROGRAM_COUNT]; /* only the first, unless it is for training */
    bt_weights weights;                     /* laid out, not allocated */
    size_t arena_bytes;                     /* which the programs share */
} bt_plan;

typedef struct {
    int ranks;
    bool training;
    size_t room; /* bytes that each rank may take */
} bt_plan_request;

/* Settles the spec's micro_batch and recompute on the fastest that fit, or says what would help.
 * Its device, precision and vocabulary must be settled. The caller releases the plan either way. */
bt_status bt_plan_create(bt_spec *spec, bt_plan_request request, bt_plan *plan, bt_error *err);
void bt_plan_release(bt_plan *plan);

/* The sequences of a step that fall to each rank. The last rank may have fewer. */
int64_t bt_rows_per_rank(const bt_spec *spec, int ranks);

#endif
