#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <utf8proc.h>

#include "infer/generate.h"
#include "worker/commands.h"

enum { LONGEST_CHARACTER = 4 };

typedef struct {
    bt_generation request;
    bool json;
    BT_ARRAY(char) pending; /* bytes that are not yet a whole character */
    BT_ARRAY(char) text;
    json_t *tokens;
} command;

static bt_status parse(command *c, char **arguments, bool *helped, bt_error *err)
{
    static const char *const devices[] = {[BT_SPEC_DEVICE_AUTO] = "auto",
                                          [BT_SPEC_DEVICE_CPU] = "cpu",
                                          [BT_SPEC_DEVICE_CUDA] = "cuda"};
    bt_generation *request = &c->request;
    const char *device = "auto";
    int64_t seed = 1;
    const bt_flag flags[] = {
        {"MODEL", NULL, "a run folder, a checkpoint or a Hugging Face model",
         .text = &request->model},
        {"--prompt", "TEXT", "the text to continue", .text = &request->prompt},
        {"--chat", NULL, "answers the prompt, as the user's turn of a chat",
         .present = &request->chat},
        {"--system", "TEXT", "the same, after this system message", .text = &request->system},
        {"--max-tokens", "N", "the most to add (200)", .count = &request->max_tokens},
        {"--temperature", "T", "0 takes the likeliest token (0.8)",
         .number = &request->sampling.temperature},
        {"--top-k", "K", "draws from the K likeliest (all)", .count = &request->sampling.top_k},
        {"--top-p", "P", "and from the likeliest that add up to P (1)",
         .number = &request->sampling.top_p},
        {"--seed", "S", "the same seed gives the same text (1)", .count = &seed},
        {"--device", "NAME", "auto, cpu or cuda (auto)", .text = &device},
        {"--json", NULL, "prints the prompt, the new text and its tokens", .present = &c->json},
        {0},
    };
    const bt_usage_text usage = {"bt generate", "Continues a text with a trained model.",
                                 "bt generate runs/shakespeare --prompt 'ROMEO:'", flags};
    BT_TRY(err, bt_flags_parse(&usage, arguments, helped, err));
    if (request->sampling.top_p > 1)
        return BT_FAIL(err, BT_BAD_INPUT, "--top-p takes a number from 0 to 1");
    request->chat |= request->system != NULL;
    request->sampling.seed = (uint64_t)seed;
    for (request->device = 0; request->device < BT_COUNT(devices); request->device++)
        if (strcmp(device, devices[request->device]) == 0)
            return BT_OK;
    return BT_FAIL(err, BT_BAD_INPUT, "--device takes auto, cpu or cuda, not '%s'", device);
}

/* A model can learn any bytes, a terminal's escape sequences among them. */
static bool would_steer_terminal(const command *c, utf8proc_int32_t character)
{
    return !c->json && isatty(STDOUT_FILENO) && character != '\n' && character != '\t' &&
           utf8proc_category(character) == UTF8PROC_CATEGORY_CC;
}

/* Moves the whole characters from `pending` to `text`, with U+FFFD for bytes that form none. */
static bt_status take_characters(command *c, bool at_end, bt_error *err)
{
    while (c->pending.count > 0) {
        utf8proc_int32_t character;
        utf8proc_ssize_t length = utf8proc_iterate((const utf8proc_uint8_t *)c->pending.items,
                                                   (utf8proc_ssize_t)c->pending.count, &character);
        if (length < 0 && !at_end && c->pending.count < LONGEST_CHARACTER)
            break;
        if (length < 0 || would_steer_terminal(c, character))
            character = 0xfffd;
        if (!BT_RESERVE(c->text, c->text.count + LONGEST_CHARACTER))
            return BT_OUT_OF_MEMORY(err);
        char *end = c->text.items + c->text.count;
        size_t added = (size_t)utf8proc_encode_char(character, (utf8proc_uint8_t *)end);
        c->text.count += added;
        if (!c->json)
            fwrite(end, 1, added, stdout);
        c->pending.count -= (size_t)BT_MAX(length, 1);
        memmove(c->pending.items, c->pending.items + BT_MAX(length, 1), c->pending.count);
    }
    fflush(stdout);
    return BT_OK;
}

static bt_status show_token(void *listener, int32_t token, const char *bytes, size_t length,
                            bt_error *err)
{
    command *c = listener;
    if (!c->json && !c->request.chat && json_array_size(c->tokens) == 0)
        fputs(c->request.prompt, stdout);
    if (json_array_append_new(c->tokens, json_integer(token)) != 0)
        return BT_OUT_OF_MEMORY(err);
    for (size_t i = 0; i < length; i++)
        if (!BT_PUSH(c->pending, bytes[i]))
            return BT_OUT_OF_MEMORY(err);
    return take_characters(c, false, err);
}

static bt_status generate(command *c, char **arguments, bt_error *err)
{
    bool helped;
    BT_TRY(err, parse(c, arguments, &helped, err));
    if (helped)
        return BT_OK;
    BT_TRY(err, bt_generate(&c->request, err));
    BT_TRY(err, take_characters(c, true, err));
    if (c->json)
        return bt_print_json(
            json_pack("{s:o?, s:s%, s:O}", "prompt", json_string(c->request.prompt), "text",
                      c->text.count ? c->text.items : "", c->text.count, "tokens", c->tokens),
            err);
    puts(json_array_size(c->tokens) == 0 && !c->request.chat ? c->request.prompt : "");
    return BT_OK;
}

int bt_generate_command(char **arguments)
{
    command c = {
        .request = {.prompt = "",
                    .max_tokens = 200,
                    .sampling = {.temperature = 0.8, .top_p = 1},
                    .on_token = show_token,
                    .listener = &c},
        .tokens = json_array(),
    };
    bt_error err = {0};
    bt_status status = generate(&c, arguments, &err);
    free(c.pending.items);
    free(c.text.items);
    json_decref(c.tokens);
    return status == BT_OK ? BT_EXIT_DONE : bt_error_report(&err);
}
