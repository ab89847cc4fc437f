/* A family with an attention variant of its own: a sliding window, a learned temperature for each
 * head, and a sigmoid gate on the output. It trains under any layout, and decodes with a KV cache.
 *
 *     cc -shared -fPIC gated_attention.c $(pkg-config --cflags --libs blutrain) -o gated.so
 *     model: {library: gated.so, arch: gated, layers: 4, width: 256, heads: 4, window: 128} */
#include <blutrain/blutrain.h>

static const bt_field fields[] = {
    {"window", BT_FIELD_INTEGER, "64", "The keys that a query sees.", .least = 1, .most = 1e9},
    {0},
};

static bt_value attention(bt_graph *g, const bt_model_config *c, bt_value x, bt_value positions)
{
    const bt_linear_options linear = {c->init_std, false};
    const bt_dim group = {c->qkv.size - 2, BT_ROLE_NONE}, one = {1, BT_ROLE_NONE};
    bt_value packed = bt_linear(g, "qkv", x, BT_DIMS(c->kv_heads, c->qkv, c->head), linear);
    bt_qkv qkv = bt_split_qkv(g, bt_rope(g, packed, positions, c->rope));
    bt_value temperature = bt_coefficients(g, "temperature", BT_DIMS(c->kv_heads, group, one), 1);
    qkv.q = bt_cast(g, bt_multiply(g, qkv.q, temperature), bt_dtype_of(g, packed));

    const bt_attention_options options = {BT_MASK_CAUSAL,
                                          .window = bt_config_integer(c->fields, "window")};
    bt_value y = bt_scaled_dot_product_attention(g, qkv, options).out;
    bt_value gate = bt_linear(g, "gate", x, BT_DIMS(c->kv_heads, group, one), linear);
    y = bt_multiply(g, y, bt_sigmoid(g, gate));
    return bt_linear(g, "output", y, BT_DIMS(c->embed), linear);
}

static bt_prediction build(bt_graph *g, const bt_model_config *c, bt_value tokens,
                           bt_value positions)
{
    const bt_linear_options linear = {c->init_std, false};
    bt_value embedding = bt_table(g, "tokens", c->vocab, c->embed, c->init_std);
    bt_value x = bt_embedding(g, embedding, tokens);
    for (int layer = 0; layer < c->layers; layer++) {
        bt_block_begin(g, "layer", layer);
        bt_value h = bt_rms_norm_layer(g, "attention_norm", x, c->norm_epsilon);
        x = bt_add(g, x, attention(g, c, h, positions));
        h = bt_rms_norm_layer(g, "mlp_norm", x, c->norm_epsilon);
        h = bt_activated_linear(g, "up", h, c->ffn, BT_SWIGLU, linear);
        x = bt_add(g, x, bt_linear(g, "down", h, BT_DIMS(c->embed), linear));
        bt_scope_end(g);
    }
    x = bt_rms_norm_layer(g, "norm", x, c->norm_epsilon);
    bt_metric(g, "final_mean_square", bt_mean(g, bt_power(g, bt_cast(g, x, BT_F32), 2), -1, false));
    return (bt_prediction){x, embedding};
}

const bt_family bt_family_gated = {sizeof(bt_family), "gated", build, .fields = {fields}};
