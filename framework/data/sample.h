/* One sample of a language model, as the batch loader takes it. */
#ifndef BT_DATA_SAMPLE_H
#define BT_DATA_SAMPLE_H

#include <stdint.h>

enum { BT_NO_TARGET = -1 }; /* a masked label */

/* Each array has `sequence` items. In packed examples, the positions start again from 0 in each
 * document, and in the padding. */
typedef struct {
    int32_t *inputs, *targets, *positions;
} bt_sequence;

#endif
