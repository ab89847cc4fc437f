/* The names of the metrics that train.layer_norms asks for. */
#ifndef BT_TRAIN_LAYER_NORMS_H
#define BT_TRAIN_LAYER_NORMS_H

#include "train/metric_sums.h"

/* Adds "grad_norm/LAYER" and "weight_norm/LAYER" for each layer that a traced model trains. A layer
 * is a block such as "layer.3", or a parameter's first scope, such as "tokens". */
bt_status bt_layer_norm_names(bt_graph *model, bt_metric_names *names, bt_error *err);

/* The index of the two metrics of the parameter's layer, or names->count if it has none. */
size_t bt_layer_norm_index(const bt_metric_names *names, const char *parameter);

#endif
