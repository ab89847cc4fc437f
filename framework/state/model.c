#include "state/model.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "graph/usage.h"
#include "ops/ops.h"
#include "passes/passes.h"
#include "state/adapters.h"
#include "state/library.h"

static double real_or(const bt_config *c, const char *field, double fallback)
{
    const json_t *value = bt_config_find(c, field);
    return value ? json_number_value(value) : fallback;
}

static bool flag_of(const bt_config *c, const char *field)
{
    return json_is_true(bt_config_find(c, field));
}

/* The first release's `activation` names the whole function, and hidden_act that of a gate. */
static bt_activation activation_of(const bt_config *c)
{
    static const struct {
        const char *field, *word;
        bt_activation activation;
    } known[] = {
        {"activation", "gelu_tanh", BT_GELU_TANH},
        {"activation", "gelu", BT_GELU},
        {"activation", "relu", BT_RELU},
        {"hidden_act", "gelu", BT_GEGLU},
        {"hidden_act", "gelu_new", BT_GEGLU_TANH},
        {"hidden_act", "gelu_fast", BT_GEGLU_TANH},
        {"hidden_act", "gelu_pytorch_tanh", BT_GEGLU_TANH},
    };
    for (size_t i = 0; i < BT_COUNT(known); i++) {
        const char *word = json_string_value(bt_config_find(c, known[i].field));
        if (word && strcmp(word, known[i].word) == 0)
            return known[i].activation;
    }
    return BT_SWIGLU;
}

static bt_model_config config_of(const bt_spec_model *spec)
{
    const bt_config *c = spec->config.fields;
    const int64_t kv_heads = bt_model_size(spec, "num_key_value_heads");
    const double rope_context = real_or(c, "rope_context", 0);
    return (bt_model_config){
        .layers = (int)bt_model_size(spec, "num_hidden_layers"),
        .vocab = {bt_model_size(spec, "vocab_size"), BT_ROLE_VOCAB},
        .context = {bt_model_size(spec, "max_position_embeddings"), BT_ROLE_NONE},
        .embed = {bt_model_size(spec, "hidden_size"), BT_ROLE_EMBED},
        .ffn = {bt_model_size(spec, "intermediate_size"), BT_ROLE_FFN},
        .kv_heads = {kv_heads, BT_ROLE_HEADS},
        .qkv = {bt_model_size(spec, "num_attention_heads") / BT_MAX(kv_heads, 1) + 2, BT_ROLE_NONE},
        .head = {bt_model_size(spec, "head_dim"), BT_ROLE_NONE},
        .activation = activation_of(c),
        .rope = {real_or(c, "rope_theta", 0), real_or(c, "rope_factor", 1),
                 rope_context / real_or(c, "rope_low", 1),
                 rope_context / real_or(c, "rope_high", 1)},
        .dropout = real_or(c, "dropout", 0),
        .norm_epsilon = real_or(c, "rms_norm_eps", 0),
        .bias = flag_of(c, "bias") || flag_of(c, "mlp_bias"),
        .qkv_bias = flag_of(c, "qkv_bias"),
        .qk_norm = flag_of(c, "qk_norm"),
        .tied = flag_of(c, "tie_word_embeddings"),
        .experts = {bt_model_size(spec, "num_local_experts"), BT_ROLE_EXPERT},
        .top_k = (int)bt_model_size(spec, "num_experts_per_tok"),
        .router_loss = real_or(c, "router_loss", 0),
        .fields = c,
        .init_std = real_or(c, "initializer_range", 0.02),
    };
}

bt_status bt_model_from_spec(const bt_spec_model *spec, bt_model *out, bt_error *err)
{
    double options[BT_MODEL_OPTIONS_MAX] = {0};
    *out = (bt_model){.spec = spec};
    BT_TRY(err, bt_family_open(spec, &out->family, options, err));
    out->config = config_of(spec);
    memcpy(out->config.options, options, sizeof options);
    return BT_OK;
}

bt_spec_model bt_model_without_adapters(const bt_spec_model *spec)
{
    bt_spec_model base = *spec;
    base.lora_rank = 0;
    base.lora_dropout = 0;
    base.lora_targets = base.lora_train = (bt_spec_texts){0};
    base.adapter = NULL;
    base.frozen_dtype = BT_SPEC_FROZEN_AUTO;
    return base;
}

bt_spec_model bt_frozen_model_spec(const bt_spec *spec)
{
    if (spec->objective.frozen)
        return spec->objective.frozen->model;
    return spec->objective.starts_with_adapters ? spec->model
                                                : bt_model_without_adapters(&spec->model);
}

bt_sample_shape bt_sample_shape_of(const bt_spec *spec)
{
    const bt_data_kind reads = bt_objective_reads(spec);
    return (bt_sample_shape){
        reads == BT_READS_PROMPTS ? bt_config_integer(spec->objective.config.fields, "group") : 1,
        spec->data.sequence * (reads == BT_READS_PAIRS ? 2 : 1)};
}

int64_t bt_tokens_per_sample(const bt_spec *spec)
{
    const bt_sample_shape shape = bt_sample_shape_of(spec);
    return shape.rows * shape.length;
}

bt_shape bt_token_shape(int64_t rows, int64_t sequence)
{
    return BT_DIMS({rows, BT_ROLE_BATCH}, {sequence, BT_ROLE_SEQ});
}

int bt_batch_columns(const bt_spec_model *spec, bt_data_kind reads, bt_shape tokens,
                     bt_batch_column columns[BT_BATCH_COLUMNS])
{
    const bt_type ids = {BT_I32, tokens}, reals = {BT_F32, tokens};
    const bt_dim features = {bt_model_size(spec, "features"), BT_ROLE_NONE};
    const bt_dim classes = {bt_model_size(spec, "classes"), BT_ROLE_NONE};
    const bt_batch_column text[] = {
        {"tokens", ids, false}, {"labels", ids, true}, {"positions", ids, false}};
    const bt_batch_column by_kind[][BT_BATCH_COLUMNS] = {
        [BT_READS_TEXT] = {text[0], text[1], text[2]},
        [BT_READS_TABLE] = {{"features", {BT_F32, BT_DIMS(tokens.dims[0], features)}, false},
                            {"labels", ids, true},
                            {"class_weights", {BT_F32, BT_DIMS(classes)}, true}},
        [BT_READS_PAIRS] = {text[0], text[1], text[2], {"sides", reals, true}},
        [BT_READS_PROMPTS] = {text[0],
                              text[1],
                              text[2],
                              {"advantages", reals, true},
                              {"sampler_log_probs", reals, true}},
    };
    int count = 0;
    for (; count < BT_BATCH_COLUMNS && by_kind[reads][count].name; count++)
        columns[count] = by_kind[reads][count];
    return count;
}

void bt_report_config(bt_graph *g, const bt_config *fields, const char *section)
{
    /* It comes first, since a wrong setting is the likely cause of whatever else has failed. */
    bt_error mistake;
    if (bt_config_status(fields, section, &mistake) != BT_OK)
        g->error = mistake;
}

bt_prediction bt_forward(bt_graph *g, const bt_model *model)
{
    bool reads_text = !bt_spec_reads_table(model->spec);
    bt_value inputs = bt_batch_input(g, reads_text ? "tokens" : "features");
    bt_value positions = reads_text ? bt_batch_input(g, "positions") : BT_NONE;
    g->document_positions = model->within_documents ? positions : BT_NONE;
    const size_t first_node = g->nodes.count, first_io = g->ios.count;
    bt_prediction prediction = model->family.build(g, &model->config, inputs, positions);
    bt_report_config(g, model->config.fields, "model");
    bt_required(g, prediction.hidden, "the prediction's hidden state");
    if (reads_text) {
        bt_required(g, prediction.head, "the prediction's head");
        prediction.hidden = bt_cast(g, prediction.hidden, bt_dtype_of(g, prediction.head));
    }
    bt_fuse_qk_norm(g);
    bt_merge_sums(g);
    if (model->spec->lora_rank > 0)
        bt_adapters_add(g, model->spec, &model->family, first_node, first_io);
    if (model->spec->frozen_dtype == BT_SPEC_FROZEN_NF4)
        bt_choose_nf4(g, first_io);
    return prediction;
}

bt_prediction bt_model_trace(const bt_model *model, bt_graph *g, bt_shape tokens)
{
    bt_batch_column columns[BT_BATCH_COLUMNS];
    const int count = bt_batch_columns(model->spec, model->spec->family->reads, tokens, columns);
    for (const bt_batch_column *column = columns; column < columns + count; column++)
        if (!column->is_label)
            bt_input(g, column->name, column->type.dtype, column->type.shape);
    return bt_forward(g, model);
}

static bt_status trace_one_token(const bt_spec_model *spec, bt_graph **out, bt_value *head,
                                 bt_error *err)
{
    bt_model model;
    *out = NULL;
    BT_TRY(err, bt_model_from_spec(spec, &model, err));
    BT_TRY(err, bt_graph_create(BT_PRECISION_FP32, out, err));
    *head = bt_model_trace(&model, *out, bt_token_shape(1, 1)).head;
    return bt_graph_status(*out, err);
}

bt_status bt_trace_parameters(const bt_spec_model *spec, bt_graph **out, bt_error *err)
{
    return trace_one_token(spec, out, &(bt_value){0}, err);
}

/* An embedding table takes no FLOPs, unless it is tied to the LM head. */
static bool is_only_looked_up(const bt_graph *g, const bt_usage *usage, bt_value weight,
                              bt_value head)
{
    return weight != head && usage[weight].uses > 0 &&
           g->nodes.items[usage[weight].first_use].op == &bt_op_embedding;
}

/* With `active`, only what multiplies a token counts: of the experts, those that it is routed to.
 */
static int64_t count_parameters(const bt_spec_model *spec, bool active)
{
    bt_graph *g;
    bt_value head;
    int64_t count = 0, top_k = bt_model_size(spec, "num_experts_per_tok");
    bt_usage *usage =
        trace_one_token(spec, &g, &head, &(bt_error){0}) == BT_OK ? bt_usage_find(g) : NULL;
    for (size_t i = 0; usage && i < g->ios.count; i++) {
        const bt_graph_io *io = &g->ios.items[i];
        if (!bt_graph_io_is_parameter(io) || io->averaged ||
            (active && is_only_looked_up(g, usage, io->in, head)))
            continue;
        bt_shape shape = io->extent.whole;
        int experts = active ? bt_shape_find(&shape, BT_ROLE_EXPERT) : -1;
        if (experts >= 0)
            shape.dims[experts].size = BT_MIN(shape.dims[experts].size, top_k);
        count += bt_shape_elements(&shape);
    }
    free(usage);
    bt_graph_destroy(g);
    return count;
}

int64_t bt_parameter_count(const bt_spec_model *spec)
{
    return count_parameters(spec, false);
}

/* The others have a recurrent state, whose work does not grow with the sequence. */
static int64_t softmax_attention_layers(const bt_spec_model *spec)
{
    const json_t *types = bt_config_find(spec->config.fields, "layer_types");
    int64_t layers = bt_model_size(spec, "num_hidden_layers");
    if (!json_array_size(types))
        return layers / BT_MAX(bt_model_size(spec, "full_attention_interval"), 1);
    for (size_t i = 0; i < json_array_size(types); i++) {
        const char *type = json_string_value(json_array_get(types, i));
        layers -= type && strcmp(type, "linear_attention") == 0;
    }
    return layers;
}

/* PaLM's count: two operations for each weight and four for each pair of positions in a head, and
 * twice as many again in the backward pass. */
double bt_flops_per_token(const bt_spec_model *spec, int64_t sequence)
{
    if (bt_spec_reads_table(spec))
        return NAN;
    /* Under MLA, head_dim is only the rotary part of a key. */
    int64_t key = bt_model_size(spec, "head_dim") + bt_model_size(spec, "qk_nope_head_dim");
    int64_t value = bt_model_size(spec, "v_head_dim");
    int64_t head_elements = softmax_attention_layers(spec) *
                            bt_model_size(spec, "num_attention_heads") *
                            (key + (value ? value : key));
    return 6 * (double)count_parameters(spec, true) + 6 * (double)head_elements * (double)sequence;
}
