#include "base/flags.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool is_operand(const bt_flag *flag)
{
    return flag->name[0] != '-';
}

static const bt_flag *next_operand(const bt_flag *flag)
{
    while (flag->name && !is_operand(flag))
        flag++;
    return flag;
}

static void print_help(const bt_usage_text *usage)
{
    printf("usage: %s", usage->command);
    for (const bt_flag *flag = usage->flags; flag->name; flag++)
        if (is_operand(flag))
            printf(" %s", flag->name);
    printf(" [options]\n\n%s\n\n", usage->summary);
    for (const bt_flag *flag = usage->flags; flag->name; flag++) {
        int width = printf("  %s %s", flag->name, flag->value_name ? flag->value_name : "");
        printf("%*s%s\n", BT_MAX(1, 24 - width), "", flag->help);
    }
    printf("\nexample:\n  %s\n", usage->example);
}

static bt_status store(const bt_flag *flag, const char *value, bt_error *err)
{
    char *end;
    errno = 0;
    if (flag->text) {
        *flag->text = value;
    } else if (flag->words) {
        return BT_PUSH(*flag->words, value) ? BT_OK : BT_OUT_OF_MEMORY(err);
    } else if (flag->count) {
        *flag->count = strtoll(value, &end, 10);
        if (end == value || *end || errno || *flag->count < 0)
            return BT_FAIL(err, BT_BAD_INPUT, "%s takes a whole number, 0 or more, not '%s'",
                           flag->name, value);
    } else {
        *flag->number = strtod(value, &end);
        if (end == value || *end || !isfinite(*flag->number) || *flag->number < 0)
            return BT_FAIL(err, BT_BAD_INPUT, "%s takes a number, 0 or more, not '%s'", flag->name,
                           value);
    }
    return BT_OK;
}

/* Leaves *argument at the last word that the flag took. */
static bt_status parse_flag(const bt_usage_text *usage, char ***argument, bt_error *err)
{
    const char *word = **argument;
    size_t length = strcspn(word, "=");
    const bt_flag *flag = usage->flags;
    while (flag->name && !(strlen(flag->name) == length && strncmp(flag->name, word, length) == 0))
        flag++;
    if (!flag->name)
        return BT_FAIL(err, BT_BAD_INPUT, "unknown option %.*s: see `%s --help`", (int)length, word,
                       usage->command);
    if (flag->present && word[length])
        return BT_FAIL(err, BT_BAD_INPUT, "%s takes no value", flag->name);
    if (flag->present) {
        *flag->present = true;
        return BT_OK;
    }
    if (!word[length] && !(*argument)[1])
        return BT_FAIL(err, BT_BAD_INPUT, "%s needs a value: %s %s", flag->name, flag->name,
                       flag->value_name);
    return store(flag, word[length] ? word + length + 1 : *++*argument, err);
}

bt_status bt_flags_parse(const bt_usage_text *usage, char **arguments, bool *helped, bt_error *err)
{
    const bt_flag *operand = next_operand(usage->flags);
    bool only_operands = false;
    *helped = false;
    for (; *arguments; arguments++) {
        const char *word = *arguments;
        if (only_operands || word[0] != '-') {
            if (!operand->name)
                return BT_FAIL(err, BT_BAD_INPUT, "unexpected '%s': see `%s --help`", word,
                               usage->command);
            BT_TRY(err, store(operand, word, err));
            operand = operand->words ? operand : next_operand(operand + 1);
        } else if (strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0) {
            print_help(usage);
            *helped = true;
            return BT_OK;
        } else if (strcmp(word, "--") == 0) {
            only_operands = true;
        } else {
            BT_TRY(err, parse_flag(usage, &arguments, err));
        }
    }
    if (operand->name && operand->name[0] != '[' && !(operand->words && operand->words->count))
        return BT_FAIL(err, BT_BAD_INPUT, "%s is missing, as in: %s", operand->name,
                       usage->example);
    return BT_OK;
}
