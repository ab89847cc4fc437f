/* The gradient norm and the weight norm of each layer, for `train.layer_norms`. */
#ifndef BT_TRAIN_LAYER_NORMS_H
#define BT_TRAIN_LAYER_NORMS_H

#include "train/model.h"

/* "grad_norm/LAYER" and "weight_norm/LAYER" in turn, for each layer with trained parameters. A
 * parameter's layer is its name through the first number ("layer.3"), or else its first part. */
typedef BT_ARRAY(bt_name) bt_metric_names;

/* Of the whole model, so that every rank has the same list. The caller frees it either way. */
bt_status bt_layer_norm_names(const bt_spec_model *spec, bt_metric_names *names, bt_error *err);

/* The index of the parameter's gradient norm, which its weight norm follows; or the list's count.
 */
size_t bt_layer_norm_index(const bt_metric_names *names, const char *parameter);

#endif
