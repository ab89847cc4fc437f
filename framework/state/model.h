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
    bool within_documents;         /* attention reaches back only to where the positions restart */
    const struct bt_model *frozen; /* the objective's reference model or teacher, or NULL */
    const char *frozen_name;
    bool frozen_is_start; /* it is this model with its starting weights */
};

/* The sizes that the spec leaves to the data must be known by now. */
bt_status bt_model_from_spec(const bt_spec_model *spec, bt_model *out, bt_error *err);

/* A copy that borrows everything, and describes the base model alone. */
bt_spec_model bt_model_without_adapters(const bt_spec_model *spec);

/* Likewise the objective's reference model or teacher. */
bt_spec_model bt_frozen_model_spec(const bt_spec *spec);

/* The shape of tokens, positions and labels. A table's row is a sequence of one. */
bt_shape bt_token_shape(int64_t rows, int64_t sequence);

typedef struct {
    const char *name;
    bt_type type;
    bool is_label; /* only an objective reads it */
} bt_batch_column;

enum { BT_BATCH_COLUMNS = 5 };

/* What the data loader offers for that model and data, as bt_batch_input() describes it. Returns
 * the number of columns. */
int bt_batch_columns(const bt_spec_model *spec, bt_data_kind reads, bt_shape tokens,
                     bt_batch_column columns[BT_BATCH_COLUMNS]);

/* What one of train.batch's samples is to the model: a pair is one row of both sides, and a prompt
 * has a row for each completion. */
typedef struct {
    int64_t rows, length;
} bt_sample_shape;

bt_sample_shape bt_sample_shape_of(const bt_spec *spec);
int64_t bt_tokens_per_sample(const bt_spec *spec);

/* Adds the model's inputs, and its forward pass. */
bt_prediction bt_model_trace(const bt_model *model, bt_graph *g, bt_shape tokens);

/* The whole model on one token, for its parameters. The caller destroys *out either way. */
bt_status bt_trace_parameters(const bt_spec_model *spec, bt_graph **out, bt_error *err);

/* Both are 0 if the model cannot be traced. */
int64_t bt_parameter_count(const bt_spec_model *spec);

/* Of training, for MFU. NaN for a model of tables, which uses a weight many times a row. */
double bt_flops_per_token(const bt_spec_model *spec, int64_t sequence);

/* Fails the graph with the first mistake in reading that section's fields. */
void bt_report_config(bt_graph *g, const bt_config *fields, const char *section);

#endif
