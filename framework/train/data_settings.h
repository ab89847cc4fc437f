/* The spec's data keys, as the tokenizer and the readers take them. */
#ifndef BT_TRAIN_DATA_SETTINGS_H
#define BT_TRAIN_DATA_SETTINGS_H

#include "data/fields.h"
#include "spec/spec.h"
#include "tokenizer/tokenizer.h"

/* `continued` is the folder of the checkpoint whose run goes on, and must keep its tokens; or NULL.
 */
bt_status bt_data_settings_apply(const bt_spec_data *data, const char *continued,
                                 bt_tokenizer *tokenizer, bt_error *err);

/* The fields borrow from the spec. */
bt_status bt_data_settings_fields(const bt_spec_data *data, bt_fields *fields, bt_error *err);

#endif
