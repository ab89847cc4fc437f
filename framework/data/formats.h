/* What a data file holds, told by its content. A format that we cannot read is refused by name. */
#ifndef BT_DATA_FORMATS_H
#define BT_DATA_FORMATS_H

#include "data/token_file.h"

/* Folders of shards store a hash of these numbers. JSON is lines, or one array. */
typedef enum { BT_FILE_TEXT, BT_FILE_JSON, BT_FILE_TOKENS, BT_FILE_PARQUET } bt_file_kind;

/* What the user says of token files that have no header. */
typedef enum { BT_BARE_UNKNOWN, BT_BARE_UINT16, BT_BARE_UINT32 } bt_bare_format;

bt_status bt_file_kind_of(const char *path, bt_bare_format bare, bt_file_kind *kind, bt_error *err);

/* On success the caller unmaps `file->mapping`. */
bt_status bt_token_file_open(const char *path, bt_bare_format bare, bt_token_file *file,
                             bt_error *err);

#endif
