/* Which tensors of a Hugging Face model make up each of our parameters.
 *
 * Both sides are seen as matrices with a row for each output, so that a row of theirs is a row of
 * ours. We interleave what they keep apart: queries, keys and values; gates and their values. */
#ifndef BT_IO_HUGGINGFACE_NAMES_H
#define BT_IO_HUGGINGFACE_NAMES_H

#include "train/model.h"

/* Our rows come in groups. These `count` from each are a stretch of a tensor of theirs. */
typedef struct {
    int64_t first, count;
} bt_rows_of_group;

typedef struct {
    char name[160];
    bt_shape shape;                        /* as it is stored */
    bool transposed;                       /* it is stored with a column for each output */
    int64_t first_element, rows, columns;  /* of the matrix within it */
    int64_t first_row, groups, group_rows; /* of ours */
    bt_rows_of_group stretches[3];         /* one after another */
} bt_counterpart;

typedef BT_ARRAY(bt_counterpart) bt_counterparts;

typedef enum {
    BT_NAMING_GPT2,
    BT_NAMING_LLAMA,
    BT_NAMING_MIXTRAL,
    BT_NAMING_JOINED_EXPERTS, /* as transformers 5 holds Mixtral in memory */
} bt_naming;

bt_naming bt_naming_of(const bt_spec_model *model);

/* Replaces the list with the parameter's counterparts. The caller frees it either way. */
bt_status bt_counterparts_of(bt_naming naming, const char *parameter, const bt_shape *shape,
                             bt_counterparts *out, bt_error *err);

/* Our row that a row of theirs is. */
int64_t bt_counterpart_row(const bt_counterpart *theirs, int64_t row);

/* A matrix in MXFP4 is two tensors of bytes, with a row for each output whatever the model:
 * NAME_blocks [rows, columns / 32, 16] and NAME_scales [rows, columns / 32]. */
bool bt_counterpart_can_pack(const bt_counterpart *theirs);
bt_counterpart bt_counterpart_packed(const bt_counterpart *theirs, bool scales);

/* Without the "model." or "transformer." that only some files have. */
const char *bt_without_prefix(const char *name);

/* The whole model on one token, for its parameters. The caller destroys *out either way. */
bt_status bt_trace_parameters(const bt_spec_model *spec, bt_graph **out, bt_error *err);

#endif
