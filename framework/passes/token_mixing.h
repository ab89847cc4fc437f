/* Decoding runs one token of each sequence at a time, and only attention has a KV cache. Any other
 * op that mixes tokens would decode without its history, so such a model is refused. */
#ifndef BT_PASSES_TOKEN_MIXING_H
#define BT_PASSES_TOKEN_MIXING_H

#include "train/model.h"

/* Traces the model, and names the first op other than attention that mixes along the sequence or
 * across the batch. */
bt_status bt_check_token_mixing(const bt_model *model, bt_error *err);

#endif
