/* fp32 numbers that two tensors hold between them: a bf16 compute copy, and the remainder of
 * kernels/split_master.h. */
#ifndef BT_TENSOR_SPLIT_H
#define BT_TENSOR_SPLIT_H

#include "tensor/tensor.h"

/* Reads `count` numbers from `first` on. Both are multiples of BT_REMAINDER_BLOCK. */
bt_status bt_split_read(const bt_tensor *compute_copy, const bt_tensor *remainder, int64_t first,
                        int64_t count, float *numbers, bt_error *err);

/* Sets all the numbers, from the host or from an fp32 tensor on the compute copy's device. */
bt_status bt_split_write(const bt_tensor *compute_copy, const bt_tensor *remainder,
                         const float *numbers, bt_error *err);
bt_status bt_split_assign(const bt_tensor *compute_copy, const bt_tensor *remainder,
                          const bt_tensor *master, bt_error *err);

#endif
