/* A stored model that reads one token at a time and predicts the next. */
#ifndef BT_INFER_DECODER_H
#define BT_INFER_DECODER_H

#include "train/checkpoint/checkpoint.h"

typedef struct bt_decoder bt_decoder;

/* The device is borrowed. `capacity` is the most tokens that the model sees at once. */
bt_status bt_decoder_create(const bt_checkpoint *checkpoint, bt_device *device,
                            bt_precision precision, int64_t capacity, bt_decoder **out,
                            bt_error *err);
void bt_decoder_destroy(bt_decoder *decoder); /* accepts NULL */

/* Reads a token. The model sees it and those last read at each earlier position. */
bt_status bt_decoder_read(bt_decoder *decoder, int32_t token, int32_t position, bt_error *err);

/* The logits of the token after the one last read: one for each id of the vocabulary. */
bt_status bt_decoder_logits(const bt_decoder *decoder, float *logits, bt_error *err);

#endif
