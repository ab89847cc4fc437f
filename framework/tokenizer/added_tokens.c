#include "tokenizer/added_tokens.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

bool bt_added_tokens_add(bt_added_tokens *set, bt_added_token token)
{
    char *copy = malloc(token.length + 1);
    if (!copy || !BT_RESERVE(set->tokens, set->tokens.count + 1)) {
        free(copy);
        return false;
    }
    *(char *)mempcpy(copy, token.pattern, token.length) = '\0';
    token.pattern = copy;
    set->tokens.items[set->tokens.count++] = token;
    set->starts_with[(unsigned char)*copy] = true;
    return true;
}

static int by_pattern(const void *first, const void *second)
{
    const bt_added_token *a = first, *b = second;
    int order = memcmp(a->pattern, b->pattern, BT_MIN(a->length, b->length));
    if (order)
        return order;
    return a->length != b->length ? (a->length > b->length ? 1 : -1) : a->id - b->id;
}

void bt_added_tokens_sort(bt_added_tokens *set)
{
    if (set->tokens.count)
        qsort(set->tokens.items, set->tokens.count, sizeof *set->tokens.items, by_pattern);
}

void bt_added_tokens_clear(bt_added_tokens *set)
{
    BT_EACH(token, set->tokens)
        free(token->pattern);
    free(set->tokens.items);
}

/* The first of the tokens in [low, high) whose byte at `depth` is at least `byte`. */
static size_t lower_bound(const bt_added_token *tokens, size_t low, size_t high, size_t depth,
                          int byte)
{
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (tokens[middle].length <= depth || (unsigned char)tokens[middle].pattern[depth] < byte)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* Walks the sorted tokens as a trie: Gemma has thousands that start with '<'. */
static const bt_added_token *longest_at(const bt_added_tokens *set, const char *text, size_t length)
{
    const bt_added_token *tokens = set->tokens.items, *longest = NULL;
    for (size_t depth = 0, low = 0, high = set->tokens.count; depth < length && low < high;
         depth++) {
        int byte = (unsigned char)text[depth];
        low = lower_bound(tokens, low, high, depth, byte);
        high = lower_bound(tokens, low, high, depth, byte + 1);
        if (low < high && tokens[low].length == depth + 1)
            longest = &tokens[low];
    }
    return longest;
}

static int32_t character_at(const char *text, size_t length, size_t at)
{
    int32_t character = 0;
    if (at < length)
        bt_utf8_next(text + at, length - at, &character);
    return character;
}

/* Unicode's \w: Alphabetic (which has the enclosed letters), marks, digits, connectors and joiners.
 */
static bool is_word_character(int32_t c)
{
    utf8proc_category_t category = utf8proc_category(c);
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
           category == UTF8PROC_CATEGORY_PC || c == 0x200c || c == 0x200d ||
           (c >= 0x24b6 && c <= 0x24e9) ||
           (c >= 0x1f130 && c <= 0x1f189 && (c - 0x1f130) % 32 < 26);
}

static bool touches_word(const char *text, size_t length, size_t start, size_t end)
{
    return (start &&
            is_word_character(character_at(text, length, bt_utf8_previous(text, start)))) ||
           is_word_character(character_at(text, length, end));
}

bool bt_added_tokens_next(const bt_added_tokens *set, const char *text, size_t length,
                          bt_added_match *match)
{
    for (size_t at = match->resume; set->tokens.count && at < length; at++) {
        const bt_added_token *token = set->starts_with[(unsigned char)text[at]]
                                          ? longest_at(set, text + at, length - at)
                                          : NULL;
        if (!token)
            continue;
        size_t start = at, end = at + token->length, done = match->end;
        /* A token of whitespace can lie within what the one before it has stripped. */
        const bool is_stripped = token->lstrip && end <= done;
        if (is_stripped || (token->single_word && touches_word(text, length, start, end))) {
            at = end - 1;
            continue;
        }
        while (token->lstrip && start > done &&
               bt_is_whitespace(character_at(text, length, bt_utf8_previous(text, start))))
            start = bt_utf8_previous(text, start);
        *match = (bt_added_match){BT_MAX(start, done), end, .resume = end, .id = token->id};
        while (token->rstrip && bt_is_whitespace(character_at(text, length, match->end)))
            match->end += bt_utf8_next(text + match->end, length - match->end, &(int32_t){0});
        return true;
    }
    return false;
}
