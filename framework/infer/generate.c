#include "infer/generate.h"

#include <stdlib.h>
#include <string.h>

#include "data/chat.h"
#include "infer/decoder.h"
#include "train/checkpoint/history.h"
#include "train/hardware.h"

typedef struct {
    const bt_generation *request;
    bt_checkpoint checkpoint;
    bt_tokenizer *tokenizer;
    bt_device *device;
    bt_decoder *decoder;
    float *logits;
    bt_candidate *candidates;
    bt_token_list tokens;
    bt_text prompt;
    size_t capacity;
    size_t window_start, read; /* the decoder holds the tokens between these */
} generator;

static bt_status spell_prompt(generator *g, bt_error *err)
{
    const bt_generation *request = g->request;
    const bt_chat_layout *chat = bt_chat_layout_of(g->tokenizer);
    if (request->chat && !chat)
        return BT_FAIL(err, BT_BAD_INPUT, BT_CHAT_UNKNOWN ": give a plain --prompt");
    bool spelt =
        !request->chat
            ? bt_text_append(&g->prompt, request->prompt, strlen(request->prompt))
            : (!request->system || bt_chat_add_turn(chat, "system", request->system, &g->prompt)) &&
                  bt_chat_add_turn(chat, "user", request->prompt, &g->prompt) &&
                  bt_chat_add_heading(chat, "assistant", &g->prompt);
    int32_t start = bt_tokenizer_start_token(g->tokenizer);
    return spelt && (start < 0 || BT_PUSH(g->tokens, start)) ? BT_OK : BT_OUT_OF_MEMORY(err);
}

static bt_status encode_prompt(generator *g, bt_error *err)
{
    if (bt_spec_classifies(&g->checkpoint.spec->model))
        return BT_FAIL(err, BT_BAD_INPUT, "this model classifies tables: use `bt predict`");
    BT_TRY(err, bt_tokenizer_load(g->checkpoint.folder.text, &g->tokenizer, err));
    if (!g->tokenizer)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s keeps no tokenizer: set data.tokenizer and train a step more, or add "
                       "the tokenizer.json to a Hugging Face folder",
                       g->checkpoint.folder.text);
    BT_TRY(err, bt_tokenizer_check(g->tokenizer, err));
    BT_TRY(err, spell_prompt(g, err));
    if (bt_tokenizer_encode(g->tokenizer, g->prompt.items, g->prompt.count, &g->tokens, err) !=
        BT_OK)
        return bt_error_prefix(err, "the prompt");
    int32_t end = bt_tokenizer_end_token(g->tokenizer);
    if (g->tokens.count == 0 && end < 0)
        return BT_FAIL(err, BT_BAD_INPUT, "this model needs text to start from: give --prompt");
    if (g->tokens.count == 0 && !BT_PUSH(g->tokens, end))
        return BT_OUT_OF_MEMORY(err);
    BT_EACH(token, g->tokens)
        if (*token >= g->checkpoint.spec->model.vocab)
            return BT_FAIL(
                err, BT_BAD_INPUT,
                "the prompt has token %d, beyond the model's vocabulary of %lld: reword it", *token,
                (long long)g->checkpoint.spec->model.vocab);
    return BT_OK;
}

/* The stored spec says where the model was trained, which need not be where it runs. */
static bt_status open_decoder(generator *g, bt_error *err)
{
    bt_spec *spec = g->checkpoint.spec;
    spec->train.device = g->request->device;
    spec->train.precision = BT_SPEC_PRECISION_FP32;
    spec->resources.gpus_per_node = 0;
    spec->resources.cpus_per_rank = BT_SPEC_AUTO;
    bt_world alone = BT_WORLD_OF_ONE;
    BT_TRY(err, bt_hardware_open(spec, &alone, &g->device, err));
    /* A model that was trained before this run may have seen longer texts than it did here. */
    int64_t known = spec->model.from ? spec->model.context : spec->data.sequence;
    g->capacity =
        (size_t)BT_MIN(known, (int64_t)g->tokens.count + BT_MIN(known, g->request->max_tokens));
    BT_TRY(err, bt_decoder_create(&g->checkpoint, g->device, bt_precision_of(spec),
                                  (int64_t)g->capacity, &g->decoder, err));
    g->logits = calloc((size_t)spec->model.vocab, sizeof *g->logits);
    g->candidates = calloc((size_t)spec->model.vocab, sizeof *g->candidates);
    return g->logits && g->candidates ? BT_OK : BT_OUT_OF_MEMORY(err);
}

/* Positions are part of what is cached, so a window that moves is read again from its start. */
static bt_status catch_up(generator *g, bt_error *err)
{
    if (g->tokens.count - g->window_start > g->capacity)
        g->read = g->window_start = g->tokens.count - (g->capacity + 1) / 2;
    for (; g->read < g->tokens.count; g->read++)
        BT_TRY(err, bt_decoder_read(g->decoder, g->tokens.items[g->read],
                                    (int32_t)(g->read - g->window_start), err));
    return bt_decoder_logits(g->decoder, g->logits, err);
}

static bt_status generate(generator *g, bt_error *err)
{
    const bt_generation *request = g->request;
    BT_TRY(err, bt_history_open_model(request->model, &g->checkpoint, err));
    BT_TRY(err, encode_prompt(g, err));
    BT_TRY(err, open_decoder(g, err));

    /* A model may have more ids than its tokenizer can spell. */
    int64_t vocab = BT_MIN(g->checkpoint.spec->model.vocab, bt_tokenizer_vocab(g->tokenizer));
    for (int64_t made = 0; made < request->max_tokens; made++) {
        BT_TRY(err, catch_up(g, err));
        int32_t token = bt_sample(g->logits, vocab, &request->sampling, made, g->candidates);
        if (token == bt_tokenizer_end_token(g->tokenizer) ||
            token == bt_chat_end_of_turn(g->tokenizer))
            break;
        if (!BT_PUSH(g->tokens, token))
            return BT_OUT_OF_MEMORY(err);
        size_t length;
        const char *bytes = bt_tokenizer_piece(g->tokenizer, token, &length);
        BT_TRY(err, request->on_token(request->listener, token, bytes, length, err));
    }
    return BT_OK;
}

bt_status bt_generate(const bt_generation *request, bt_error *err)
{
    generator g = {.request = request};
    bt_status status = generate(&g, err);
    free(g.tokens.items);
    free(g.prompt.items);
    free(g.logits);
    free(g.candidates);
    bt_decoder_destroy(g.decoder);
    bt_device_close(g.device);
    bt_tokenizer_destroy(g.tokenizer);
    bt_checkpoint_close(&g.checkpoint);
    return status;
}
