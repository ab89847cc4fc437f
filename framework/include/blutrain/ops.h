/* Differentiable operations with kernels of their own, in BT_F32 or BT_BF16. */
#ifndef BLUTRAIN_OPS_H
#define BLUTRAIN_OPS_H

#include "blutrain/math.h"

/* The GEMM of a linear layer: x [rows..., in...] times weight [out..., in...], plus an fp32 bias
 * [out...] or BT_NONE, gives [rows..., out...]. `in` is the last `contracted` dims. */
bt_value bt_affine(bt_graph *g, bt_value x, bt_value weight, bt_value bias, int contracted);
/* The same, with the GEMM's fp32 accumulators as its result in any precision. */
bt_value bt_affine_to_f32(bt_graph *g, bt_value x, bt_value weight, bt_value bias, int contracted);

/* The gated activations, from BT_SWIGLU on, take a last dim of 2, the gate and then the up
 * projection, and remove it. */
typedef enum { BT_GELU_TANH, BT_GELU, BT_RELU, BT_SWIGLU, BT_GEGLU_TANH, BT_GEGLU } bt_activation;
bt_value bt_nonlinearity(bt_graph *g, bt_value x, bt_activation activation);

/* LayerNorm and RMSNorm over the last dim, with an fp32 weight and bias. The bias may be
 * BT_NONE. */
bt_value bt_layer_norm(bt_graph *g, bt_value x, bt_value weight, bt_value bias, double epsilon);
bt_value bt_rms_norm(bt_graph *g, bt_value x, bt_value weight, double epsilon);

/* The rows of an embedding [entries, hidden_size] that the BT_I32 ids name. */
bt_value bt_embedding(bt_graph *g, bt_value weight, bt_value ids);

/* Over [batch, ...]; does nothing outside training. The mask depends on the seed, the step, the
 * sample, and `name` within the current scope. */
bt_value bt_dropout(bt_graph *g, const char *name, bt_value x, double rate);

/* Queries, keys and values are usually packed in one tensor, so that one GEMM makes them:
 * [batch, seq, kv heads, group + 2, head_dim] holds each GQA group's queries, its key, its value.
 */

/* RoPE frequencies whose wavelength is over `slow` positions are divided by `factor`, those under
 * `fast` not at all, and those between by a blend, as in Llama 3. With all three 0 there is no
 * scaling. */
typedef struct {
    double base, factor, slow, fast;
} bt_rope_settings;

enum { BT_ROPE_PAIRS_MAX = 128 };

/* Any form of RoPE. It rotates `width` elements of a head from `start` on: element i with
 * i + width / 2, or with `interleaved` 2i with 2i + 1, by position * frequencies[i]. */
typedef struct {
    int width, start;
    bool interleaved;
    float magnitude; /* YaRN's attention factor, on cos and sin */
    float frequencies[BT_ROPE_PAIRS_MAX];
} bt_rope_table;

bt_rope_table bt_rope_table_of(bt_rope_settings settings, int width);

/* Rotates the first `members` of each head in x [..., heads, members, head_dim], by the BT_I32
 * positions. bt_rope does so for the queries and keys of a packed tensor. */
bt_value bt_rotate(bt_graph *g, bt_value x, bt_value positions, const bt_rope_table *table,
                   int64_t members);
bt_value bt_rope(bt_graph *g, bt_value qkv, bt_value positions, bt_rope_settings settings);

/* BT_BOOL [batch, seq]: whether each token's document has over `length` tokens, as LongRoPE must
 * know. BT_NONE if none can. In decoding, a sequence that outgrows the length is prefilled again. A
 * model may ask about one length. */
bt_value bt_document_exceeds(bt_graph *g, int64_t length);

typedef enum { BT_MASK_NONE, BT_MASK_CAUSAL } bt_mask;

/* Zeros give plain attention. */
typedef struct {
    bt_mask mask;
    double scale;    /* of the scores; 0 for 1 / sqrt(head_dim) */
    int64_t window;  /* sliding window: a causal query sees this many keys, with its own */
    double soft_cap; /* score = soft_cap * tanh(score / soft_cap) */
    bt_value sinks;  /* fp32 [kv heads, group]: one more logit in each softmax, with no value */
    double dropout;
} bt_attention_options;

typedef struct {
    bt_value q;    /* [batch, seq, kv heads, group, head_dim] */
    bt_value k, v; /* [batch, keys, kv heads, 1, head_dim]; v may be narrower */
} bt_qkv;

/* Views of a packed tensor: attention reads them in place while all three are unchanged. */
bt_qkv bt_split_qkv(bt_graph *g, bt_value qkv);

typedef struct {
    bt_value out;       /* [batch, seq, kv heads, group, v's head_dim] */
    bt_value logsumexp; /* fp32 [batch, kv heads, group, seq] */
} bt_attended;

/* FlashAttention, which decodes with a paged KV cache. With more keys than queries, the queries are
 * the last. Where the data packs several documents into a sample, causal attention stays within
 * each. bt_attention is its plain form, on a packed tensor. */
bt_attended bt_scaled_dot_product_attention(bt_graph *g, bt_qkv qkv, bt_attention_options options);
bt_value bt_attention(bt_graph *g, bt_value qkv, bt_mask mask, double dropout);

/* The next two are Gated DeltaNet's. Like causal attention, they stay within each packed document,
 * and they decode with a state for each sequence. */

/* SiLU of a depthwise causal convolution of x [batch, seq, channels...], by a weight
 * [channels..., up to 8 taps] whose last tap is the token's own. */
bt_value bt_causal_conv_silu(bt_graph *g, bt_value x, bt_value weight);

/* In qkv [batch, seq, heads, channels], a head has a query and a key of key_dim, and then `group`
 * values. log_decay, at most 0, and beta are fp32 [batch, seq, heads, group]. With q and k
 * L2-normalised, each token updates each value's state S, and gives [.., heads, group, value_dim]:
 *     S *= exp(log_decay);  S += k (beta (v - k^T S))^T;  out = q^T S / sqrt(key_dim) */
bt_value bt_gated_delta_rule(bt_graph *g, bt_value qkv, bt_value log_decay, bt_value beta,
                             int64_t key_dim);

/* The fused LM head and loss: `scale` times the summed cross-entropy of the logits hidden * head^T,
 * which are never whole in memory. BT_I32 labels that are no class, such as -1, are masked. `scale`
 * is an fp32 scalar with no gradient. */
bt_value bt_head_loss(bt_graph *g, bt_value hidden, bt_value head, bt_value targets,
                      bt_value scale);

typedef struct {
    bt_value log_probs; /* of the labels; 0 where masked */
    bt_value logsumexp; /* of all logits */
} bt_token_scores;

/* Each token's log-probability and logsumexp in fp32, from which any loss can be made. The logits
 * are never whole in memory, so the backward pass recomputes them: that is one GEMM more than
 * bt_head_loss takes. */
bt_token_scores bt_log_probs(bt_graph *g, bt_value hidden, bt_value head, bt_value targets);

/* Logit soft-capping: makes the model's logits cap * tanh(logit / cap), in bt_head_loss,
 * bt_log_probs and decoding. */
void bt_cap_logits(bt_graph *g, double cap);

/* Adds an auxiliary loss in training: the mean of an fp32 [batch], in which each sample weighs as
 * many unmasked labels as it has, or all the same under an objective that counts samples. */
void bt_add_to_loss(bt_graph *g, bt_value per_sample);

typedef struct {
    bt_value gates, choices; /* [batch, seq, top_k] */
    bt_value imbalance;      /* [batch]: the load-balancing loss, which is top_k for an even load */
} bt_routing;

/* Zeros give Mixtral's routing: a softmax over each token's top-k logits. */
typedef struct {
    bool sigmoid;           /* the scores are sigmoids, not a softmax over all experts */
    bool unnormalized;      /* the gates are the chosen scores, not divided by their sum */
    double scale;           /* of the gates; 0 for 1 */
    bt_value bias;          /* fp32 [experts], added to the scores for the choice alone */
    int groups, top_groups; /* DeepSeek-V3's group-limited routing */
    /* With a bias made by bt_running_average: each step moves it by this much towards an even load
     * (arXiv:2408.15664), and 0 leaves it as it is. */
    double bias_rate;
} bt_routing_options;

/* MoE top-k routing, from the router's logits [batch, seq, experts]. Training reports the
 * metric expert_load. Padding counts in no statistic. */
bt_routing bt_route_with(bt_graph *g, bt_value logits, int top_k, bt_routing_options options);
bt_routing bt_route(bt_graph *g, bt_value logits, int top_k);

/* A dropless MoE layer: the gated sum of the chosen experts' SwiGLU MLPs, whose weights are up
 * [experts, ffn, 2, embed] and down [experts, embed, ffn]. */
bt_value bt_experts(bt_graph *g, bt_value x, bt_routing routing, bt_value up, bt_value down);

/* Zeros give bt_experts. */
typedef struct {
    bt_value up_bias, down_bias; /* fp32 [experts, ffn, 2] and [experts, embed] */
    /* gpt-oss's clamped SwiGLU: (up + 1) * gate * sigmoid(1.702 * gate), with the gate at most this
     * and up within it on both sides. */
    double limit;
} bt_experts_options;

bt_value bt_experts_with(bt_graph *g, bt_value x, bt_routing routing, bt_value up, bt_value down,
                         bt_experts_options options);

#endif
