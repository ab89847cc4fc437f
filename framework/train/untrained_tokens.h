/* A base model has often never seen its chat tokens, whose rows in the head are then all alike.
 * With a frozen head, as under LoRA, it cannot learn to choose one of them, and so never stops. */
#ifndef BT_TRAIN_UNTRAINED_TOKENS_H
#define BT_TRAIN_UNTRAINED_TOKENS_H

#include "data/dataset.h"
#include "io/checkpoint/checkpoint.h"

/* Looks at the stop tokens among the first samples' labels. */
bt_status bt_warn_of_untrained_tokens(const bt_spec *spec, const bt_checkpoint *start,
                                      const bt_tokenizer *tokenizer, const bt_dataset *dataset,
                                      bt_error *err);

#endif
