/* Opens the tabular data that a spec names, for classifiers. */
#ifndef BT_TRAIN_TABLES_H
#define BT_TRAIN_TABLES_H

#include "data/dataset.h"
#include "spec/spec.h"

/* Takes the encoding from the folder `checkpoint`, or with NULL from the training rows, and settles
 * the model's features and classes. The caller destroys *out either way. */
bt_status bt_tables_open_encoding(bt_spec *spec, const char *checkpoint, bt_encoding **out,
                                  bt_error *err);

/* The encoding is borrowed. The caller closes *out either way. */
bt_status bt_tables_open_dataset(const bt_spec *spec, const bt_encoding *encoding, bt_dataset **out,
                                 bt_error *err);

/* Logs how the columns were understood. */
void bt_tables_announce(const bt_encoding *encoding);

#endif
