/* Model families: what a model reads, its config, how it is built, and its Hugging Face names. */
#ifndef BLUTRAIN_MODEL_H
#define BLUTRAIN_MODEL_H

#include <stdbool.h>

#include "blutrain/config.h"
#include "blutrain/ops.h"

enum { BT_MODEL_OPTIONS_MAX = 16 };

/* The usual fields of the spec's `model` section, with sizes as dims. Later versions only add to
 * its end. */
typedef struct {
    int layers;
    bt_dim vocab, context, embed, ffn; /* the last two are hidden_size and intermediate_size */
    bt_dim kv_heads, qkv, head; /* `qkv` is the size of a GQA group plus 2, `head` head_dim */
    bt_activation activation;
    bt_rope_settings rope;
    double dropout, norm_epsilon;
    bool bias, qkv_bias, qk_norm, tied;
    bt_dim experts; /* of size 0 for a dense model */
    int top_k;
    double router_loss;
    double options[BT_MODEL_OPTIONS_MAX]; /* of a bt_model_library, in the order of its list */
    const bt_config *fields;              /* all of the family's fields, by name */
    double init_std;
} bt_model_config;

/* The logits are hidden * head^T. Training and sampling each make them in their own way. A model
 * of tables has no head, and gives its logits as `hidden`. */
typedef struct {
    bt_value hidden; /* [batch, seq, embed] */
    bt_value head;   /* [vocab, embed] */
} bt_prediction;

/* `tokens` and `positions` are BT_I32 [batch, seq]. A model of tables gets its fp32 features
 * [batch, count] as `tokens`, and no positions. */
typedef bt_prediction bt_architecture(bt_graph *g, const bt_model_config *config, bt_value tokens,
                                      bt_value positions);

/* Preference pairs and prompts are for objectives alone, whose models read text. */
typedef enum { BT_READS_TEXT, BT_READS_TABLE, BT_READS_PAIRS, BT_READS_PROMPTS } bt_data_kind;

typedef struct {
    int first, end; /* negative ones count from the end, which an `end` of 0 means too */
} bt_range;

/* How a Hugging Face tensor lies in one of our parameters. A table of them ends with {0}. */
typedef struct {
    /* The parameter's name without its last word, and the tensor's. A '#' is the layer's index, and
     * a '*' is "weight" or "bias". With a '@', the experts' tensors are stacked. */
    const char *parameter, *tensor;
    int output_dims; /* our leading dims that are the tensor's rows, if more than one */
    /* Ranges of our second dim, whose rows the tensor concatenates; all rows if there are none.
     * So several tensors interleave in one parameter, as q_proj, k_proj and v_proj do. */
    bt_range ranges[3];
    const char *range_unit; /* a field whose value the ranges count in, if not in ones */
    bool depthwise;         /* a convolution's weight, stored as [channels, 1, taps] */
    bool transposed;        /* stored as [inputs, outputs] */
    bool of_experts;        /* for a parameter whose first dim counts experts */
    bool alternative;       /* read where the files have it, and never written */
} bt_weight_rule;

typedef struct {
    const char *name, *fields; /* the second as in a spec: "layers: 12, width: 768" */
} bt_preset;

enum { BT_FAMILY_TABLES = 6 };

/* `model: {library: FILE, arch: NAME}` takes the shared object's `const bt_family bt_family_NAME`.
 * Such a family has llama's fields after its own. It needs only `size` and `build`. */
typedef struct {
    size_t size;      /* sizeof(bt_family), which lets later versions add members */
    const char *name; /* model.arch, and Hugging Face's model_type */
    bt_architecture *build;
    const bt_field *fields[BT_FAMILY_TABLES]; /* the first row of a name prevails */
    void (*settle)(bt_config *fields);        /* derives defaults, and refuses contradictions */
    const bt_preset *presets;                 /* ends with {0} */
    bt_data_kind reads;
    const char *objective; /* the default, if not causal_lm */

    /* The rest is for import and export. */
    const char *huggingface_class; /* such as "LlamaForCausalLM" */
    const bt_weight_rule
        *weights[BT_FAMILY_TABLES]; /* the first table that knows a name prevails */
    const char *weight_prefix;      /* which some files leave out of tensors' names: "model." */
    const char *ignored_tensors;    /* an extended glob, of buffers that old files carry */
    /* They run after the fields have been copied from or to config.json by name. */
    void (*read_config)(const bt_config *file, bt_config *fields);
    void (*write_config)(const bt_config *fields, bt_config *file);
    const char *released_as; /* the model.arch under which the first release stored it */
} bt_family;

/* These read no member of the config after `options`. */
bt_architecture bt_gpt2, bt_llama;

/* bt_gpt2 for "gpt2", bt_llama for "llama" and "moe", or NULL. */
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

/* The first release's form of a family, which `model.arch: library` takes from the shared object's
 * bt_library. Its options are numbers. */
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
