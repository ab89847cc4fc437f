/* Table look-ups. The caller has checked that every id is within the table. */
#ifndef BT_KERNELS_EMBEDDING_H
#define BT_KERNELS_EMBEDDING_H

#include "kernels/launch.h"

/* y[i] = table[ids[i]] + addend[i], for rows of `width`. */
typedef struct {
    bt_real type;
    int64_t count, entries, width;
    const int32_t *ids;
    const void *table, *addend;
    void *y;
} bt_embedding_args;

/* d_table = addend, or 0, plus every dy[i] at row ids[i]. When the addend is d_table itself,
 * rows that no id names are not touched. */
typedef struct {
    bt_real type; /* of dy */
    int64_t count, entries, width;
    const int32_t *ids;
    const void *dy;
    const float *addend;
    float *d_table;
} bt_embedding_backward_args;

size_t bt_embedding_backward_workspace(const bt_embedding_backward_args *args, bt_target target);

#endif
