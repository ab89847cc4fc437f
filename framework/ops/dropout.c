/* Dropout. No mask is stored: the backward pass regenerates it from the same counters. */
#include "ops/dropout.h"

#include <string.h>
#include <xxhash.h>

enum { IN_X, IN_KEYS };

bt_value bt_dropout_prepare(bt_graph *g, bt_node *node, const char *name, double rate)
{
    if (!(rate >= 0 && (float)rate < 1))
        return bt_graph_fail(g, "a dropout rate of %g is not in [0, 1)", rate);
    if (rate == 0 || !g->sample_keys)
        return BT_NONE;
    bt_name site = bt_scoped_name(g, name);
    node->attributes[BT_DROPOUT_RATE].real = rate;
    node->attributes[BT_DROPOUT_SITE].integer = (int64_t)XXH3_64bits(site.text, strlen(site.text));
    return g->sample_keys;
}

void bt_dropout_start_at(bt_node *node, uint64_t line)
{
    int64_t *site = &node->attributes[BT_DROPOUT_SITE].integer;
    *site = (int64_t)bt_dropout_site_from((uint64_t)*site, line);
}

bt_dropout_mask bt_dropout_mask_of(const bt_call *call, int keys_operand)
{
    return (bt_dropout_mask){
        .rate = (float)call->node->attributes[BT_DROPOUT_RATE].real,
        .site = (uint64_t)call->node->attributes[BT_DROPOUT_SITE].integer,
        .sample_keys = call->in[keys_operand],
    };
}

static bt_fault run(const bt_call *call)
{
    bt_dropout_args args = {
        .type = call->type,
        .batch = bt_size(call, 'b'),
        .lines = bt_size(call, 'A'),
        .width = bt_size(call, 'd'),
        .mask = bt_dropout_mask_of(call, IN_KEYS),
        .x = call->in[IN_X],
        .addend = call->in[BT_RESIDUAL(0)],
        .y = call->out[0],
    };
    return BT_LAUNCH(call, dropout, &args);
}

static void gradient(bt_graph *g, const bt_node *node, const bt_value *d_out, bt_value *d_in)
{
    bt_node backward = *node;
    backward.in[IN_X] = d_out[0];
    d_in[IN_X] = bt_emit(g, backward).out[0];
}

/* A shard's lines must be contiguous in the whole tensor. */
static bool take_shard(bt_node *node, const bt_split *split)
{
    if (split->letter == 'A')
        bt_dropout_start_at(node, (uint64_t)(split->first * split->inner));
    return split->position == 0;
}

const bt_op bt_op_dropout = {
    .name = "dropout",
    .signature = "bAd, b:i64 -> bAd",
    .attributes = "rate:real site:integer",
    .accumulates = BT_BIT(0),
    .reuses = {BT_BIT(IN_X)},
    .unsplit = "d",
    .take_shard = take_shard,
    .gradient = gradient,
    .run = run,
};

bt_value bt_dropout(bt_graph *g, const char *name, bt_value x, double rate)
{
    bt_node node = {&bt_op_dropout, .in = {x}};
    node.in[IN_KEYS] = bt_dropout_prepare(g, &node, name, rate);
    return node.in[IN_KEYS] ? bt_emit(g, node).out[0] : x;
}
