#include "nn/transformer.h"

#include "nn/transformer_config.h"

static bool flag_if_declared(const bt_model_config *c, const char *field)
{
    return bt_config_has(c->fields, "%s", field) && bt_config_flag(c->fields, "%s", field);
}

static bt_value apply_norm(bt_graph *g, const bt_model_config *c, bt_norm *norm, const char *name,
                           bt_value x)
{
    return norm ? norm(g, c, name, x) : bt_rms_norm_layer(g, name, x, c->norm_epsilon);
}

bt_value bt_zero_centred_norm(bt_graph *g, const bt_model_config *c, const char *name, bt_value x)
{
    const bt_shape shape = bt_shape_of(g, x);
    bt_scope_begin(g, name);
    bt_value weight =
        bt_coefficients(g, "gain", BT_DIMS(shape.dims[shape.rank ? shape.rank - 1 : 0]), 0);
    x = bt_rms_norm(g, x, bt_plus(g, weight, 1), c->norm_epsilon);
    bt_scope_end(g);
    return x;
}

static bt_value pack_qkv(bt_graph *g, bt_qkv qkv)
{
    const int members = -2;
    return bt_concatenate(g, qkv.q, bt_concatenate(g, qkv.k, qkv.v, members), members);
}

static bt_value norm_each_head(bt_graph *g, const bt_model_config *c, bt_value packed,
                               bt_norm *norm)
{
    bt_qkv qkv = bt_split_qkv(g, packed);
    qkv.q = apply_norm(g, c, norm, "query_norm", qkv.q);
    qkv.k = apply_norm(g, c, norm, "key_norm", qkv.k);
    return pack_qkv(g, qkv);
}

/* The inverse RMS of each token's `count` elements under the mask. The sum over the heads is a
 * partial sum under tensor parallelism, so it is written out. */
static bt_value masked_inverse_rms(bt_graph *g, const bt_model_config *c, bt_value x, bt_value mask,
                                   int64_t count)
{
    bt_value squares = bt_select(g, mask, bt_power(g, x, 2), bt_constant(g, 0));
    for (int dim = 4; dim >= 2; dim--)
        squares = bt_sum(g, squares, dim, true);
    return bt_rsqrt(g, bt_plus(g, bt_times(g, squares, 1 / (double)count), c->norm_epsilon));
}

/* One RMS norm of all of a token's queries, and one of all its keys. Masks stand in for slices of
 * the packed tensor, so that nothing is copied and one generated kernel does it all. */
static bt_value norm_across_heads(bt_graph *g, const bt_model_config *c, bt_value packed)
{
    const int64_t group = c->qkv.size - 2, key_count = c->kv_heads.size * c->head.size;
    const bt_shape queries = BT_DIMS(c->kv_heads, {group, BT_ROLE_NONE}, c->head);
    const bt_shape keys = BT_DIMS(c->kv_heads, {1, BT_ROLE_NONE}, c->head);
    bt_value weight = pack_qkv(g, (bt_qkv){bt_coefficients(g, "query_norm.gain", queries, 1),
                                           bt_coefficients(g, "key_norm.gain", keys, 1),
                                           bt_full(g, BT_F32, keys, 1)});
    bt_scope_begin(g, "qk_norm");
    bt_value no = bt_full(g, BT_BOOL, keys, 0), yes = bt_full(g, BT_BOOL, keys, 1);
    bt_value is_query = pack_qkv(g, (bt_qkv){bt_full(g, BT_BOOL, queries, 1), no, no});
    bt_value is_key = pack_qkv(g, (bt_qkv){bt_full(g, BT_BOOL, queries, 0), yes, no});
    bt_value x = bt_cast(g, packed, BT_F32);
    bt_value scale =
        bt_select(g, is_key, masked_inverse_rms(g, c, x, is_key, key_count), bt_constant(g, 1));
    scale = bt_select(g, is_query, masked_inverse_rms(g, c, x, is_query, group * key_count), scale);
    x = bt_cast(g, bt_multiply(g, bt_multiply(g, x, scale), weight), bt_dtype_of(g, packed));
    bt_scope_end(g);
    return x;
}

/* Position 0 is no rotation, so each token is turned by just one of the two tables. */
static bt_value rotate_by_length(bt_graph *g, bt_value qkv, bt_value positions, bt_longrope rope,
                                 int64_t members)
{
    bt_value is_long = bt_document_exceeds(g, rope.original_context);
    if (!is_long)
        return bt_rotate(g, qkv, positions, &rope.within, members);
    bt_value zero = bt_full(g, BT_I32, BT_SCALAR, 0);
    qkv = bt_rotate(g, qkv, bt_select(g, is_long, positions, zero), &rope.beyond, members);
    rope.within.magnitude = 1;
    return bt_rotate(g, qkv, bt_select(g, is_long, zero, positions), &rope.within, members);
}

bt_value bt_attend_heads(bt_graph *g, const bt_model_config *c, bt_value x, bt_value positions,
                         const bt_self_attention_options *options)
{
    if (options->qk_norm)
        x = options->qk_norm == BT_QK_NORM_PER_HEAD ? norm_each_head(g, c, x, options->head_norm)
                                                    : norm_across_heads(g, c, x);
    if (options->longrope)
        x = rotate_by_length(g, x, positions, *options->longrope, c->qkv.size - 1);
    else if (options->rope.width)
        x = bt_rotate(g, x, positions, &options->rope, c->qkv.size - 1);
    bt_attention_options attention = options->attention;
    if (options->sinks)
        attention.sinks = bt_coefficients(g, "sinks.logits",
                                          BT_DIMS(c->kv_heads, {c->qkv.size - 2, BT_ROLE_NONE}), 0);
    return bt_scaled_dot_product_attention(g, bt_split_qkv(g, x), attention).out;
}

bt_value bt_self_attention(bt_graph *g, const bt_model_config *c, bt_value x, bt_value positions,
                           const bt_self_attention_options *options)
{
    x = bt_linear(g, "qkv", x, BT_DIMS(c->kv_heads, c->qkv, c->head),
                  (bt_linear_options){c->init_std, options->qkv_bias});
    x = bt_attend_heads(g, c, x, positions, options);
    return bt_linear(g, "output", x, BT_DIMS(c->embed),
                     (bt_linear_options){c->init_std, options->output_bias});
}

bt_value bt_mlp(bt_graph *g, const bt_model_config *c, bt_value x, bt_dim intermediate)
{
    const bt_linear_options options = {c->init_std, c->bias};
    x = bt_activated_linear(g, "up", x, intermediate, c->activation, options);
    return bt_linear(g, "down", x, BT_DIMS(c->embed), options);
}

static bt_value router_logits(bt_graph *g, const bt_model_config *c, bt_value x,
                              const bt_moe_options *options)
{
    const bt_dim scores = {c->experts.size, BT_ROLE_NONE};
    bt_scope_begin(g, "router");
    bt_value weight = bt_weight(g, "weight", BT_DIMS(scores, c->embed), c->init_std);
    bt_value bias = options->biases ? bt_coefficients(g, "bias", BT_DIMS(scores), 0) : BT_NONE;
    bt_value logits = (options->fp32_logits ? bt_affine_to_f32 : bt_affine)(g, x, weight, bias, 1);
    bt_scope_end(g);
    return logits;
}

bt_value bt_moe_with(bt_graph *g, const bt_model_config *c, bt_value x, bt_dim intermediate,
                     bt_moe_options options)
{
    const bt_dim pair = {2, BT_ROLE_NONE};
    if (c->activation != BT_SWIGLU)
        bt_config_refuse(c->fields, "hidden_act", "experts use silu; leave this key out");
    bt_routing routed =
        bt_route_with(g, router_logits(g, c, x, &options), c->top_k, options.routing);
    if (c->router_loss > 0)
        bt_add_to_loss(
            g, bt_times(g, routed.imbalance,
                        c->router_loss / (double)bt_layers_with_experts(c->fields, c->layers)));
    bt_value up =
        bt_weight(g, "up.weight", BT_DIMS(c->experts, intermediate, pair, c->embed), c->init_std);
    bt_value down =
        bt_weight(g, "down.weight", BT_DIMS(c->experts, c->embed, intermediate), c->init_std);
    bt_experts_options experts = {.limit = options.limit};
    if (options.biases) {
        experts.up_bias =
            bt_coefficients(g, "up.experts.bias", BT_DIMS(c->experts, intermediate, pair), 0);
        experts.down_bias =
            bt_coefficients(g, "down.experts.bias", BT_DIMS(c->experts, c->embed), 0);
    }
    return bt_experts_with(g, x, routed, up, down, experts);
}

bt_value bt_moe(bt_graph *g, const bt_model_config *c, bt_value x, bt_dim intermediate,
                bt_routing_options routing)
{
    return bt_moe_with(g, c, x, intermediate, (bt_moe_options){.routing = routing});
}

bt_rope_table bt_rope_of(const bt_model_config *c)
{
    return bt_rope_of_config(c->fields, (int)c->head.size);
}

bt_block_options bt_block_options_of(const bt_model_config *c, bt_rope_table rope)
{
    bool bias = flag_if_declared(c, "attention_bias");
    double dropout = bt_config_real(c->fields, "attention_dropout");
    return (bt_block_options){
        .attention = {
            .qkv_bias = bias,
            .output_bias = bias,
            .rope = rope,
            .attention = {BT_MASK_CAUSAL, .dropout = dropout > 0 ? dropout : c->dropout},
        }};
}

bt_value bt_transformer_block(bt_graph *g, const bt_model_config *c, int layer, bt_value x,
                              bt_value positions, const bt_block_options *options)
{
    bt_token_mixer *mix = options->token_mixer ? options->token_mixer : bt_self_attention;
    for (int sublayer = 0; sublayer < 2; sublayer++) {
        bt_scope_begin(g, sublayer == 0 ? "attention" : "ffn");
        bt_value h = options->no_pre_norm ? x : apply_norm(g, c, options->norm, "norm", x);
        h = sublayer == 0           ? mix(g, c, h, positions, &options->attention)
            : options->feed_forward ? options->feed_forward(g, c, layer, h)
                                    : bt_mlp(g, c, h, c->ffn);
        if (options->post_norm)
            h = apply_norm(g, c, options->norm, "post_norm", h);
        if (options->residual_scale != 0)
            h = bt_times(g, h, options->residual_scale);
        h = bt_dropout(g, "dropout", h, c->dropout);
        bt_scope_end(g);
        x = bt_add(g, x, h);
    }
    return x;
}

/* As with PyTorch's padding_idx, the padding token's embedding gets no gradient from the lookup. */
static bt_value embed(bt_graph *g, const bt_model_config *c, bt_value embedding, bt_value tokens)
{
    bt_value x = bt_embedding(g, embedding, tokens);
    if (!bt_config_has(c->fields, "pad_token_id") || !bt_is_training(g))
        return x;
    const bt_shape ids = bt_shape_of(g, tokens);
    bt_value column = bt_reshape(g, tokens, BT_DIMS(ids.dims[0], ids.dims[1], {1, BT_ROLE_NONE}));
    int64_t pad = bt_config_integer(c->fields, "pad_token_id");
    bt_value is_pad =
        bt_equal(g, column, bt_constant(g, (double)(pad < 0 ? pad + c->vocab.size : pad)));
    return bt_select(g, is_pad, bt_detach(g, x), x);
}

bt_prediction bt_transformer(bt_graph *g, const bt_model_config *c, bt_value tokens,
                             bt_value positions, bt_transformer_parts parts)
{
    bt_value embedding = bt_table(g, "tokens", c->vocab, c->embed, c->init_std);
    bt_value x =
        parts.trains_padding ? bt_embedding(g, embedding, tokens) : embed(g, c, embedding, tokens);
    if (parts.embedding_scale != 0)
        x = bt_times(g, x, parts.embedding_scale);
    if (parts.drops_embedding)
        x = bt_dropout(g, "dropout", x, c->dropout);
    for (int layer = 0; layer < c->layers; layer++) {
        bt_block_begin(g, "layer", layer);
        x = parts.block(g, c, layer, x, positions);
        bt_scope_end(g);
    }
    x = apply_norm(g, c, parts.final_norm, "norm", x);
    return (bt_prediction){x, c->tied ? embedding
                                      : bt_table(g, "head", c->vocab, c->embed, c->init_std)};
}
