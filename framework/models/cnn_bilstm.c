/* A classifier of a table's rows. It reads a row's features as a series of one channel: a
 * convolution, max pooling and batch norm shorten that, and LSTMs go over it in both directions. */
#include <math.h>
#include <string.h>

#include "blutrain/signals.h"
#include "models/released.h"

static bt_value convolve(bt_graph *g, const bt_classifier_config *c, bt_value features)
{
    const bt_shape rows = bt_shape_of(g, features);
    const bt_window kernel = {{{c->kernel, .padding = c->kernel / 2}}};
    bt_value x = bt_reshape(g, features, BT_DIMS(rows.dims[0], rows.dims[1], {1, BT_ROLE_NONE}));
    x = bt_convolution_layer(g, "convolution", x, c->channels, kernel);
    x = bt_nonlinearity(g, x, c->activation);

    /* With this padding, no feature falls off the end. */
    const int missing =
        c->pool - 1 - (int)((bt_shape_of(g, x).dims[1].size + c->pool - 1) % c->pool);
    x = bt_max_pool(g, x, (bt_window){{{c->pool, c->pool, .padding = (missing + 1) / 2}}});
    return bt_batch_norm_layer(g, "norm", x, c->norm_epsilon);
}

bt_value bt_cnn_bilstm(bt_graph *g, const bt_classifier_config *c, bt_value features)
{
    bt_value x = convolve(g, c, features);
    for (int layer = 0; layer < c->layers; layer++) {
        bt_block_begin(g, "layer", layer);
        x = bt_lstm_layer(g, "lstm", x, c->hidden, true);
        x = bt_dropout(g, "dropout", x, c->dropout);
        bt_scope_end(g);
    }
    /* A place in the series stands for certain columns, so the head sees every one. */
    const double inputs = 2.0 * (double)c->hidden * (double)bt_shape_of(g, x).dims[1].size;
    return bt_linear(g, "head", x, BT_DIMS(c->classes),
                     (bt_linear_options){1 / sqrt(3 * inputs), true});
}

static bt_prediction build(bt_graph *g, const bt_model_config *c, bt_value features,
                           bt_value positions)
{
    (void)positions;
    const bt_classifier_config sizes = {
        .layers = c->layers,
        .kernel = (int)bt_config_integer(c->fields, "kernel"),
        .pool = (int)bt_config_integer(c->fields, "pool"),
        .hidden = c->ffn.size,
        .channels = {c->embed.size, BT_ROLE_NONE},
        .classes = {bt_config_integer(c->fields, "classes"), BT_ROLE_NONE},
        .activation = c->activation,
        .dropout = c->dropout,
        .norm_epsilon = c->norm_epsilon,
    };
    return (bt_prediction){bt_cnn_bilstm(g, &sizes, features), BT_NONE};
}

static const bt_field fields[] = {
    {"num_hidden_layers", .fallback = "1"},
    {"hidden_size", .fallback = "64"},
    {"intermediate_size", .fallback = "64"},
    {"activation", .fallback = "relu"},
    {"bias", .fallback = "true"},
    {"tie_word_embeddings", .fallback = "false"},
    {"num_attention_heads", .fallback = "1"},
    {"head_dim", .fallback = "1"},
    {"max_position_embeddings", .fallback = "1"},
    {0},
};

static void settle(bt_config *c)
{
    const char *foreign = bt_config_integer(c, "num_attention_heads") != 1 ? "num_attention_heads"
                          : bt_config_integer(c, "max_position_embeddings") != 1
                              ? "max_position_embeddings"
                          : !bt_config_flag(c, "bias")                         ? "bias"
                          : bt_config_has(c, "initializer_range")              ? "initializer_range"
                          : !strcmp(bt_config_word(c, "activation"), "swiglu") ? "activation"
                                                                               : NULL;
    if (foreign)
        bt_config_refuse(c, foreign, "cnn-bilstm cannot use this setting; leave it out");
    bt_refuse_experts(c);
    bt_released_settle(c, false);
}

const bt_family bt_family_cnn_bilstm = {
    sizeof(bt_family),
    "cnn-bilstm",
    build,
    .fields = {fields, bt_released_fields},
    .settle = settle,
    .reads = BT_READS_TABLE,
    .objective = "classify",
};
