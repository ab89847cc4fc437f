/* The weight mapping: which tensors of a Hugging Face model make up each of our parameters, by the
 * family's rules. Both sides are seen as matrices with a row for each output, so that a row of the
 * tensor is a row of ours. */
#ifndef BT_IO_HUGGINGFACE_NAMES_H
#define BT_IO_HUGGINGFACE_NAMES_H

#include "base/array.h"
#include "base/error.h"
#include "blutrain/model.h"
#include "spec/spec.h"

/* Our rows come in groups. These `count` from each are a row range of the tensor. */
typedef struct {
    int64_t first, count;
} bt_rows_of_group;

typedef struct {
    char name[160];
    bt_shape shape;                        /* as it is stored */
    bool transposed;                       /* it is stored with a column for each output */
    int64_t first_element, rows, columns;  /* of the matrix within it */
    int64_t first_row, groups, group_rows; /* of ours */
    bt_rows_of_group ranges[3];            /* one after another */
} bt_hf_tensor;

typedef BT_ARRAY(bt_hf_tensor) bt_hf_tensors;

/* Replaces the list with the parameter's tensors, by the usual rules or by the alternative ones, of
 * which there may be none. The caller frees it either way. */
bt_status bt_hf_tensors_of(const bt_spec_model *model, bool alternative, const char *parameter,
                           const bt_shape *shape, bt_hf_tensors *out, bt_error *err);

/* Our row that a row of the tensor is. */
int64_t bt_hf_tensor_row(const bt_hf_tensor *tensor, int64_t row);

/* A matrix in MXFP4 is two tensors of bytes, with a row for each output whatever the model:
 * NAME_blocks [rows, columns / 32, 16] and NAME_scales [rows, columns / 32]. Joined experts keep
 * their first dim. */
bool bt_hf_tensor_can_pack(const bt_hf_tensor *tensor);
bt_hf_tensor bt_hf_tensor_packed(const bt_hf_tensor *tensor, bool scales);

/* Without the prefix that only some of the family's files have. */
const char *bt_without_prefix(const bt_family *family, const char *name);

#endif
