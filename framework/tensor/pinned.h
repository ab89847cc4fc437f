/* Tensors in pinned host memory. The host reads and writes them as its own, and a GPU's kernels and
 * copy engines reach them at the same address. */
#ifndef BT_TENSOR_PINNED_H
#define BT_TENSOR_PINNED_H

#include "tensor/tensor.h"

/* Zeroed. For a CPU it is an ordinary tensor of that device. Release it either way. */
bt_status bt_pinned_create(bt_device *device, bt_type type, bt_tensor *out, bt_error *err);
void bt_pinned_release(const bt_device *device, bt_tensor *tensor); /* accepts {0} */

#endif
