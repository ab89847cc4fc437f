#ifndef BT_TRAIN_SCHEDULE_H
#define BT_TRAIN_SCHEDULE_H

#include "spec/spec.h"

/* The learning rate of a step, counted from 1. It depends on nothing else that runs. */
double bt_learning_rate(const bt_spec *spec, int64_t step);

#endif
