#include "infer/detokenizer.h"

#include <string.h>

static bool replace_partial(bt_detokenizer *t)
{
    t->partial_length = 0;
    t->run_is_invalid = t->run_tokens > 0;
    return bt_text_append(&t->text, "\xef\xbf\xbd", 3);
}

/* The second byte also rules out overlong forms, surrogates and what lies beyond Unicode. */
static bool continues(const bt_detokenizer *t, unsigned char byte)
{
    unsigned char lead = t->partial_length == 1 ? (unsigned char)t->partial[0] : 0;
    int least = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
    int most = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
    return byte >= least && byte <= most;
}

static bool add_byte(bt_detokenizer *t, unsigned char byte)
{
    if (t->partial_length > 0 && !continues(t, byte) && !replace_partial(t))
        return false;
    t->partial[t->partial_length++] = (char)byte;
    unsigned char lead = (unsigned char)t->partial[0];
    if (lead >= 0x80 && (lead < 0xc2 || lead > 0xf4))
        return replace_partial(t);
    size_t length = lead < 0x80 ? 1 : lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
    if (t->partial_length < length)
        return true;
    t->partial_length = 0;
    return bt_text_append(&t->text, t->partial, length);
}

static void settle(bt_detokenizer *t, const bt_stops *stops)
{
    size_t doubtful = t->run_tokens ? t->run_start : t->text.count;
    for (size_t at = t->settled; at < t->text.count; at++) {
        for (int i = 0; i < stops->count; i++) {
            size_t length = strlen(stops->strings[i]), left = t->text.count - at;
            if (memcmp(t->text.items + at, stops->strings[i], BT_MIN(length, left)) != 0)
                continue;
            doubtful = BT_MIN(doubtful, at);
            if (length <= left) {
                t->settled = t->text.count = at;
                t->stopped = true;
                return;
            }
        }
    }
    t->settled = doubtful;
}

bool bt_detokenizer_add(bt_detokenizer *t, const char *bytes, size_t length, const bt_stops *stops)
{
    for (size_t i = 0; i < length; i++)
        if (!add_byte(t, (unsigned char)bytes[i]))
            return false;
    settle(t, stops);
    return true;
}

static bool end_byte_run(bt_detokenizer *t)
{
    size_t tokens = t->run_tokens;
    bool is_invalid = tokens && (t->run_is_invalid || t->partial_length);
    t->run_tokens = 0;
    if (is_invalid)
        t->text.count = t->run_start;
    for (size_t i = 0; is_invalid && i < tokens; i++)
        if (!replace_partial(t))
            return false;
    return true;
}

bool bt_detokenizer_add_token(bt_detokenizer *t, const bt_tokenizer *tokenizer, int32_t token,
                              const bt_stops *stops)
{
    size_t length;
    const char *bytes =
        (t->at_start ? bt_tokenizer_first_piece : bt_tokenizer_piece)(tokenizer, token, &length);
    t->at_start = false;
    if (!bt_tokenizer_is_byte_token(tokenizer, token)) {
        if (!end_byte_run(t))
            return false;
    } else if (!t->run_tokens++) {
        t->run_start = t->text.count;
    }
    return bt_detokenizer_add(t, bytes, length, stops);
}

bool bt_detokenizer_end(bt_detokenizer *t)
{
    bool added = t->stopped || (end_byte_run(t) && (t->partial_length == 0 || replace_partial(t)));
    t->settled = t->text.count;
    return added;
}
