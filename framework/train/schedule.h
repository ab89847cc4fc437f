#ifndef BT_TRAIN_SCHEDULE_H
#define BT_TRAIN_SCHEDULE_H

#include "spec/spec.h"

/* The learning-rate schedule: linear warm-up, then cosine, linear, WSD or constant. Steps count
 * from 1. */
double bt_learning_rate(const bt_spec *spec, int64_t step);

#endif
