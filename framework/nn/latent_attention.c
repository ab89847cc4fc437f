#include "nn/latent_attention.h"

/* transformers does not give these norms the config's rms_norm_eps. */
static const double LATENT_NORM_EPSILON = 1e-6;

static const bt_dim ONE = {1, BT_ROLE_NONE};

static bt_dim size_of(const bt_model_config *c, const char *field)
{
    return (bt_dim){bt_config_integer(c->fields, "%s", field), BT_ROLE_NONE};
}

static bt_value to_heads(bt_graph *g, const bt_model_config *c, const char *name, bt_value x,
                         int64_t head_dim)
{
    return bt_linear(g, name, x, BT_DIMS(c->kv_heads, ONE, {head_dim, BT_ROLE_NONE}),
                     (bt_linear_options){c->init_std, false});
}

/* Attention takes no values wider than its keys, and zeros add nothing to a score. */
static bt_value pad_head(bt_graph *g, bt_value x, int64_t head_dim)
{
    bt_shape missing = bt_shape_of(g, x);
    missing.dims[4].size = head_dim - missing.dims[4].size;
    if (missing.dims[4].size <= 0)
        return x;
    return bt_concatenate(g, x, bt_full(g, bt_dtype_of(g, x), missing, 0), -1);
}

static bt_value queries(bt_graph *g, const bt_model_config *c, bt_value x, bool bias,
                        int64_t head_dim)
{
    const bt_dim rank = size_of(c, "q_lora_rank");
    if (!rank.size)
        return to_heads(g, c, "query", x, head_dim);
    x = bt_linear(g, "query_down", x, BT_DIMS(rank), (bt_linear_options){c->init_std, bias});
    x = bt_rms_norm_layer(g, "query_down_norm", x, LATENT_NORM_EPSILON);
    return to_heads(g, c, "query_up", x, head_dim);
}

bt_value bt_latent_attention(bt_graph *g, const bt_model_config *c, bt_value x, bt_value positions,
                             const bt_self_attention_options *options)
{
    const bt_dim rotary = size_of(c, "qk_rope_head_dim"), rank = size_of(c, "kv_lora_rank");
    const int64_t plain = size_of(c, "qk_nope_head_dim").size,
                  value = size_of(c, "v_head_dim").size;
    const bt_shape rows = bt_shape_of(g, positions);

    bt_rope_table rope = options->rope;
    rope.start = (int)plain;
    bt_value q = queries(g, c, x, options->qkv_bias, plain + rotary.size);
    q = bt_rotate(g, q, positions, &rope, 1);

    /* One rotary key serves all heads. */
    x = bt_linear(g, "kv_down", x, BT_DIMS({rank.size + rotary.size, BT_ROLE_NONE}),
                  (bt_linear_options){c->init_std, options->qkv_bias});
    const bt_parts latent = bt_cut(g, x, -1, rank.size);
    bt_value k = bt_reshape(g, latent.rest, BT_DIMS(rows.dims[0], rows.dims[1], ONE, ONE, rotary));
    k = bt_rotate(g, k, positions, &options->rope, 1);
    k = bt_broadcast(g, k, BT_DIMS(rows.dims[0], rows.dims[1], c->kv_heads, ONE, rotary));

    x = bt_rms_norm_layer(g, "kv_down_norm", latent.first, LATENT_NORM_EPSILON);
    const bt_parts kv = bt_cut(g, to_heads(g, c, "kv_up", x, plain + value), -1, plain);
    k = bt_concatenate(g, kv.first, k, -1);

    bt_qkv qkv = {.q = pad_head(g, q, value), .v = kv.rest};
    qkv.k = pad_head(g, k, value);
    x = bt_scaled_dot_product_attention(g, qkv, options->attention).out;
    return bt_linear(g, "output", x, BT_DIMS(c->embed),
                     (bt_linear_options){c->init_std, options->output_bias});
}
