/* Keys that hold words, and the messages that all kinds share. */
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <utf8proc.h>

#include "base/printable.h"
#include "spec/types.h"

enum { NAME_BYTES_MAX = 200, QUOTED_BYTES_MAX = 80, COMPONENT_BYTES_MAX = 32 };

void bt_spec_describe(const bt_spec_key *key, FILE *out)
{
    if (key->type->describe)
        key->type->describe(key, out);
    else
        fputs(key->type->accepts, out);
}

bt_status bt_spec_refuse(const bt_spec_key *key, const char *word, bt_error *err)
{
    char message[BT_ERROR_MESSAGE_MAX] = {0};
    FILE *out = fmemopen(message, sizeof message - 1, "w");
    if (!out)
        return BT_OUT_OF_MEMORY(err);
    bt_spec_describe(key, out);
    if (word)
        fprintf(out, ", not '%.*s'", (int)BT_MIN(strcspn(word, "\n"), QUOTED_BYTES_MAX), word);
    else
        fputs(", not this list", out);
    if (key->limit)
        fprintf(out, ": %s", key->limit);
    fclose(out);
    return BT_FAIL(err, BT_BAD_INPUT, "expected %s", message);
}

bt_status bt_spec_keep_text(const char *text, char **field, bt_error *err)
{
    const utf8proc_uint8_t *bytes = (const utf8proc_uint8_t *)text;
    if (utf8proc_decompose(bytes, 0, NULL, 0, UTF8PROC_NULLTERM) < 0)
        return BT_FAIL(err, BT_BAD_INPUT, "the name '%s' is not UTF-8; rename it", text);
    *field = strdup(text);
    return *field ? BT_OK : BT_OUT_OF_MEMORY(err);
}

/* YAML refuses these characters, or takes them for line breaks, or a terminal obeys them. */
static bool needs_escape(int32_t character)
{
    return bt_is_control_character(character) || character == 0xfeff || character == 0xfffe ||
           character == 0xffff;
}

void bt_spec_write_text(const bt_spec_key *key, const void *field, FILE *out)
{
    (void)key;
    const char *text = *(char *const *)field;
    if (!text) {
        fputs("null", out);
        return;
    }
    fputc('"', out);
    while (*text) {
        size_t plain = 0;
        while (text[plain] >= ' ' && text[plain] <= '~' && text[plain] != '"' &&
               text[plain] != '\\')
            plain++;
        fwrite(text, 1, plain, out);
        if (!*(text += plain))
            break;
        int32_t character;
        ssize_t length = utf8proc_iterate((const utf8proc_uint8_t *)text, -1, &character);
        if (length < 0)
            break;
        if (needs_escape(character))
            fprintf(out, "\\u%04x", (unsigned)character);
        else
            fprintf(out, "%s%.*s", *text == '"' || *text == '\\' ? "\\" : "", (int)length, text);
        text += length;
    }
    fputc('"', out);
}

void bt_spec_release_text(void *field)
{
    free(*(char **)field);
}

bt_status bt_spec_keep_texts(bt_spec_texts *texts, char *const *added, size_t count, bt_error *err)
{
    char **items = reallocarray(texts->items, texts->count + count + 1, sizeof *items);
    if (!items)
        return BT_OUT_OF_MEMORY(err);
    texts->items = items;
    for (size_t i = 0; i < count; i++, texts->count++)
        BT_TRY(err, bt_spec_keep_text(added[i], &items[texts->count], err));
    return BT_OK;
}

void bt_spec_write_texts(const bt_spec_key *key, const void *field, FILE *out)
{
    const bt_spec_texts *texts = field;
    fputs("[", out);
    for (size_t i = 0; i < texts->count; i++) {
        fputs(i ? ",\n    " : "", out);
        bt_spec_write_text(key, &texts->items[i], out);
    }
    fputs("]", out);
}

void bt_spec_release_texts(void *field)
{
    bt_spec_texts *texts = field;
    for (size_t i = 0; i < texts->count; i++)
        free(texts->items[i]);
    free(texts->items);
}

/* Its place in the list, or -1. */
static int find_word(const char *const *words, const char *word)
{
    for (int i = 0; words[i]; i++)
        if (strcasecmp(words[i], word) == 0)
            return i;
    return -1;
}

static bt_status read_flag(const bt_spec_reading *reading, void *field, bt_error *err)
{
    static const char *const spellings[] = {"false", "true", "no", "yes", "off", "on", NULL};
    const char *word = reading->setting->words.items[0];
    int index = find_word(spellings, word);
    if (index < 0)
        return bt_spec_refuse(reading->key, word, err);
    *(bool *)field = index % 2;
    return BT_OK;
}

static void write_flag(const bt_spec_key *key, const void *field, FILE *out)
{
    (void)key;
    fputs(*(const bool *)field ? "true" : "false", out);
}

const bt_spec_type bt_spec_flag = {
    .read = read_flag, .write = write_flag, .accepts = "true or false"};

static bt_status read_choice(const bt_spec_reading *reading, void *field, bt_error *err)
{
    const char *word = reading->setting->words.items[0];
    int index = find_word(reading->key->choices, word);
    if (index < 0)
        return bt_spec_refuse(reading->key, word, err);
    *(int *)field = index;
    return BT_OK;
}

static void write_choice(const bt_spec_key *key, const void *field, FILE *out)
{
    fputs(key->choices[*(const int *)field], out);
}

static const char *choice_at(const bt_spec_key *key, size_t index)
{
    return key->names ? key->names(index) : key->choices[index];
}

static void describe_choices(const bt_spec_key *key, FILE *out)
{
    for (size_t i = 0; choice_at(key, i); i++)
        fprintf(out, "%s%s",
                i == 0                  ? ""
                : choice_at(key, i + 1) ? ", "
                                        : " or ",
                choice_at(key, i));
}

const bt_spec_type bt_spec_choice = {
    .read = read_choice, .write = write_choice, .describe = describe_choices};

static bt_status read_word(const bt_spec_reading *reading, void *field, bt_error *err)
{
    const bt_spec_key *key = reading->key;
    const char *word = reading->setting->words.items[0];
    for (size_t i = 0; choice_at(key, i); i++)
        if (strcasecmp(choice_at(key, i), word) == 0)
            return bt_spec_keep_text(choice_at(key, i), field, err);
    /* A library's is the end of a symbol's name. */
    size_t length = strspn(word, BT_SPEC_NAME_CHARACTERS);
    if (key->type == &bt_spec_component_name && reading->has_library && !word[length] &&
        length > 0 && length <= COMPONENT_BYTES_MAX && strcasecmp(word, "null") != 0)
        return bt_spec_keep_text(word, field, err);
    return bt_spec_refuse(key, word, err);
}

static void write_word(const bt_spec_key *key, const void *field, FILE *out)
{
    (void)key;
    const char *word = *(char *const *)field;
    fputs(word ? word : "null", out);
}

/* A choice that is kept as text. */
const bt_spec_type bt_spec_word = {
    .read = read_word,
    .write = write_word,
    .release = bt_spec_release_text,
    .describe = describe_choices,
};

/* A built-in family, objective or optimizer, or a library's. */
const bt_spec_type bt_spec_component_name = {
    .read = read_word,
    .write = write_word,
    .release = bt_spec_release_text,
    .describe = describe_choices,
};

static bt_status read_json_text(const bt_spec_reading *reading, void *field, bt_error *err)
{
    const char *text = json_string_value(reading->setting->tree);
    return text ? bt_spec_keep_text(text, field, err) : bt_spec_refuse(reading->key, NULL, err);
}

const bt_spec_type bt_spec_json_text = {
    .takes_tree = true,
    .read = read_json_text,
    .write = bt_spec_write_text,
    .release = bt_spec_release_text,
    .accepts = "JSON, as one string",
};

static bt_status read_name(const bt_spec_reading *reading, void *field, bt_error *err)
{
    const char *name = reading->setting->words.items[0];
    bool usable = strlen(name) <= NAME_BYTES_MAX && name[strspn(name, ".")];
    for (const char *c = name; *c; c++)
        usable = usable && *c != '/' && *c != '\x7f' && (unsigned char)*c >= ' ';
    return usable ? bt_spec_keep_text(name, field, err) : bt_spec_refuse(reading->key, name, err);
}

const bt_spec_type bt_spec_name = {
    .read = read_name,
    .write = bt_spec_write_text,
    .release = bt_spec_release_text,
    .accepts = "a name of up to 200 bytes, without slashes or control characters",
};

static bt_status read_token(const bt_spec_reading *reading, void *field, bt_error *err)
{
    const char *word = reading->setting->words.items[0];
    return *word ? bt_spec_keep_text(word, field, err) : bt_spec_refuse(reading->key, word, err);
}

const bt_spec_type bt_spec_token = {
    .read = read_token,
    .write = bt_spec_write_text,
    .release = bt_spec_release_text,
    .accepts = "a token's text, or none",
};
