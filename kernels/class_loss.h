/* Weighted cross-entropy over rows of logits that are given whole, as a classifier's are. */
#ifndef BT_KERNELS_CLASS_LOSS_H
#define BT_KERNELS_CLASS_LOSS_H

#include "kernels/launch.h"

/* losses[i] = -weights[targets[i]] * ln softmax(logits[i])[targets[i]], or with `d_losses` the
 * gradient instead. A target that is no class gives no loss and a row of zeros. */
typedef struct {
    bt_real type;
    int64_t rows, classes;
    const void *logits;
    const int32_t *targets;
    const float *weights; /* NULL for ones */
    float *losses;
    const float *d_losses;
    void *d_logits;
} bt_class_loss_args;

BT_INLINE float bt_class_weight(const bt_class_loss_args *args, int32_t target)
{
    if (target < 0 || target >= args->classes)
        return 0;
    return args->weights ? args->weights[target] : 1;
}

#endif
