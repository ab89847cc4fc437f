#include "tensor/type.h"

#include <inttypes.h>
#include <stdio.h>

static const struct {
    const char *name;
    size_t bytes;
} dtypes[] = {
    [BT_F32] = {"f32", 4}, [BT_BF16] = {"bf16", 2}, [BT_F16] = {"f16", 2}, [BT_I32] = {"i32", 4},
    [BT_I64] = {"i64", 8}, [BT_BOOL] = {"bool", 1}, [BT_F8] = {"f8", 1},
};

static const char *const role_labels[] = {
    [BT_ROLE_NONE] = "",        [BT_ROLE_BATCH] = "batch ",   [BT_ROLE_SEQ] = "seq ",
    [BT_ROLE_EMBED] = "embed ", [BT_ROLE_HEADS] = "heads ",   [BT_ROLE_FFN] = "ffn ",
    [BT_ROLE_VOCAB] = "vocab ", [BT_ROLE_EXPERT] = "expert ",
};

size_t bt_dtype_bytes(bt_dtype dtype)
{
    return dtypes[dtype].bytes;
}

const char *bt_dtype_name(bt_dtype dtype)
{
    return dtypes[dtype].name;
}

bool bt_dtype_is_real(bt_dtype dtype)
{
    return dtype <= BT_F16;
}

bool bt_dtype_is_native(bt_dtype dtype)
{
    return dtype == BT_F32 || dtype == BT_BF16;
}

bool bt_shape_is_valid(const bt_shape *shape)
{
    int64_t room = BT_MAX_ELEMENTS;
    for (int i = 0; i < shape->rank; i++) {
        if (shape->dims[i].size < 1 || shape->dims[i].size > room)
            return false;
        room /= shape->dims[i].size;
    }
    return true;
}

int64_t bt_shape_elements(const bt_shape *shape)
{
    int64_t elements = 1;
    for (int i = 0; i < shape->rank; i++)
        elements *= shape->dims[i].size;
    return elements;
}

int bt_shape_find(const bt_shape *shape, bt_role role)
{
    for (int dim = 0; dim < shape->rank; dim++)
        if (shape->dims[dim].role == role)
            return dim;
    return -1;
}

bool bt_shape_equal(const bt_shape *a, const bt_shape *b)
{
    if (a->rank != b->rank)
        return false;
    for (int i = 0; i < a->rank; i++)
        if (a->dims[i].size != b->dims[i].size || a->dims[i].role != b->dims[i].role)
            return false;
    return true;
}

size_t bt_type_bytes(const bt_type *type)
{
    return (size_t)bt_shape_elements(&type->shape) * bt_dtype_bytes(type->dtype);
}

bool bt_type_equal(const bt_type *a, const bt_type *b)
{
    return a->dtype == b->dtype && bt_shape_equal(&a->shape, &b->shape);
}

bt_type_name bt_type_text(const bt_type *type)
{
    bt_type_name name;
    char *end = name.text + sprintf(name.text, "%s[", bt_dtype_name(type->dtype));
    for (int i = 0; i < type->shape.rank; i++) {
        bt_dim dim = type->shape.dims[i];
        end += sprintf(end, "%s%s%" PRId64, i ? ", " : "", role_labels[dim.role], dim.size);
    }
    sprintf(end, "]");
    return name;
}
