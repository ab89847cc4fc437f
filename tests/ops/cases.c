#include "tests/ops/cases.h"
#include "ops/dispatch.h"
#include "ops/parts.h"

#include <math.h>

#include "blutrain/model.h"
#include "blutrain/nn.h"
#include "blutrain/objective.h"
#include "blutrain/optim.h"
#include "blutrain/signals.h"
#include "ops/newton_schulz.h"
#include "ops/ops.h"
#include "ops/split_master.h"
#include "passes/decode.h"
#include "passes/lora.h"
#include "passes/passes.h"

static bt_dim dim(int64_t size)
{
    return (bt_dim){size, BT_ROLE_NONE};
}

static bt_dim batch(int64_t size)
{
    return (bt_dim){size, BT_ROLE_BATCH};
}

static bt_dim seq(int64_t size)
{
    return (bt_dim){size, BT_ROLE_SEQ};
}

/* The harness samples reals from N(mean, init_std), and integers from [mean, mean + init_std). */
static bt_value data(bt_graph *g, const char *name, bt_type type, double mean, double init_std)
{
    bt_graph_io io = {.name = bt_scoped_name(g, name), .mean = mean, .init_std = init_std};
    return bt_graph_io_add(g, io, type);
}

static bt_value ids(bt_graph *g, const char *name, bt_shape shape, int64_t lowest, int64_t end)
{
    return data(g, name, (bt_type){BT_I32, shape}, (double)lowest, (double)(end - lowest));
}

static bt_value operand(bt_graph *g, const char *name, bt_shape shape)
{
    return bt_weight(g, name, shape, 1);
}

static void enable_dropout(bt_graph *g, int64_t rows)
{
    g->sample_keys = data(g, "keys", (bt_type){BT_I64, BT_DIMS(batch(rows))}, 0, 1e9);
}

static bt_linear_options unit_variance(int64_t inputs, bool bias)
{
    return (bt_linear_options){1 / sqrt((double)inputs), bias};
}

/* count */
static bt_value arithmetic(bt_graph *g, const int64_t *n)
{
    bt_value a = operand(g, "a", BT_DIMS(dim(n[0]))), b = operand(g, "b", BT_DIMS(dim(n[0])));
    bt_value sum = bt_add(g, bt_add(g, a, b), a);
    return bt_cast(g, bt_add(g, sum, sum), BT_F32);
}

/* rows, width */
static bt_value functions(bt_graph *g, const int64_t *n)
{
    bt_value x = bt_cast(g, operand(g, "x", BT_DIMS(batch(n[0]), dim(n[1]))), BT_F32);
    bt_value row = bt_coefficients(g, "row", BT_DIMS(dim(n[1])), 1);
    bt_value column = bt_coefficients(g, "column", BT_DIMS(batch(n[0]), dim(1)), 3);
    bt_value positive = bt_plus(g, bt_power(g, x, 2), 1);
    const bt_value terms[] = {
        bt_multiply(g, bt_tanh(g, x), row),
        bt_divide(g, bt_sigmoid(g, x), column),
        bt_subtract(g, bt_erf(g, x), row),
        bt_add(g, bt_sin(g, x), bt_cos(g, column)),
        bt_exp(g, bt_times(g, bt_abs(g, positive), -0.5)),
        bt_multiply(g, bt_log_e(g, positive), bt_rsqrt(g, positive)),
        bt_maximum(g, bt_sqrt(g, positive), bt_times(g, row, 0.1)),
        bt_minimum(g, bt_power(g, positive, -1.5), column),
        bt_select(g, bt_less(g, ids(g, "ids", BT_DIMS(dim(n[1])), 0, 2), bt_constant(g, 1)), x,
                  column),
    };
    for (size_t i = 0; i < BT_COUNT(terms); i++)
        x = bt_add(g, x, terms[i]);
    return x;
}

/* three sizes, the dim */
static bt_value reductions(bt_graph *g, const int64_t *n)
{
    bt_value x = operand(g, "x", BT_DIMS(dim(n[0]), dim(n[1]), dim(n[2])));
    int along = (int)n[3];
    /* The softmax does not depend on the maximum, so ties and swaps of it cannot show. */
    bt_value wide = bt_cast(g, x, BT_F32);
    bt_value powers = bt_exp(g, bt_subtract(g, wide, bt_max(g, wide, along, true)));
    bt_value softmax = bt_divide(g, powers, bt_sum(g, powers, along, true));
    bt_output(g, "chosen", bt_argmax(g, x, along));
    bt_output(g, "total", bt_sum_all(g, bt_abs(g, x)));
    return bt_add(g, softmax, bt_mean(g, x, along, true));
}

/* three sizes */
static bt_value arranging(bt_graph *g, const int64_t *n)
{
    bt_value x = operand(g, "x", BT_DIMS(dim(n[0]), dim(n[1]), dim(n[2])));
    bt_value turned = bt_transpose(g, x, 0, -1);
    bt_value joined = bt_concatenate(g, bt_slice(g, turned, 1, 1, n[1] - 1), turned, 1);
    bt_value flat = bt_reshape(g, joined, BT_DIMS(dim(n[2]), dim((2 * n[1] - 2) * n[0])));
    bt_output(g, "joined", bt_times(g, joined, 2));
    return bt_broadcast(g, bt_times(g, flat, 3),
                        BT_DIMS(dim(2), dim(n[2]), bt_shape_of(g, flat).dims[1]));
}

/* rows, width */
static bt_value own_layers(bt_graph *g, const int64_t *n)
{
    const bt_shape row = BT_DIMS({n[1], BT_ROLE_EMBED}), all = BT_DIMS(batch(n[0]), row.dims[0]);
    bt_value x = operand(g, "x", all), wide = bt_cast(g, x, BT_F32);
    bt_value centred = bt_subtract(g, wide, bt_mean(g, wide, -1, true));
    bt_value scale = bt_rsqrt(g, bt_plus(g, bt_mean(g, bt_power(g, centred, 2), -1, true), 0.1));
    bt_value y = bt_multiply(g, bt_multiply(g, centred, scale), bt_coefficients(g, "gain", row, 1));
    y = bt_nonlinearity(g, bt_add(g, y, bt_coefficients(g, "bias", row, 0)), BT_GELU_TANH);
    return bt_cast(g, bt_add(g, y, x), bt_dtype_of(g, x));
}

/* three sizes */
static bt_value indexing(bt_graph *g, const int64_t *n)
{
    bt_value x = operand(g, "x", BT_DIMS(dim(n[0]), dim(n[1]), dim(n[2])));
    x = bt_take(g, bt_log_softmax(g, x, -1), 1, ids(g, "rows", BT_DIMS(dim(7)), -1, n[1]));
    return bt_pick(g, x, -1, ids(g, "places", BT_DIMS(dim(n[0]), dim(7)), 0, n[2]));
}

/* matrices, m, n, k */
static bt_value matmuls(bt_graph *g, const int64_t *n)
{
    bt_value a = operand(g, "a", BT_DIMS(dim(n[0]), dim(n[1]), dim(n[3])));
    bt_value b = operand(g, "b", BT_DIMS(dim(n[0]), dim(n[3]), dim(n[2])));
    bt_value y = bt_matmul(g, a, b, BT_PLAIN);
    bt_value like_a = bt_add(g, a, bt_matmul(g, y, b, BT_SECOND_TRANSPOSED));
    return bt_matmul(g, like_a, y, BT_FIRST_TRANSPOSED);
}

/* tokens, width, hidden, experts, top_k */
static bt_value mixture(bt_graph *g, const int64_t *n)
{
    bt_value x = operand(g, "x", BT_DIMS(batch(2), seq(n[0]), dim(n[1])));
    /* Steps of a quarter part the scores, so that neither rounding nor a probe changes a choice. */
    bt_shape scores = BT_DIMS(batch(2), seq(n[0]), dim(n[3]));
    bt_value steps = bt_times(g, ids(g, "steps", scores, 0, 12), 0.25);
    bt_value nudge =
        bt_cast(g, bt_weight(g, "nudge", BT_DIMS(batch(2), seq(n[0]), dim(1)), 0.1), BT_F32);
    bt_value logits = bt_multiply(g, steps, bt_plus(g, nudge, 1));
    bt_routing_options options = {
        .unnormalized = n[5] == 1, .sigmoid = n[5] == 2, .scale = n[5] ? 1.5 : 0};
    bt_routing routing =
        bt_route_with(g, bt_cast(g, logits, bt_dtype_of(g, x)), (int)n[4], options);
    bt_value up = bt_weight(g, "up", BT_DIMS(dim(n[3]), dim(n[2]), dim(2), dim(n[1])),
                            1 / sqrt((double)n[1]));
    bt_value down =
        bt_weight(g, "down", BT_DIMS(dim(n[3]), dim(n[1]), dim(n[2])), 1 / sqrt((double)n[2]));
    bt_experts_options biased = {0};
    if (n[5] == 3) /* with a limit that is not reached, since a probe would cross its kink */
        biased = (bt_experts_options){
            bt_cast(g, bt_weight(g, "up_bias", BT_DIMS(dim(n[3]), dim(n[2]), dim(2)), 0.5), BT_F32),
            bt_cast(g, bt_weight(g, "down_bias", BT_DIMS(dim(n[3]), dim(n[1])), 0.5), BT_F32), 50};
    bt_value y = bt_add(g, x, bt_experts_with(g, x, routing, up, down, biased));
    /* Every element gets the same rounding error from it, which would drown the small gradients. */
    bt_value imbalance = bt_times(g, routing.imbalance, n[5] ? 0.1 : 1);
    return bt_add(g, y, bt_reshape(g, imbalance, BT_DIMS(batch(2), dim(1), dim(1))));
}

/* count, activation */
static bt_value activation(bt_graph *g, const int64_t *n)
{
    return bt_nonlinearity(g, operand(g, "x", BT_DIMS(dim(n[0]), dim(2))), (bt_activation)n[1]);
}

/* rows, inputs, outputs, bias */
static bt_value linear(bt_graph *g, const int64_t *n)
{
    bt_value x = operand(g, "x", BT_DIMS(batch(n[0]), dim(n[1])));
    return bt_linear(g, "layer", x, BT_DIMS(dim(n[2])), unit_variance(n[1], n[3]));
}

/* rows, inputs, outputs, bias */
static bt_value linear_to_f32(bt_graph *g, const int64_t *n)
{
    bt_value x = operand(g, "x", BT_DIMS(batch(n[0]), dim(n[1])));
    bt_value weight = bt_weight(g, "weight", BT_DIMS(dim(n[2]), dim(n[1])), 1 / sqrt((double)n[1]));
    bt_value bias = n[3] ? bt_coefficients(g, "bias", BT_DIMS(dim(n[2])), 1) : BT_NONE;
    return bt_affine_to_f32(g, x, weight, bias, 1);
}

/* rows, width, hidden, activation, bias */
static bt_value network(bt_graph *g, const int64_t *n)
{
    const bt_dim embed = {n[1], BT_ROLE_EMBED}, ffn = {n[2], BT_ROLE_FFN};
    bt_value x = operand(g, "x", BT_DIMS(batch(n[0]), embed));
    bt_value h =
        bt_activated_linear(g, "up", x, ffn, (bt_activation)n[3], unit_variance(n[1], n[4]));
    return bt_add(g, x, bt_linear(g, "down", h, BT_DIMS(embed), unit_variance(n[2], n[4])));
}

/* rows, width, centred, bias */
static bt_value norm(bt_graph *g, const int64_t *n)
{
    bt_value x = operand(g, "x", BT_DIMS(batch(n[0]), dim(n[1])));
    x = bt_add(g, x, operand(g, "shift", bt_shape_of(g, x)));
    bt_value y = n[2] ? bt_layer_norm_layer(g, "norm", x, 1e-5, n[3])
                      : bt_rms_norm_layer(g, "norm", x, 1e-5);
    return bt_add(g, x, y);
}

/* count, entries, width */
static bt_value embedding(bt_graph *g, const int64_t *n)
{
    bt_value table = operand(g, "table", BT_DIMS(dim(n[1]), dim(n[2])));
    bt_value first = bt_embedding(g, table, ids(g, "first", BT_DIMS(batch(n[0])), 0, n[1]));
    bt_value second = bt_embedding(g, table, ids(g, "second", BT_DIMS(batch(n[0])), 0, 2));
    return bt_add(g, first, second);
}

/* batch, lines, width */
static bt_value dropout(bt_graph *g, const int64_t *n)
{
    enable_dropout(g, n[0]);
    bt_value x = operand(g, "x", BT_DIMS(batch(n[0]), seq(n[1]), dim(n[2])));
    return bt_add(g, x, bt_dropout(g, "dropout", x, 0.3));
}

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
static bt_value qk_norm(bt_graph *g, const int64_t *n)
{
    bt_value qkv = packed_heads(g, n), parts[3];
    for (int64_t i = 0; i < 3; i++) {
        parts[i] = bt_slice(g, qkv, -2, i ? n[3] + i - 1 : 0, n[3] + i);
        if (i < 2) {
            bt_value weight = bt_coefficients(g, i ? "key" : "query", BT_DIMS(dim(n[4])), 1);
            bt_graph_io_of(g, weight)->init_std = 0.5;
            parts[i] = bt_rms_norm(g, parts[i], weight, 1e-2);
        }
    }
    bt_value y =
        bt_rope(g, bt_concatenate(g, bt_concatenate(g, parts[0], parts[1], -2), parts[2], -2),
                ids(g, "positions", BT_DIMS(batch(n[0]), seq(n[1])), 0, 4096),
                (bt_rope_settings){.base = 10000});
    bt_fuse_qk_norm(g);
    return y;
}

static int whole_matrix(void *rank, bt_graph *g, const bt_graph_io *weight, bool is_linear,
                        bt_lora_module *modules)
{
    (void)g, (void)weight;
    *modules = (bt_lora_module){.rank = *(const int64_t *)rank};
    return is_linear;
}

/* rows, hidden size, intermediate size, rank, activation */
static bt_value lora(bt_graph *g, const int64_t *n)
{
    const bt_linear_options options = {1 / sqrt((double)n[1]), true};
    bt_value x = operand(g, "x", BT_DIMS(batch(n[0]), dim(n[1])));
    bt_block_begin(g, "layer", 0);
    bt_value h = bt_activated_linear(g, "up", x, dim(n[2]), (bt_activation)n[4], options);
    x = bt_add(g, x, bt_linear(g, "down", h, BT_DIMS(dim(n[1])), options));
    bt_scope_end(g);
    bt_lora_adapt(g, 0, 0,
                  &(bt_lora){.scale = 1, .modules_of = whole_matrix, .context = (void *)&n[3]});
    BT_EACH(io, g->ios) {
        io->frozen = false;
        io->init_std = io->adapter ? 0.1 : io->init_std;
    }
    return x;
}

/* those of packed_heads, mask, dropout in percent */
static bt_value attention(bt_graph *g, const int64_t *n)
{
    enable_dropout(g, n[0]);
    return bt_attention(g, packed_heads(g, n), (bt_mask)n[5], (double)n[6] / 100);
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

static bool never_quantized(const void *context, const bt_graph_io *weight)
{
    (void)context, (void)weight;
    return false;
}

/* rows, inputs, outputs */
static bt_value skinny_layer(bt_graph *g, const int64_t *n)
{
    bt_value x = operand(g, "x", BT_DIMS(batch(n[0]), (bt_dim){n[1], BT_ROLE_EMBED}));
    bt_output(g, "y", bt_linear(g, "layer", x, BT_DIMS(dim(n[2])), unit_variance(n[1], true)));
    bt_skinny_layers(g, never_quantized, NULL);
    return BT_NONE;
}

static bt_value loss_of(bt_graph *g, bt_prediction prediction, bt_shape rows, int64_t classes)
{
    bt_value targets = ids(g, "targets", rows, -1, classes);
    bt_value scale = data(g, "scale", (bt_type){BT_F32, BT_SCALAR}, 0.5, 0.01);
    return bt_head_loss(g, prediction.hidden, prediction.head, targets, scale);
}

/* rows, width, classes, soft cap */
static bt_value log_probs(bt_graph *g, const int64_t *n)
{
    bt_value hidden = operand(g, "hidden", BT_DIMS(batch(n[0]), dim(n[1])));
    bt_value head = bt_weight(g, "head", BT_DIMS(dim(n[2]), dim(n[1])), 2 / sqrt((double)n[1]));
    bt_cap_logits(g, (double)n[3]);
    bt_token_scores scores =
        bt_log_probs(g, hidden, head, ids(g, "targets", BT_DIMS(batch(n[0])), -1, n[2]));
    return bt_add(g, scores.log_probs, bt_times(g, scores.logsumexp, 0.5));
}

/* tokens, width, top k, ranks, ranks in a node, bt_hop. A token comes back once from each rank that
 * it went to, and a half of the result goes through parts. */
static bt_value dispatch(bt_graph *g, const int64_t *n)
{
    const bt_dispatch_group group = {(bt_hop)n[5], (int32_t)n[3], (int32_t)n[4], 1, 3};
    const bt_type type = {bt_precision_dtype(g->precision), BT_DIMS(batch(2 * n[0]), dim(n[1]))};
    const bt_value x = data(g, "x", type, 0, 1);
    const bt_value choices = ids(g, "choices", BT_DIMS(batch(2 * n[0]), dim(n[2])), 0, 3 * n[3]);
    const bt_value places = bt_plan_dispatch(g, group, choices).places;
    const bt_value y = bt_combine_rows(g, bt_scatter_rows(g, x, places, 2 * n[0] * n[2]), places);
    bt_type half = *bt_type_of(g, y);
    half.shape.dims[0].size /= 2;
    bt_value parts[BT_PARTS_MAX] = {bt_value_create(g, half), bt_value_create(g, half)};
    bt_append_part(g, y, 1, parts[0]);
    bt_append_part(g, y, 0, parts[1]);
    parts[1] = bt_times(g, parts[1], 2);
    const bt_value whole = bt_value_create(g, *bt_type_of(g, y));
    bt_append_join(g, parts, whole);
    return whole;
}

/* rows, blocks in a row. Any of these words is also a scale of about 1. */
static bt_value nf4(bt_graph *g, const int64_t *n)
{
    const bt_shape shape = BT_DIMS(batch(n[0]), dim(n[1] * BT_NF4_BLOCK));
    bt_value x = operand(g, "x", shape);
    bt_value words =
        ids(g, "words", BT_DIMS(dim(n[0] * n[1] * BT_NF4_BLOCK_WORDS)), 0x3e000000, 0x40000000);
    return bt_multiply(g, x, bt_nf4_unpack(g, words, *bt_type_of(g, x)));
}

/* rows, width, classes, the teacher's classes, soft cap */
static bt_value kl_divergence(bt_graph *g, const int64_t *n)
{
    bt_value hidden = operand(g, "hidden", BT_DIMS(batch(n[0]), dim(n[1])));
    bt_value head = bt_weight(g, "head", BT_DIMS(dim(n[2]), dim(n[1])), 2 / sqrt((double)n[1]));
    bt_value rows = bt_cast(g, bt_indices(g, batch(n[0])), BT_F32);
    bt_value classes = bt_cast(g, bt_indices(g, dim(n[3])), BT_F32);
    bt_value columns = bt_cast(g, bt_indices(g, dim(8)), BT_F32);
    bt_prediction teacher = {
        bt_sin(g, bt_multiply(g, bt_reshape(g, rows, BT_DIMS(batch(n[0]), dim(1))), columns)),
        bt_cos(g, bt_multiply(g, bt_reshape(g, classes, BT_DIMS(dim(n[3]), dim(1))), columns))};
    teacher.hidden = bt_cast(g, teacher.hidden, bt_dtype_of(g, head));
    teacher.head = bt_cast(g, teacher.head, bt_dtype_of(g, head));
    bt_cap_logits(g, (double)n[4]);
    return bt_kl_divergence(g, teacher, (bt_prediction){hidden, head}, 1.5);
}

/* rows, width, classes */
static bt_value head_loss(bt_graph *g, const int64_t *n)
{
    bt_value hidden = operand(g, "hidden", BT_DIMS(batch(n[0]), dim(n[1])));
    bt_value head = bt_weight(g, "head", BT_DIMS(dim(n[2]), dim(n[1])), 2 / sqrt((double)n[1]));
    return loss_of(g, (bt_prediction){hidden, head}, BT_DIMS(batch(n[0])), n[2]);
}

/* count, the dtype of the moments */
static bt_value update(bt_graph *g, const int64_t *n)
{
    bt_type vector = {BT_F32, BT_DIMS(dim(n[0]))};
    bt_adamw_state before = {.master = data(g, "master", vector, 0, 1)};
    before.gradient = data(g, "gradient", vector, 0, 1);
    bt_type moments = {n[1] == BT_BF16 ? bt_precision_dtype(g->precision) : BT_F32, vector.shape};
    before.mean = data(g, "mean", moments, 0, 1);
    before.square = data(g, "square", moments, 1, 0.1);
    before.step = data(g, "step", (bt_type){BT_I64, BT_SCALAR}, 1, 1000);
    before.working = data(g, "compute_copy", (bt_type){BT_BF16, vector.shape}, 0, 1);
    bt_value rates = data(g, "rates", (bt_type){BT_F32, BT_DIMS(dim(BT_ADAMW_RATES))}, 0.5, 0.05);

    bt_clipping clipping = bt_clip_factor(g, bt_total_of_squares(g, &before.gradient, 1), 0.5);
    bt_adamw_state after =
        bt_adamw(g, before, rates, clipping.factor, (bt_adamw_settings){0.9, 0.95, 1e-8, 0.1, 7});
    bt_output(g, "cleared", bt_clear(g, rates));
    bt_output(g, "norm", clipping.norm);
    bt_overwrite(g, before.master, after.master);
    bt_overwrite(g, before.gradient, after.gradient);
    bt_overwrite(g, before.mean, after.mean);
    bt_overwrite(g, before.square, after.square);
    bt_overwrite(g, before.working, after.working);
    return BT_NONE;
}

/* blocks, the dtype of the moments */
static bt_value split_update(bt_graph *g, const int64_t *n)
{
    const bt_type vector = {BT_F32, BT_DIMS(dim(n[0] * BT_REMAINDER_BLOCK))};
    const bt_type moments = {n[1] == BT_BF16 ? bt_precision_dtype(g->precision) : BT_F32,
                             vector.shape};
    bt_adamw_state before = {.gradient = data(g, "gradient", vector, 0, 1)};
    before.mean = data(g, "mean", moments, 0, 1);
    before.square = data(g, "square", moments, 1, 0.1);
    before.step = data(g, "step", (bt_type){BT_I64, BT_SCALAR}, 1, 1000);
    bt_value rates = data(g, "rates", (bt_type){BT_F32, BT_DIMS(dim(BT_ADAMW_RATES))}, 0.5, 0.05);
    const bt_split_weights split = bt_split_master(g, data(g, "master", vector, 0, 1));
    before.master = bt_join_master(g, split);
    const bt_adamw_state after = bt_adamw(g, before, rates, bt_constant(g, 0.5),
                                          (bt_adamw_settings){0.9, 0.95, 1e-8, 0.1, 7});
    bt_value stepped = bt_join_master(g, bt_split_updated_master(g, 0, split, after.master));
    bt_value direction = data(g, "direction", (bt_type){BT_BF16, vector.shape}, 0, 1);
    bt_output(g, "stepped", bt_step_along(g, stepped, direction, bt_slice(g, rates, 0, 0, 1), 0.1));
    bt_overwrite(g, before.gradient, after.gradient);
    bt_overwrite(g, before.mean, after.mean);
    bt_overwrite(g, before.square, after.square);
    return BT_NONE;
}

/* members, matrices in each, rows, columns */
static bt_value orthogonalise(bt_graph *g, const int64_t *n)
{
    const bt_type type = {bt_precision_dtype(g->precision),
                          BT_DIMS({n[1], BT_ROLE_EXPERT}, dim(n[2]), dim(n[3]))};
    size_t starts[BT_NEWTON_SCHULZ_BATCH];
    g->is_update = true;
    for (int i = 0; i < n[0]; i++) {
        starts[i] = g->nodes.count;
        bt_value x = data(g, bt_name_format(g, "x%d", i).text, type, 0, 1);
        x = bt_orthogonalise(g, bt_times(g, x, 1 << i), 1);
        bt_output(g, bt_name_format(g, "y%d", i).text, x);
    }
    bt_batch_newton_schulz(g, starts, (int)n[0]);
    return BT_NONE;
}

/* llama, batch, sequence, head width, vocabulary, dropout in percent, norms of queries and keys */
static bt_value model(bt_graph *g, const int64_t *n)
{
    bt_model_config config = {
        .layers = 2,
        .vocab = {n[4], BT_ROLE_VOCAB},
        .context = dim(n[2]),
        .embed = {4 * n[3], BT_ROLE_EMBED},
        .ffn = {6 * n[3], BT_ROLE_FFN},
        .kv_heads = {2, BT_ROLE_HEADS},
        .qkv = dim(n[0] ? 4 : 3),
        .head = dim(n[3]),
        .activation = n[0] ? BT_SWIGLU : BT_GELU_TANH,
        .dropout = (double)n[5] / 100,
        .norm_epsilon = 1e-5,
        .rope = {.base = 10000},
        .bias = !n[0],
        .qkv_bias = !n[0],
        .qk_norm = n[6],
        .tied = !n[0],
    };
    enable_dropout(g, n[1]);
    bt_shape rows = BT_DIMS(batch(n[1]), seq(n[2]));
    bt_value tokens = ids(g, "tokens", rows, 0, n[4]),
             positions = ids(g, "positions", rows, 0, n[2]);
    bt_prediction prediction = (n[0] ? bt_llama : bt_gpt2)(g, &config, tokens, positions);
    /* At their first size, the weights would give some gradients too small to measure. */
    BT_EACH(io, g->ios)
        if (io->kind == BT_IO_WEIGHT)
            io->init_std = 1 / sqrt((double)config.embed.size);
    return loss_of(g, prediction, rows, n[4]);
}

/* rows, columns or 0 for a series, channels, size, stride, padding, dilation */
static bt_value image(bt_graph *g, const int64_t *n, bt_window *window)
{
    *window = (bt_window){{{(int)n[3], (int)n[4], (int)n[5], (int)n[6]}, {2, .padding = 1}}};
    return operand(g, "x",
                   n[1] ? BT_DIMS(batch(3), dim(n[0]), dim(n[1]), dim(n[2]))
                        : BT_DIMS(batch(3), dim(n[0]), dim(n[2])));
}

static bt_value convolution(bt_graph *g, const int64_t *n)
{
    bt_window window;
    bt_value x = image(g, n, &window);
    return bt_convolution_layer(g, "layer", x, dim(11), window);
}

/* Finite differences need maxima that no small step changes. */
static bt_value pooling(bt_graph *g, const int64_t *n)
{
    bt_window window;
    bt_value x = image(g, n, &window);
    bt_value offsets = data(g, "offsets", (bt_type){BT_F32, bt_shape_of(g, x)}, 0, 1);
    bt_value gain = bt_coefficients(g, "gain", BT_DIMS(dim(n[2])), 2);
    bt_value maxima = bt_max_pool(g, bt_multiply(g, offsets, gain), window);
    return bt_add(g, maxima, bt_average_pool(g, x, window));
}

/* rows, length, channels, training */
static bt_value batch_norm(bt_graph *g, const int64_t *n)
{
    const bt_shape channels = BT_DIMS(dim(n[2]));
    bt_batch_norm_state state = {.gain = bt_coefficients(g, "gain", channels, 1)};
    state.bias = bt_coefficients(g, "bias", channels, 0);
    state.mean = data(g, "mean", (bt_type){BT_F32, channels}, 0, 1);
    state.variance = data(g, "variance", (bt_type){BT_F32, channels}, 4, 1);
    bt_value x = operand(g, "x", BT_DIMS(batch(n[0]), dim(n[1]), dim(n[2])));
    return bt_batch_norm(g, x, state, 1e-5, n[3]);
}

/* rows, length, width, both ways */
static bt_value lstm(bt_graph *g, const int64_t *n)
{
    bt_value x = operand(g, "x", BT_DIMS(batch(n[0]), dim(n[1]), dim(n[2] + 3)));
    return bt_lstm_layer(g, "layer", x, n[2], n[3]);
}

/* rows, classes, weighted */
static bt_value class_loss(bt_graph *g, const int64_t *n)
{
    bt_value logits = operand(g, "logits", BT_DIMS(batch(n[0]), dim(n[1])));
    bt_value weights =
        n[2] ? data(g, "weights", (bt_type){BT_F32, BT_DIMS(dim(n[1]))}, 2, 0.5) : BT_NONE;
    return bt_cross_entropy(g, logits, ids(g, "targets", BT_DIMS(batch(n[0])), -1, n[1]), weights);
}

#define SMALL(function, ...)                                                                       \
    {                                                                                              \
#function "(" #__VA_ARGS__ ")", function, {__VA_ARGS__ }, false, false                     \
    }
#define FORWARD(function, ...)                                                                     \
    {                                                                                              \
#function "(" #__VA_ARGS__ ")", function, {__VA_ARGS__ }, false, true                      \
    }
#define LARGE(function, ...)                                                                       \
    {                                                                                              \
#function "(" #__VA_ARGS__ ")", function, {__VA_ARGS__ }, true, false                      \
    }

const op_case op_cases[] = {
    SMALL(arithmetic, 1),
    SMALL(arithmetic, 4099),
    SMALL(functions, 1, 1),
    SMALL(functions, 37, 601),
    SMALL(reductions, 3, 5, 7, 0),
    SMALL(reductions, 2, 700, 37, 1),
    SMALL(reductions, 2, 1, 9001, 2),
    SMALL(own_layers, 19, 37),
    SMALL(own_layers, 70, 768),
    SMALL(own_layers, 5, 5000),
    LARGE(own_layers, 9001, 256),
    SMALL(indexing, 3, 5, 70),
    SMALL(arranging, 5, 4, 67),
    SMALL(matmuls, 3, 5, 7, 9),
    SMALL(matmuls, 2, 136, 72, 264),
    SMALL(mixture, 1, 3, 5, 2, 1),
    SMALL(mixture, 19, 10, 21, 5, 3),
    SMALL(mixture, 19, 10, 21, 5, 3, 1),
    SMALL(mixture, 19, 10, 21, 5, 2, 2),
    SMALL(mixture, 19, 10, 21, 5, 2, 3),
    SMALL(mixture, 150, 136, 72, 4, 2),
    LARGE(mixture, 1500, 768, 1024, 8, 2),
    SMALL(activation, 1031, BT_GELU_TANH),
    SMALL(activation, 1024, BT_GELU),
    SMALL(activation, 3, BT_RELU),
    SMALL(activation, 1031, BT_SWIGLU),
    SMALL(linear, 1, 1, 1, true),
    SMALL(linear, 1, 72, 65, false),
    SMALL(linear, 37, 19, 53, true),
    SMALL(linear, 264, 136, 328, true),
    LARGE(linear, 4100, 768, 2304, true),
    LARGE(linear, 16384, 768, 768, true),
    SMALL(linear_to_f32, 37, 19, 5, true),
    SMALL(linear_to_f32, 3, 256, 8, false),
    LARGE(linear_to_f32, 4100, 1024, 256, false),
    SMALL(network, 5, 7, 9, BT_GELU, true),
    SMALL(network, 33, 10, 21, BT_SWIGLU, true),
    SMALL(network, 520, 256, 264, BT_GELU_TANH, true),
    SMALL(network, 257, 264, 136, BT_SWIGLU, false),
    SMALL(network, 272, 256, 144, BT_SWIGLU, false),
    LARGE(network, 4200, 768, 3072, BT_GELU_TANH, true),
    LARGE(network, 3000, 384, 1536, BT_GELU, false),
    LARGE(network, 2050, 1024, 2816, BT_SWIGLU, false),
    SMALL(norm, 1, 3, true, true),
    SMALL(norm, 67, 129, true, false),
    SMALL(norm, 45, 768, true, true),
    SMALL(norm, 35, 2048, false),
    SMALL(norm, 3, 9001, false),
    LARGE(norm, 9001, 768, true, true),
    LARGE(norm, 1100, 4096, false),
    SMALL(embedding, 1, 2, 1),
    SMALL(embedding, 301, 65, 37),
    SMALL(embedding, 1100, 1000, 128),
    LARGE(embedding, 20000, 50257, 64),
    SMALL(dropout, 3, 5, 7),
    SMALL(dropout, 2, 33, 128),
    SMALL(rope, 2, 3, 1, 1, 2),
    SMALL(rope, 1, 9, 3, 2, 10),
    SMALL(rope, 2, 17, 2, 4, 64),
    SMALL(lora, 5, 6, 7, 3, BT_SWIGLU),
    SMALL(lora, 40, 64, 48, 16, BT_GELU_TANH),
    LARGE(lora, 4000, 1000, 1016, 16, BT_SWIGLU),
    LARGE(lora, 4096, 1024, 1024, 72, BT_GELU_TANH),
    SMALL(qk_norm, 2, 3, 1, 1, 2),
    SMALL(qk_norm, 1, 9, 3, 2, 10),
    SMALL(qk_norm, 1, 5, 1, 1, 202),
    SMALL(qk_norm, 2, 7, 2, 3, 96),
    SMALL(qk_norm, 1, 6, 1, 2, 256),
    LARGE(qk_norm, 2, 1500, 8, 2, 128),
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
    FORWARD(skinny_layer, 3, 72, 37),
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
    SMALL(log_probs, 29, 13, 65),
    SMALL(log_probs, 300, 8, 9001, 3),
    LARGE(log_probs, 5700, 768, 12001, 30),
    FORWARD(dispatch, 5, 7, 2, 4, 4, BT_HOP_DIRECT),
    FORWARD(dispatch, 700, 16, 8, 8, 2, BT_HOP_TO_NODES),
    FORWARD(dispatch, 700, 24, 3, 8, 4, BT_HOP_IN_NODE),
    SMALL(nf4, 3, 2),
    LARGE(nf4, 4099, 33),
    SMALL(kl_divergence, 29, 13, 65, 50),
    SMALL(kl_divergence, 40, 8, 301, 310, 3),
    LARGE(kl_divergence, 5700, 768, 12001, 12001, 30),
    SMALL(head_loss, 1, 4, 2),
    SMALL(head_loss, 29, 13, 65),
    SMALL(head_loss, 300, 16, 9001),
    LARGE(head_loss, 5700, 768, 12001),
    LARGE(head_loss, 300, 64, 50257),
    LARGE(head_loss, 130, 64, 128256),
    SMALL(convolution, 23, 0, 1, 9, 1, 4),
    SMALL(convolution, 17, 0, 19, 3, 2, 3, 2),
    SMALL(convolution, 9, 7, 35, 3, 2, 1),
    SMALL(pooling, 23, 0, 67, 5, 5, 1),
    SMALL(pooling, 11, 6, 19, 3, 2, 1, 2),
    SMALL(batch_norm, 5, 1, 3, true),
    SMALL(batch_norm, 37, 9, 67, true),
    SMALL(batch_norm, 7, 3, 19, false),
    LARGE(batch_norm, 300, 99, 64, true),
    SMALL(lstm, 1, 1, 1, false),
    SMALL(lstm, 5, 7, 19, true),
    SMALL(lstm, 9, 12, 64, true),
    SMALL(lstm, 3, 4, 70, false),
    SMALL(lstm, 6, 5, 101, true),
    LARGE(lstm, 601, 25, 64, true),
    LARGE(lstm, 130, 9, 256, true),
    SMALL(class_loss, 37, 2, false),
    SMALL(class_loss, 67, 45, true),
    FORWARD(update, 1),
    FORWARD(update, 70001),
    FORWARD(update, 4099, BT_BF16),
    FORWARD(orthogonalise, 2, 1, 256, 648),
    FORWARD(orthogonalise, 1, 2, 776, 264),
    LARGE(orthogonalise, 3, 8, 512, 576),
    FORWARD(split_update, 1),
    FORWARD(split_update, 41, BT_BF16),
    SMALL(model, false, 2, 11, 6, 37, 10),
    SMALL(model, true, 3, 9, 6, 37, 10),
    SMALL(model, true, 2, 23, 16, 37, 0, true),
    LARGE(model, false, 4, 256, 64, 1001, 0),
    LARGE(model, true, 4, 256, 64, 1001, 0),
};

const size_t op_case_count = BT_COUNT(op_cases);
