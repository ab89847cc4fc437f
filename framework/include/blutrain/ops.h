/* Differentiable operations with kernels of their own, in BT_F32 or BT_BF16. */
#ifndef BLUTRAIN_OPS_H
#define BLUTRAIN_OPS_H

#include "blutrain/math.h"

/* x [rows..., in...] times weight [out..., in...], plus an fp32 bias [out...] or BT_NONE, gives
 * [rows..., out...]. `in` is the last `contracted` dims. */
bt_value bt_affine(bt_graph *g, bt_value x, bt_value weight, bt_value bias, int contracted);

/* BT_SWIGLU takes a last dim of 2, the gate and then the value, and removes it. */
typedef enum { BT_GELU_TANH, BT_GELU, BT_RELU, BT_SWIGLU } bt_activation;
bt_value bt_nonlinearity(bt_graph *g, bt_value x, bt_activation activation);

/* Over the last dim, with an fp32 gain and bias. The bias may be BT_NONE. */
bt_value bt_layer_norm(bt_graph *g, bt_value x, bt_value gain, bt_value bias, double epsilon);
bt_value bt_rms_norm(bt_graph *g, bt_value x, bt_value gain, double epsilon);

/* The rows of table [entries, width] that the BT_I32 ids name. */
bt_value bt_embedding(bt_graph *g, bt_value table, bt_value ids);

/* Over [batch, ...]; does nothing outside training. The mask depends on the seed, the step, the
 * sample, and `name` within the current scope. */
bt_value bt_dropout(bt_graph *g, const char *name, bt_value x, double rate);

/* Queries, keys and values travel as one tensor, so that one product makes them:
 * [batch, seq, kv heads, group + 2, head width] holds each head's queries, its key, its value. */

/* Waves longer than `slow` positions are stretched by `factor`, those shorter than `fast` not at
 * all, and those between by a blend, as in Llama 3. With all three 0 there is no scaling. */
typedef struct {
    double base, factor, slow, fast;
} bt_rope_settings;

/* Rotates queries and keys by their BT_I32 positions, pairing element i with i + width / 2. */
bt_value bt_rope(bt_graph *g, bt_value qkv, bt_value positions, bt_rope_settings settings);

/* Gives [batch, seq, kv heads, group, head width]. Where the data packs several documents into a
 * sample, causal attention stays within each. */
typedef enum { BT_MASK_NONE, BT_MASK_CAUSAL } bt_mask;
bt_value bt_attention(bt_graph *g, bt_value qkv, bt_mask mask, double dropout);

/* scale times the summed cross-entropy of the logits hidden * head^T, which are never whole in
 * memory. BT_I32 targets that are no class, such as -1, do not count. `scale` is an fp32 scalar
 * with no gradient. */
bt_value bt_head_loss(bt_graph *g, bt_value hidden, bt_value head, bt_value targets,
                      bt_value scale);

/* Adds to the training loss the mean of an fp32 [batch], each sample weighing as many targets as
 * it has. */
void bt_add_to_loss(bt_graph *g, bt_value per_sample);

typedef struct {
    bt_value gates, choices; /* [batch, seq, top_k] */
    bt_value imbalance;      /* [batch]: the balance loss, which is top_k for an even load */
} bt_routing;

/* Mixtral's routing of logits [batch, seq, experts]: a softmax over each token's greatest. */
bt_routing bt_route(bt_graph *g, bt_value logits, int top_k);

/* The gated sum of the chosen experts' SwiGLU networks, whose weights are
 * up [experts, ffn, 2, embed] and down [experts, embed, ffn]. No token is dropped. */
bt_value bt_experts(bt_graph *g, bt_value x, bt_routing routing, bt_value up, bt_value down);

#endif
