#include "blutrain/nn.h"

static bool counts_rows(bt_dim dim)
{
    return dim.role == BT_ROLE_BATCH || dim.role == BT_ROLE_SEQ;
}

static bt_shape last_dim(const bt_graph *g, bt_value x)
{
    bt_shape shape = bt_shape_of(g, x);
    return shape.rank > 0 ? BT_DIMS(shape.dims[shape.rank - 1]) : BT_SCALAR;
}

bt_value bt_linear(bt_graph *g, const char *name, bt_value x, bt_shape features,
                   bt_linear_options options)
{
    bt_shape input = bt_shape_of(g, x), matrix = features;
    int rows = 0;
    while (rows < input.rank && counts_rows(input.dims[rows]))
        rows++;
    int contracted = input.rank - rows;
    if (features.rank < 0 || features.rank > BT_MAX_RANK - contracted)
        return bt_graph_fail(g, "the weight of %s would have over %d dims", name, BT_MAX_RANK);
    for (int i = rows; i < input.rank; i++)
        matrix.dims[matrix.rank++] = input.dims[i];

    bt_scope_begin(g, name);
    bt_value weight = bt_weight(g, "weight", matrix, options.deviation);
    bt_value bias = options.bias ? bt_coefficients(g, "bias", features, 0) : BT_NONE;
    bt_value y = bt_affine(g, x, weight, bias, contracted);
    bt_scope_end(g);
    return y;
}

bt_value bt_activated_linear(bt_graph *g, const char *name, bt_value x, bt_dim features,
                             bt_activation activation, bt_linear_options options)
{
    const bt_dim gate_and_value = {2, BT_ROLE_NONE};
    bt_shape shape =
        activation >= BT_SWIGLU ? BT_DIMS(features, gate_and_value) : BT_DIMS(features);
    bt_value y = bt_linear(g, name, x, shape, options);
    return bt_nonlinearity(g, y, activation);
}

bt_value bt_table(bt_graph *g, const char *name, bt_dim entries, bt_dim hidden_size,
                  double init_std)
{
    bt_scope_begin(g, name);
    bt_value embedding = bt_weight(g, "weight", BT_DIMS(entries, hidden_size), init_std);
    bt_scope_end(g);
    return embedding;
}

bt_value bt_layer_norm_layer(bt_graph *g, const char *name, bt_value x, double epsilon, bool bias)
{
    bt_scope_begin(g, name);
    bt_value weight = bt_coefficients(g, "gain", last_dim(g, x), 1);
    bt_value shift = bias ? bt_coefficients(g, "bias", last_dim(g, x), 0) : BT_NONE;
    bt_value y = bt_layer_norm(g, x, weight, shift, epsilon);
    bt_scope_end(g);
    return y;
}

bt_value bt_rms_norm_layer(bt_graph *g, const char *name, bt_value x, double epsilon)
{
    bt_scope_begin(g, name);
    bt_value weight = bt_coefficients(g, "gain", last_dim(g, x), 1);
    bt_value y = bt_rms_norm(g, x, weight, epsilon);
    bt_scope_end(g);
    return y;
}
