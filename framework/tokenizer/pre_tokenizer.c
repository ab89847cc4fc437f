#include "tokenizer/pre_tokenizer.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "base/array.h"
#include "tokenizer/definition.h"
#include "tokenizer/normalizer.h"

enum { STAGES_MAX = 8, PATTERN_BYTES_MAX = 4096 };

#define GPT2_PATTERN                                                                               \
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"
#define LLAMA3_PATTERN_WITH(digits)                                                                \
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|" digits                           \
    "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"

/* Under these a word always ends before a space that follows a non-space, after a lone line feed
 * between non-spaces, and between a letter and a line feed or an ideographic stop. Text under any
 * other pattern is never cut. */
static const char *const known_patterns[] = {GPT2_PATTERN, LLAMA3_PATTERN_WITH("\\p{N}{1,3}"),
                                             LLAMA3_PATTERN_WITH("\\p{N}")};

/* What becomes of a pattern's matches. The text between them is words in any case. */
typedef enum { ISOLATED, REMOVED, MERGED_WITH_PREVIOUS, MERGED_WITH_NEXT } behavior;

typedef struct {
    pcre2_code *pattern; /* NULL leaves the text whole */
    behavior behavior;
    bool keeps_only_matches; /* REMOVED, inverted */
    bool is_space;           /* the pattern is a literal space */
    bool adds_space;         /* ByteLevel's, before text that does not start with one */
    bool is_metaspace;
    enum { NEVER, FIRST, ALWAYS } prepends;
} stage;

struct bt_pre_tokenizer {
    stage stages[STAGES_MAX];
    size_t stage_count;
    pcre2_match_context *limits;
    bool maps_bytes, has_known_pattern, forbids_cuts;
};

/* PCRE2's \s takes in U+180E, which the reference library's does not. */
static void spell_out_whitespace(const char *pattern, char *out)
{
#define WHITESPACE "\\t-\\r\\x{85}\\p{Z}"
    for (bool in_class = false; *pattern;) {
        size_t length = pattern[0] == '\\' && pattern[1] ? 2 : 1;
        if (strncmp(pattern, "\\s", 2) == 0)
            out = stpcpy(out, in_class ? WHITESPACE : "[" WHITESPACE "]");
        else if (strncmp(pattern, "\\S", 2) == 0 && !in_class)
            out = stpcpy(out, "[^" WHITESPACE "]");
        else
            out = mempcpy(out, pattern, length);
        in_class = *pattern == '[' || (in_class && *pattern != ']');
        pattern += length;
    }
    *out = '\0';
}

static bt_status add_stage(bt_pre_tokenizer *pre_tokenizer, const char *pattern, bool literal,
                           stage settings, bt_error *err)
{
    if (pre_tokenizer->stage_count == STAGES_MAX ||
        (pattern && strlen(pattern) > PATTERN_BYTES_MAX))
        return BT_FAIL(err, BT_BAD_INPUT,
                       "the pre_tokenizer passes %d stages or %d bytes a pattern", STAGES_MAX,
                       PATTERN_BYTES_MAX);
    stage *added = &pre_tokenizer->stages[pre_tokenizer->stage_count++];
    *added = settings;
    pre_tokenizer->forbids_cuts |=
        settings.adds_space || settings.is_metaspace || settings.behavior != ISOLATED;
    if (!pattern)
        return BT_OK;
    char expanded[PATTERN_BYTES_MAX * sizeof("[^" WHITESPACE "]") / 2];
    spell_out_whitespace(pattern, expanded);
    int problem;
    added->pattern =
        pcre2_compile((PCRE2_SPTR)(literal ? pattern : expanded), PCRE2_ZERO_TERMINATED,
                      PCRE2_UTF | (literal ? PCRE2_LITERAL : PCRE2_UCP | PCRE2_NEVER_BACKSLASH_C),
                      &problem, &(PCRE2_SIZE){0}, NULL);
    if (!added->pattern)
        return BT_FAIL(err, BT_BAD_INPUT, "the pattern '%.200s' is not supported", pattern);
    pcre2_jit_compile(added->pattern, PCRE2_JIT_COMPLETE); /* without it matching is only slower */
    return BT_OK;
}

static bt_status read_split(bt_pre_tokenizer *pre_tokenizer, const json_t *part, bt_error *err)
{
    static const char *const behaviors[] = {[ISOLATED] = "Isolated",
                                            [REMOVED] = "Removed",
                                            [MERGED_WITH_PREVIOUS] = "MergedWithPrevious",
                                            [MERGED_WITH_NEXT] = "MergedWithNext"};
    const char *regex = NULL, *literal = NULL, *name = "none";
    json_unpack((json_t *)part, "{s{s?s s?s} ss}", "pattern", "Regex", &regex, "String", &literal,
                "behavior", &name);
    bool inverts = json_is_true(json_object_get(part, "invert"));
    stage settings = {.is_space = literal && strcmp(literal, " ") == 0 && !inverts};
    while (settings.behavior < BT_COUNT(behaviors) &&
           strcmp(name, behaviors[settings.behavior]) != 0)
        settings.behavior++;
    if (!regex == !literal || settings.behavior == BT_COUNT(behaviors) ||
        (inverts && settings.behavior > REMOVED))
        return BT_FAIL(err, BT_BAD_INPUT, "a Split with the behavior %.40s%s is not supported",
                       name, inverts ? " and invert" : "");
    settings.keeps_only_matches = inverts && settings.behavior == REMOVED;
    bool known = false;
    for (size_t i = 0; regex && i < BT_COUNT(known_patterns); i++)
        known |= strcmp(regex, known_patterns[i]) == 0;
    pre_tokenizer->has_known_pattern |= known;
    pre_tokenizer->forbids_cuts |= !known;
    return add_stage(pre_tokenizer, regex ? regex : literal, !regex, settings, err);
}

static bt_status read_metaspace(bt_pre_tokenizer *pre_tokenizer, const json_t *part, bt_error *err)
{
    const char *replacement = "", *scheme = "always";
    int splits = true, adds_prefix = true; /* old files have add_prefix_space */
    json_unpack((json_t *)part, "{ss s?s s?b s?b}", "replacement", &replacement, "prepend_scheme",
                &scheme, "split", &splits, "add_prefix_space", &adds_prefix);
    if (strcmp(replacement, BT_METASPACE) != 0)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "the pre_tokenizer Metaspace with a replacement other than " BT_METASPACE
                       " is not supported");
    stage settings = {.behavior = MERGED_WITH_NEXT, .is_metaspace = true};
    if (adds_prefix && strcmp(scheme, "never") != 0)
        settings.prepends = strcmp(scheme, "first") == 0 ? FIRST : ALWAYS;
    return add_stage(pre_tokenizer, splits ? BT_METASPACE : NULL, true, settings, err);
}

static bt_status read_part(bt_pre_tokenizer *pre_tokenizer, const json_t *part, bt_error *err)
{
    const char *type = bt_json_type(part);
    if (pre_tokenizer->maps_bytes)
        return BT_FAIL(err, BT_BAD_INPUT, "the pre_tokenizer %s after ByteLevel is not supported",
                       type);
    if (strcmp(type, "Split") == 0)
        return read_split(pre_tokenizer, part, err);
    if (strcmp(type, "Metaspace") == 0)
        return read_metaspace(pre_tokenizer, part, err);
    if (strcmp(type, "Digits") == 0) {
        bool singly = json_is_true(json_object_get(part, "individual_digits"));
        return add_stage(pre_tokenizer, singly ? "\\p{N}" : "\\p{N}+", false, (stage){0}, err);
    }
    if (strcmp(type, "ByteLevel") == 0) {
        bool splits = !json_is_false(json_object_get(part, "use_regex"));
        pre_tokenizer->maps_bytes = true;
        pre_tokenizer->has_known_pattern |= splits;
        return add_stage(
            pre_tokenizer, splits ? GPT2_PATTERN : NULL, false,
            (stage){.adds_space = json_is_true(json_object_get(part, "add_prefix_space"))}, err);
    }
    if (json_is_object(part) && strcmp(type, "Sequence") != 0)
        return BT_FAIL(err, BT_BAD_INPUT, "the pre_tokenizer %s is not supported", type);
    const json_t *parts = json_object_get(part, "pretokenizers");
    for (size_t i = 0; i < json_array_size(parts); i++)
        BT_TRY(err, read_part(pre_tokenizer, json_array_get(parts, i), err));
    return BT_OK;
}

bt_status bt_pre_tokenizer_read(const json_t *definition, bt_pre_tokenizer **out, bt_error *err)
{
    bt_pre_tokenizer *pre_tokenizer = *out = calloc(1, sizeof *pre_tokenizer);
    if (!pre_tokenizer || !(pre_tokenizer->limits = pcre2_match_context_create(NULL)))
        return BT_OUT_OF_MEMORY(err);
    BT_TRY(err, read_part(pre_tokenizer, definition, err));
    /* The default limit guards against runaway patterns, but a very long word can pass it. */
    if (!pre_tokenizer->forbids_cuts)
        pcre2_set_match_limit(pre_tokenizer->limits, UINT32_MAX);
    return BT_OK;
}

void bt_pre_tokenizer_destroy(bt_pre_tokenizer *pre_tokenizer)
{
    if (!pre_tokenizer)
        return;
    for (size_t i = 0; i < pre_tokenizer->stage_count; i++)
        pcre2_code_free(pre_tokenizer->stages[i].pattern);
    pcre2_match_context_free(pre_tokenizer->limits);
    free(pre_tokenizer);
}

bool bt_pre_tokenizer_is_byte_level(const bt_pre_tokenizer *pre_tokenizer)
{
    return pre_tokenizer->maps_bytes;
}

bool bt_pre_tokenizer_is_of_spaces(const bt_pre_tokenizer *pre_tokenizer, bool *replaces)
{
    const stage *first = pre_tokenizer->stages;
    *replaces = first->is_metaspace;
    return !pre_tokenizer->stage_count ||
           (pre_tokenizer->stage_count == 1 && (first->is_metaspace || first->is_space));
}

typedef struct {
    const bt_pre_tokenizer *pre_tokenizer;
    pcre2_match_data *match;
    bt_word_visitor *visit;
    void *context;
    bt_error *err;
} splitting;

/* A piece of the text on its way through the stages. */
typedef struct {
    const char *text;
    size_t length;
    bt_text_place place;
} piece;

static bt_status enter_stage(const splitting *s, size_t index, piece whole);

static bt_status pass_on(const splitting *s, size_t index, piece whole, size_t start, size_t end)
{
    if (start == end)
        return BT_OK;
    return enter_stage(
        s, index + 1,
        (piece){whole.text + start, end - start, start ? BT_AFTER_TOKEN : whole.place});
}

static bt_status split_at_matches(const splitting *s, size_t index, piece whole)
{
    const stage *own = &s->pre_tokenizer->stages[index];
    const PCRE2_SIZE *found = pcre2_get_ovector_pointer(s->match);
    size_t done = 0, searched = 0;
    while (own->pattern && searched < whole.length) {
        int result =
            pcre2_match(own->pattern, (PCRE2_SPTR)whole.text, whole.length, searched,
                        PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, s->match, s->pre_tokenizer->limits);
        if (result == PCRE2_ERROR_NOMATCH)
            break;
        if (result < 0 || found[0] < searched || found[1] <= found[0])
            return BT_FAIL(s->err, BT_BAD_INPUT,
                           "the tokenizer's pattern cannot split this text (PCRE2 result %d)",
                           result);
        size_t start = own->behavior == MERGED_WITH_PREVIOUS ? done : found[0];
        searched = found[1];
        if (!own->keeps_only_matches)
            BT_TRY(s->err, pass_on(s, index, whole, done, start));
        done = own->behavior == MERGED_WITH_NEXT ? start : searched;
        if (own->behavior != REMOVED || own->keeps_only_matches)
            BT_TRY(s->err, pass_on(s, index, whole, start, done));
    }
    return own->keeps_only_matches ? BT_OK : pass_on(s, index, whole, done, whole.length);
}

static bool rewrite(const stage *own, piece whole, bt_text *out)
{
    static const bt_normalizer to_metaspace = {{{BT_NORMALIZE_REPLACE, " ", BT_METASPACE}}, 1};
    size_t size = strlen(BT_METASPACE);
    bool prepends = own->adds_space;
    if (own->is_metaspace && *whole.text != ' ' &&
        (whole.length < size || memcmp(whole.text, BT_METASPACE, size) != 0))
        prepends = own->prepends == ALWAYS ? whole.place != BT_CONTINUING
                                           : own->prepends == FIRST && whole.place == BT_AT_START;
    return bt_text_append(out, " ", prepends) && bt_text_append(out, whole.text, whole.length) &&
           (!own->is_metaspace || bt_normalize(&to_metaspace, false, out));
}

static bt_status enter_stage(const splitting *s, size_t index, piece whole)
{
    if (index == s->pre_tokenizer->stage_count)
        return s->visit(s->context, whole.text, whole.length, s->err);
    const stage *own = &s->pre_tokenizer->stages[index];
    if (!own->is_metaspace && (!own->adds_space || *whole.text == ' '))
        return split_at_matches(s, index, whole);
    bt_text text = {0};
    bt_status status =
        rewrite(own, whole, &text)
            ? split_at_matches(s, index, (piece){text.items, text.count, whole.place})
            : BT_OUT_OF_MEMORY(s->err);
    free(text.items);
    return status;
}

bt_status bt_pre_tokenizer_split(const bt_pre_tokenizer *pre_tokenizer, const char *text,
                                 size_t length, bt_text_place place, bt_word_visitor *visit,
                                 void *context, bt_error *err)
{
    if (!length)
        return BT_OK;
    const splitting s = {pre_tokenizer, pcre2_match_data_create(1, NULL), visit, context, err};
    bt_status status =
        s.match ? enter_stage(&s, 0, (piece){text, length, place}) : BT_OUT_OF_MEMORY(err);
    pcre2_match_data_free(s.match);
    return status;
}

/* The category of the character that the byte at `at` is part of. Whitespace counts as ZS. */
static utf8proc_category_t category_at(const char *text, size_t length, size_t at)
{
    while (at > 0 && (text[at] & 0xc0) == 0x80)
        at--;
    int32_t character;
    if (!bt_utf8_next(text + at, length - at, &character) || character <= ' ' || character == 0x85)
        return UTF8PROC_CATEGORY_ZS;
    return utf8proc_category(character);
}

static bool is_non_space(const char *text, size_t length, size_t at)
{
    utf8proc_category_t category = category_at(text, length, at);
    return category < UTF8PROC_CATEGORY_ZS || category > UTF8PROC_CATEGORY_ZP;
}

static bool is_letter(const char *text, size_t length, size_t at)
{
    utf8proc_category_t category = category_at(text, length, at);
    return category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LO;
}

size_t bt_pre_tokenizer_next_cut(const bt_pre_tokenizer *pre_tokenizer, const char *text,
                                 size_t length, size_t from)
{
    if (!pre_tokenizer->has_known_pattern || pre_tokenizer->forbids_cuts)
        return length;
    const size_t stop_length = strlen(BT_IDEOGRAPHIC_STOP);
    for (size_t at = from + 1; at + stop_length <= length; at++) {
        if (text[at] == ' ' && is_non_space(text, length, at - 1))
            return at;
        if (text[at] == '\n' && is_non_space(text, length, at - 1) &&
            is_non_space(text, length, at + 1))
            return at + 1;
        if ((text[at] == '\n' || memcmp(text + at, BT_IDEOGRAPHIC_STOP, stop_length) == 0) &&
            is_letter(text, length, at - 1))
            return at;
    }
    return length;
}
