/* RoPE as a config.json describes it: rope_theta, partial_rotary_factor and rope_parameters. */
#ifndef BT_NN_ROPE_CONFIG_H
#define BT_NN_ROPE_CONFIG_H

#include "blutrain/config.h"
#include "blutrain/ops.h"

/* A rope_type that is not implemented is refused on the config. */
bt_rope_table bt_rope_of_config(const bt_config *c, int head_dim);

/* For families whose rope_parameters may hold one mapping for each layer type. A plain mapping is
 * that of the full-attention layers, and `sliding_theta` is then the base of the others. */
bt_rope_table bt_rope_of_layer_type(const bt_config *c, int head_dim, bool sliding,
                                    double sliding_theta);
bool bt_rope_is_by_layer_type(const bt_config *c);

/* LongRoPE's tables: a document of over `original_context` tokens takes the second. */
typedef struct {
    bt_rope_table within, beyond;
    int64_t original_context;
} bt_longrope;

/* For a config whose rope_type is longrope, with original_max_position_embeddings as a field. */
bt_longrope bt_longrope_of_config(const bt_config *c, int head_dim);

/* YaRN's 0.1 * mscale * ln(factor) + 1. */
double bt_yarn_magnitude(double factor, double mscale);

/* Moves rope_theta and partial_rotary_factor out of rope_parameters, so that a spec's own keys
 * replace them; and writes both of transformers' spellings. */
void bt_rope_read_config(bt_config *fields);
void bt_rope_write_config(const bt_config *fields, bt_config *file);

/* Such as "llama3"; "default" where there is no scaling. */
const char *bt_rope_type(const bt_config *c, const char *path);

#endif
