/* Embedding look-ups. The weight holds the `entries` ids from `first`; any other id has a row of
 * zeros. */
#ifndef BT_KERNELS_EMBEDDING_H
#define BT_KERNELS_EMBEDDING_H

#include "kernels/launch.h"

/* y[i] = weight[ids[i]] + addend[i], for rows of `width`. */
typedef struct {
    bt_real type;
    int64_t count, first, entries, width;
    const int32_t *ids;
    const void *weight, *addend;
    void *y;
} bt_embedding_args;

/* d_weight = addend, or 0, plus every dy[i] at row ids[i]. When the addend is d_weight itself,
 * rows that no id names are not touched. */
typedef struct {
    bt_real type; /* of dy */
    int64_t count, first, entries, width;
    const int32_t *ids;
    const void *dy;
    const float *addend;
    float *d_weight;
} bt_embedding_backward_args;

/* The id's row in the embedding matrix, or `entries` if it has none. */
BT_INLINE int64_t bt_vocabulary_row(int32_t id, int64_t first, int64_t entries)
{
    return id >= first && id - first < entries ? id - first : entries;
}

size_t bt_embedding_backward_workspace(const bt_embedding_backward_args *args, bt_target target);

#endif
