/* Objectives: what a training step minimises, and the metrics that it reports. */
#ifndef BLUTRAIN_OBJECTIVE_H
#define BLUTRAIN_OBJECTIVE_H

#include "blutrain/model.h"

/* The model that is being trained. */
typedef struct bt_model bt_model;

/* Traces its forward pass on the micro-batch. Call it once. */
bt_prediction bt_forward(bt_graph *g, const bt_model *model);

/* An input that the batch loader binds by name. Text has "tokens", "positions" and "labels", each
 * BT_I32 [batch, seq], where a masked label, such as the prompt's in SFT, is -1. A table has fp32
 * "features" [batch, count], "labels" [batch, 1] and fp32 "class_weights" [classes]. */
bt_value bt_batch_input(bt_graph *g, const char *name);

/* What a step's sum is divided by. It is counted over all micro-batches and ranks, so that no
 * layout changes the loss. */
typedef enum {
    BT_PER_LABEL, /* unmasked labels; in a table, each counts as its class's weight */
    BT_PER_SAMPLE,
} bt_normalizer;

/* One over the step's normalizer: an fp32 scalar. */
bt_value bt_loss_scale(bt_graph *g);

/* This micro-batch's part of the step's mean of x, which has the labels' shape. Masked labels do
 * not count. */
bt_value bt_batch_mean(bt_graph *g, bt_value x);

/* Reports bt_batch_mean of x under that name: in metrics.jsonl, TensorBoard, Prometheus and the
 * page, and as "validation/NAME" when validating. A model may call it too, and an optimizer. */
void bt_metric(bt_graph *g, const char *name, bt_value x);

/* `objective: {name: NAME}` takes model.library's `const bt_objective bt_objective_NAME`. */
typedef struct {
    size_t size; /* sizeof(bt_objective), which lets later versions add members */
    const char *name;
    /* Gives the micro-batch's part of the loss: an fp32 scalar, such as a bt_batch_mean. */
    bt_value (*loss)(bt_graph *g, const bt_model *model, const bt_config *options);
    const bt_field *fields; /* keys of the spec's `objective` section */
    bt_data_kind reads;
    bt_normalizer normalizer;
} bt_objective;

#endif
