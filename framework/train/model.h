/* The spec's model, ready to be traced. */
#ifndef BT_TRAIN_MODEL_H
#define BT_TRAIN_MODEL_H

#include "blutrain/model.h"
#include "graph/graph.h"
#include "spec/spec.h"

typedef struct {
    bt_architecture *build;
    bt_model_config config;
    int64_t features; /* above 0 for a classifier, which has a config of its own */
    bt_classifier_config classifier;
    int64_t lora_rank;
    double lora_alpha;
    bool within_documents; /* attention reaches back only to where the positions restart */
} bt_model;

/* The spec's vocabulary must be known by now. */
bt_status bt_model_from_spec(const bt_spec_model *spec, bt_model *out, bt_error *err);

/* Of the whole model, or 0 if it cannot be traced. */
int64_t bt_parameter_count(const bt_spec_model *spec);

/* The shape of tokens, positions and targets. */
bt_shape bt_token_shape(int64_t rows, int64_t sequence);

/* Adds the inputs "tokens" and "positions", and the model. A classifier has the input "features"
 * instead, and gives its logits as `hidden`, with no head. */
bt_prediction bt_model_trace(const bt_model *model, bt_graph *g, bt_shape tokens);

#endif
