#include "tokenizer/jinja/lexer.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <utf8proc.h>

#include "base/text.h"

typedef struct {
    jinja_context *c;
    const char *start, *at, *end;
    const char *counted; /* the line number is that of this place */
    jinja_token *last;
} lexer;

static void count_lines(lexer *l)
{
    for (; l->counted < l->at; l->counted++)
        l->c->line += *l->counted == '\n';
}

static void emit(lexer *l, jinja_token_kind kind, bt_var value)
{
    count_lines(l);
    jinja_token *token = bt_jinja_allocate(l->c, sizeof *token);
    *token = (jinja_token){kind, l->c->line, value, token};
    l->last->next = token;
    l->last = token;
}

static bool accept(lexer *l, const char *text)
{
    bool found = strncmp(l->at, text, strlen(text)) == 0;
    l->at += found ? strlen(text) : 0;
    return found;
}

static void skip_spaces(lexer *l)
{
    bt_var rest = bt_var_string(l->at, (size_t)(l->end - l->at));
    l->at = l->end - bt_jinja_strip(l->c, rest, (bt_var){0}, JINJA_LEFT).count;
}

static void read_escape(lexer *l, jinja_buffer *text)
{
    static const char names[] = "\\'\"abfnrtv", meanings[] = "\\'\"\a\b\f\n\r\t\v";
    char name = *l->at, digits[9] = {0};
    const char *known = name ? strchr(names, name) : NULL;
    size_t hex = name == 'x' ? 2 : name == 'u' ? 4 : name == 'U' ? 8 : 0;
    size_t count = hex ? hex : BT_MIN(strspn(l->at, "01234567"), 3);
    if (known || name == '\n') {
        bt_jinja_write(l->c, text, known ? meanings + (known - names) : "", known != NULL);
        l->at++;
    } else if (count) {
        l->at += hex > 0;
        if (strspn(l->at, "0123456789abcdefABCDEF") < count)
            bt_jinja_fail(l->c, "the escape \\%c is cut short", name);
        long code = strtol(memcpy(digits, l->at, count), NULL, hex ? 16 : 8);
        if (code > 0x10ffff || !utf8proc_codepoint_valid((int32_t)code))
            bt_jinja_fail(l->c, "the escape \\%c%s is not a character", name, digits);
        bt_jinja_write_character(l->c, text, (int32_t)code);
        l->at += count;
    } else if (name == 'N' || name & 0x80) {
        bt_jinja_fail(l->c, "\\N, or a backslash before a non-ASCII character, is not supported");
    } else {
        bt_jinja_write_text(l->c, text, "\\");
    }
}

static void read_string(lexer *l)
{
    jinja_buffer text = {0};
    for (char quote = *l->at++; *l->at != quote;) {
        if (l->at == l->end)
            bt_jinja_fail(l->c, "a string is never closed");
        if (*l->at++ == '\\')
            read_escape(l, &text);
        else
            bt_jinja_write(l->c, &text, l->at - 1, 1);
    }
    l->at++;
    emit(l, JINJA_TOKEN_LITERAL, jinja_string_of(text));
}

static void read_number(lexer *l)
{
    char *end;
    errno = 0;
    bt_var value = bt_var_int(strtoll(l->at, &end, 10));
    bool has_exponent = (*end == 'e' || *end == 'E') &&
                        isdigit((unsigned char)end[1 + (end[1] == '-' || end[1] == '+')]);
    /* In items.0.1 the digits are indices. */
    if (l->at[-1] != '.' && ((*end == '.' && isdigit((unsigned char)end[1])) || has_exponent))
        value = (bt_var){BT_VAR_FLOAT, .real = strtod(l->at, &end)};
    else if (errno == ERANGE)
        bt_jinja_fail(l->c, "integers above 64 bits are not supported");
    l->at = end;
    emit(l, JINJA_TOKEN_LITERAL, value);
}

/* trim_blocks drops one line feed after a tag or a comment. */
static bool accept_close(lexer *l, char closer)
{
    bool is_block = closer != '}';
    char sign = *l->at == '-' || (is_block && *l->at == '+') ? *l->at : '\0';
    const char *mark = l->at + (sign != 0);
    if (mark[0] != closer || mark[1] != '}')
        return false;
    l->at = mark + 2;
    if (sign == '-')
        skip_spaces(l);
    else if (is_block && !sign)
        accept(l, "\n");
    return true;
}

static void read_code(lexer *l, char closer)
{
    for (int brackets = 0; skip_spaces(l), brackets > 0 || !accept_close(l, closer);) {
        const char *start = l->at;
        count_lines(l);
        if (start == l->end)
            bt_jinja_fail(l->c, "a tag is never closed");
        if (*start == '"' || *start == '\'') {
            read_string(l);
        } else if (isdigit((unsigned char)*start)) {
            read_number(l);
        } else if (isalpha((unsigned char)*start) || *start == '_') {
            while (isalnum((unsigned char)*l->at) || *l->at == '_')
                l->at++;
            emit(l, JINJA_TOKEN_NAME, bt_var_string(start, (size_t)(l->at - start)));
        } else if (*start && strchr("+-*/%~[](){}=!<>.:|,", *start)) {
            bool is_pair = (strchr("=!<>", *start) && start[1] == '=') ||
                           (strchr("*/", *start) && start[1] == *start);
            brackets += (strchr("[({", *start) != NULL) - (strchr("])}", *start) != NULL);
            l->at += 1 + is_pair;
            emit(l, JINJA_TOKEN_SYMBOL, bt_var_string(start, 1 + is_pair));
        } else {
            bt_jinja_fail(l->c, "unexpected character 0x%02x in a tag", (unsigned char)*start);
        }
    }
    emit(l, JINJA_TOKEN_CLOSE, BT_VAR_LITERAL("the end of the tag"));
}

/* Emits the text up to `opener` and steps past that. lstrip_blocks drops the indentation of a tag
 * or a comment. */
static void read_text(lexer *l, const char *opener)
{
    bt_var text = bt_var_string(l->at, (size_t)(opener - l->at));
    bt_var stripped = bt_jinja_strip(l->c, text, (bt_var){0}, JINJA_RIGHT);
    char sign = opener[2] == '-' || opener[2] == '+' ? opener[2] : '\0';
    const char *feed = memrchr(text.text, '\n', text.count);
    size_t line_start = feed ? (size_t)(feed + 1 - text.text) : 0;
    if (sign == '-')
        text = stripped;
    else if (!sign && opener[1] != '{' && stripped.count <= line_start &&
             (feed || l->at == l->start || l->at[-1] == '\n'))
        text.count = (uint32_t)line_start;
    if (text.count)
        emit(l, JINJA_TOKEN_TEXT, text);
    l->at = opener + 2 + (sign != 0);
}

static void skip_comment(lexer *l)
{
    const char *close = memmem(l->at, (size_t)(l->end - l->at), "#}", 2);
    if (!close)
        bt_jinja_fail(l->c, "a comment is never closed");
    l->at = close - (close > l->at && (close[-1] == '-' || close[-1] == '+'));
    accept_close(l, '#');
}

static bool accept_word(lexer *l, const char *word)
{
    skip_spaces(l);
    bool found = accept(l, word);
    skip_spaces(l);
    return found;
}

static bool read_raw(lexer *l)
{
    lexer ahead = *l;
    if (!accept_word(&ahead, "raw") || !accept_close(&ahead, '%'))
        return false;
    /* trim_blocks does not apply to the opening tag. */
    l->at = ahead.at - (ahead.at[-1] == '\n' && ahead.at[-2] == '}' && ahead.at[-4] != '-');
    for (const char *opener = l->at; (opener = strstr(opener, "{%")); opener++) {
        ahead.at = opener + 2 + (opener[2] == '-' || opener[2] == '+');
        if (accept_word(&ahead, "endraw") && accept_close(&ahead, '%')) {
            read_text(l, opener);
            l->at = ahead.at;
            return true;
        }
    }
    bt_jinja_fail(l->c, "raw is never closed");
}

const jinja_token *bt_jinja_lex(jinja_context *c, const char *source, size_t length)
{
    jinja_token head = {0};
    lexer l = {c, source, source, source + length, source, &head};
    for (const char *at = source; at < l.end; at = BT_MAX(at + 1, l.at)) {
        if (at[0] != '{' || !at[1] || !strchr("{%#", at[1]))
            continue;
        read_text(&l, at);
        if (at[1] == '#') {
            skip_comment(&l);
        } else if (at[1] == '{' || !read_raw(&l)) {
            emit(&l, at[1] == '{' ? JINJA_TOKEN_PRINT : JINJA_TOKEN_TAG, bt_var_string(at, 2));
            read_code(&l, at[1] == '{' ? '}' : '%');
        }
    }
    if (l.at < l.end)
        emit(&l, JINJA_TOKEN_TEXT, bt_var_string(l.at, (size_t)(l.end - l.at)));
    emit(&l, JINJA_TOKEN_END, BT_VAR_LITERAL("the end of the template"));
    return head.next;
}
