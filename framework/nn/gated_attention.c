#include "nn/gated_attention.h"

bt_value bt_gated_attention(bt_graph *g, const bt_model_config *c, bt_value x, bt_value positions,
                            const bt_self_attention_options *options)
{
    const bt_shape input = bt_shape_of(g, x);
    const bt_dim batch = input.dims[0], seq = input.dims[1];
    const bt_dim group = {c->qkv.size - 2, BT_ROLE_NONE};
    const bt_dim members = {2 * group.size + 2, BT_ROLE_NONE};
    const bt_dim query_and_gate = {2 * c->head.size, BT_ROLE_NONE};
    x = bt_linear(g, "qkv", x, BT_DIMS(c->kv_heads, members, c->head),
                  (bt_linear_options){c->init_std, options->qkv_bias});
    bt_parts parts = bt_cut(g, x, -2, 2 * group.size);
    x = bt_reshape(g, parts.first, BT_DIMS(batch, seq, c->kv_heads, group, query_and_gate));
    bt_parts queries = bt_cut(g, x, -1, c->head.size);
    x = bt_attend_heads(g, c, bt_concatenate(g, queries.first, parts.rest, -2), positions, options);
    x = bt_multiply(g, x, bt_sigmoid(g, queries.rest));
    return bt_linear(g, "output", x, BT_DIMS(c->embed),
                     (bt_linear_options){c->init_std, options->output_bias});
}
