/* Language models, and a classifier. */
#ifndef BLUTRAIN_MODEL_H
#define BLUTRAIN_MODEL_H

#include <stdbool.h>

#include "blutrain/ops.h"

enum { BT_MODEL_OPTIONS_MAX = 16 };

/* The spec's `model` section, with sizes as dims. Later versions only add to its end. */
typedef struct {
    int layers;
    bt_dim vocab, context, embed, ffn;
    bt_dim kv_heads, qkv, head; /* `qkv` counts a key/value head's queries, plus 2 */
    bt_activation activation;
    bt_rope_settings rope;
    double dropout, norm_epsilon;
    bool bias, qkv_bias, qk_norm, tied;
    bt_dim experts; /* of size 0 for a dense model */
    int top_k;
    double router_loss;
    double options[BT_MODEL_OPTIONS_MAX]; /* a library's own, in the order of its list */
} bt_model_config;

/* The logits are hidden * head^T. Training and sampling each make them in their own way. */
typedef struct {
    bt_value hidden; /* [batch, seq, embed] */
    bt_value head;   /* [vocab, embed] */
} bt_prediction;

/* `tokens` and `positions` are BT_I32 [batch, seq]. */
typedef bt_prediction bt_architecture(bt_graph *g, const bt_model_config *config, bt_value tokens,
                                      bt_value positions);

bt_architecture bt_gpt2, bt_llama;

/* The built-in architecture of that name, or NULL. */
bt_architecture *bt_architecture_find(const char *name);

typedef struct {
    int layers, kernel, pool;
    int64_t hidden;
    bt_dim channels, classes;
    bt_activation activation;
    double dropout, norm_epsilon;
} bt_classifier_config;

/* From features [batch, count] to logits [batch, classes]. */
bt_value bt_cnn_bilstm(bt_graph *g, const bt_classifier_config *config, bt_value features);

enum { BT_LIBRARY_VERSION = 1 };

/* A shared object for `model.library` defines bt_library. The spec sets its options by name, in
 * `model.options`. */
typedef struct {
    int version; /* BT_LIBRARY_VERSION */
    bt_architecture *build;
    struct {
        const char *name;
        double fallback;
    } options[BT_MODEL_OPTIONS_MAX];
} bt_model_library;

extern const bt_model_library bt_library;

#endif
