#include "train/model.h"

#include "passes/lora.h"
#include "passes/passes.h"
#include "train/library.h"

static const bt_activation activations[] = {
    [BT_SPEC_ACTIVATION_GELU_TANH] = BT_GELU_TANH,
    [BT_SPEC_ACTIVATION_GELU] = BT_GELU,
    [BT_SPEC_ACTIVATION_RELU] = BT_RELU,
    [BT_SPEC_ACTIVATION_SWIGLU] = BT_SWIGLU,
};

static bt_rope_settings rope_of(const bt_spec_model *spec)
{
    double context = (double)spec->rope_context;
    return (bt_rope_settings){spec->rope_base, spec->rope_factor, context / spec->rope_low,
                              context / spec->rope_high};
}

static bt_classifier_config classifier_of(const bt_spec_model *spec)
{
    return (bt_classifier_config){
        .layers = (int)spec->layers,
        .kernel = (int)spec->kernel,
        .pool = (int)spec->pool,
        .hidden = spec->hidden,
        .channels = {spec->width, BT_ROLE_NONE},
        .classes = {spec->classes, BT_ROLE_NONE},
        .activation = activations[spec->activation],
        .dropout = spec->dropout,
        .norm_epsilon = spec->norm_eps,
    };
}

bt_status bt_model_from_spec(const bt_spec_model *spec, bt_model *out, bt_error *err)
{
    if (bt_spec_classifies(spec)) {
        *out = (bt_model){.features = spec->features, .classifier = classifier_of(spec)};
        return BT_OK;
    }
    *out = (bt_model){.build = bt_architecture_find(spec->arch)};
    if (!out->build && !spec->library)
        return BT_FAIL(err, BT_BAD_INPUT, "this version has no architecture %s", spec->arch);
    out->config = (bt_model_config){
        .layers = (int)spec->layers,
        .vocab = {spec->vocab, BT_ROLE_VOCAB},
        .context = {spec->context, BT_ROLE_NONE},
        .embed = {spec->width, BT_ROLE_EMBED},
        .ffn = {spec->hidden, BT_ROLE_FFN},
        .kv_heads = {spec->kv_heads, BT_ROLE_HEADS},
        .qkv = {spec->heads / spec->kv_heads + 2, BT_ROLE_NONE},
        .head = {spec->head_width, BT_ROLE_NONE},
        .activation = activations[spec->activation],
        .dropout = spec->dropout,
        .norm_epsilon = spec->norm_eps,
        .rope = rope_of(spec),
        .bias = spec->bias,
        .qkv_bias = spec->qkv_bias,
        .qk_norm = spec->qk_norm,
        .tied = spec->tied,
        .experts = {spec->experts, BT_ROLE_EXPERT},
        .top_k = (int)spec->top_k,
        .router_loss = spec->router_loss,
    };
    out->lora_rank = spec->lora_rank;
    out->lora_alpha = spec->lora_alpha;
    return spec->library ? bt_model_library_open(spec, out, err) : BT_OK;
}

bt_shape bt_token_shape(int64_t rows, int64_t sequence)
{
    return BT_DIMS({rows, BT_ROLE_BATCH}, {sequence, BT_ROLE_SEQ});
}

bt_prediction bt_model_trace(const bt_model *model, bt_graph *g, bt_shape tokens)
{
    if (model->features) {
        bt_value rows = bt_input(g, "features", BT_F32,
                                 BT_DIMS(tokens.dims[0], {model->features, BT_ROLE_NONE}));
        return (bt_prediction){bt_cnn_bilstm(g, &model->classifier, rows), BT_NONE};
    }
    bt_value ids = bt_input(g, "tokens", BT_I32, tokens);
    bt_value positions = bt_input(g, "positions", BT_I32, tokens);
    g->document_positions = model->within_documents ? positions : BT_NONE;
    bt_prediction prediction = model->build(g, &model->config, ids, positions);
    bt_required(g, prediction.hidden, "the prediction's hidden state");
    bt_required(g, prediction.head, "the prediction's head");
    prediction.hidden = bt_cast(g, prediction.hidden, bt_dtype_of(g, prediction.head));
    bt_fuse_qk_norm(g);
    if (model->lora_rank > 0)
        bt_lora_adapt(g, model->lora_rank, model->lora_alpha);
    return prediction;
}

int64_t bt_parameter_count(const bt_spec_model *spec)
{
    bt_model model;
    bt_graph *g;
    bt_error ignored;
    if (bt_model_from_spec(spec, &model, &ignored) != BT_OK ||
        bt_graph_create(BT_PRECISION_FP32, &g, &ignored) != BT_OK)
        return 0;
    bt_model_trace(&model, g, bt_token_shape(1, 1));
    int64_t count = 0;
    BT_EACH(io, g->ios)
        count +=
            bt_graph_io_is_parameter(io) && !io->averaged ? bt_shape_elements(&io->box.whole) : 0;
    bt_graph_destroy(g);
    return count;
}
