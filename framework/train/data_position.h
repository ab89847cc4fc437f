/* Resumes each source of the data mixture where a checkpoint left it. */
#ifndef BT_TRAIN_DATA_POSITION_H
#define BT_TRAIN_DATA_POSITION_H

#include "data/dataset.h"
#include "io/checkpoint/checkpoint.h"

/* The dataset is fresh, and is the spec's. */
bt_status bt_data_position_resume(bt_dataset *dataset, const bt_spec *spec,
                                  const bt_checkpoint *checkpoint, bt_error *err);

#endif
