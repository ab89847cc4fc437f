/* A run's checkpoints hold its model and its tokenizer, so once it has some it no longer needs the
 * run, model or tokenizer that it started from. */
#ifndef BT_SPEC_ORIGIN_H
#define BT_SPEC_ORIGIN_H

#include "spec/settings.h"

/* Where the spec's output has checkpoints, fills in from its stored spec what would have been read
 * from train.from or model.from, and accepts a data.tokenizer that has gone. */
bt_status bt_origin_recall(bt_settings *settings, bt_error *err);

#endif
