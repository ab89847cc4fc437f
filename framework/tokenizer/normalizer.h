/* The "normalizer" of a tokenizer.json: NFC, Prepend and Replace, in any sequence. */
#ifndef BT_TOKENIZER_NORMALIZER_H
#define BT_TOKENIZER_NORMALIZER_H

#include <jansson.h>

#include "base/text.h"

enum { BT_NORMALIZER_STEPS_MAX = 8, BT_NORMALIZER_STRING_MAX = 32 };

typedef struct {
    enum { BT_NORMALIZE_NFC, BT_NORMALIZE_PREPEND, BT_NORMALIZE_REPLACE } kind;
    char pattern[BT_NORMALIZER_STRING_MAX + 1], content[BT_NORMALIZER_STRING_MAX + 1];
} bt_normalizer_step;

/* Start it as {0}. It owns no memory. */
typedef struct {
    bt_normalizer_step steps[BT_NORMALIZER_STEPS_MAX];
    size_t count;
} bt_normalizer;

bt_status bt_normalizer_read(const json_t *definition, bt_normalizer *normalizer, bt_error *err);

/* Reads a Replace, which decoders have too. */
bt_status bt_replace_read(const json_t *definition, bt_normalizer_step *step, bt_error *err);

/* Rewrites valid UTF-8 in place. Text that `continues` earlier text gets no Prepend. False when
 * memory runs out. */
bool bt_normalize(const bt_normalizer *normalizer, bool continues, bt_text *text);

#endif
