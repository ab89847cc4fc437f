/* What the training and the decoding forms of attention share. */
#ifndef BT_OPS_ATTENTION_H
#define BT_OPS_ATTENTION_H

#include "ops/dropout.h"

/* A packed node has its queries, keys and values in BT_ATTENTION_Q, and no K or V. */
enum {
    BT_ATTENTION_Q,
    BT_ATTENTION_DROPOUT_KEYS,
    BT_ATTENTION_POSITIONS,
    BT_ATTENTION_SINKS,
    BT_ATTENTION_K,
    BT_ATTENTION_V,
    BT_ATTENTION_OPERANDS,
};

enum {
    BT_ATTENTION_CAUSAL = BT_DROPOUT_SITE + 1,
    BT_ATTENTION_GROUP,
    BT_ATTENTION_SCALE,
    BT_ATTENTION_WINDOW,
    BT_ATTENTION_SOFT_CAP,
    BT_ATTENTION_LATER_KEYS, /* those after the last query's own, under context parallelism */
};

/* Outputs of the unpacked form's backward node. */
enum { BT_ATTENTION_DK = 2, BT_ATTENTION_DV };

#define BT_ATTENTION_ATTRIBUTES                                                                    \
    "rate:real site:integer causal:integer g:dim scale:real window:integer soft_cap:real "         \
    "later_keys:integer"

typedef struct {
    bt_heads q, k, v;
} bt_attention_heads;

/* Of the operands, or of their gradients. `k` and `v` are NULL where `q` is packed. */
bt_attention_heads bt_attention_heads_of(const bt_call *call, void *q, void *k, void *v);

/* The `decode` hook of both forms. */
void bt_attention_decode(bt_graph *g, bt_node *node, bt_decode_inputs *inputs);

#endif
