/* Token ids in a file, read in place. */
#ifndef BT_DATA_TOKEN_FILE_H
#define BT_DATA_TOKEN_FILE_H

#include <stdint.h>

#include "base/files.h"

typedef struct {
    bt_mapping mapping;
    const unsigned char *ids; /* within the mapping, and perhaps unaligned */
    int64_t count;
    int width; /* of an id: 1, 2, 4 or 8 bytes */
    bool is_signed, is_big_endian;
} bt_token_file;

/* The id at a position, as it is stored. */
int64_t bt_token_file_at(const bt_token_file *file, int64_t position);

/* Copies `count` ids. Returns how many of them come before the first outside [0, vocab). */
int64_t bt_token_file_read(const bt_token_file *file, int64_t first, int64_t count, int64_t vocab,
                           int32_t *out);

#endif
