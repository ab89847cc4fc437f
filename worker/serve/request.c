#include "worker/serve/request.h"

#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "worker/serve/prompt.h"

/* A field that is null counts as absent. Each is taken out of `left` as it is read. */
typedef struct {
    json_t *body, *left;
    bt_error *err;
} reading;

static json_t *take(const reading *r, const char *name)
{
    json_t *value = json_object_get(r->body, name);
    json_object_del(r->left, name);
    return json_is_null(value) ? NULL : value;
}

static bt_status read_flag(const reading *r, const char *name, bool *out)
{
    const json_t *value = take(r, name);
    if (value && !json_is_boolean(value))
        return BT_FAIL(r->err, BT_BAD_INPUT, "%s must be true or false", name);
    *out = value ? json_is_true(value) : *out;
    return BT_OK;
}

static bt_status read_number(const reading *r, const char *name, double most, double *out)
{
    const json_t *value = take(r, name);
    *out = value ? json_number_value(value) : *out;
    if (value && (!json_is_number(value) || *out < 0 || *out > most))
        return BT_FAIL(r->err, BT_BAD_INPUT, "%s must be a number from 0 to %g", name, most);
    return BT_OK;
}

static bt_status read_count(const reading *r, const char *name, long long least, long long most,
                            int64_t *out)
{
    const json_t *value = take(r, name);
    *out = value ? json_integer_value(value) : *out;
    if (value && (!json_is_integer(value) || *out < least || *out > most))
        return BT_FAIL(r->err, BT_BAD_INPUT, "%s must be a whole number from %lld to %lld", name,
                       least, most);
    return BT_OK;
}

static bt_status read_stops(const reading *r, bt_stops *stops)
{
    const json_t *given = take(r, "stop");
    size_t count = json_is_array(given) ? json_array_size(given) : given != NULL;
    for (size_t i = 0; i < count; i++) {
        const json_t *stop = json_is_array(given) ? json_array_get(given, i) : given;
        size_t length = json_string_length(stop);
        if (count > BT_MAX_STOPS || length == 0 || length > BT_MAX_STOP_BYTES ||
            strlen(json_string_value(stop)) < length)
            return BT_FAIL(r->err, BT_BAD_INPUT,
                           "stop must be a string of 1 to %d bytes, or a list of up to %d such",
                           BT_MAX_STOP_BYTES, BT_MAX_STOPS);
        stops->strings[stops->count++] = json_string_value(stop);
    }
    return BT_OK;
}

static bt_status read_scoring(const reading *r, bool chat, bt_sampling *s)
{
    if (!chat) {
        s->scored = take(r, "logprobs") != NULL;
        BT_TRY(r->err, read_flag(r, "echo", &s->echoes));
        return read_count(r, "logprobs", 0, BT_MAX_ALTERNATIVES, &s->alternatives);
    }
    BT_TRY(r->err, read_flag(r, "logprobs", &s->scored));
    BT_TRY(r->err, read_count(r, "top_logprobs", 0, BT_MAX_ALTERNATIVES, &s->alternatives));
    if (s->alternatives > 0 && !s->scored)
        return BT_FAIL(r->err, BT_BAD_INPUT, "top_logprobs needs logprobs to be true");
    return BT_OK;
}

static bt_status read_sampling(const reading *r, bt_request *request)
{
    bt_sampling *s = &request->sampling;
    int64_t seed = (int64_t)s->seed;
    BT_TRY(r->err, read_number(r, "temperature", 100, &s->temperature));
    BT_TRY(r->err, read_number(r, "top_p", 1, &s->top_p));
    BT_TRY(r->err, read_count(r, "top_k", -1, INT32_MAX, &s->top_k));
    BT_TRY(r->err, read_count(r, "seed", INT64_MIN, INT64_MAX, &seed));
    BT_TRY(r->err, read_flag(r, "ignore_eos", &s->ignore_eos));
    BT_TRY(r->err, read_stops(r, &s->stops));
    s->seed = (uint64_t)seed;
    return read_scoring(r, request->chat, s);
}

static bool is_neutral(const json_t *value, const char *neutral)
{
    json_t *expected = json_loads(neutral, JSON_DECODE_ANY, NULL);
    bool same = json_is_number(value) && json_is_number(expected)
                    ? json_number_value(value) == json_number_value(expected)
                    : json_equal(value, expected);
    json_decref(expected);
    return same;
}

/* Clients send many fields at the value that asks for nothing. */
static bt_status refuse_the_rest(const reading *r)
{
    /* These label a request, or tune what we do not have, and cannot change its reply. */
    static const char *const labels[] = {
        "model",
        "user",
        "metadata",
        "store",
        "service_tier",
        "safety_identifier",
        "prompt_cache_key",
        "prompt_cache_retention",
        "prompt_cache_options",
        "parallel_tool_calls",
        "prediction",
    };
    /* Decoding is not constrained, so a model cannot be made to call a tool. */
    static const struct {
        const char *name, *neutral, *also_neutral;
    } lacking[] = {
        {"frequency_penalty", "0", NULL},
        {"presence_penalty", "0", NULL},
        {"repetition_penalty", "1", NULL},
        {"min_p", "0", NULL},
        {"logit_bias", "{}", NULL},
        {"best_of", "1", NULL},
        {"suffix", "\"\"", NULL},
        {"tools", "[]", NULL},
        {"functions", "[]", NULL},
        {"tool_choice", "\"none\"", "\"auto\""},
        {"function_call", "\"none\"", "\"auto\""},
        {"response_format", "{\"type\": \"text\"}", NULL},
        {"modalities", "[\"text\"]", NULL},
        {"reasoning_effort", "\"none\"", NULL},
        {"verbosity", "\"medium\"", NULL},
    };
    for (size_t i = 0; i < BT_COUNT(labels); i++)
        take(r, labels[i]);
    for (size_t i = 0; i < BT_COUNT(lacking); i++) {
        const json_t *value =
            json_object_get(r->left, lacking[i].name) ? take(r, lacking[i].name) : NULL;
        if (value && !is_neutral(value, lacking[i].neutral) &&
            !(lacking[i].also_neutral && is_neutral(value, lacking[i].also_neutral)))
            return BT_FAIL(r->err, BT_BAD_INPUT, "%s is not supported: leave it out, or give %s",
                           lacking[i].name, lacking[i].neutral);
    }
    const char *name;
    const json_t *value;
    json_object_foreach(r->left, name, value)
        if (!json_is_null(value))
            return BT_FAIL(r->err, BT_BAD_INPUT,
                           "%.60s is not a field of this request: leave it out", name);
    return BT_OK;
}

/* `asked` is -1 for the default. */
static bt_status add_completion(bt_request *request, const bt_engine *engine, const json_t *prompt,
                                int64_t asked, bt_error *err)
{
    if (!BT_PUSH(request->completions, (bt_completion){.sampling = request->sampling}))
        return BT_OUT_OF_MEMORY(err);
    size_t index = request->completions.count - 1, choice = index % (size_t)request->choices;
    bt_completion *c = &request->completions.items[index];
    if (choice > 0)
        c->sampling.seed = bt_random_key(~c->sampling.seed, choice);
    c->detokenizer.at_start = request->chat;
    bt_token_list *tokens = &c->sequence.tokens;
    BT_TRY(err, request->chat ? bt_prompt_encode_chat(engine, prompt, request->tools,
                                                      request->template_arguments, tokens, err)
                              : bt_prompt_encode(engine, prompt, tokens, err));
    int64_t room = engine->context - (int64_t)tokens->count;
    int64_t max_tokens = asked >= 0 ? asked : BT_MIN(request->max_tokens, BT_MAX(room, 1));
    request->too_long = max_tokens > room;
    if (request->too_long)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "the prompt's %zu tokens and %lld more exceed the context of %lld: shorten "
                       "it, or lower max_tokens",
                       tokens->count, (long long)max_tokens, (long long)engine->context);
    c->sequence.max_tokens = (int32_t)max_tokens;
    return BT_OK;
}

static bt_status read_request(const reading *r, bt_request *request, const bt_engine *engine)
{
    bt_error *err = r->err;
    int64_t asked = -1;
    request->choices = 1;
    BT_TRY(err, read_sampling(r, request));
    BT_TRY(err, read_count(r, "max_tokens", 0, INT32_MAX, &asked));
    BT_TRY(err, read_count(r, "max_completion_tokens", 0, INT32_MAX, &asked));
    BT_TRY(err, read_count(r, "n", 1, BT_MAX_CHOICES, &request->choices));
    BT_TRY(err, read_flag(r, "stream", &request->streams));
    BT_TRY(err, read_flag(r, "return_token_ids", &request->returns_ids));
    request->streams_usage =
        json_is_true(json_object_get(take(r, "stream_options"), "include_usage"));
    request->returns_ids |= !engine->tokenizer;
    const char *field = request->chat ? "messages" : "prompt";
    const json_t *prompt = take(r, field), *first = json_array_get(prompt, 0);
    if (!prompt)
        return BT_FAIL(err, BT_BAD_INPUT, "the request lacks its \"%s\"", field);
    request->tools = request->chat && bt_prompt_takes_tools(engine) ? take(r, "tools") : NULL;
    if (json_array_size(request->tools) &&
        !is_neutral(json_object_get(r->body, "tool_choice"), "\"none\""))
        request->tool_syntax = bt_tool_syntax_of(&engine->chat);
    request->template_arguments = request->chat ? take(r, "chat_template_kwargs") : NULL;
    BT_TRY(err, refuse_the_rest(r));

    bool several = !request->chat && first && !json_is_number(first);
    size_t count = (several ? json_array_size(prompt) : 1) * (size_t)request->choices;
    if (count > BT_MAX_CHOICES)
        return BT_FAIL(err, BT_BAD_INPUT, "the prompts times n make %zu choices: ask for up to %d",
                       count, BT_MAX_CHOICES);
    for (size_t i = 0; i < count; i++) {
        const json_t *own = several ? json_array_get(prompt, i / (size_t)request->choices) : prompt;
        BT_TRY(err, add_completion(request, engine, own, asked, err));
    }
    return BT_OK;
}

bt_status bt_request_check_size(const char *text, size_t length, bt_error *err)
{
    static const bt_json_limits limits = {.numbers = 1 << 20, .others = 1 << 16, .depth = 32};
    if (bt_json_check_limits(text, length, limits, err) != BT_OK)
        return BT_FAIL(err, BT_BAD_INPUT, "this is not valid JSON for a request, as %s: send less",
                       err->message);
    return BT_OK;
}

bt_status bt_request_parse(bt_request *request, const bt_engine *engine, json_t *body,
                           bt_error *err)
{
    request->body = body;
    if (!json_is_object(body))
        return BT_FAIL(err, BT_BAD_INPUT, "a request must be a JSON object");
    reading r = {body, json_copy(body), err};
    bt_status status = r.left ? read_request(&r, request, engine) : BT_OUT_OF_MEMORY(err);
    json_decref(r.left);
    /* The messages go, since a request may wait long. */
    request->tools = request->tool_syntax ? request->tools : NULL;
    request->body = json_pack("[O? O?]", json_object_get(body, "stop"), request->tools);
    json_decref(body);
    return request->body ? status : BT_OUT_OF_MEMORY(err);
}

void bt_request_release(bt_request *request, bt_engine *engine)
{
    BT_EACH(completion, request->completions)
        bt_engine_release(engine, completion);
    free(request->completions.items);
    json_decref(request->body);
    *request = (bt_request){0};
}

bt_status bt_request_submit(bt_request *request, bt_engine *engine, bt_error *err)
{
    BT_EACH(completion, request->completions)
        BT_TRY(err, bt_engine_submit(engine, completion, err));
    return BT_OK;
}

bool bt_request_is_finished(const bt_request *request)
{
    BT_EACH(completion, request->completions)
        if (completion->finish == BT_FINISH_NONE)
            return false;
    return true;
}
