/* NumPy's .npy format, for arrays of integers. */
#ifndef BT_DATA_NPY_H
#define BT_DATA_NPY_H

#include "data/token_file.h"

#define BT_NPY_MAGIC "\x93NUMPY"

enum { BT_NPY_HEADER_BYTES = 128 };

/* Describes the ids in `file->mapping`, which starts with the magic. Rows follow one another. */
bt_status bt_npy_parse(bt_token_file *file, bt_error *err);

/* The header for a flat array of unsigned ids. */
void bt_npy_format_header(char header[BT_NPY_HEADER_BYTES], int width, int64_t count);

#endif
