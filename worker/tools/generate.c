#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "base/output.h"
#include "base/printable.h"
#include "worker/commands.h"
#include "worker/serve/prompt.h"
#include "worker/serve/reply.h"
#include "worker/tools/engine_flags.h"
#include "worker/tools/generate_many.h"

typedef struct {
    const char *model, *prompt, *prompts, *system;
    bool json;
    bt_request defaults;
    bt_engine_flags flags;
    bt_engine engine;
    bt_token_list tokens; /* the prompt's, and the new ones */
    bt_completion window;
    bt_detokenizer detokenizer;
    json_t *made;
} command;

static bt_status parse(command *c, char **arguments, bool *helped, bt_error *err)
{
    bt_sampling *sampling = &c->defaults.sampling;
    int64_t seed = 1;
    const bt_flag flags[] = {
        {"MODEL", NULL, "a run folder, a checkpoint or a Hugging Face model", .text = &c->model},
        {"--prompt", "TEXT", "the text to continue", .text = &c->prompt},
        {"--prompts", "FILE", "JSON Lines of requests, answered line for line",
         .text = &c->prompts},
        {"--chat", NULL, "answers the prompt, as the user's turn of a chat",
         .present = &c->defaults.chat},
        {"--system", "TEXT", "the same, after this system message", .text = &c->system},
        {"--max-tokens", "N", "the most to add (200)", .count = &c->defaults.max_tokens},
        {"--temperature", "T", "0 is greedy decoding (0.8)", .number = &sampling->temperature},
        {"--top-k", "K", "samples from the K likeliest (all)", .count = &sampling->top_k},
        {"--top-p", "P", "and from the likeliest that add up to P (1)", .number = &sampling->top_p},
        {"--seed", "S", "the same seed gives the same text (1)", .count = &seed},
        BT_ENGINE_FLAGS(&c->flags, "fp32"),
        {"--json", NULL, "prints the prompt, the new text and its tokens; or a list of the replies",
         .present = &c->json},
        {0},
    };
    const bt_usage_text usage = {"bt generate", "Continues a text with a trained model.",
                                 "bt generate runs/shakespeare --prompt 'ROMEO:'", flags};
    BT_TRY(err, bt_flags_parse(&usage, arguments, helped, err));
    if (sampling->top_p > 1)
        return BT_FAIL(err, BT_BAD_INPUT, "--top-p takes a number from 0 to 1");
    c->defaults.chat |= c->system != NULL;
    if (c->prompts && (c->prompt || c->defaults.chat))
        return BT_FAIL(err, BT_BAD_INPUT,
                       "--prompts goes without --prompt, --chat and --system: each line has its "
                       "own \"prompt\" or \"messages\"");
    c->prompt = c->prompt ? c->prompt : "";
    sampling->seed = (uint64_t)seed;
    return bt_engine_flags_settle(&c->flags, err);
}

static json_t *turn(const char *role, const char *text)
{
    return json_pack("{ss so}", "role", role, "content", json_string_nocheck(text));
}

static bt_status encode_prompt(command *c, bt_error *err)
{
    bool chat = c->defaults.chat;
    json_t *prompt = chat ? json_pack("[o* o]", c->system ? turn("system", c->system) : NULL,
                                      turn("user", c->prompt))
                          : json_string_nocheck(c->prompt);
    bt_status status = chat ? bt_prompt_encode_chat(&c->engine, prompt, NULL, NULL, &c->tokens, err)
                            : bt_prompt_encode(&c->engine, prompt, &c->tokens, err);
    json_decref(prompt);
    return status;
}

/* A model can learn any bytes, a terminal's escape sequences among them. */
static bt_status print_text(const char *text, size_t count, bt_error *err)
{
    bool terminal = isatty(STDOUT_FILENO);
    for (size_t at = 0, length; at < count; at += BT_MAX(length, 1)) {
        int32_t character;
        length = bt_utf8_next(text + at, count - at, &character);
        if (terminal && character != '\n' && character != '\t' &&
            (!length || bt_is_control_character(character)))
            fputs("\xef\xbf\xbd", stdout);
        else
            fwrite(text + at, 1, BT_MAX(length, 1), stdout);
    }
    return bt_stdout_flush(err);
}

static bt_status show_text(const command *c, size_t from, bt_error *err)
{
    size_t count = c->detokenizer.settled - from;
    return c->json || !count ? BT_OK : print_text(c->detokenizer.text.items + from, count, err);
}

static bt_status take_token(command *c, int32_t token, bt_error *err)
{
    size_t shown = c->detokenizer.settled;
    if (!BT_PUSH(c->tokens, token) || json_array_append_new(c->made, json_integer(token)) != 0 ||
        !bt_detokenizer_add_token(&c->detokenizer, c->engine.tokenizer, token, &(bt_stops){0}))
        return BT_OUT_OF_MEMORY(err);
    return show_text(c, shown, err);
}

static size_t tokens_in_window(const command *c)
{
    size_t context = (size_t)c->engine.context;
    return c->tokens.count > context ? (context + 1) / 2 : c->tokens.count;
}

/* Positions are part of what is cached, so a text that outgrows the context is read again from its
 * later half. */
static bt_status fill_window(command *c, bt_error *err)
{
    size_t context = (size_t)c->engine.context, made = json_array_size(c->made);
    size_t kept = tokens_in_window(c);
    bt_decode_sequence *sequence = &c->window.sequence;
    bt_engine_release(&c->engine, &c->window);
    c->window.sampling = c->defaults.sampling;
    c->window.sampling.seed += made * BT_RANDOM_STRIDE;
    sequence->max_tokens =
        (int32_t)BT_MIN((size_t)c->defaults.max_tokens - made, context + 1 - kept);
    for (size_t i = c->tokens.count - kept; i < c->tokens.count; i++)
        if (!BT_PUSH(sequence->tokens, c->tokens.items[i]))
            return BT_OUT_OF_MEMORY(err);
    BT_TRY(err, bt_engine_submit(&c->engine, &c->window, err));
    while (c->window.finish == BT_FINISH_NONE) {
        BT_TRY(err, bt_engine_begin_step(&c->engine, err));
        BT_TRY(err, bt_engine_end_step(&c->engine, err));
        if (kept < sequence->tokens.count)
            BT_TRY(err, take_token(c, sequence->tokens.items[kept++], err));
    }
    return BT_OK;
}

static bt_status continue_prompt(command *c, bt_error *err)
{
    BT_TRY(err, encode_prompt(c, err));
    c->detokenizer.at_start = c->defaults.chat || !*c->prompt;
    int64_t context = c->engine.context, max_tokens = c->defaults.max_tokens;
    c->engine.context = BT_MIN(context, (int64_t)c->tokens.count + BT_MIN(context, max_tokens));
    c->flags.options.streams = 1;
    BT_TRY(err, bt_engine_start(&c->engine, &c->flags.options, err));
    if (tokens_in_window(c) < c->tokens.count)
        bt_log(BT_LOG_WARNING,
               "the prompt's %zu tokens exceed the context of %lld, so the model reads only the "
               "last %zu: shorten the prompt",
               c->tokens.count, (long long)c->engine.context, tokens_in_window(c));
    if (!c->json && !c->defaults.chat)
        BT_TRY(err, print_text(c->prompt, strlen(c->prompt), err));
    while (json_array_size(c->made) < (size_t)max_tokens && c->window.finish != BT_FINISH_STOP)
        BT_TRY(err, fill_window(c, err));
    const bt_text *text = &c->detokenizer.text;
    size_t shown = c->detokenizer.settled;
    if (!bt_detokenizer_end(&c->detokenizer))
        return BT_OUT_OF_MEMORY(err);
    BT_TRY(err, show_text(c, shown, err));
    if (c->json)
        return bt_print_json(json_pack("{s:o?, s:o, s:O}", "prompt", json_string(c->prompt), "text",
                                       bt_reply_text(text->items, text->count), "tokens", c->made),
                             err);
    puts("");
    return BT_OK;
}

static bt_status generate(command *c, char **arguments, bt_error *err)
{
    bool helped;
    BT_TRY(err, parse(c, arguments, &helped, err));
    if (helped)
        return BT_OK;
    BT_TRY(err, bt_engine_open(&c->engine, c->model, err));
    if (c->prompts)
        return bt_generate_many(&c->engine, &c->flags.options, &c->defaults, c->prompts, c->json,
                                err);
    return continue_prompt(c, err);
}

int bt_generate_command(char **arguments)
{
    command c = {
        .defaults = {.max_tokens = 200, .sampling = {.temperature = 0.8, .top_p = 1}},
        .flags = BT_ENGINE_DEFAULTS("fp32"),
        .made = json_array(),
    };
    bt_error err = {0};
    bt_status status = generate(&c, arguments, &err);
    bt_engine_release(&c.engine, &c.window);
    bt_engine_close(&c.engine);
    free(c.tokens.items);
    free(c.detokenizer.text.items);
    json_decref(c.made);
    return status == BT_OK ? BT_EXIT_DONE : bt_error_report(&err);
}
