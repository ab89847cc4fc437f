/* What a data file holds, told by its content. A format that we cannot read is refused by name. */
#ifndef BT_DATA_FORMATS_H
#define BT_DATA_FORMATS_H

#include "data/token_file.h"

bt_status bt_file_holds_text(const char *path, bool *text, bt_error *err);

/* On success the caller unmaps `file->mapping`. */
bt_status bt_token_file_open(const char *path, bt_token_file *file, bt_error *err);

#endif
