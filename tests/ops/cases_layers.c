/* The cases of linear layers, norms, embeddings, experts and whole models. */
#include "ops/dispatch.h"
#include "ops/parts.h"
#include "passes/decode.h"
#include "passes/lora.h"
#include "tests/ops/case_builders.h"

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

/* tokens, width, top k, ranks, ranks in a node, bt_hop. A token comes back once from each rank that
 * it went to, and a half of the result goes through parts. */
static bt_value dispatch(bt_graph *g, const int64_t *n)
{
    const bt_dispatch_group group = {(bt_hop)n[5],     (int32_t)n[3], (int32_t)n[4], 1, 3,
                                     BT_ROWS_OF_TOKENS};
    const bt_type type = {bt_precision_dtype(g->precision), BT_DIMS(batch(2 * n[0]), dim(n[1]))};
    const bt_value x = data(g, "x", type, 0, 1);
    const bt_value choices = ids(g, "choices", BT_DIMS(batch(2 * n[0]), dim(n[2])), 0, 3 * n[3]);
    const bt_value places = bt_plan_dispatch(g, group, choices).places;
    const bt_value y =
        bt_combine_rows(g, bt_scatter_rows(g, x, places, 2 * n[0] * n[2], BT_NONE), places);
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

/* tokens, top k, ranks, ranks in a node, bt_hop, bt_dispatch_rows. Each choice reads the row at
 * its place. */
static bt_value choice_rows(bt_graph *g, const int64_t *n)
{
    const bt_dispatch_group group = {(bt_hop)n[4],          (int32_t)n[2], (int32_t)n[3], 1, 3,
                                     (bt_dispatch_rows)n[5]};
    const bt_value choices = ids(g, "choices", BT_DIMS(batch(n[0]), dim(n[1])), -1, 3 * n[2]);
    const bt_shape column = BT_DIMS(batch(n[0] * n[1]), dim(1));
    const bt_value rows = data(g, "rows", (bt_type){BT_F32, column}, 0, 1);
    return bt_combine_rows(g, rows,
                           bt_reshape(g, bt_plan_dispatch(g, group, choices).places, column));
}

/* outer, inner, columns of the first block, of the second */
static bt_value block_diagonal(bt_graph *g, const int64_t *n)
{
    bt_value first = operand(g, "first", BT_DIMS(dim(n[0]), dim(3), dim(n[1]), dim(n[2])));
    bt_value second = operand(g, "second", BT_DIMS(dim(n[0]), dim(1), dim(n[1]), dim(n[3])));
    bt_value both = bt_add(g, bt_pad(g, first, 1, (bt_padding){0, 2}, (bt_padding){0, n[3]}),
                           bt_pad(g, second, 1, (bt_padding){4, 0}, (bt_padding){n[2], 0}));
    return bt_pad(g, both, 0, (bt_padding){1, 2}, (bt_padding){0});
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

static const op_case cases[] = {
    SMALL(mixture, 1, 3, 5, 2, 1),
    SMALL(mixture, 19, 10, 21, 5, 3),
    SMALL(mixture, 19, 10, 21, 5, 3, 1),
    SMALL(mixture, 19, 10, 21, 5, 2, 2),
    SMALL(mixture, 19, 10, 21, 5, 2, 3),
    SMALL(mixture, 150, 136, 72, 4, 2),
    LARGE(mixture, 1500, 768, 1024, 8, 2),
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
    LARGE(network, 1100, 128, 341, BT_SWIGLU, true),
    LARGE(network, 1024, 256, 682, BT_GELU_TANH),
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
    SMALL(lora, 5, 6, 7, 3, BT_SWIGLU),
    SMALL(lora, 40, 64, 48, 16, BT_GELU_TANH),
    SMALL(lora, 9, 8, 264, 8, BT_SWIGLU),
    LARGE(lora, 4000, 1000, 1016, 16, BT_SWIGLU),
    LARGE(lora, 4096, 1024, 1024, 72, BT_GELU_TANH),
    FORWARD(skinny_layer, 3, 72, 37),
    FORWARD(dispatch, 5, 7, 2, 4, 4, BT_HOP_DIRECT),
    FORWARD(dispatch, 700, 16, 8, 8, 2, BT_HOP_TO_NODES),
    FORWARD(dispatch, 700, 24, 3, 8, 4, BT_HOP_IN_NODE),
    FORWARD(choice_rows, 700, 8, 8, 2, BT_HOP_TO_NODES, BT_ROWS_OF_CHOICES),
    FORWARD(choice_rows, 700, 3, 8, 4, BT_HOP_IN_NODE, BT_ROWS_OF_CHOICES),
    FORWARD(choice_rows, 1100, 4, 8, 2, BT_HOP_TO_NODES, BT_ROWS_OF_ARRIVED_CHOICES),
    SMALL(block_diagonal, 2, 5, 3, 2),
    LARGE(block_diagonal, 8, 128, 16, 16),
    SMALL(nf4, 3, 2),
    LARGE(nf4, 4099, 33),
    SMALL(model, false, 2, 11, 6, 37, 10),
    SMALL(model, true, 3, 9, 6, 37, 10),
    SMALL(model, true, 2, 23, 16, 37, 0, true),
    LARGE(model, false, 4, 256, 64, 1001, 0),
    LARGE(model, true, 4, 256, 64, 1001, 0),
};

const op_case_list layers_cases = {cases, BT_COUNT(cases)};
