/* The methods of Python's str that templates use. */
#include <utf8proc.h>

#include "base/text.h"
#include "tokenizer/jinja/builtins.h"

enum { LOWER, UPPER, CAPITALIZE, TITLE };
enum { IS_DIGIT, IS_ALPHA, IS_ALNUM, IS_SPACE };
enum { FROM_RIGHT = 1, MUST_FIND = 2 };

static bt_var part(bt_var string, size_t start, size_t end)
{
    return bt_var_string(string.text + start, end - start);
}

static bt_var string_argument(const jinja_call *call, size_t index)
{
    return bt_jinja_require_string(call->c, "this method", call->given[index]);
}

static int64_t limit_argument(const jinja_call *call, size_t index)
{
    int64_t limit = bt_var_is_given(call->given[index])
                        ? bt_jinja_integer(call->c, "a count", call->given[index])
                        : -1;
    return limit < 0 ? INT64_MAX : limit;
}

/* Where `needle` first or last occurs in the string, or -1. */
static int64_t search(jinja_context *c, bt_var string, bt_var needle, bool from_right)
{
    if (!from_right) {
        const char *found = memmem(string.text, string.count, needle.text, needle.count);
        return found ? found - string.text : -1;
    }
    int64_t at = (int64_t)string.count - needle.count;
    for (; at >= 0 && memcmp(string.text + at, needle.text, needle.count) != 0; at--)
        bt_jinja_spend(c, 1 + needle.count / 16);
    return BT_MAX(at, -1);
}

static bt_var strip(const jinja_call *call)
{
    return bt_jinja_strip(call->c, call->self, call->given[0], call->variant);
}

static bool has_affix(bt_var string, bt_var affix, bool at_end)
{
    return affix.count <= string.count &&
           memcmp(string.text + (at_end ? string.count - affix.count : 0), affix.text,
                  affix.count) == 0;
}

static bt_var starts_or_ends_with(const jinja_call *call)
{
    bt_var choices =
        call->given[0].flags & JINJA_IS_TUPLE ? call->given[0] : bt_var_list(call->given, 1);
    for (size_t i = 0; i < choices.count; i++) {
        bt_jinja_spend(call->c, 1);
        if (has_affix(call->self,
                      bt_jinja_require_string(call->c, "a prefix or suffix", choices.items[i]),
                      call->variant))
            return bt_var_bool(true);
    }
    return bt_var_bool(false);
}

static bt_var remove_affix(const jinja_call *call)
{
    bt_var self = call->self, affix = string_argument(call, 0);
    if (!has_affix(self, affix, call->variant))
        return self;
    return call->variant ? part(self, 0, self.count - affix.count)
                         : part(self, affix.count, self.count);
}

/* Where the first whitespace from that side starts, or from the right where it ends; or -1. */
static int64_t search_space(bt_var string, bool from_right)
{
    for (size_t done = 0, size; done < string.count; done += size) {
        int32_t character;
        size_t at = from_right ? bt_utf8_previous(string.text, string.count - done) : done;
        size = bt_utf8_next(string.text + at, string.count - at, &character);
        if (bt_jinja_is_space(character))
            return (int64_t)(from_right ? at + size : at);
    }
    return -1;
}

static bt_var split(const jinja_call *call)
{
    jinja_context *c = call->c;
    bool at_spaces = !bt_var_is_given(call->given[0]), from_right = call->variant;
    bt_var rest = call->self, separator = at_spaces ? BT_VAR_LITERAL("") : string_argument(call, 0);
    if (!at_spaces && !separator.count)
        bt_jinja_fail(c, "split has an empty separator");
    jinja_items parts = {0};
    for (int64_t left = limit_argument(call, 1);; left--) {
        if (at_spaces)
            rest = bt_jinja_strip(c, rest, JINJA_NONE, from_right ? JINJA_RIGHT : JINJA_LEFT);
        int64_t at = !left       ? -1
                     : at_spaces ? search_space(rest, from_right)
                                 : search(c, rest, separator, from_right);
        if (at < 0)
            break;
        bt_var before = part(rest, 0, (size_t)at),
               after = part(rest, (size_t)at + separator.count, rest.count);
        bt_jinja_push(c, &parts, from_right ? after : before);
        rest = from_right ? before : after;
    }
    if (!at_spaces || rest.count)
        bt_jinja_push(c, &parts, rest);
    return bt_jinja_slice(c, jinja_list_of(parts), JINJA_NONE, JINJA_NONE,
                          bt_var_int(from_right ? -1 : 1));
}

static bt_var split_lines(const jinja_call *call)
{
    bt_var self = call->self;
    jinja_items lines = {0};
    size_t start = 0;
    for (size_t at = 0, size; at < self.count; at += size) {
        int32_t code;
        size = bt_utf8_next(self.text + at, self.count - at, &code);
        if ((code < '\n' || code > '\r') && (code < 0x1c || code > 0x1e) && code != 0x85 &&
            code != 0x2028 && code != 0x2029)
            continue;
        size += code == '\r' && at + 1 < self.count && self.text[at + 1] == '\n';
        bt_jinja_push(call->c, &lines,
                      part(self, start, bt_jinja_truth(call->given[0]) ? at + size : at));
        start = at + size;
    }
    if (start < self.count)
        bt_jinja_push(call->c, &lines, part(self, start, self.count));
    return jinja_list_of(lines);
}

static bt_var partition(const jinja_call *call)
{
    bt_var self = call->self, separator = string_argument(call, 0);
    int64_t found = search(call->c, self, separator, call->variant);
    size_t start = found >= 0      ? (size_t)found
                   : call->variant ? 0
                                   : self.count,
           end = start + (found >= 0 ? separator.count : 0);
    jinja_items parts = {0};
    bt_jinja_push(call->c, &parts, part(self, 0, start));
    bt_jinja_push(call->c, &parts, part(self, start, end));
    bt_jinja_push(call->c, &parts, part(self, end, self.count));
    return jinja_flagged(jinja_list_of(parts), JINJA_IS_TUPLE);
}

static bt_var replace(const jinja_call *call)
{
    bt_var rest = call->self, old = string_argument(call, 0), new = string_argument(call, 1);
    jinja_buffer out = {0};
    for (int64_t left = limit_argument(call, 2), at;
         left && (at = search(call->c, rest, old, false)) >= 0; left--) {
        bt_jinja_spend(call->c, 1);
        bt_jinja_write(call->c, &out, rest.text, (size_t)at);
        bt_jinja_write(call->c, &out, new.text, new.count);
        rest = part(rest, (size_t)at + old.count, rest.count);
        if (!rest.count)
            break;
        /* An empty string is found before each character. */
        size_t passed = old.count ? 0 : bt_utf8_next(rest.text, rest.count, &(int32_t){0});
        bt_jinja_write(call->c, &out, rest.text, passed);
        rest = part(rest, passed, rest.count);
    }
    bt_jinja_write(call->c, &out, rest.text, rest.count);
    return jinja_string_of(out);
}

static bt_var find(const jinja_call *call)
{
    int64_t at = search(call->c, call->self, string_argument(call, 0), call->variant & FROM_RIGHT);
    if (at < 0 && call->variant & MUST_FIND)
        bt_jinja_fail(call->c, "the substring is not found");
    return bt_var_int(at < 0 ? -1
                             : (int64_t)bt_jinja_length(call->c, part(call->self, 0, (size_t)at)));
}

static bt_var count(const jinja_call *call)
{
    jinja_call splitting = *call;
    splitting.given[0] = string_argument(call, 0);
    return bt_var_int((int64_t)split(&splitting).count - 1);
}

static bt_var join(const jinja_call *call)
{
    bt_var items = bt_jinja_iterate(call->c, call->given[0]);
    jinja_buffer out = {0};
    bt_jinja_spend(call->c, items.count);
    for (size_t i = 0; i < items.count; i++) {
        bt_var item = bt_jinja_require_string(call->c, "join", items.items[i]);
        bt_jinja_write(call->c, &out, call->self.text, i ? call->self.count : 0);
        bt_jinja_write(call->c, &out, item.text, item.count);
    }
    return jinja_string_of(out);
}

/* Python applies Unicode's special casing to these: the sharp s, final sigma, ligatures and some
 * Greek. */
static bool has_special_case(int32_t code, bool upper)
{
    if (!upper)
        return code == 0x130 || code == 0x3a3;
    return code == 0xdf || code == 0x149 || code == 0x1f0 || code == 0x390 || code == 0x3b0 ||
           code == 0x587 || (code >= 0x1e96 && code <= 0x1e9a) ||
           (code >= 0x1f50 && code <= 0x1ffc) || (code >= 0xfb00 && code <= 0xfb17);
}

static bool is_cased(int32_t code)
{
    return utf8proc_category(code) >= UTF8PROC_CATEGORY_LU &&
           utf8proc_category(code) <= UTF8PROC_CATEGORY_LT;
}

static bt_var change_case(const jinja_call *call)
{
    bt_var self = call->self;
    jinja_buffer out = {0};
    int32_t before = 0, code, after;
    for (size_t at = 0, size; at < self.count; at += size, before = code) {
        size = bt_utf8_next(self.text + at, self.count - at, &code);
        bool upper = call->variant == UPPER || (call->variant == CAPITALIZE && !at) ||
                     (call->variant == TITLE && !is_cased(before));
        bool is_last = at + size == self.count ||
                       !bt_utf8_next(self.text + at + size, self.count - at - size, &after) ||
                       !is_cased(after);
        if (!has_special_case(code, upper))
            bt_jinja_write_character(call->c, &out,
                                     !upper                   ? utf8proc_tolower(code)
                                     : call->variant == UPPER ? utf8proc_toupper(code)
                                                              : utf8proc_totitle(code));
        else if (code == 0xdf)
            bt_jinja_write_text(call->c, &out, call->variant == UPPER ? "SS" : "Ss");
        else if (!upper)
            bt_jinja_write_text(call->c, &out,
                                code == 0x130                 ? "i\u0307"
                                : is_last && is_cased(before) ? "\u03c2"
                                                              : "\u03c3");
        else
            bt_jinja_fail(call->c, "the upper case of U+%04X is not supported", (unsigned)code);
    }
    return jinja_string_of(out);
}

static bt_var is_all(const jinja_call *call)
{
    bool all = call->self.count > 0;
    for (size_t at = 0; all && at < call->self.count;) {
        int32_t code;
        at += bt_utf8_next(call->self.text + at, call->self.count - at, &code);
        utf8proc_category_t category = utf8proc_category(code);
        bool letter = category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LO;
        bool number = category >= UTF8PROC_CATEGORY_ND && category <= UTF8PROC_CATEGORY_NO;
        all = call->variant == IS_SPACE   ? bt_jinja_is_space(code)
              : call->variant == IS_DIGIT ? category == UTF8PROC_CATEGORY_ND
                                          : letter || (number && call->variant == IS_ALNUM);
    }
    return bt_var_bool(all);
}

/* With plain fields: {}, {0} and {name}. */
static bt_var format(const jinja_call *call)
{
    const jinja_arguments *arguments = call->arguments;
    bt_var self = call->self;
    jinja_buffer out = {0};
    for (size_t at = 0, next = 0; at < self.count; at++) {
        char byte = self.text[at];
        bool is_doubled =
            (byte == '{' || byte == '}') && at + 1 < self.count && self.text[at + 1] == byte;
        const char *close = byte == '{' ? memchr(self.text + at, '}', self.count - at) : NULL;
        if (is_doubled || (byte != '{' && byte != '}')) {
            bt_jinja_write(call->c, &out, &byte, 1);
            at += is_doubled;
            continue;
        }
        bt_var field = part(self, at + 1, close ? (size_t)(close - self.text) : at + 1);
        size_t index = !field.count ? next++
                       : field.count == 1 && *field.text >= '0' && *field.text <= '9'
                           ? (size_t)(*field.text - '0')
                           : SIZE_MAX;
        const bt_var *value = index < arguments->positional.count
                                  ? &arguments->positional.items[index]
                                  : bt_jinja_find(call->c, arguments->keywords.items,
                                                  arguments->keywords.count / 2, field);
        if (!close || !value)
            bt_jinja_fail(call->c, "the format '%.*s' with these values is not supported",
                          JINJA_SHOWN(self));
        bt_var text = bt_jinja_str(call->c, *value);
        bt_jinja_write(call->c, &out, text.text, text.count);
        at += field.count + 1;
    }
    return jinja_string_of(out);
}

static const jinja_builtin methods[] = {
    {"startswith", "prefix", starts_or_ends_with, 0},
    {"endswith", "suffix", starts_or_ends_with, FROM_RIGHT},
    {"strip", "chars", strip, JINJA_LEFT | JINJA_RIGHT},
    {"lstrip", "chars", strip, JINJA_LEFT},
    {"rstrip", "chars", strip, JINJA_RIGHT},
    {"split", "sep maxsplit", split, 0},
    {"rsplit", "sep maxsplit", split, FROM_RIGHT},
    {"splitlines", "keepends", split_lines, 0},
    {"partition", "sep", partition, 0},
    {"rpartition", "sep", partition, FROM_RIGHT},
    {"removeprefix", "prefix", remove_affix, 0},
    {"removesuffix", "suffix", remove_affix, FROM_RIGHT},
    {"replace", "old new count", replace, 0},
    {"find", "sub", find, 0},
    {"rfind", "sub", find, FROM_RIGHT},
    {"index", "sub", find, MUST_FIND},
    {"rindex", "sub", find, FROM_RIGHT | MUST_FIND},
    {"count", "sub", count, 0},
    {"join", "iterable", join, 0},
    {"lower", "", change_case, LOWER},
    {"upper", "", change_case, UPPER},
    {"capitalize", "", change_case, CAPITALIZE},
    {"title", "", change_case, TITLE},
    {"isdecimal", "", is_all, IS_DIGIT},
    {"isdigit", "", is_all, IS_DIGIT},
    {"isalpha", "", is_all, IS_ALPHA},
    {"isalnum", "", is_all, IS_ALNUM},
    {"isspace", "", is_all, IS_SPACE},
    {"format", NULL, format, 0},
    {0},
};

bt_var bt_jinja_call_string_method(jinja_context *c, bt_var string, bt_var name,
                                   const jinja_arguments *arguments)
{
    bt_var result;
    bt_jinja_spend(c, string.count / 16);
    if (string.flags & JINJA_IS_MARKUP && !bt_var_is(name, "strip"))
        bt_jinja_fail(c, "%.*s of a string that is marked safe is not supported",
                      JINJA_SHOWN(name));
    if (!bt_jinja_dispatch(methods, (jinja_call){c, name, string, .arguments = arguments}, &result))
        bt_jinja_fail(c, "the string method %.*s is not supported", JINJA_SHOWN(name));
    return result;
}
