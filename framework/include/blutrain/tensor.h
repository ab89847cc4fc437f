/* The types of tensors. Each dimension has a role, such as batch or heads, which decides how it is
 * sharded. */
#ifndef BLUTRAIN_TENSOR_H
#define BLUTRAIN_TENSOR_H

#include <stdint.h>

/* A BT_BOOL is a byte that is 0 or 1. */
typedef enum { BT_F32, BT_BF16, BT_F16, BT_I32, BT_I64, BT_BOOL } bt_dtype;

typedef enum {
    BT_ROLE_NONE,
    BT_ROLE_BATCH,
    BT_ROLE_SEQ,
    BT_ROLE_EMBED,
    BT_ROLE_HEADS,
    BT_ROLE_FFN,
    BT_ROLE_VOCAB,
    BT_ROLE_EXPERT,
} bt_role;

typedef struct {
    int64_t size;
    bt_role role;
} bt_dim;

enum { BT_MAX_RANK = 8 };

/* Row-major. Rank 0 is one number. */
typedef struct {
    int rank;
    bt_dim dims[BT_MAX_RANK];
} bt_shape;

#define BT_DIMS(...) ((bt_shape){sizeof((bt_dim[]){__VA_ARGS__}) / sizeof(bt_dim), {__VA_ARGS__}})
#define BT_SCALAR ((bt_shape){0})

#endif
