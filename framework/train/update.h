/* The update program: reduces the gradients over the ranks, clips them, and takes the optimizer's
 * step. Under ZeRO 1 and above each replica updates only its shard. */
#ifndef BT_TRAIN_UPDATE_H
#define BT_TRAIN_UPDATE_H

#include "state/store.h"
#include "train/layer_norms.h"

typedef struct {
    const bt_store *store;
    const bt_spec_optimizer *optimizer;
    const bt_metric_names *layer_norms; /* if there are any, the output "layer_norms" has them */
    int64_t trained_elements;           /* of the whole model */
} bt_update_source;

/* Besides the buckets, it has the inputs "rates" and "step", and the output "grad_norm". */
void bt_update_trace(bt_graph *g, const bt_update_source *source);
bt_status bt_update_bind(bt_executable *update, const bt_store *store, bt_error *err);

/* The name of the input that holds one slot of a bucket. */
bt_name bt_update_input_name(size_t bucket, bt_slot slot);

#endif
