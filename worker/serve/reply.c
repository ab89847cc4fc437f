#include "worker/serve/reply.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/permutation.h"

json_t *bt_reply_text(const char *bytes, size_t length)
{
    bt_detokenizer t = {0};
    bool spelt = bt_detokenizer_add(&t, bytes, length, &(bt_stops){0}) && bt_detokenizer_end(&t);
    json_t *text = spelt ? json_stringn(t.text.count ? t.text.items : "", t.text.count) : NULL;
    free(t.text.items);
    return text;
}

static const char *piece_of(const bt_engine *engine, int32_t token, size_t *length)
{
    *length = 0;
    return engine->tokenizer ? bt_tokenizer_piece(engine->tokenizer, token, length) : "";
}

/* A token that is not whole characters is spelt as OpenAI does: "bytes:\xe2\x80". */
static json_t *token_name(const bt_engine *engine, int32_t token)
{
    size_t length;
    const char *piece = piece_of(engine, token, &length);
    if (length == 0)
        return json_sprintf("token_id:%d", token);
    if (bt_utf8_valid_length(piece, length) == length && !memchr(piece, 0, length))
        return json_stringn(piece, length);
    char name[512] = "bytes:";
    for (size_t i = 0, used = strlen(name); i < length && used + 5 < sizeof name; i++)
        used += (size_t)sprintf(name + used, "\\x%02x", (unsigned char)piece[i]);
    return json_string(name);
}

/* JSON has no infinity. */
static json_t *score_json(float log_probability)
{
    return json_real(isfinite(log_probability) ? log_probability : -9999.0);
}

/* NULL for the first token of a prompt. */
static const bt_sample_result *score_of(const bt_completion *c, size_t index)
{
    size_t first = (size_t)(c->sampling.echoes ? 1 : c->sequence.prompt_length);
    return index < first ? NULL : &c->scores.items[index - first];
}

static json_t *chat_score(const bt_engine *engine, bt_scored_token scored)
{
    size_t length;
    const char *piece = piece_of(engine, scored.token, &length);
    json_t *bytes = json_array();
    for (size_t i = 0; i < length; i++)
        json_array_append_new(bytes, json_integer((unsigned char)piece[i]));
    return json_pack("{so so so}", "token", token_name(engine, scored.token), "logprob",
                     score_json(scored.log_probability), "bytes", bytes);
}

static json_t *chat_scores(const bt_engine *engine, const bt_completion *c, size_t first,
                           size_t end)
{
    json_t *content = json_array();
    for (size_t i = first; i < end; i++) {
        const bt_sample_result *choice = score_of(c, i);
        json_t *entry = chat_score(engine, choice->chosen), *others = json_array();
        for (int64_t rank = 0; rank < c->sampling.alternatives; rank++)
            json_array_append_new(others, chat_score(engine, choice->alternatives[rank]));
        json_object_set_new(entry, "top_logprobs", others);
        json_array_append_new(content, entry);
    }
    return json_pack("{so sn}", "content", content, "refusal");
}

/* The likeliest tokens, and the chosen one. */
static json_t *alternatives_by_name(const bt_engine *engine, const bt_sample_result *choice,
                                    int64_t count)
{
    json_t *scores = json_object();
    for (int64_t rank = 0; rank <= count; rank++) {
        bt_scored_token scored = rank < count ? choice->alternatives[rank] : choice->chosen;
        json_t *name = token_name(engine, scored.token);
        json_object_set_new(scores, json_string_value(name), score_json(scored.log_probability));
        json_decref(name);
    }
    return scores;
}

static json_t *text_scores(const bt_engine *engine, const bt_completion *c, size_t first,
                           size_t end, size_t *characters)
{
    json_t *names = json_array(), *scores = json_array(), *others = json_array();
    json_t *offsets = json_array();
    for (size_t i = first, length; i < end; i++) {
        const bt_sample_result *choice = score_of(c, i);
        int32_t token = c->sequence.tokens.items[i];
        json_array_append_new(names, token_name(engine, token));
        json_array_append_new(scores,
                              choice ? score_json(choice->chosen.log_probability) : json_null());
        json_array_append_new(
            others,
            choice ? alternatives_by_name(engine, choice, c->sampling.alternatives) : json_null());
        json_array_append_new(offsets, json_integer((json_int_t)*characters));
        const char *piece = piece_of(engine, token, &length);
        bool unspelt = i == 0 && length > 0 && token == bt_tokenizer_bos(engine->tokenizer);
        for (size_t j = 0; j < length && !unspelt; j++)
            *characters += (piece[j] & 0xc0) != 0x80;
    }
    return json_pack("{so so so so}", "tokens", names, "token_logprobs", scores, "top_logprobs",
                     others, "text_offset", offsets);
}

static size_t first_unsent(const bt_completion *c, const bt_stream_position *streamed)
{
    return streamed->tokens + (size_t)(c->sampling.echoes ? 0 : c->sequence.prompt_length);
}

/* What may be a tool call is held back until the reply has ended. */
static size_t content_end(const bt_request *request, const bt_completion *c, size_t sent)
{
    const bt_detokenizer *t = &c->detokenizer;
    return request->tool_syntax && c->finish == BT_FINISH_NONE
               ? bt_tool_syntax_content_end(request->tool_syntax, t->text.items, t->settled, sent)
               : t->settled;
}

/* Nothing is streamed before the first new token, as an echoed prompt is still being scored. */
bool bt_reply_has_delta(const bt_request *request, size_t index, const bt_stream_position *streamed)
{
    const bt_completion *c = &request->completions.items[index];
    if (c->finish != BT_FINISH_NONE || bt_decode_sequence_generated(&c->sequence) == 0)
        return c->finish != BT_FINISH_NONE && !streamed->ended;
    return content_end(request, c, streamed->bytes) > streamed->bytes ||
           (request->returns_ids && c->sequence.tokens.count > first_unsent(c, streamed));
}

/* Mistral's templates take only ids of nine letters and digits. The prompt's length keeps a seeded
 * chat's turns apart. */
static json_t *call_id(const bt_completion *c, size_t index)
{
    uint64_t turn = bt_keyed_hash(c->sampling.seed, (uint64_t)c->sequence.prompt_length);
    return json_sprintf("%09llx", (unsigned long long)(bt_keyed_hash(turn, index) >> 28));
}

static json_t *message_with_calls(const bt_request *request, const bt_completion *c, size_t sent,
                                  bool is_delta)
{
    bt_text content = {0};
    json_t *functions =
        bt_tool_calls_parse(request->tool_syntax, request->tools, c->detokenizer.text.items,
                            c->detokenizer.settled, sent, &content);
    json_t *calls = json_array_size(functions) ? json_array() : NULL;
    bool is_whole = functions != NULL;
    for (size_t i = 0; i < json_array_size(functions); i++)
        is_whole &= !json_array_append_new(
            calls, json_pack("{so* so ss sO}", "index",
                             is_delta ? json_integer((json_int_t)i) : NULL, "id", call_id(c, i),
                             "type", "function", "function", json_array_get(functions, i)));
    json_t *text = calls && !content.count
                       ? json_null()
                       : json_stringn(content.count ? content.items : "", content.count);
    json_t *message = json_pack("{so so*}", "content", text, "tool_calls", calls);
    free(content.items);
    json_decref(functions);
    if (is_whole)
        return message;
    json_decref(message);
    return NULL;
}

static json_t *choice_json(const bt_engine *engine, const bt_request *request, size_t index,
                           bt_stream_position *streamed, bool is_delta)
{
    static const char *const reasons[] = {[BT_FINISH_STOP] = "stop", [BT_FINISH_LENGTH] = "length"};
    const bt_completion *c = &request->completions.items[index];
    size_t first = first_unsent(c, streamed), end = c->sequence.tokens.count;
    size_t sent = streamed->bytes, settled = content_end(request, c, sent);
    const char *unsent = settled > sent ? c->detokenizer.text.items + sent : "";
    json_t *text = !request->chat ? json_stringn(unsent, settled - sent)
                   : request->tool_syntax && c->finish != BT_FINISH_NONE
                       ? message_with_calls(request, c, sent, is_delta)
                       : json_pack("{ss%}", "content", unsent, settled - sent);
    bool has_called = c->finish == BT_FINISH_STOP && json_object_get(text, "tool_calls");
    json_t *scores = !c->sampling.scored ? json_null()
                     : request->chat     ? chat_scores(engine, c, first, end)
                                     : text_scores(engine, c, first, end, &streamed->characters);
    json_t *ids = request->returns_ids ? json_array() : NULL;
    for (size_t i = first; ids && i < end; i++)
        json_array_append_new(ids, json_integer(c->sequence.tokens.items[i]));
    if (request->chat && !streamed->begun)
        json_object_set_new(text, "role", json_string("assistant"));
    *streamed = (bt_stream_position){settled, streamed->tokens + end - first, streamed->characters,
                                     true, c->finish != BT_FINISH_NONE};
    return json_pack("{sI so so ss? so*}", "index", (json_int_t)index,
                     !request->chat ? "text"
                     : is_delta     ? "delta"
                                    : "message",
                     text, "logprobs", scores, "finish_reason",
                     has_called ? "tool_calls" : reasons[c->finish], "token_ids", ids);
}

json_t *bt_reply_delta(const bt_engine *engine, const bt_request *request, size_t index,
                       bt_stream_position *streamed)
{
    return choice_json(engine, request, index, streamed, true);
}

json_t *bt_reply_choices(const bt_engine *engine, const bt_request *request)
{
    json_t *choices = json_array();
    for (size_t i = 0; i < request->completions.count; i++) {
        json_t *choice = choice_json(engine, request, i, &(bt_stream_position){0}, false);
        if (json_array_append_new(choices, choice) != 0) {
            json_decref(choices);
            return NULL;
        }
    }
    return choices;
}

json_t *bt_reply_usage(const bt_request *request)
{
    json_int_t prompts = 0, made = 0;
    for (size_t i = 0; i < request->completions.count; i++) {
        const bt_decode_sequence *sequence = &request->completions.items[i].sequence;
        prompts += i % (size_t)request->choices == 0 ? sequence->prompt_length : 0;
        made += bt_decode_sequence_generated(sequence);
    }
    return json_pack("{sI sI sI}", "prompt_tokens", prompts, "completion_tokens", made,
                     "total_tokens", prompts + made);
}
