/* Objectives: what a training step minimises, and the metrics that it reports. */
#ifndef BLUTRAIN_OBJECTIVE_H
#define BLUTRAIN_OBJECTIVE_H

#include "blutrain/model.h"

/* The model that is being trained. */
typedef struct bt_model bt_model;

/* Traces its forward pass on the micro-batch. Call it once. */
bt_prediction bt_forward(bt_graph *g, const bt_model *model);

/* Then traces the objective's `frozen_model` on the same micro-batch, with no dropout and no
 * gradient. */
bt_prediction bt_forward_frozen(bt_graph *g, const bt_model *model);

/* An input that the batch loader binds by name. Text has "tokens", "positions" and "labels", each
 * BT_I32 [batch, seq], where a masked label, such as the prompt's in SFT, is -1. A table has fp32
 * "features" [batch, count], "labels" [batch, 1] and fp32 "class_weights" [classes].
 *
 * A row of pairs holds both sides, as two documents, and fp32 "sides" is 1 in the chosen one and -1
 * in the rejected. Rows of prompts pack each with a sampled completion, whose tokens alone have
 * labels, with fp32 "advantages" and "sampler_log_probs". All three have the labels' shape. */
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
 * not count. Under BT_PER_SAMPLE, x may also be [batch]. */
bt_value bt_batch_mean(bt_graph *g, bt_value x);

/* The labels' log-probabilities under softmax(logits / temperature); 0 where masked. */
bt_value bt_label_log_probs(bt_graph *g, bt_prediction model, double temperature);

/* Each token's KL(teacher || student) at that temperature, in fp32, over the ids that both have.
 * The teacher gets no gradient, and neither's logits are ever whole in memory. */
bt_value bt_kl_divergence(bt_graph *g, bt_prediction teacher, bt_prediction student,
                          double temperature);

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
    /* "teacher", which objective.teacher must name; or "reference", which is the starting weights
     * unless objective.reference names another. */
    const char *frozen_model;
} bt_objective;

#endif
