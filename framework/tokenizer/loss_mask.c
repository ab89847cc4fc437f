#include "tokenizer/loss_mask.h"

#include <ctype.h>
#include <stdlib.h>
#include <utf8proc.h>

#include "base/json_data.h"

/* Message i's content lies between the anchors FIRST_ANCHOR + 2 i and the next, in plane 16. */
enum {
    FIRST_ANCHOR = 0x100000,
    ANCHORED_MESSAGES_MAX = 0x7fff,
    ANCHOR_LEAD = 0xf4,
    ANCHOR_BYTES = 4
};

#define NOWHERE SIZE_MAX

static bt_var text_of(const bt_jinja_output *output)
{
    return bt_var_string(output->text.items, output->text.count);
}

static bt_var between(bt_var text, size_t start, size_t end)
{
    return bt_var_string(text.text + start, end - start);
}

static size_t find(bt_var text, size_t from, bt_var needle)
{
    const char *found = needle.count
                            ? memmem(text.text + from, text.count - from, needle.text, needle.count)
                            : NULL;
    return found ? (size_t)(found - text.text) : NOWHERE;
}

/* How much of `expected` the text begins with. A partial match is cut back to the end of a tag or a
 * word, so that <think> does not take the "<t" of <tool_call>. */
static size_t matched_length(bt_var text, bt_var expected)
{
    size_t length = 0;
    while (length < text.count && length < expected.count &&
           text.text[length] == expected.text[length])
        length++;
    while (length && length < expected.count && !strchr(">]: \n", text.text[length - 1]))
        length--;
    return length;
}

static bool is_assistant(bt_var message)
{
    return bt_var_is(bt_var_get(message, "role"), "assistant");
}

static bool copy_into(bt_bump_arena *arena, bt_var *text)
{
    char *copy = bt_bump_allocate(arena, text->count);
    if (copy && text->count)
        text->text = memcpy(copy, text->text, text->count);
    return copy != NULL;
}

/* Empty where the template fails. */
static bt_var render_probe(bt_chat *chat, const char *messages, bool add_generation_prompt,
                           bt_jinja_output *output)
{
    bt_conversation conversation = {.is_probe = true};
    bt_error ignored;
    if (bt_json_parse_once(messages, strlen(messages), &chat->arena, &conversation.messages,
                           &ignored) != BT_OK ||
        bt_chat_render(chat, &conversation, add_generation_prompt, &chat->arena, output,
                       &ignored) != BT_OK)
        return BT_VAR_LITERAL("");
    bt_var text = text_of(output);
    return copy_into(&chat->arena, &text) ? text : BT_VAR_LITERAL("");
}

/* The text after the word `first`, up to the word `second` or else to the end. */
static bt_var after(bt_var text, const char *first, const char *second)
{
    size_t start = find(text, 0, bt_var_text(first));
    if (start == NOWHERE)
        return BT_VAR_LITERAL("");
    start += strlen(first);
    return between(text, start, BT_MIN(find(text, start, bt_var_text(second)), text.count));
}

static void add_turn_end(bt_turn_format *format, int32_t id)
{
    bt_var name = bt_tokenizer_name(format->chat->tokenizer, id);
    for (size_t i = 0; i < format->turn_end_count; i++)
        if (bt_var_same_string(format->turn_ends[i], name))
            return;
    if (name.count && !isspace((unsigned char)*name.text) &&
        format->turn_end_count < BT_TURN_ENDS_MAX)
        format->turn_ends[format->turn_end_count++] = name;
}

/* The text's first added token, or its last, or BT_NO_TOKEN. `chars` may lack a character of a
 * probe, so errors do not count. */
static int32_t added_token_of(const bt_tokenizer *tokenizer, bt_var text, bool last)
{
    bt_token_list ids = {0};
    int32_t found = BT_NO_TOKEN;
    bt_tokenizer_encode(tokenizer, text.text, text.count, &ids, &(bt_error){0});
    BT_EACH(id, ids)
        if ((last || found == BT_NO_TOKEN) && bt_tokenizer_is_added(tokenizer, *id) &&
            !isspace((unsigned char)*bt_tokenizer_name(tokenizer, *id).text))
            found = *id;
    free(ids.items);
    return found;
}

#define ASK "{\"role\": \"user\", \"content\": \"@ask@\"}"
#define ANSWER "{\"role\": \"assistant\", \"content\": \"@answer@\"}"
#define RESULT "{\"role\": \"tool\", \"tool_call_id\": \"123456789\", \"content\": \"@result@\"}"
#define CALL                                                                                       \
    "{\"role\": \"assistant\", \"content\": \"\", \"tool_calls\": [{\"type\": \"function\", "      \
    "\"id\": \"123456789\", \"function\": {\"name\": \"@call@\", \"arguments\": {}}}]}"

void bt_turn_format_probe(bt_chat *chat, bt_turn_format *format)
{
    *format = (bt_turn_format){.chat = chat};
    bt_jinja_output output = {0};
    bt_var asked = render_probe(chat, "[" ASK "]", false, &output),
           prompted = render_probe(chat, "[" ASK "]", true, &output);
    bt_var answered = render_probe(chat, "[" ASK "," ANSWER "]", false, &output);
    bt_var continued = render_probe(chat, "[" ASK "," ANSWER "," ASK "]", false, &output);
    bt_var called = render_probe(chat, "[" ASK "," CALL "]", false, &output);
    bt_var resulted = render_probe(chat, "[" ASK "," CALL "," RESULT "]", false, &output);
    bt_jinja_output_release(&output);

    bt_var lead = after(continued, "@ask@", "@answer@");
    size_t shared = matched_length(prompted, asked);
    format->generation_prompt = between(prompted, shared, prompted.count);
    size_t trailer = after(prompted, "@ask@", "").count -
                     BT_MIN(format->generation_prompt.count, after(prompted, "@ask@", "").count);
    if (format->generation_prompt.count && trailer <= lead.count)
        format->header = between(lead, trailer,
                                 trailer + matched_length(between(lead, trailer, lead.count),
                                                          format->generation_prompt));
    bool has_prompt = format->header.count > 0;
    /* A template with no generation prompt has its header between the end of the user's turn and
     * the answer. With nothing there, as in [INST] ... [/INST], that end stands for it. */
    if (!has_prompt) {
        size_t end = lead.count, start = matched_length(lead, after(prompted, "@ask@", ""));
        while (end > start && lead.text[end - 1] == ' ')
            end--;
        format->header = format->generation_prompt = between(lead, end > start ? start : 0, end);
    }

    BT_EACH(stop, bt_tokenizer_special(chat->tokenizer)->stops)
        add_turn_end(format, *stop);
    const bt_tokenizer *tokenizer = chat->tokenizer;
    add_turn_end(format, added_token_of(tokenizer, after(continued, "@answer@", "@ask@"), false));
    add_turn_end(format, added_token_of(tokenizer, after(answered, "@answer@", ""), false));
    /* A tool call may end with a token of its own, or as in GLM with the one that opens the result.
     */
    int32_t call_end =
        has_prompt ? added_token_of(tokenizer, after(called, "@call@", ""), true) : BT_NO_TOKEN;
    add_turn_end(format,
                 call_end != BT_NO_TOKEN
                     ? call_end
                     : added_token_of(tokenizer, after(resulted, "@call@", "@result@"), false));
}

void bt_loss_mask_release(bt_loss_mask *mask)
{
    bt_jinja_output_release(&mask->rendered);
    bt_jinja_output_release(&mask->other);
    free(mask->unmasked.items);
}

typedef struct {
    const bt_turn_format *format;
    bt_conversation anchored;
    bt_bump_arena *arena;
    bt_loss_mask *mask;
    bt_var text;
    bt_text_range *contents; /* of each message in the text, or NOWHERE */
    bt_var lead;             /* what last led from a content to the assistant's turn, */
    bt_var lead_role;        /* after a message of this role; */
    size_t lead_matched;     /* and how much of it the text had there */
} search;

static bt_var anchor(size_t index, char bytes[ANCHOR_BYTES])
{
    return bt_var_string(
        bytes, (size_t)utf8proc_encode_char((int32_t)(FIRST_ANCHOR + index), (uint8_t *)bytes));
}

/* The anchors go inside the whitespace that a template may trim. Content that starts as a tag does
 * is left alone, as templates test for such. */
static bool add_anchors(bt_bump_arena *arena, bt_var *message, size_t index)
{
    bt_var content = bt_var_get(*message, "content");
    size_t start = 0, end = content.kind == BT_VAR_STRING ? content.count : 0;
    while (start < end && isspace((unsigned char)content.text[start]))
        start++;
    while (start < end && isspace((unsigned char)content.text[end - 1]))
        end--;
    if (start == end || content.text[start] == '<' || is_assistant(*message))
        return true;
    char *text = bt_bump_allocate(arena, content.count + 2 * ANCHOR_BYTES);
    if (!text)
        return false;
    char *at = mempcpy(text, content.text, start);
    at = mempcpy(at + anchor(2 * index, at).count, content.text + start, end - start);
    memcpy(at + anchor(2 * index + 1, at).count, content.text + end, content.count - end);
    return bt_var_put(arena, message, BT_VAR_LITERAL("content"),
                      bt_var_string(text, content.count + 2 * ANCHOR_BYTES));
}

static bool has_turn_end(const bt_turn_format *format, bt_var text)
{
    for (size_t i = 0; i < format->turn_end_count; i++)
        if (find(text, 0, format->turn_ends[i]) != NOWHERE)
            return true;
    return false;
}

/* False unless the anchored text, without its anchors, is the real one. */
static bool read_anchors(search *s, bt_var anchored)
{
    size_t done = 0, opened = 0;
    for (size_t at = 0; at < anchored.count;) {
        const char *found = memchr(anchored.text + at, ANCHOR_LEAD, anchored.count - at);
        size_t length = found ? (size_t)(found - anchored.text) - at : anchored.count - at;
        if (done + length > s->text.count ||
            memcmp(s->text.text + done, anchored.text + at, length) != 0)
            return false;
        done += length;
        at += length + ANCHOR_BYTES;
        int32_t code = 0;
        if (!found || !bt_utf8_next(found, ANCHOR_BYTES, &code))
            break;
        size_t index = (size_t)(code - FIRST_ANCHOR);
        if (index / 2 >= s->anchored.messages.count)
            return false;
        bt_text_range *content = &s->contents[index / 2];
        /* Content that is written again in a later turn does not count there. */
        opened = index % 2 ? opened : done;
        if (index % 2 == 0)
            content->start = BT_MIN(content->start, done);
        else if (content->end == NOWHERE ||
                 !has_turn_end(s->format,
                               between(s->text, content->end, BT_MAX(opened, content->end))))
            content->end = done;
    }
    return done == s->text.count;
}

static bt_status locate_contents(search *s, bt_error *err)
{
    size_t count = s->anchored.messages.count;
    bt_var *messages = bt_var_allocate(s->arena, count);
    s->contents = bt_bump_allocate(s->arena, count * sizeof *s->contents);
    if (!messages || !s->contents)
        return BT_OUT_OF_MEMORY(err);
    bool can_anchor =
        count <= ANCHORED_MESSAGES_MAX && !memchr(s->text.text, ANCHOR_LEAD, s->text.count);
    for (size_t i = 0; i < count; i++) {
        messages[i] = s->anchored.messages.items[i];
        s->contents[i] = (bt_text_range){NOWHERE, NOWHERE};
        if (can_anchor && !add_anchors(s->arena, &messages[i], i))
            return BT_OUT_OF_MEMORY(err);
    }
    s->anchored.messages.items = messages;
    bt_error ignored;
    if (can_anchor &&
        bt_chat_render(s->format->chat, &s->anchored, false, s->arena, &s->mask->other, &ignored) ==
            BT_OK &&
        read_anchors(s, text_of(&s->mask->other)))
        return BT_OK;
    for (size_t i = 0; i < count; i++)
        s->contents[i] = (bt_text_range){NOWHERE, NOWHERE};
    return BT_OK;
}

/* Renders the messages before `turn` as a prompt, to see what follows the last one's content. */
static bool render_lead(search *s, size_t turn)
{
    bt_conversation before = s->anchored;
    before.messages.count = (uint32_t)turn;
    bt_error ignored;
    if (bt_chat_render(s->format->chat, &before, true, s->arena, &s->mask->other, &ignored) !=
        BT_OK)
        return false;
    bt_var text = text_of(&s->mask->other);
    size_t at = find(text, 0, anchor(2 * turn - 1, (char[ANCHOR_BYTES]){0}));
    if (at != NOWHERE)
        s->lead = between(text, at + ANCHOR_BYTES, text.count);
    return at != NOWHERE && copy_into(s->arena, &s->lead);
}

/* `from` is the end of what is known to come before the turn. */
static size_t find_start(search *s, size_t turn, size_t from)
{
    const bt_var *messages = s->anchored.messages.items;
    bt_var rest = between(s->text, from, s->text.count);
    bt_var role = turn ? bt_var_get(messages[turn - 1], "role") : (bt_var){0};
    /* Rendering a prompt for every turn would take time quadratic in their number. */
    bool lead_fits = s->lead_matched && bt_var_same_string(role, s->lead_role) &&
                     matched_length(rest, s->lead) >=
                         (bt_var_is(role, "user") ? s->lead_matched : s->lead.count);
    if (turn && s->contents[turn - 1].end == from && (lead_fits || render_lead(s, turn))) {
        size_t length = matched_length(rest, s->lead);
        s->lead_matched = lead_fits ? s->lead_matched : length;
        s->lead_role = role;
        /* A prompt may lack the header that the whole chat has, as after a tool's result. */
        size_t header = find(between(rest, 0, BT_MIN(rest.count, length + s->format->header.count)),
                             0, s->format->header);
        if (header == NOWHERE || header + s->format->header.count <= length)
            return from + length;
    }
    size_t header = find(s->text, from, s->format->header);
    size_t next = turn + 1 < s->anchored.messages.count ? s->contents[turn + 1].start : NOWHERE;
    if (header != NOWHERE && (header < next || next < from))
        return header + matched_length(between(s->text, header, s->text.count),
                                       s->format->generation_prompt);
    /* Some templates join neighbouring turns of the assistant. */
    return turn && is_assistant(messages[turn - 1]) ? from : NOWHERE;
}

/* After the last end-of-turn token before the next content; if that has no anchor, after the first.
 * A template with no such token is asked where the chat would end with this turn. */
static size_t find_end(search *s, size_t turn, size_t start)
{
    size_t limit =
        turn + 1 < s->anchored.messages.count ? s->contents[turn + 1].start : s->text.count;
    bool is_bounded = limit != NOWHERE && limit >= start;
    bt_var region = between(s->text, 0, is_bounded ? limit : s->text.count);
    size_t end = is_bounded ? 0 : NOWHERE;
    for (size_t i = 0; i < s->format->turn_end_count; i++) {
        bt_var token = s->format->turn_ends[i];
        for (size_t at = start;
             (at = find(is_bounded ? region : between(region, 0, BT_MIN(end, region.count)), at,
                        token)) != NOWHERE;) {
            at += token.count;
            end = is_bounded ? BT_MAX(end, at) : at;
            if (!is_bounded)
                break;
        }
    }
    if (end && end != NOWHERE)
        return end;
    bt_conversation through = s->anchored;
    through.messages.count = (uint32_t)turn + 1;
    bt_error ignored;
    if (bt_chat_render(s->format->chat, &through, false, s->arena, &s->mask->other, &ignored) !=
        BT_OK)
        return NOWHERE;
    bt_text *text = &s->mask->other.text;
    size_t kept = 0;
    for (size_t at = 0; at < text->count; at++) {
        if ((unsigned char)text->items[at] == ANCHOR_LEAD &&
            !memchr(s->text.text, ANCHOR_LEAD, s->text.count))
            at += ANCHOR_BYTES - 1;
        else
            text->items[kept++] = text->items[at];
    }
    return kept >= start && matched_length(region, bt_var_string(text->items, kept)) == kept
               ? kept
               : NOWHERE;
}

static bt_status infer(search *s, const bool *trained, bt_error *err)
{
    BT_TRY(err, locate_contents(s, err));
    size_t from = 0;
    for (size_t turn = 0; turn < s->anchored.messages.count; turn++) {
        if (!is_assistant(s->anchored.messages.items[turn])) {
            from =
                s->contents[turn].end != NOWHERE &&
                        !bt_var_is(bt_var_get(s->anchored.messages.items[turn], "role"), "system")
                    ? BT_MAX(from, s->contents[turn].end)
                    : from;
            continue;
        }
        size_t start = find_start(s, turn, from),
               end = start == NOWHERE ? NOWHERE : find_end(s, turn, start);
        if (end == NOWHERE)
            return BT_FAIL(err, BT_BAD_INPUT,
                           "the chat template does not show where message %zu, the assistant's, "
                           "begins and ends; mark it with {%% generation %%} in a copy, and name "
                           "that in data.chat_template",
                           turn + 1);
        if (trained[turn] && end > start &&
            !BT_PUSH(s->mask->unmasked, (bt_text_range){start, end}))
            return BT_OUT_OF_MEMORY(err);
        from = end;
    }
    return BT_OK;
}

bt_status bt_loss_mask_find(const bt_turn_format *format, const bt_conversation *conversation,
                            const bool *trained, bt_bump_arena *arena, bt_loss_mask *mask,
                            bt_error *err)
{
    const bt_text_ranges *marked = &mask->rendered.generation;
    bt_var messages = conversation->messages;
    size_t turns = 0, trained_turns = 0;
    for (size_t i = 0; i < messages.count; i++) {
        turns += is_assistant(messages.items[i]);
        trained_turns += trained[i];
    }
    mask->unmasked.count = 0;
    if (!marked->count || (trained_turns < turns && marked->count != turns))
        return infer(
            &(search){format, *conversation, arena, mask, .text = text_of(&mask->rendered)},
            trained, err);
    for (size_t block = 0, i = 0; block < marked->count; block++, i++) {
        while (trained_turns < turns && !is_assistant(messages.items[i]))
            i++;
        if ((trained_turns == turns || trained[i]) &&
            !BT_PUSH(mask->unmasked, marked->items[block]))
            return BT_OUT_OF_MEMORY(err);
    }
    return BT_OK;
}
