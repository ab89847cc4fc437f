#include "data/row_encoder.h"

#include <stdlib.h>

#include "data/chat_rows.h"

enum { MASKED_LABEL = -100 }; /* as in transformers */

typedef struct {
    bt_row_encoder *encoder;
    const bt_tokenizer *tokenizer;
    bt_var values[BT_FIELD_COUNT];
    int64_t line, marks; /* the marks that the next span gets anyway */
    bt_error *err;
} row;

void bt_encoded_clear(bt_encoded *encoded)
{
    encoded->ids.count = encoded->spans.count = encoded->lines.count = 0;
    encoded->has_examples = false;
}

void bt_encoded_release(bt_encoded *encoded)
{
    free(encoded->ids.items);
    free(encoded->spans.items);
    free(encoded->lines.items);
}

bt_status bt_row_format_open(const bt_tokenizer *tokenizer, const bt_fields *fields,
                             bt_row_format *format, bt_error *err)
{
    *format = (bt_row_format){.tokenizer = tokenizer, .of_prompts = fields && fields->of_prompts};
    for (bt_row_field field = 0; field < BT_FIELD_COUNT; field++) {
        format->columns[field] = bt_fields_column(fields, field);
        format->is_chosen[field] = fields && fields->columns[field];
    }
    bt_status status = bt_chat_open(tokenizer, &format->chat, &format->chat_refusal);
    if (status == BT_OK)
        bt_turn_format_probe(&format->chat, &format->turns);
    return status == BT_OK || status == BT_BAD_INPUT ? BT_OK : (*err = format->chat_refusal).status;
}

void bt_row_format_close(bt_row_format *format)
{
    bt_chat_close(&format->chat);
}

void bt_row_encoder_release(bt_row_encoder *encoder)
{
    bt_encoded_release(&encoder->out);
    bt_bump_release(&encoder->arena);
    bt_loss_mask_release(&encoder->mask);
}

static bool has(const row *r, bt_row_field field)
{
    return bt_var_is_given(r->values[field]);
}

static bool is_legacy(const row *r)
{
    return bt_model_files_are_legacy(bt_tokenizer_files(r->tokenizer));
}

static bt_status refuse_field(const row *r, bt_row_field field, const char *expected)
{
    const char *column = r->encoder->format->columns[field];
    return BT_FAIL(
        r->err, BT_BAD_INPUT,
        "\"%s\" must be %s; correct or remove the row, or choose columns with data.fields",
        column ? column : bt_fields_column(NULL, field), expected);
}

/* Starts a span for the ids from `first` to `end`, unless they go on the last one. */
static bt_status mark(row *r, size_t first, size_t end, bool unmasked)
{
    bt_encoded *out = &r->encoder->out;
    bool begins = r->marks & BT_SPAN_BEGINS_DOCUMENT;
    if (first >= end ||
        (!begins && unmasked == (out->spans.items[out->spans.count - 1].marks & BT_SPAN_UNMASKED)))
        return BT_OK;
    bt_span span = {(int64_t)first, r->marks | (unmasked ? BT_SPAN_UNMASKED : 0)};
    r->marks &= ~BT_SPAN_BEGINS_DOCUMENT;
    return BT_PUSH(out->spans, span) && (!begins || BT_PUSH(out->lines, r->line))
               ? BT_OK
               : BT_OUT_OF_MEMORY(r->err);
}

typedef bt_status encoding(const bt_tokenizer *tokenizer, const char *text, size_t length,
                           bt_token_list *ids, bt_error *err);

static bt_status add_text(row *r, encoding *encode, bt_var text, bool unmasked)
{
    bt_token_list *ids = &r->encoder->out.ids;
    size_t first = ids->count;
    BT_TRY(r->err, encode(r->tokenizer, text.text, text.count, ids, r->err));
    return mark(r, first, ids->count, unmasked);
}

/* The EOS is not doubled where the text after `first` ends with it. */
static bt_status add_eos(row *r, size_t first)
{
    bt_token_list *ids = &r->encoder->out.ids;
    int32_t eos = bt_tokenizer_eos(r->tokenizer);
    if (eos == BT_NO_TOKEN ||
        (ids->count > first && ids->items[ids->count - 1] == eos && !is_legacy(r)))
        return BT_OK;
    return BT_PUSH(*ids, eos) ? mark(r, ids->count - 1, ids->count, true)
                              : BT_OUT_OF_MEMORY(r->err);
}

static bt_status add_document(row *r)
{
    if (r->values[BT_FIELD_TEXT].kind != BT_VAR_STRING)
        return refuse_field(r, BT_FIELD_TEXT, "a string");
    bool has_bos = bt_tokenizer_special(r->tokenizer)->prefixes_documents;
    BT_TRY(r->err, add_text(r, has_bos ? bt_tokenizer_encode_with_bos : bt_tokenizer_encode,
                            r->values[BT_FIELD_TEXT], true));
    return add_eos(r, SIZE_MAX);
}

/* The two are tokenised apart, as a prompt is when the model is asked to complete it. */
static bt_status add_strings(row *r, bt_var prompt, bt_var completion)
{
    BT_TRY(r->err, add_text(r, bt_tokenizer_encode_with_bos, prompt, false));
    size_t first = r->encoder->out.ids.count;
    BT_TRY(r->err, add_text(r, prompt.count ? bt_tokenizer_encode_more : bt_tokenizer_encode,
                            completion, true));
    return add_eos(r, first);
}

/* The first release tokenised the assistant's turns apart from the rest. */
static bt_status add_legacy_chat(row *r, const bt_loss_mask *mask)
{
    const char *text = mask->rendered.text.items;
    size_t done = 0;
    BT_EACH(range, mask->unmasked) {
        BT_TRY(r->err, add_text(r, bt_tokenizer_encode,
                                bt_var_string(text + done, range->start - done), false));
        BT_TRY(r->err,
               add_text(r, bt_tokenizer_encode,
                        bt_var_string(text + range->start, range->end - range->start), true));
        done = range->end;
    }
    return add_text(r, bt_tokenizer_encode,
                    bt_var_string(text + done, mask->rendered.text.count - done), false);
}

static bt_chat_row start_chat(const row *r)
{
    bt_row_encoder *e = r->encoder;
    return (bt_chat_row){&e->arena, e->format->chat.reads_parts,
                         e->format->chat.is_built_in && is_legacy(r), e->warning, .err = r->err};
}

static bt_status add_chat(row *r, bt_chat_row *chat)
{
    bt_row_encoder *e = r->encoder;
    const bt_row_format *format = e->format;
    bt_error *err = r->err;
    if (format->chat_refusal.status != BT_OK)
        return (*err = format->chat_refusal).status;
    bt_conversation conversation;
    BT_TRY(err, bt_chat_row_finish(chat, r->values[BT_FIELD_TOOLS],
                                   r->values[BT_FIELD_TEMPLATE_KWARGS], &conversation));
    BT_TRY(err, bt_chat_render_adapting(&format->chat, &conversation, false, &e->arena,
                                        &e->mask.rendered, err));
    BT_TRY(err, bt_loss_mask_find(&format->turns, &conversation, chat->trained, &e->arena, &e->mask,
                                  err));
    const bt_text *text = &e->mask.rendered.text;
    e->ignored |= bt_chat_ignored(&conversation, text);
    if (chat->is_legacy)
        return add_legacy_chat(r, &e->mask);
    size_t done = e->out.ids.count;
    BT_TRY(err, bt_tokenizer_encode_ranges(r->tokenizer, text->items, text->count,
                                           &e->mask.unmasked, &e->out.ids, err));
    BT_EACH(range, e->mask.unmasked) {
        BT_TRY(err, mark(r, done, range->start, false));
        BT_TRY(err, mark(r, BT_MAX(done, range->start), range->end, true));
        done = BT_MAX(done, range->end);
    }
    return mark(r, done, e->out.ids.count, false);
}

static bt_status add_messages(row *r)
{
    bt_chat_row chat = start_chat(r);
    BT_TRY(r->err, bt_chat_row_add_messages(&chat, r->values[BT_FIELD_MESSAGES], false));
    return add_chat(r, &chat);
}

static bt_status add_sharegpt(row *r)
{
    bt_chat_row chat = start_chat(r);
    BT_TRY(r->err, bt_chat_row_add_system(&chat, r->values[BT_FIELD_SYSTEM],
                                          r->values[BT_FIELD_CONVERSATIONS]));
    BT_TRY(r->err, bt_chat_row_add_messages(&chat, r->values[BT_FIELD_CONVERSATIONS], true));
    return add_chat(r, &chat);
}

static bt_status add_instruction(const row *r, bt_chat_row *chat)
{
    for (bt_row_field field = BT_FIELD_INSTRUCTION; field <= BT_FIELD_INPUT; field++)
        if (r->values[field].kind != BT_VAR_STRING &&
            (field == BT_FIELD_INSTRUCTION || has(r, field)))
            return refuse_field(r, field, "a string");
    BT_TRY(r->err, bt_chat_row_add_system(chat, r->values[BT_FIELD_SYSTEM], (bt_var){0}));
    return bt_chat_row_add_instruction(chat, r->values[BT_FIELD_HISTORY],
                                       r->values[BT_FIELD_INSTRUCTION], r->values[BT_FIELD_INPUT]);
}

static bt_status add_alpaca(row *r)
{
    bt_chat_row chat = start_chat(r);
    BT_TRY(r->err, add_instruction(r, &chat));
    if (r->values[BT_FIELD_OUTPUT].kind != BT_VAR_STRING)
        return refuse_field(r, BT_FIELD_OUTPUT, "a string");
    BT_TRY(r->err, bt_chat_row_add(&chat, r->values[BT_FIELD_OUTPUT], "assistant"));
    return add_chat(r, &chat);
}

/* One side of a pair, after the prompt that the row has in any form. `shared` of its messages count
 * as prompt too. */
static bt_status add_answer(row *r, bt_var answer, size_t shared)
{
    bt_var prompt =
        has(r, BT_FIELD_PROMPT) ? r->values[BT_FIELD_PROMPT] : r->values[BT_FIELD_CONVERSATIONS];
    if (prompt.kind == BT_VAR_STRING && answer.kind == BT_VAR_STRING)
        return add_strings(r, prompt, answer);
    bt_chat_row chat = start_chat(r);
    /* Some data sets repeat the prompt in each side's messages. */
    if (!bt_chat_row_opens_with_prompt(answer)) {
        BT_TRY(r->err, bt_var_is_given(prompt)
                           ? bt_chat_row_add_system(&chat, r->values[BT_FIELD_SYSTEM], prompt)
                           : BT_OK);
        BT_TRY(r->err, bt_var_is_given(prompt)        ? bt_chat_row_add(&chat, prompt, "user")
                       : has(r, BT_FIELD_INSTRUCTION) ? add_instruction(r, &chat)
                                                      : BT_OK);
    }
    size_t first = chat.count + shared;
    BT_TRY(r->err, bt_chat_row_add(&chat, answer, "assistant"));
    memset(chat.trained, false, first);
    return add_chat(r, &chat);
}

static bool is_text_or_chat(bt_var value)
{
    return value.kind == BT_VAR_STRING || value.kind == BT_VAR_DICT ||
           (value.kind == BT_VAR_LIST && value.count);
}

static bt_status add_completion(row *r)
{
    for (bt_row_field field = BT_FIELD_PROMPT; field <= BT_FIELD_COMPLETION; field++)
        if (!is_text_or_chat(r->values[field]))
            return refuse_field(r, field, "a string, or a list of messages");

    bt_var prompt = r->values[BT_FIELD_PROMPT], completion = r->values[BT_FIELD_COMPLETION];
    if (prompt.kind == BT_VAR_STRING && completion.kind == BT_VAR_STRING)
        return add_strings(r, prompt, completion);
    bt_chat_row chat = start_chat(r);
    BT_TRY(r->err, bt_chat_row_add(&chat, prompt, "user"));
    memset(chat.trained, false, chat.count);
    BT_TRY(r->err, bt_chat_row_add(&chat, completion, "assistant"));
    return add_chat(r, &chat);
}

/* With no prompt given, it is what the two strings begin with, up to the last space. */
static size_t shared_text(bt_var a, bt_var b)
{
    size_t length = 0, cut = 0;
    for (; length < a.count && length < b.count && a.text[length] == b.text[length]; length++)
        cut = a.text[length] == ' ' ? length : a.text[length] == '\n' ? length + 1 : cut;
    if (cut)
        return cut;
    while (length && length < a.count && (a.text[length] & 0xc0) == 0x80)
        length--;
    return length;
}

static bt_status add_pair(row *r)
{
    bt_row_field first =
        has(r, BT_FIELD_CHOSEN_MESSAGES) && !r->encoder->format->is_chosen[BT_FIELD_CHOSEN]
            ? BT_FIELD_CHOSEN_MESSAGES
            : BT_FIELD_CHOSEN;
    const bt_var *sides = &r->values[first];
    for (bt_row_field field = first; field <= first + 1; field++)
        if (!is_text_or_chat(r->values[field]) || r->values[field].kind != sides->kind)
            return refuse_field(r, field,
                                "a string or a list of messages, as the pair's other side is");
    bool is_implicit = sides->kind == BT_VAR_STRING && !has(r, BT_FIELD_PROMPT) &&
                       !has(r, BT_FIELD_CONVERSATIONS) && !has(r, BT_FIELD_INSTRUCTION);
    size_t shared = is_implicit ? shared_text(sides[0], sides[1]) : 0;
    while (sides->kind == BT_VAR_LIST && shared + 1 < BT_MIN(sides[0].count, sides[1].count) &&
           bt_var_equal(sides[0].items[shared], sides[1].items[shared]))
        shared++;
    if (is_implicit && !shared)
        bt_row_warn(r->encoder->warning,
                    "a pair has no \"prompt\", and its sides begin differently; if another column "
                    "holds the prompt, name it in data.fields");
    for (size_t side = 0; side < 2; side++) {
        bt_var text = sides[side];
        r->marks = BT_SPAN_BEGINS_DOCUMENT | (side ? BT_SPAN_REJECTED : 0);
        BT_TRY(r->err, is_implicit
                           ? add_strings(r, bt_var_string(text.text, shared),
                                         bt_var_string(text.text + shared, text.count - shared))
                           : add_answer(r, text, shared));
        if (r->marks & BT_SPAN_BEGINS_DOCUMENT)
            return refuse_field(r, first + side, "more than an empty string");
    }
    return BT_OK;
}

/* A chat's closing assistant turns are answers, which the reward program may compare with. */
static bt_status add_chat_prompt(row *r, bt_var messages)
{
    bt_row_encoder *e = r->encoder;
    if (e->format->chat_refusal.status != BT_OK)
        return (*r->err = e->format->chat_refusal).status;
    bt_chat_row chat = start_chat(r);
    bt_conversation conversation;
    BT_TRY(r->err, bt_chat_row_add_system(&chat, r->values[BT_FIELD_SYSTEM], messages));
    BT_TRY(r->err, bt_chat_row_add(&chat, messages, "user"));
    while (chat.count && bt_var_is(bt_var_get(chat.messages[chat.count - 1], "role"), "assistant"))
        chat.count--;
    if (!chat.count)
        return refuse_field(r, BT_FIELD_PROMPT, "a chat with a turn for the assistant to answer");
    BT_TRY(r->err, bt_chat_row_conversation(&chat, r->values[BT_FIELD_TOOLS],
                                            r->values[BT_FIELD_TEMPLATE_KWARGS], &conversation));
    BT_TRY(r->err, bt_chat_render_adapting(&e->format->chat, &conversation, true, &e->arena,
                                           &e->mask.rendered, r->err));
    const bt_text *text = &e->mask.rendered.text;
    e->ignored |= bt_chat_ignored(&conversation, text);
    return add_text(r, bt_tokenizer_encode, bt_var_string(text->items, text->count), false);
}

static bt_status add_prompt(row *r, bt_var json)
{
    const bt_row_field field = has(r, BT_FIELD_PROMPT) ? BT_FIELD_PROMPT : BT_FIELD_MESSAGES;
    const bt_var prompt = r->values[field];
    if (!is_text_or_chat(prompt))
        return refuse_field(r, BT_FIELD_PROMPT, "in every row, as a string or a list of messages");
    BT_TRY(r->err, field == BT_FIELD_PROMPT && prompt.kind == BT_VAR_STRING
                       ? add_text(r, bt_tokenizer_encode_with_bos, prompt, false)
                       : add_chat_prompt(r, prompt));
    if (r->marks & BT_SPAN_BEGINS_DOCUMENT)
        return refuse_field(r, field, "more than an empty string");
    bt_encoded *out = &r->encoder->out;
    const size_t first = out->ids.count;
    if (!BT_RESERVE(out->ids, first + 2 * (size_t)json.count))
        return BT_OUT_OF_MEMORY(r->err);
    for (size_t i = 0; i < 2 * (size_t)json.count; i++)
        out->ids.items[out->ids.count++] = (unsigned char)json.text[i / 2] >> (i % 2 * 4) & 0xf;
    out->has_examples = true;
    r->marks = BT_SPAN_ROW_TEXT;
    return mark(r, first, out->ids.count, true);
}

static bool is_integer(bt_var value)
{
    return value.kind == BT_VAR_INT || value.kind == BT_VAR_BOOL;
}

/* Padding that the attention mask leaves out is dropped, as packing has no use for it. */
static bt_status add_ids(row *r)
{
    const bt_var *values = r->values;
    for (bt_row_field field = BT_FIELD_INPUT_IDS; field <= BT_FIELD_ASSISTANT_MASKS; field++) {
        bool fits = values[field].kind == BT_VAR_LIST &&
                    values[field].count == values[BT_FIELD_INPUT_IDS].count;
        for (size_t i = 0; fits && i < values[field].count; i++)
            fits = is_integer(values[field].items[i]);
        if (!fits && (has(r, field) || field == BT_FIELD_INPUT_IDS))
            return refuse_field(r, field, "a list with an integer for each token");
    }
    bt_token_list *ids = &r->encoder->out.ids;
    int64_t vocab = bt_tokenizer_vocab(r->tokenizer);
    for (size_t i = 0; i < values[BT_FIELD_INPUT_IDS].count; i++) {
        if (has(r, BT_FIELD_ATTENTION_MASK) && !values[BT_FIELD_ATTENTION_MASK].items[i].integer)
            continue;
        int64_t id = values[BT_FIELD_INPUT_IDS].items[i].integer,
                label = has(r, BT_FIELD_LABELS) ? values[BT_FIELD_LABELS].items[i].integer : id;
        if (id < 0 || id >= vocab)
            return BT_FAIL(r->err, BT_BAD_INPUT,
                           "the id %lld is outside the tokenizer's vocabulary of %lld; set "
                           "data.tokenizer to the one that made the ids",
                           (long long)id, (long long)vocab);
        if (label != id && label != MASKED_LABEL)
            return refuse_field(
                r, BT_FIELD_LABELS,
                "the ids themselves, not shifted, with -100 for those that are masked");
        bool unmasked = label == id;
        for (bt_row_field field = BT_FIELD_COMPLETION_MASK; field <= BT_FIELD_ASSISTANT_MASKS;
             field++)
            unmasked &= !has(r, field) || values[field].items[i].integer;
        if (!BT_PUSH(*ids, (int32_t)id))
            return BT_OUT_OF_MEMORY(r->err);
        BT_TRY(r->err, mark(r, ids->count - 1, ids->count, unmasked));
    }
    return BT_OK;
}

/* The first kind whose key the row has wins. A kind that data.fields chooses a part of is the only
 * one. */
static const struct {
    bt_row_field key, other_part;
    bt_status (*add)(row *r);
} kinds[] = {
    {BT_FIELD_MESSAGES, BT_FIELD_MESSAGES, add_messages},
    {BT_FIELD_COMPLETION, BT_FIELD_COMPLETION, add_completion},
    {BT_FIELD_TEXT, BT_FIELD_TEXT, add_document},
    {BT_FIELD_CHOSEN_MESSAGES, BT_FIELD_REJECTED_MESSAGES, add_pair},
    {BT_FIELD_CHOSEN, BT_FIELD_REJECTED, add_pair},
    {BT_FIELD_CONVERSATIONS, BT_FIELD_CONVERSATIONS, add_sharegpt},
    {BT_FIELD_OUTPUT, BT_FIELD_OUTPUT, add_alpaca},
    {BT_FIELD_INPUT_IDS, BT_FIELD_LABELS, add_ids},
};

static bt_status refuse_row(const row *r, bt_var given)
{
    bt_path keys = {""};
    for (size_t i = 0; given.kind == BT_VAR_DICT && i < BT_MIN(given.count, 12); i++)
        keys = bt_path_format("%s%s\"%.*s\"", keys.text, i ? ", " : "; this one has ",
                              (int)BT_MIN(given.items[2 * i].count, 40), given.items[2 * i].text);
    return BT_FAIL(r->err, BT_BAD_INPUT,
                   "expected an object with \"text\", \"prompt\" and \"completion\", \"messages\", "
                   "\"conversations\", \"instruction\" and \"output\", \"chosen\" and "
                   "\"rejected\", or \"input_ids\"%s; %s",
                   keys.text,
                   given.kind == BT_VAR_LIST
                       ? "unwrap a list with `jq -c '.[]'`"
                       : "choose columns with data.fields (or --field), as in text=content");
}

bt_status bt_row_encode(bt_row_encoder *encoder, bt_var given, bt_var json, int64_t line,
                        bt_error *err)
{
    const bt_row_format *format = encoder->format;
    row r = {encoder, format->tokenizer, .line = line, .marks = BT_SPAN_BEGINS_DOCUMENT,
             .err = err};
    encoder->ignored = 0;
    for (bt_row_field field = 0; field < BT_FIELD_COUNT; field++)
        if (format->columns[field])
            r.values[field] = bt_var_get(given, format->columns[field]);
    if (format->of_prompts)
        return add_prompt(&r, json);
    size_t kind = 0;
    while (kind < BT_COUNT(kinds) && !format->is_chosen[kinds[kind].key] &&
           !format->is_chosen[kinds[kind].other_part])
        kind++;
    if (kind == BT_COUNT(kinds))
        for (kind = 0; kind < BT_COUNT(kinds) && !has(&r, kinds[kind].key);)
            kind++;
    if (kind == BT_COUNT(kinds) || given.kind != BT_VAR_DICT)
        return refuse_row(&r, given);
    if (!has(&r, kinds[kind].key))
        return refuse_field(&r, kinds[kind].key, "in every row");
    bt_var weight = r.values[BT_FIELD_WEIGHT];
    if ((is_integer(weight) && weight.integer != 1) ||
        (weight.kind == BT_VAR_FLOAT && weight.real != 1))
        bt_row_warn(encoder->warning,
                    "a line's \"weight\" is passed over, so the line counts in full; remove lines "
                    "that should not count, and weigh whole files with a mix");
    encoder->out.has_examples |= kinds[kind].add != add_document;
    return kinds[kind].add(&r);
}
