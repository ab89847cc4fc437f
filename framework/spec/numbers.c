/* Keys that hold numbers. */
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/files.h"
#include "spec/spec.h"
#include "spec/types.h"

enum { YEAR_SECONDS = 365 * 86400 };

bool bt_spec_parse_number(const char *word, double *number)
{
    char digits[64], *end;
    size_t length = 0;
    for (; *word; word++) {
        if (!strchr("0123456789+-.eE_", *word) || length + 1 == sizeof digits)
            return false;
        if (*word != '_')
            digits[length++] = *word;
    }
    digits[length] = '\0';
    *number = strtod(digits, &end);
    return length > 0 && !*end && isfinite(*number);
}

bool bt_spec_parse_percentage(const char *word, double *percent)
{
    size_t length = strcspn(word, "% ");
    return strcmp(word + length + strspn(word + length, " "), "%") == 0 &&
           bt_spec_parse_number(bt_path_format("%.*s", (int)length, word).text, percent) &&
           *percent >= 0 && *percent <= 100;
}

/* With the fewest digits that read back to the same number, and in a form that YAML 1.1 readers
 * also take for one: they need a point before an exponent. */
void bt_spec_write_number(double number, FILE *out)
{
    char text[32];
    for (int digits = 15; digits <= 17; digits++) {
        snprintf(text, sizeof text, "%.*g", digits, number);
        if (strtod(text, NULL) == number)
            break;
    }
    int mantissa = (int)strcspn(text, "e");
    bool lacks_point = text[mantissa] && !strchr(text, '.');
    fprintf(out, "%.*s%s%s", mantissa, text, lacks_point ? ".0" : "", text + mantissa);
}

static bool parse_in_range(const bt_spec_key *key, const char *word, double *number)
{
    return bt_spec_parse_number(word, number) && *number >= key->least &&
           (key->excludes_most ? *number < key->most : *number <= key->most);
}

static void describe_range(const bt_spec_key *key, FILE *out)
{
    if (key->least <= -0x1p53)
        return;
    if (isinf(key->most))
        fprintf(out, " of %.16g or more", key->least);
    else
        fprintf(out, " from %.16g to %s%.16g", key->least, key->excludes_most ? "below " : "",
                key->most);
}

static bt_status read_integer(const bt_spec_reading *reading, void *field, bt_error *err)
{
    const bt_spec_key *key = reading->key;
    const char *word = reading->setting->words.items[0];
    double number = 0;
    bool named_zero = key->zero_word && strcasecmp(word, key->zero_word) == 0;
    if (!named_zero && (!parse_in_range(key, word, &number) || number != floor(number)))
        return bt_spec_refuse(key, word, err);
    *(int64_t *)field = (int64_t)number;
    return BT_OK;
}

static void write_integer(const bt_spec_key *key, const void *field, FILE *out)
{
    long long number = *(const int64_t *)field;
    if (number == 0 && key->zero_word)
        fputs(key->zero_word, out);
    else
        fprintf(out, "%lld", number);
}

static void describe_integer(const bt_spec_key *key, FILE *out)
{
    if (key->least == key->most) {
        fprintf(out, "%g", key->least);
        return;
    }
    if (key->zero_word)
        fprintf(out, "%s, or ", key->zero_word);
    fputs("a whole number", out);
    describe_range(key, out);
}

const bt_spec_type bt_spec_integer = {
    .read = read_integer, .write = write_integer, .describe = describe_integer};

static void write_count(const bt_spec_key *key, const void *field, FILE *out)
{
    if (*(const int64_t *)field)
        write_integer(key, field, out);
    else
        fputs("null", out);
}

const bt_spec_type bt_spec_count = {
    .read = read_integer, .write = write_count, .describe = describe_integer};

static void write_steps(const bt_spec_key *key, const void *field, FILE *out)
{
    const bt_spec_train *train =
        (const bt_spec_train *)((const char *)field - offsetof(bt_spec_train, steps));
    write_count(key, train->tokens || train->epochs ? &(int64_t){0} : field, out);
}

const bt_spec_type bt_spec_steps = {
    .read = read_integer, .write = write_steps, .describe = describe_integer};

static bt_status read_span(const bt_spec_reading *reading, void *field, bt_error *err)
{
    bt_spec_span *span = field;
    return bt_spec_parse_percentage(reading->setting->words.items[0], &span->percent)
               ? BT_OK
               : read_integer(reading, &span->steps, err);
}

static void write_span(const bt_spec_key *key, const void *field, FILE *out)
{
    const bt_spec_span *span = field;
    if (!span->percent) {
        write_integer(key, &span->steps, out);
        return;
    }
    bt_spec_write_number(span->percent, out);
    fputc('%', out);
}

static void describe_span(const bt_spec_key *key, FILE *out)
{
    describe_integer(key, out);
    fputs(", or a percentage of the run's steps such as 5%", out);
}

const bt_spec_type bt_spec_step_span = {
    .read = read_span, .write = write_span, .describe = describe_span};

static bt_status read_reals(const bt_spec_reading *reading, void *field, bt_error *err)
{
    double *number = field;
    BT_EACH(word, reading->setting->words)
        if (!parse_in_range(reading->key, *word, number++))
            return bt_spec_refuse(reading->key, *word, err);
    return BT_OK;
}

static void write_real(const bt_spec_key *key, const void *field, FILE *out)
{
    (void)key;
    bt_spec_write_number(*(const double *)field, out);
}

static void describe_real(const bt_spec_key *key, FILE *out)
{
    fputs("a number", out);
    describe_range(key, out);
}

const bt_spec_type bt_spec_real = {
    .read = read_reals, .write = write_real, .describe = describe_real};

static void write_amount(const bt_spec_key *key, const void *field, FILE *out)
{
    if (*(const double *)field)
        write_real(key, field, out);
    else
        fputs("null", out);
}

const bt_spec_type bt_spec_amount = {
    .read = read_reals, .write = write_amount, .describe = describe_real};

static bt_status read_pair(const bt_spec_reading *reading, void *field, bt_error *err)
{
    const bt_setting *setting = reading->setting;
    if (setting->words.count != 2)
        return bt_spec_refuse(reading->key, setting->is_list ? NULL : setting->words.items[0], err);
    return read_reals(reading, field, err);
}

static void write_pair(const bt_spec_key *key, const void *field, FILE *out)
{
    const double *pair = field;
    fputs("[", out);
    write_real(key, &pair[0], out);
    fputs(", ", out);
    write_real(key, &pair[1], out);
    fputs("]", out);
}

static void describe_pair(const bt_spec_key *key, FILE *out)
{
    fputs("a list [A, B] of two numbers", out);
    describe_range(key, out);
}

const bt_spec_type bt_spec_pair = {
    .takes_list = true, .read = read_pair, .write = write_pair, .describe = describe_pair};

/* Takes "90s", "1h30m", "2d", "12:00:00" and "2-12:00:00". Anything else gives 0. */
static double parse_seconds(const char *word)
{
    static const char units[] = "smhd-";
    static const double unit_seconds[] = {1, 60, 3600, 86400, 86400};
    double seconds = 0, on_clock = 0;
    int colons = 0;
    for (char *end; *word >= '0' && *word <= '9'; word = end + 1 + strspn(end + 1, " ")) {
        double amount = strtod(word, &end);
        if (!*end)
            return colons == 2 ? seconds + on_clock + amount : 0;
        const char *unit = strchr(units, *end);
        if (*end == ':' && colons++ < 2)
            on_clock = (on_clock + amount) * 60;
        else if (unit && colons == 0)
            seconds += amount * unit_seconds[unit - units];
        else
            return 0;
    }
    return *word || colons ? 0 : seconds;
}

static bt_status read_duration(const bt_spec_reading *reading, void *field, bt_error *err)
{
    const char *word = reading->setting->words.items[0];
    double seconds = *(double *)field = parse_seconds(word);
    return seconds >= 1 && seconds <= YEAR_SECONDS ? BT_OK
                                                   : bt_spec_refuse(reading->key, word, err);
}

static void write_duration(const bt_spec_key *key, const void *field, FILE *out)
{
    (void)key;
    double seconds = *(const double *)field;
    if (seconds > 0)
        bt_spec_write_number(seconds, out);
    fputs(seconds > 0 ? "s" : "null", out);
}

const bt_spec_type bt_spec_duration = {
    .read = read_duration,
    .write = write_duration,
    .accepts = "a time from 1s to 365d, such as 30m, 1h30m, 12:00:00 or 2-00:00:00",
};

static bt_status read_interval(const bt_spec_reading *reading, void *field, bt_error *err)
{
    bt_spec_checkpoint *checkpoint = field;
    checkpoint->every_seconds = parse_seconds(reading->setting->words.items[0]);
    if (checkpoint->every_seconds > 0 && isfinite(checkpoint->every_seconds))
        return BT_OK;
    return read_integer(reading, &checkpoint->every_steps, err);
}

static void write_interval(const bt_spec_key *key, const void *field, FILE *out)
{
    const bt_spec_checkpoint *checkpoint = field;
    if (checkpoint->every_steps)
        write_integer(key, &checkpoint->every_steps, out);
    else
        write_duration(key, &checkpoint->every_seconds, out);
}

const bt_spec_type bt_spec_interval = {
    .read = read_interval,
    .write = write_interval,
    .accepts = "a number of steps, or a time such as 90s, 30m, 1h30m or 12:00:00",
};
