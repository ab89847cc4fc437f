#include "data/json_lines.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/json.h"
#include "base/log.h"
#include "tokenizer/chat.h"

enum { CHUNK_BYTES = 64 << 10, UNCHECKED_LINE_BYTES = 1 << 20 };

static const bt_json_limits line_limits = {.numbers = 1 << 24, .others = 1 << 20, .depth = 2048};

typedef struct {
    const bt_tokenizer *tokenizer;
    const bt_chat_layout *chat;
    int32_t bos, eos;
} spelling;

/* The lines that one thread encodes. */
typedef struct {
    const spelling *spelling;
    const char *start, *end;
    int64_t lines_done;
    bt_encoded encoded;
    bool has_text;
    bool in_document; /* it has an id already */
    bt_text pending;  /* of a chat, up to where the counting changes */
    bt_error err;
    bt_error warning;     /* the first, */
    int64_t warning_line; /* among the share's lines */
} share;

/* Marks the ids from `first` on. */
static bt_status mark(share *s, size_t first, bool counted)
{
    bt_encoded *out = &s->encoded;
    if (first == out->ids.count ||
        (s->in_document &&
         counted == (out->spans.items[out->spans.count - 1].marks & BT_SPAN_UNMASKED)))
        return BT_OK;
    int64_t marks =
        (counted ? BT_SPAN_UNMASKED : 0) | (s->in_document ? 0 : BT_SPAN_BEGINS_DOCUMENT);
    s->in_document = true;
    return BT_PUSH(out->spans, (bt_span){(int64_t)first, marks}) ? BT_OK
                                                                 : BT_OUT_OF_MEMORY(&s->err);
}

static bt_status add_token(share *s, int32_t id, bool counted)
{
    if (id < 0)
        return BT_OK;
    if (!BT_PUSH(s->encoded.ids, id))
        return BT_OUT_OF_MEMORY(&s->err);
    return mark(s, s->encoded.ids.count - 1, counted);
}

static bt_status add_text(share *s, const char *text, size_t length, bool counted)
{
    size_t first = s->encoded.ids.count;
    BT_TRY(&s->err,
           (s->in_document && s->has_text ? bt_tokenizer_encode_more : bt_tokenizer_encode)(
               s->spelling->tokenizer, text, length, &s->encoded.ids, &s->err));
    s->has_text = true;
    return mark(s, first, counted);
}

static bt_status add_field(share *s, const json_t *record, const char *key, bool counted)
{
    const json_t *value = json_object_get(record, key);
    if (!json_is_string(value))
        return BT_FAIL(&s->err, BT_BAD_INPUT, "\"%s\" must be a string; correct or remove the line",
                       key);
    return add_text(s, json_string_value(value), json_string_length(value), counted);
}

static bt_status add_pending(share *s, bool counted)
{
    size_t length = s->pending.count;
    s->pending.count = 0;
    return length ? add_text(s, s->pending.items, length, counted) : BT_OK;
}

static void warn(share *s, const char *format, ...) BT_PRINTF(2);

static void warn(share *s, const char *format, ...)
{
    if (*s->warning.message)
        return;
    va_list arguments;
    va_start(arguments, format);
    bt_error_set_list(&s->warning, BT_BAD_INPUT, format, arguments);
    va_end(arguments);
    s->warning_line = s->lines_done;
}

#define NOT_TRAINED "is not trained on: only those of \"assistant\" are"

/* Templates take any role, so one of the user's own is spelt as it is. */
static const char *usual_role(share *s, const char *role)
{
    static const char *const roles[] = {"assistant", "user",     "system", "developer",
                                        "tool",      "function", "ipython"};
    const char *word = role + strspn(role, " ");
    for (size_t i = 0; i < BT_COUNT(roles); i++) {
        size_t length = strlen(roles[i]);
        if (strncasecmp(word, roles[i], length) == 0 && !word[length + strspn(word + length, " ")])
            return roles[i];
    }
    warn(s, "a message with the unknown role \"%.60s\" " NOT_TRAINED, role);
    return role;
}

static bt_status read_weight(share *s, const json_t *weight, const char *role, bool *counted)
{
    bool is_given = weight && !json_is_null(weight);
    bool is_one = json_is_true(weight) || json_number_value(weight) == 1;
    bool is_zero = json_is_false(weight) || (json_is_number(weight) && !json_number_value(weight));
    if (is_given && !is_one && !is_zero)
        return BT_FAIL(&s->err, BT_BAD_INPUT,
                       "\"weight\" must be 0 or 1, or false or true, without quotes: a message is "
                       "trained on whole or not at all");
    *counted = strcmp(role, "assistant") == 0 && !is_zero;
    if (is_one && !*counted)
        warn(s, "a message with a \"weight\" of 1 and the role \"%.60s\" " NOT_TRAINED, role);
    return BT_OK;
}

static bt_status add_turn(share *s, json_t *turn, bool *answered)
{
    const bt_chat_layout *chat = s->spelling->chat;
    bt_error *err = &s->err;
    const char *role, *content;
    size_t length;
    if (json_array_size(json_object_get(turn, "tool_calls")))
        return BT_FAIL(err, BT_BAD_INPUT,
                       "\"tool_calls\" is not supported; write the calls into \"content\"");
    if (json_unpack(turn, "{ss ss%}", "role", &role, "content", &content, &length) != 0)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "each message needs the strings \"role\" and \"content\"");
    role = usual_role(s, role);
    bool counted = false;
    BT_TRY(err, read_weight(s, json_object_get(turn, "weight"), role, &counted));
    *answered |= counted;

    if (!bt_chat_add_heading(chat, role, &s->pending))
        return BT_OUT_OF_MEMORY(err);
    BT_TRY(err, counted ? add_pending(s, false) : BT_OK);
    if (!bt_chat_add_message(chat, content, length, &s->pending))
        return BT_OUT_OF_MEMORY(err);
    BT_TRY(err, counted ? add_pending(s, true) : BT_OK);
    if (!bt_text_append(&s->pending, chat->between_turns, strlen(chat->between_turns)))
        return BT_OUT_OF_MEMORY(err);
    return BT_OK;
}

static bt_status add_chat(share *s, const json_t *messages)
{
    if (!s->spelling->chat)
        return BT_FAIL(&s->err, BT_BAD_INPUT,
                       BT_CHAT_UNKNOWN "; write the line as \"prompt\" and \"completion\"");
    bool answered = false;
    for (size_t i = 0; i < json_array_size(messages); i++)
        BT_TRY(&s->err, add_turn(s, json_array_get(messages, i), &answered));
    if (!answered)
        return BT_FAIL(&s->err, BT_BAD_INPUT,
                       "\"messages\" must be a list with a message to learn from, whose \"role\" "
                       "is \"assistant\"; correct or remove the line");
    return add_pending(s, false);
}

/* Tables that were turned into lines have every key in every line, with null for those unused. */
static bool has(const json_t *record, const char *key)
{
    const json_t *value = json_object_get(record, key);
    return value && !json_is_null(value);
}

static bt_status add_record(share *s, const json_t *record)
{
    bt_error *err = &s->err;
    s->in_document = s->has_text = false;
    bool is_example = has(record, "messages") || has(record, "completion");
    s->encoded.has_examples |= is_example;
    if (!is_example && !has(record, "text"))
        return BT_FAIL(err, BT_BAD_INPUT,
                       "expected an object with \"text\", with \"prompt\" and \"completion\", or "
                       "with \"messages\"; rename keys as with `jq -c '{text: .content}'`, and "
                       "unwrap a list with `jq -c '.[]'`");
    const json_t *weight = json_object_get(record, "weight");
    if (json_is_false(weight) || (json_is_number(weight) && json_number_value(weight) != 1))
        warn(s, "a line's \"weight\" is passed over, so the line counts in full; remove lines that "
                "should not count, and weigh whole files with a mix");
    BT_TRY(err, is_example ? add_token(s, s->spelling->bos, false) : BT_OK);
    if (has(record, "messages"))
        return add_chat(s, json_object_get(record, "messages"));
    BT_TRY(err, is_example ? add_field(s, record, "prompt", false) : BT_OK);
    BT_TRY(err, add_field(s, record, is_example ? "completion" : "text", true));
    return add_token(s, s->spelling->eos, true);
}

static bt_status add_line(share *s, const char *line, const char *end)
{
    /* Files that were joined keep their byte-order marks. */
    if (end - line >= 3 && memcmp(line, "\xef\xbb\xbf", 3) == 0)
        line += 3;
    while (line < end && (*line == ' ' || *line == '\t'))
        line++;
    if (line == end)
        return BT_OK;
    if (end - line > UNCHECKED_LINE_BYTES &&
        bt_json_check_limits(line, (size_t)(end - line), line_limits, &s->err) != BT_OK)
        return BT_FAIL(&s->err, BT_BAD_INPUT,
                       "%s; give each document a line of its own, as `jq -c '.[]'` does",
                       s->err.message);
    json_error_t problem;
    json_t *record =
        json_loadb(line, (size_t)(end - line), JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, &problem);
    if (!record)
        return BT_FAIL(&s->err, BT_BAD_INPUT,
                       "this is not valid JSON (%s); each line must be one whole object, as "
                       "`jq -c` writes them",
                       problem.text);
    bt_status status = add_record(s, record);
    json_decref(record);
    return status;
}

static const char *end_of_line(const char *from, const char *end)
{
    const char *feed = memchr(from, '\n', (size_t)(end - from));
    return feed ? feed : end;
}

static void encode_share(share *s)
{
    for (const char *line = s->start; line < s->end; s->lines_done++) {
        const char *end = end_of_line(line, s->end);
        if (add_line(s, line, end) != BT_OK)
            return;
        line = end + (end < s->end);
    }
}

static bt_status collect(const share *s, const char *path, int64_t line, bt_encoded *out,
                         bt_error *err)
{
    if (s->err.status != BT_OK) {
        *err = s->err;
        return bt_error_prefix(err, "%s:%lld", path, (long long)line);
    }
    if (!BT_RESERVE(out->ids, out->ids.count + s->encoded.ids.count) ||
        !BT_RESERVE(out->spans, out->spans.count + s->encoded.spans.count))
        return BT_OUT_OF_MEMORY(err);
    BT_EACH(span, s->encoded.spans)
        out->spans.items[out->spans.count++] =
            (bt_span){span->start + (int64_t)out->ids.count, span->marks};
    BT_EACH(id, s->encoded.ids)
        out->ids.items[out->ids.count++] = *id;
    out->has_examples |= s->encoded.has_examples;
    return BT_OK;
}

bt_status bt_json_lines_encode(const bt_tokenizer *tokenizer, bt_lines lines, bt_encoded *out,
                               bt_error *err)
{
    const spelling tokens = {tokenizer, bt_chat_layout_of(tokenizer), bt_tokenizer_bos(tokenizer),
                             bt_tokenizer_eos(tokenizer)};
    share *shares = calloc(lines.length / CHUNK_BYTES + 1, sizeof *shares);
    if (!shares)
        return BT_OUT_OF_MEMORY(err);
    size_t count = 0;
    for (const char *at = lines.text, *end = at + lines.length; at < end;
         at = shares[count++].end) {
        const char *feed = end_of_line(at + BT_MIN(CHUNK_BYTES, end - at), end);
        shares[count] = (share){&tokens, at, .end = feed + (feed < end)};
    }
#pragma omp parallel for schedule(dynamic) if (count > 1)
    for (size_t i = 0; i < count; i++)
        encode_share(&shares[i]);
    bt_status status = BT_OK;
    int64_t line = lines.first_line;
    for (share *s = shares; s < shares + count; s++) {
        if (*s->warning.message && !out->has_warned && status == BT_OK) {
            bt_log(BT_LOG_WARNING, "%s:%lld: %s", lines.path, (long long)line + s->warning_line,
                   s->warning.message);
            out->has_warned = true;
        }
        line += s->lines_done;
        if (status == BT_OK)
            status = collect(s, lines.path, line, out, err);
        free(s->encoded.ids.items);
        free(s->encoded.spans.items);
        free(s->pending.items);
    }
    free(shares);
    return status;
}
