#include "io/huggingface/names.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/mxfp4.h"

typedef enum { WHOLE, QUERIES, KEYS, VALUES, ALL_THREE, GATES, GATED, BOTH_HALVES } part;

enum { GPT2 = 1 << BT_NAMING_GPT2, DENSE = 1 << BT_NAMING_LLAMA, APART = 1 << BT_NAMING_MIXTRAL };
enum { JOINED = 1 << BT_NAMING_JOINED_EXPERTS, LLAMA = DENSE | APART | JOINED };

typedef struct {
    unsigned namings;
    const char *ours, *theirs;
    part part;
} layer;

#define GPT2_BLOCK(ours, theirs, which)                                                            \
    {                                                                                              \
        GPT2, "layer.#." ours, "transformer.h.#." theirs, which                                    \
    }
#define BLOCK(namings, ours, theirs, which)                                                        \
    {                                                                                              \
        namings, "layer.#." ours, "model.layers.#." theirs, which                                  \
    }

/* Ours is without the last word of a tensor's name, and a '*' in theirs stands for it. A '#' is the
 * block's number, and a '@' the expert's. */
static const layer layers[] = {
    {GPT2, "tokens", "transformer.wte.*", WHOLE},
    {GPT2, "positions", "transformer.wpe.*", WHOLE},
    GPT2_BLOCK("attention.norm", "ln_1.*", WHOLE),
    GPT2_BLOCK("attention.qkv", "attn.c_attn.*", ALL_THREE),
    GPT2_BLOCK("attention.output", "attn.c_proj.*", WHOLE),
    GPT2_BLOCK("ffn.norm", "ln_2.*", WHOLE),
    GPT2_BLOCK("ffn.up", "mlp.c_fc.*", WHOLE),
    GPT2_BLOCK("ffn.down", "mlp.c_proj.*", WHOLE),
    {GPT2, "norm", "transformer.ln_f.*", WHOLE},

    {LLAMA, "tokens", "model.embed_tokens.*", WHOLE},
    BLOCK(LLAMA, "attention.norm", "input_layernorm.*", WHOLE),
    BLOCK(LLAMA, "attention.qkv", "self_attn.q_proj.*", QUERIES),
    BLOCK(LLAMA, "attention.qkv", "self_attn.k_proj.*", KEYS),
    BLOCK(LLAMA, "attention.qkv", "self_attn.v_proj.*", VALUES),
    BLOCK(LLAMA, "attention.query_norm", "self_attn.q_norm.*", WHOLE),
    BLOCK(LLAMA, "attention.key_norm", "self_attn.k_norm.*", WHOLE),
    BLOCK(LLAMA, "attention.output", "self_attn.o_proj.*", WHOLE),
    BLOCK(LLAMA, "ffn.norm", "post_attention_layernorm.*", WHOLE),
    BLOCK(DENSE, "ffn.up", "mlp.gate_proj.*", GATES),
    BLOCK(DENSE, "ffn.up", "mlp.up_proj.*", GATED),
    BLOCK(DENSE, "ffn.down", "mlp.down_proj.*", WHOLE),
    BLOCK(APART, "ffn.router", "block_sparse_moe.gate.*", WHOLE),
    BLOCK(APART, "ffn.up", "block_sparse_moe.experts.@.w1.*", GATES),
    BLOCK(APART, "ffn.up", "block_sparse_moe.experts.@.w3.*", GATED),
    BLOCK(APART, "ffn.down", "block_sparse_moe.experts.@.w2.*", WHOLE),
    BLOCK(JOINED, "ffn.router", "mlp.gate.*", WHOLE),
    BLOCK(JOINED, "ffn.up", "mlp.experts.gate_up_proj", BOTH_HALVES),
    BLOCK(JOINED, "ffn.down", "mlp.experts.down_proj", WHOLE),
    {LLAMA, "norm", "model.norm.*", WHOLE},

    {GPT2 | LLAMA, "head", "lm_head.*", WHOLE},
};

bt_naming bt_naming_of(const bt_spec_model *model)
{
    if (strcmp(model->arch, "gpt2") == 0)
        return BT_NAMING_GPT2;
    return model->experts ? BT_NAMING_MIXTRAL : BT_NAMING_LLAMA;
}

/* Returns the name's last word if it is a tensor of that layer, or else NULL. */
static const char *match(const char *pattern, const char *name, long *block)
{
    for (; *pattern; pattern++) {
        char *end;
        if (*pattern == '#') {
            *block = strtol(name, &end, 10);
            name = end;
        } else if (*pattern != *name++) {
            return NULL;
        }
    }
    return *name == '.' && !strchr(name + 1, '.') ? name + 1 : NULL;
}

static void spell(char *name, const char *pattern, long block, long expert, const char *word)
{
    for (; *pattern; pattern++) {
        if (*pattern == '#' || *pattern == '@')
            name += sprintf(name, "%ld", *pattern == '#' ? block : expert);
        else if (*pattern == '*')
            name += sprintf(name, "%s", strcmp(word, "bias") == 0 ? word : "weight");
        else
            *name++ = *pattern;
    }
    *name = '\0';
}

/* Queries, keys and values are [kv heads, queries + 2, head, ...], and gates [features, 2, ...]. */
static bt_counterpart arrange(part which, const bt_dim *dims, int rank, bool is_matrix)
{
    bool of_heads = which >= QUERIES && which <= ALL_THREE;
    int row_dims = of_heads ? 3 : which != WHOLE ? 2 : is_matrix ? 1 : rank;
    bt_counterpart theirs = {
        .groups = which == WHOLE ? 1 : dims[0].size, .group_rows = 1, .columns = 1};
    for (int i = which != WHOLE; i < rank; i++)
        *(i < row_dims ? &theirs.group_rows : &theirs.columns) *= dims[i].size;
    int64_t head = of_heads ? dims[2].size : 1, queries = theirs.group_rows - 2 * head;
    const bt_rows_of_group stretches[] = {
        [WHOLE] = {0, theirs.group_rows},  [QUERIES] = {0, queries}, [KEYS] = {queries, head},
        [VALUES] = {queries + head, head}, [GATES] = {0, 1},         [GATED] = {1, 1}};
    part first = which == ALL_THREE ? QUERIES : which == BOTH_HALVES ? GATES : which;
    for (part each = first; each < BT_MAX(which, first + 1); each++) {
        theirs.stretches[each - first] = stretches[each];
        theirs.rows += theirs.groups * stretches[each].count;
    }
    return theirs;
}

static bt_status add_counterparts(const layer *found, long block, const char *word,
                                  const bt_shape *shape, bt_counterparts *out, bt_error *err)
{
    bool is_matrix = strcmp(word, "weight") == 0, stacked = shape->dims[0].role == BT_ROLE_EXPERT;
    bt_counterpart theirs =
        arrange(found->part, shape->dims + stacked, shape->rank - stacked, is_matrix);
    bt_dim rows = {theirs.rows, BT_ROLE_NONE}, columns = {theirs.columns, BT_ROLE_NONE};
    bool joined = stacked && !strchr(found->theirs, '@');
    theirs.transposed = is_matrix && found->namings == GPT2 && strchr(found->theirs, '#');
    theirs.shape = !is_matrix          ? BT_DIMS(rows)
                   : joined            ? BT_DIMS(shape->dims[0], rows, columns)
                   : theirs.transposed ? BT_DIMS(columns, rows)
                                       : BT_DIMS(rows, columns);
    for (long expert = 0; expert < (stacked ? shape->dims[0].size : 1); expert++) {
        spell(theirs.name, found->theirs, block, expert, word);
        theirs.first_row = expert * theirs.groups * theirs.group_rows;
        theirs.first_element = joined ? expert * theirs.rows * theirs.columns : 0;
        if (!BT_PUSH(*out, theirs))
            return BT_OUT_OF_MEMORY(err);
    }
    return BT_OK;
}

bt_status bt_counterparts_of(bt_naming naming, const char *parameter, const bt_shape *shape,
                             bt_counterparts *out, bt_error *err)
{
    out->count = 0;
    for (const layer *each = layers; each < layers + BT_COUNT(layers); each++) {
        long block = 0;
        const char *word = match(each->ours, parameter, &block);
        if (word && each->namings & 1u << naming)
            BT_TRY(err, add_counterparts(each, block, word, shape, out, err));
    }
    if (!out->count)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "Hugging Face's models have nothing like %s; use a built-in architecture",
                       parameter);
    return BT_OK;
}

bool bt_counterpart_can_pack(const bt_counterpart *theirs)
{
    return theirs->shape.rank == 2 && theirs->columns % BT_MXFP4_BLOCK == 0;
}

bt_counterpart bt_counterpart_packed(const bt_counterpart *theirs, bool scales)
{
    bt_counterpart packed = *theirs;
    snprintf(packed.name, sizeof packed.name, "%.150s_%s", theirs->name,
             scales ? "scales" : "blocks");
    packed.shape =
        BT_DIMS({theirs->rows, BT_ROLE_NONE}, {theirs->columns / BT_MXFP4_BLOCK, BT_ROLE_NONE},
                {BT_MXFP4_BLOCK_BYTES, BT_ROLE_NONE});
    packed.shape.rank -= scales;
    return packed;
}

int64_t bt_counterpart_row(const bt_counterpart *theirs, int64_t row)
{
    const bt_rows_of_group *stretch = theirs->stretches;
    for (; row >= theirs->groups * stretch->count; stretch++)
        row -= theirs->groups * stretch->count;
    return theirs->first_row + row / stretch->count * theirs->group_rows + stretch->first +
           row % stretch->count;
}

const char *bt_without_prefix(const char *name)
{
    static const char *const prefixes[] = {"model.", "transformer."};
    for (size_t i = 0; i < BT_COUNT(prefixes); i++)
        if (strncmp(name, prefixes[i], strlen(prefixes[i])) == 0)
            return name + strlen(prefixes[i]);
    return name;
}

bt_status bt_trace_parameters(const bt_spec_model *spec, bt_graph **out, bt_error *err)
{
    bt_model model;
    *out = NULL;
    BT_TRY(err, bt_model_from_spec(spec, &model, err));
    BT_TRY(err, bt_graph_create(BT_PRECISION_FP32, out, err));
    bt_model_trace(&model, *out, bt_token_shape(1, 1));
    return BT_OK;
}
