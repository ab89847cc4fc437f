/* Attention for decoding, over a paged KV cache: [p]ages of [n] entries, each a key and its value
 * [c], and a [l]ist of each sequence's pages. The other letters are those of ops/attention.c. It
 * has no gradient. */
#include "ops/attention.h"

/* Its operands are those of attention, with `starts` in the place of dropout's keys. */
enum { IN_STARTS = BT_ATTENTION_DROPOUT_KEYS, IN_PAGES = BT_ATTENTION_OPERANDS, IN_CACHE };
enum { OUT_Y, OUT_CACHE };

static bt_fault run(const bt_call *call)
{
    if (call->out[OUT_CACHE] != call->in[IN_CACHE])
        return "the KV cache must be updated in place";
    const bt_attribute *given = call->node->attributes;
    bt_attention_heads heads = bt_attention_heads_of(
        call, call->in[BT_ATTENTION_Q], call->in[BT_ATTENTION_K], call->in[BT_ATTENTION_V]);
    bt_paged_attention_args args = {
        .type = call->type,
        .tokens = bt_size(call, 'T'),
        .heads = bt_size(call, 'h'),
        .group = bt_size(call, 'g'),
        .width = bt_size(call, 'd'),
        .scale = (float)given[BT_ATTENTION_SCALE].real,
        .positions = call->in[BT_ATTENTION_POSITIONS],
        .starts = call->in[IN_STARTS],
        .pages = call->in[IN_PAGES],
        .q = heads.q,
        .k = heads.k,
        .v = heads.v,
        .cache = call->out[OUT_CACHE],
        .out = call->out[OUT_Y],
        .value_width = bt_size(call, 'e'),
        .window = given[BT_ATTENTION_WINDOW].integer,
        .soft_cap = (float)given[BT_ATTENTION_SOFT_CAP].real,
        .sinks = call->in[BT_ATTENTION_SINKS],
    };
    return BT_LAUNCH(call, paged_attention, &args);
}

const bt_op bt_op_paged_attention = {
    .name = "paged_attention",
    .signature = "Thmd, T:i32, T:i32, hg:f32?, d?, d?, l:i32, phnc -> Thgd, phnc",
    .attributes = BT_ATTENTION_ATTRIBUTES,
    .reuses = {[OUT_CACHE] = BT_BIT(IN_CACHE)},
    .run = run,
};

const bt_op bt_op_paged_attention_unpacked = {
    .name = "paged_attention_unpacked",
    .signature = "Thgd, T:i32, T:i32, hg:f32?, Th1d, Th1e, l:i32, phnc -> Thge, phnc",
    .attributes = BT_ATTENTION_ATTRIBUTES,
    .reuses = {[OUT_CACHE] = BT_BIT(IN_CACHE)},
    .run = run,
};

void bt_attention_decode(bt_graph *g, bt_node *node, bt_decode_inputs *inputs)
{
    if (!node->attributes[BT_ATTENTION_CAUSAL].integer)
        bt_graph_fail(g, "a model whose tokens see later ones cannot generate text");
    const bt_type y = *bt_type_of(g, node->out[OUT_Y]);
    const bt_dim entry = {
        bt_shape_of(g, node->in[BT_ATTENTION_Q]).dims[4].size + y.shape.dims[4].size, BT_ROLE_NONE};
    const bt_type cache = {y.dtype, BT_DIMS({inputs->page_count, BT_ROLE_NONE}, y.shape.dims[2],
                                            {BT_PAGE_TOKENS, BT_ROLE_NONE}, entry)};
    node->op = node->in[BT_ATTENTION_K] ? &bt_op_paged_attention_unpacked : &bt_op_paged_attention;
    node->in[IN_STARTS] = inputs->starts;
    node->in[BT_ATTENTION_POSITIONS] = inputs->positions;
    node->in[IN_PAGES] = inputs->pages;
    bt_name name = bt_name_format(g, "kv_cache.%d", inputs->states++);
    node->in[IN_CACHE] = bt_input(g, name.text, cache.dtype, cache.shape);
    node->out[OUT_CACHE] = bt_value_create(g, cache);
    bt_overwrite(g, node->in[IN_CACHE], node->out[OUT_CACHE]);
}
