/* NumPy's .npy format, for arrays of integers. In a file of SFT examples a second array
 * follows the ids: a row that starts with BT_SPANS_VERSION, and then a row for each span. */
#ifndef BT_DATA_NPY_H
#define BT_DATA_NPY_H

#include "data/token_file.h"

#define BT_NPY_MAGIC "\x93NUMPY"

enum { BT_NPY_HEADER_BYTES = 128, BT_SPANS_VERSION = 1 };

/* Describes the ids in `file->mapping`, which starts with the magic. Rows follow one another. */
bt_status bt_npy_parse(bt_token_file *file, bt_error *err);

/* The header for an array of unsigned integers, which is flat with 0 columns. */
void bt_npy_format_header(char header[BT_NPY_HEADER_BYTES], int width, int64_t rows, int columns);

/* Whether its header is one of those. The first release wrote the same header as NumPy. */
bool bt_npy_is_own(const bt_mapping *file);

#endif
