/* JSON Lines, in which each line is a document: {"text"}, {"prompt", "completion"} or
 * {"messages"}. */
#ifndef BT_DATA_JSON_LINES_H
#define BT_DATA_JSON_LINES_H

#include "data/token_file.h"
#include "tokenizer/tokenizer.h"

/* Start it as {0}, and free both lists. */
typedef struct {
    bt_token_list ids;
    BT_ARRAY(bt_span) spans;
    bool has_examples; /* documents with a prompt, which must be kept whole and apart */
    bool has_warned;   /* of a role or a weight; once is enough */
} bt_encoded;

typedef struct {
    const char *path;
    int64_t first_line;
    const char *text; /* whole lines of UTF-8 */
    size_t length;
} bt_lines;

/* Appends the lines' documents, using threads. */
bt_status bt_json_lines_encode(const bt_tokenizer *tokenizer, bt_lines lines, bt_encoded *out,
                               bt_error *err);

#endif
