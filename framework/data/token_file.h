/* Token ids in a file, read in place. */
#ifndef BT_DATA_TOKEN_FILE_H
#define BT_DATA_TOKEN_FILE_H

#include <stdint.h>

#include "base/files.h"

enum {
    BT_SPAN_UNMASKED = 1,
    BT_SPAN_BEGINS_DOCUMENT = 2,
    BT_SPAN_REJECTED = 4, /* of a preference pair's second document, which follows the chosen one */
    /* Only in the token cache: after a prompt, the JSON of its row, in ids of four bits. So prompts
     * are mixed, shuffled and fingerprinted as all examples are. */
    BT_SPAN_ROW_TEXT = 8,
};

/* The loss mask, run-length encoded: a span covers the ids from `start` up to the next span's. */
typedef struct {
    int64_t start, marks;
} bt_span;

typedef struct {
    bt_mapping mapping;
    const char *format;
    const unsigned char *ids; /* within the mapping, and perhaps unaligned */
    int64_t count;
    int width; /* of an id: 1, 2, 4 or 8 bytes */
    bool is_signed, is_big_endian;
    const unsigned char *spans; /* likewise; only a file of SFT examples has any */
    int64_t span_count;
} bt_token_file;

/* The id at a position, as it is stored. */
int64_t bt_token_file_at(const bt_token_file *file, int64_t position);

/* Copies `count` ids. Returns how many of them come before the first outside [0, vocab). */
int64_t bt_token_file_read(const bt_token_file *file, int64_t first, int64_t count, int64_t vocab,
                           int32_t *out);

/* After the last span comes an empty document, at the end of the ids. */
bt_span bt_token_file_span(const bt_token_file *file, int64_t index);

/* Sets `ids`, if exactly `count` of them lie between these offsets of the mapping. */
bt_status bt_token_file_place(bt_token_file *file, size_t offset, size_t end, bt_error *err);

#endif
