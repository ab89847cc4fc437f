/* One sample of a language model, as the batch loader takes it. */
#ifndef BT_DATA_SAMPLE_H
#define BT_DATA_SAMPLE_H

#include <stdint.h>

#include "base/text.h"

enum { BT_NO_TARGET = -1 }; /* a masked label */

/* Start it as {0}, and free both lists. */
typedef struct {
    BT_ARRAY(int32_t) ids;
    bt_text row; /* the JSON object that it came from */
} bt_prompt;

/* Each array has `sequence` items. In packed examples, the positions start again from 0 in each
 * document, and in the padding. */
typedef struct {
    int32_t *inputs, *targets, *positions;
    bt_prompt *prompt; /* in their place, for a dataset of prompts */
} bt_sequence;

#endif
