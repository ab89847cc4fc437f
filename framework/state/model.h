/* The spec's model, ready to be traced. */
#ifndef BT_STATE_MODEL_H
#define BT_STATE_MODEL_H

#include "blutrain/objective.h"
#include "graph/graph.h"
#include "spec/spec.h"

/* It borrows the spec. */
struct bt_model {
    const bt_spec_model *spec;
    bt_family family;
    bt_model_config config;
    bool within_documents; /* attention reaches back only to where the positions restart */
};

/* The sizes that the spec leaves to the data must be known by now. */
bt_status bt_model_from_spec(const bt_spec_model *spec, bt_model *out, bt_error *err);

/* The shape of tokens, positions and labels. A table's row is a sequence of one. */
bt_shape bt_token_shape(int64_t rows, int64_t sequence);

typedef struct {
    const char *name;
    bt_type type;
    bool is_label; /* only an objective reads it */
} bt_batch_column;

enum { BT_BATCH_COLUMNS = 3 };

/* What the data loader offers for that model, as bt_batch_input() describes it. */
void bt_batch_columns(const bt_spec_model *spec, bt_shape tokens,
                      bt_batch_column columns[BT_BATCH_COLUMNS]);

/* Adds the model's inputs, and its forward pass. */
bt_prediction bt_model_trace(const bt_model *model, bt_graph *g, bt_shape tokens);

/* The whole model on one token, for its parameters. The caller destroys *out either way. */
bt_status bt_trace_parameters(const bt_spec_model *spec, bt_graph **out, bt_error *err);

/* Both are 0 if the model cannot be traced. */
int64_t bt_parameter_count(const bt_spec_model *spec);
double bt_flops_per_token(const bt_spec_model *spec, int64_t sequence); /* of training, for MFU */

/* Fails the graph with the first mistake in reading that section's fields. */
void bt_report_config(bt_graph *g, const bt_config *fields, const char *section);

#endif
