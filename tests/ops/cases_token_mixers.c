/* The cases of attention, RoPE and DeltaNet, in training and in decoding. */
#include "passes/decode.h"
#include "passes/passes.h"
#include "tests/ops/case_builders.h"

/* batch, sequence, heads, group, width */
static bt_value packed_heads(bt_graph *g, const int64_t *n)
{
    return operand(g, "qkv", BT_DIMS(batch(n[0]), seq(n[1]), dim(n[2]), dim(n[3] + 2), dim(n[4])));
}

static bt_value rope(bt_graph *g, const int64_t *n)
{
    bt_value positions = ids(g, "positions", BT_DIMS(batch(n[0]), seq(n[1])), 0, 4096);
    return bt_rope(g, packed_heads(g, n), positions, (bt_rope_settings){10000, 8, 512, 64});
}

/* Sliced otherwise than models/llama.c does, since the fusion must not depend on that. */
static bt_value normed_heads(bt_graph *g, bt_value qkv, int64_t group)
{
    const bt_dim width = bt_shape_of(g, qkv).dims[4];
    bt_value parts[3];
    for (int64_t i = 0; i < 3; i++) {
        parts[i] = bt_slice(g, qkv, -2, i ? group + i - 1 : 0, group + i);
        if (i < 2) {
            bt_value weight = bt_coefficients(g, i ? "key" : "query", BT_DIMS(width), 1);
            bt_graph_io_of(g, weight)->init_std = 0.5;
            parts[i] = bt_rms_norm(g, parts[i], weight, 1e-2);
        }
    }
    return bt_concatenate(g, bt_concatenate(g, parts[0], parts[1], -2), parts[2], -2);
}

static bt_value qk_norm(bt_graph *g, const int64_t *n)
{
    bt_value y = bt_rope(g, normed_heads(g, packed_heads(g, n), n[3]),
                         ids(g, "positions", BT_DIMS(batch(n[0]), seq(n[1])), 0, 4096),
                         (bt_rope_settings){.base = 10000});
    bt_fuse_qk_norm(g);
    return y;
}

/* those of packed_heads, mask, dropout in percent */
static bt_value attention(bt_graph *g, const int64_t *n)
{
    enable_dropout(g, n[0]);
    return bt_attention(g, packed_heads(g, n), (bt_mask)n[5], (double)n[6] / 100);
}

/* The kernels around attention take RoPE in, and in fp8 the norm takes the quantisation. The sizes
 * are those of packed_heads, the embedding's, and whether there is a QK norm. */
static bt_value attention_layer(bt_graph *g, const int64_t *n)
{
    const bt_shape rows = BT_DIMS(batch(n[0]), seq(n[1]));
    const bt_dim embed = {n[5], BT_ROLE_EMBED}, heads = {n[2], BT_ROLE_HEADS};
    bt_value x =
        bt_rms_norm_layer(g, "norm", operand(g, "x", BT_DIMS(batch(n[0]), seq(n[1]), embed)), 1e-5);
    bt_value qkv = bt_linear(g, "qkv", x, BT_DIMS(heads, dim(n[3] + 2), dim(n[4])),
                             unit_variance(4 * n[5], !n[6]));
    qkv = bt_rope(g, n[6] ? normed_heads(g, qkv, n[3]) : qkv, ids(g, "positions", rows, 0, 4096),
                  (bt_rope_settings){.base = 10000});
    bt_fuse_qk_norm(g);
    return bt_attention(g, qkv, BT_MASK_CAUSAL, 0);
}

/* The keys and values are tensors of their own, and the values are narrower. */
static bt_qkv unpacked_heads(bt_graph *g, const int64_t *n, int64_t keys)
{
    bt_value q = operand(g, "q", BT_DIMS(batch(n[0]), seq(n[1]), dim(n[2]), dim(n[3]), dim(n[4])));
    bt_value k = operand(g, "k", BT_DIMS(batch(n[0]), seq(keys), dim(n[2]), dim(1), dim(n[4])));
    bt_value v =
        operand(g, "v", BT_DIMS(batch(n[0]), seq(keys), dim(n[2]), dim(1), dim(n[4] / 3 * 2)));
    return (bt_qkv){q, k, v};
}

static bt_attention_options every_option(bt_graph *g, const int64_t *n, int64_t window)
{
    bt_value sinks = bt_coefficients(g, "sinks", BT_DIMS(dim(n[2]), dim(n[3])), 0.5);
    return (bt_attention_options){BT_MASK_CAUSAL, 0.7 / sqrt((double)n[4]), window, 4, sinks, 0};
}

/* those of packed_heads, window, keys before the first query or -1 for a packed tensor */
static bt_value open_attention(bt_graph *g, const int64_t *n)
{
    bt_qkv qkv = n[6] < 0 ? bt_split_qkv(g, packed_heads(g, n)) : unpacked_heads(g, n, n[1] + n[6]);
    bt_attended y = bt_scaled_dot_product_attention(g, qkv, every_option(g, n, n[5]));
    return bt_add(g, y.out, bt_times(g, bt_sum_all(g, y.logsumexp), 0.1 / (double)n[1]));
}

/* those of packed_heads, rotary width, interleaved */
static bt_value partial_rope(bt_graph *g, const int64_t *n)
{
    bt_rope_table table = bt_rope_table_of((bt_rope_settings){.base = 100}, (int)n[5]);
    table.start = (int)(n[4] - n[5]);
    table.interleaved = n[6];
    table.magnitude = 1.25F;
    bt_value positions = ids(g, "positions", BT_DIMS(batch(n[0]), seq(n[1])), 0, 50);
    return bt_rotate(g, packed_heads(g, n), positions, &table, n[3]);
}

/* All tokens are of one sequence, which has the second of three slots. */
static void add_decode_state(bt_graph *g, int64_t pages)
{
    bt_add_decode_state(g, (bt_decode_capacity){pages, pages, 3});
    bt_graph_io_find(g, "starts", BT_IO_DATA)->init_std = 1;
    bt_graph_io_find(g, "pages", BT_IO_DATA)->init_std = (double)pages;
    bt_graph_io *slots = bt_graph_io_find(g, "slots", BT_IO_DATA);
    slots->mean = slots->init_std = 1;
    BT_EACH(io, g->ios)
        if (io->in && io->out)
            io->init_std = 1;
}

/* those of packed_heads, pages, window of an unpacked form with every option. It has one token, as
 * random pages would make several collide. */
static bt_value decoding(bt_graph *g, const int64_t *n)
{
    ids(g, "positions", BT_DIMS(batch(n[0]), seq(n[1])), n[5] * 15, n[5] * BT_PAGE_TOKENS);
    bt_output(g, "y",
              n[6] ? bt_scaled_dot_product_attention(g, unpacked_heads(g, n, n[1]),
                                                     every_option(g, n, n[6]))
                         .out
                   : bt_attention(g, packed_heads(g, n), BT_MASK_CAUSAL, 0));
    add_decode_state(g, n[5]);
    return BT_NONE;
}

/* batch, seq, channels, taps, packed */
static bt_value causal_conv(bt_graph *g, const int64_t *n)
{
    const bt_dim pair = dim(2);
    bt_value x = operand(g, "x", BT_DIMS(batch(n[0]), seq(n[1]), pair, dim(n[2])));
    g->document_positions =
        n[4] ? ids(g, "places", BT_DIMS(batch(n[0]), seq(n[1])), 0, 5) : BT_NONE;
    return bt_causal_conv_silu(g, x,
                               bt_weight(g, "weight", BT_DIMS(pair, dim(n[2]), dim(n[3])), 0.5));
}

/* batch, seq, heads, group, key_dim, value_dim, the mean length of packed documents */
static bt_value delta_rule(bt_graph *g, const int64_t *n)
{
    const bt_shape gates = BT_DIMS(batch(n[0]), seq(n[1]), dim(n[2]), dim(n[3]));
    bt_value qkv =
        operand(g, "qkv", BT_DIMS(batch(n[0]), seq(n[1]), dim(n[2]), dim(2 * n[4] + n[3] * n[5])));
    bt_value log_decay =
        bt_times(g, bt_exp(g, bt_random_coefficients(g, "rate", gates, -3, 1)), -1);
    bt_value beta = bt_sigmoid(g, bt_random_coefficients(g, "beta", gates, 0, 1));
    g->document_positions =
        n[6] ? ids(g, "places", BT_DIMS(batch(n[0]), seq(n[1])), 0, n[6]) : BT_NONE;
    return bt_gated_delta_rule(g, qkv, log_decay, beta, n[4]);
}

/* those of delta_rule */
static bt_value recurrent_decoding(bt_graph *g, const int64_t *n)
{
    ids(g, "positions", BT_DIMS(batch(n[0]), seq(n[1])), 9, 20);
    bt_output(g, "y", delta_rule(g, n));
    bt_output(g, "convolved", causal_conv(g, (const int64_t[]){n[0], n[1], n[4], 4, false}));
    add_decode_state(g, 1);
    return BT_NONE;
}

static const op_case cases[] = {
    SMALL(rope, 2, 3, 1, 1, 2),
    SMALL(rope, 1, 9, 3, 2, 10),
    SMALL(rope, 2, 17, 2, 4, 64),
    SMALL(qk_norm, 2, 3, 1, 1, 2),
    SMALL(qk_norm, 1, 9, 3, 2, 10),
    SMALL(qk_norm, 1, 5, 1, 1, 202),
    SMALL(qk_norm, 2, 7, 2, 3, 96),
    SMALL(qk_norm, 1, 6, 1, 2, 256),
    LARGE(qk_norm, 2, 1500, 8, 2, 128),
    SMALL(attention_layer, 2, 9, 2, 2, 6, 20),
    SMALL(attention_layer, 1, 24, 1, 2, 64, 32, true),
    SMALL(attention_layer, 1, 24, 2, 1, 100, 32),
    LARGE(attention_layer, 8, 512, 4, 2, 64, 256),
    LARGE(attention_layer, 4, 512, 4, 2, 128, 256, true),
    SMALL(attention, 1, 1, 1, 1, 1, BT_MASK_CAUSAL),
    SMALL(attention, 2, 19, 3, 2, 10, BT_MASK_CAUSAL, 20),
    SMALL(attention, 1, 67, 1, 1, 32, BT_MASK_NONE),
    SMALL(attention, 2, 131, 2, 1, 64, BT_MASK_CAUSAL),
    SMALL(attention, 1, 257, 1, 2, 64, BT_MASK_CAUSAL, 10),
    SMALL(attention, 1, 200, 1, 3, 64, BT_MASK_NONE),
    SMALL(attention, 1, 150, 1, 2, 128, BT_MASK_CAUSAL),
    SMALL(attention, 1, 70, 1, 1, 200, BT_MASK_CAUSAL),
    SMALL(attention, 1, 140, 1, 2, 96, BT_MASK_CAUSAL),
    LARGE(attention, 2, 700, 2, 2, 256, BT_MASK_CAUSAL),
    LARGE(attention, 12, 520, 12, 1, 64, BT_MASK_CAUSAL),
    LARGE(attention, 1, 2048, 4, 4, 64, BT_MASK_CAUSAL),
    LARGE(attention, 2, 1000, 2, 4, 128, BT_MASK_CAUSAL),
    FORWARD(decoding, 1, 1, 2, 3, 10, 3),
    FORWARD(decoding, 1, 1, 3, 1, 64, 44),
    FORWARD(decoding, 1, 1, 2, 3, 12, 3, 20),
    FORWARD(decoding, 1, 1, 2, 1, 192, 9, 100),
    SMALL(open_attention, 2, 19, 2, 2, 12, 5, -1),
    SMALL(open_attention, 1, 21, 2, 3, 12, 0, 0),
    SMALL(open_attention, 2, 9, 1, 2, 6, 7, 4),
    LARGE(open_attention, 2, 600, 2, 4, 64, 128, -1),
    LARGE(open_attention, 2, 600, 4, 1, 192, 0, 0),
    SMALL(causal_conv, 1, 1, 1, 1),
    SMALL(causal_conv, 2, 67, 5, 4),
    SMALL(causal_conv, 2, 70, 33, 8, true),
    LARGE(causal_conv, 2, 1500, 1280, 4, true),
    SMALL(delta_rule, 1, 2, 1, 1, 2, 1),
    SMALL(delta_rule, 2, 70, 2, 2, 6, 10),
    SMALL(delta_rule, 1, 131, 1, 3, 33, 16, 40),
    LARGE(delta_rule, 2, 700, 4, 3, 128, 128, 300),
    FORWARD(recurrent_decoding, 1, 1, 2, 2, 6, 10),
    FORWARD(recurrent_decoding, 7, 1, 2, 3, 128, 128),
    SMALL(partial_rope, 2, 5, 2, 2, 12, 4, false),
    SMALL(partial_rope, 1, 7, 1, 3, 192, 64, true),
};

const op_case_list token_mixers_cases = {cases, BT_COUNT(cases)};
