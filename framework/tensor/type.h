/* Sizes, comparison and text of tensor types. */
#ifndef BT_TENSOR_TYPE_H
#define BT_TENSOR_TYPE_H

#include <stdbool.h>
#include <stddef.h>

#include "blutrain/tensor.h"

/* Far above any device, and far enough below 2^63 that sums of sizes cannot overflow. */
#define BT_MAX_ELEMENTS ((int64_t)1 << 44)

/* fp8 E4M3. Only the fp8 pass makes it, for GEMM operands. */
#define BT_F8 ((bt_dtype)(BT_BOOL + 1))

typedef struct {
    bt_dtype dtype;
    bt_shape shape;
} bt_type;

size_t bt_dtype_bytes(bt_dtype dtype);
const char *bt_dtype_name(bt_dtype dtype);
bool bt_dtype_is_real(bt_dtype dtype);
bool bt_dtype_is_native(bt_dtype dtype); /* fp32 or bf16, which the hand-written kernels take */

/* Every size is positive, and there are at most BT_MAX_ELEMENTS. */
bool bt_shape_is_valid(const bt_shape *shape);
int64_t bt_shape_elements(const bt_shape *shape);
int bt_shape_find(const bt_shape *shape, bt_role role);    /* the first such dim, or -1 */
bool bt_shape_equal(const bt_shape *a, const bt_shape *b); /* in sizes and roles */

size_t bt_type_bytes(const bt_type *type);
bool bt_type_equal(const bt_type *a, const bt_type *b);

typedef struct {
    char text[256];
} bt_type_name;

bt_type_name bt_type_text(const bt_type *type); /* bf16[batch 4, seq 64, 8] */

#endif
