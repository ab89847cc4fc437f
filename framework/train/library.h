/* A user's architecture, from the shared object that model.library names. */
#ifndef BT_TRAIN_LIBRARY_H
#define BT_TRAIN_LIBRARY_H

#include "train/model.h"

/* Sets the model's `build` and options. The object stays loaded. */
bt_status bt_model_library_open(const bt_spec_model *spec, bt_model *model, bt_error *err);

#endif
