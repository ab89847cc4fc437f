/* The update program: sum the gradients over the ranks, clip them, and take the optimizer's step.
 */
#ifndef BT_TRAIN_UPDATE_H
#define BT_TRAIN_UPDATE_H

#include "blutrain/optim.h"
#include "spec/spec.h"
#include "state/store.h"
#include "train/layer_norms.h"

bt_adamw_settings bt_adamw_settings_of(const bt_spec_optimizer *optimizer);

/* Besides the buckets, it has the inputs "rates" and "step", and the result "grad_norm". */
void bt_update_trace(bt_graph *g, const bt_weights *weights, const bt_spec_optimizer *optimizer,
                     const bt_metric_names *metrics); /* if any, the output "metrics" has them */
bt_status bt_update_bind(bt_executable *update, const bt_weights *weights, bt_error *err);

#endif
