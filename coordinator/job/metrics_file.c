#include "coordinator/job/metrics_file.h"

#include <fcntl.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/array.h"
#include "base/files.h"

enum { FIRST_READ_BYTES = 4 << 10, BUFFER_BYTES = 256 << 10, LINES_PER_SAMPLE = 16 };
enum { TAIL_BYTES = 128 << 10, TAIL_LINES = 32 };
enum { LINE_BYTES_MAX = 16 << 20 }; /* which holds the most named metrics, with the longest names */

#define NAME(text) text, sizeof(text) - 1

static const struct {
    const char *text;
    size_t length;
} names[BT_METRIC_COUNT] = {
    [BT_METRIC_STEP] = {NAME("step")},
    [BT_METRIC_TOKENS] = {NAME("tokens")},
    [BT_METRIC_LOSS] = {NAME("loss")},
    [BT_METRIC_VALIDATION_LOSS] = {NAME("validation_loss")},
    [BT_METRIC_GRAD_NORM] = {NAME("grad_norm")},
    [BT_METRIC_LR] = {NAME("lr")},
    [BT_METRIC_STEP_MS] = {NAME("step_ms")},
    [BT_METRIC_TOKENS_PER_S] = {NAME("tokens_per_s")},
    [BT_METRIC_MEMORY_BYTES] = {NAME("memory_bytes")},
};

struct bt_metrics_file {
    int descriptor;
    struct stat info;
    off_t offset;      /* of the buffer's first byte */
    size_t start, end; /* of what is still unread in it */
    size_t read_bytes, capacity;
    char *buffer;
    const char *const *selected;
    size_t selected_count;
};

const char *bt_metric_name(bt_metric metric)
{
    return names[metric].text;
}

bt_metrics_file *bt_metrics_open(const char *run)
{
    bt_path path = bt_path_format("%s/metrics.jsonl", run);
    bt_path_refresh(path.text);
    int descriptor = open(path.text, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    bt_metrics_file *file = descriptor >= 0 ? calloc(1, sizeof *file) : NULL;
    if (file && fstat(descriptor, &file->info) == 0 && (file->buffer = malloc(BUFFER_BYTES))) {
        file->capacity = BUFFER_BYTES;
        file->descriptor = descriptor;
        bt_metrics_seek(file, 0);
        return file;
    }
    if (descriptor >= 0)
        close(descriptor);
    free(file);
    return NULL;
}

void bt_metrics_close(bt_metrics_file *file)
{
    if (!file)
        return;
    close(file->descriptor);
    free(file->buffer);
    free(file);
}

off_t bt_metrics_size(const bt_metrics_file *file)
{
    return file ? file->info.st_size : 0;
}

double bt_metrics_changed_at(const bt_metrics_file *file)
{
    return file ? (double)file->info.st_mtime : NAN;
}

void bt_metrics_seek(bt_metrics_file *file, off_t offset)
{
    if (!file)
        return;
    file->offset = BT_MAX(offset, 0);
    file->start = file->end = 0;
    file->read_bytes = FIRST_READ_BYTES;
}

void bt_metrics_select(bt_metrics_file *file, const char *const *selected, size_t count)
{
    if (!file)
        return;
    file->selected = selected;
    file->selected_count = count;
}

void bt_metrics_seek_tail(bt_metrics_file *file)
{
    bt_metric_line first;
    bt_metrics_seek(file, 0);
    off_t line_bytes = bt_metrics_next(file, &first) ? (off_t)strlen(first.text) : 0;
    bt_metrics_seek(file,
                    bt_metrics_size(file) - BT_MIN(BT_MAX(TAIL_LINES * line_bytes, TAIL_BYTES),
                                                   2 * (off_t)LINE_BYTES_MAX));
}

static const char *read_digits(const char *at, uint64_t *number)
{
    for (unsigned digit; (digit = (unsigned char)*at - (unsigned)'0') < 10; at++)
        *number = 10 * *number + digit;
    return at;
}

/* A fast path for decimal numbers: with jansson, or even strtod, a million lines would take
 * seconds. A quotient of two exact doubles rounds as strtod would, and strtod parses all other
 * numbers. */
static const char *read_number(const char *text, double *value)
{
    static const double powers[] = {1e0,  1e1,  1e2,  1e3,  1e4,  1e5,  1e6,  1e7,
                                    1e8,  1e9,  1e10, 1e11, 1e12, 1e13, 1e14, 1e15,
                                    1e16, 1e17, 1e18, 1e19, 1e20, 1e21, 1e22};
    enum { EXACT_DIGITS = 15, EXPONENT_DIGITS = 2 };
    uint64_t digits = 0, shift = 0;
    const char *point = read_digits(text, &digits);
    const char *at = *point == '.' ? read_digits(point + 1, &digits) : point;
    uint64_t decimals = at > point ? (uint64_t)(at - point - 1) : 0;
    bool is_exact = point > text && at - text <= EXACT_DIGITS;
    if (at[0] == 'e' && at[1] == '-') {
        const char *exponent = at + 2;
        at = read_digits(exponent, &shift);
        is_exact &= at - exponent <= EXPONENT_DIGITS;
    }
    if (is_exact && decimals + shift < BT_COUNT(powers) && (*at == ',' || *at == '}')) {
        *value = (double)digits / powers[decimals + shift];
        return at;
    }
    char *end;
    double number = strtod(text, &end);
    *value = end > text && isfinite(number) ? number : NAN;
    return end;
}

/* The closing quote of the string that starts at `key`, or NULL. */
static const char *find_key_end(const char *key, bool *has_escapes)
{
    const char *at = key;
    for (*has_escapes = false; *at && *at != '"'; at++)
        if (*at == '\\' && at[1]) {
            *has_escapes = true;
            at++;
        }
    return *at ? at : NULL;
}

static bt_metric find_fixed(const char *key, size_t length)
{
    bt_metric metric = 0;
    while (metric < BT_METRIC_COUNT &&
           (names[metric].length != length || memcmp(names[metric].text, key, length) != 0))
        metric++;
    return metric;
}

/* `key` is within its quotes, as the file has it. */
static void read_selected(const bt_metrics_file *file, const char *key, size_t length,
                          bool has_escapes, const char *value, bt_metric_line *line)
{
    json_t *decoded = has_escapes ? json_loadb(key - 1, length + 2, JSON_DECODE_ANY, NULL) : NULL;
    if (decoded) {
        key = json_string_value(decoded);
        length = json_string_length(decoded);
    }
    for (size_t i = 0; i < file->selected_count; i++)
        if (*file->selected[i] == *key && strncmp(file->selected[i], key, length) == 0 &&
            !file->selected[i][length])
            read_number(value, &line->selected[i]);
    json_decref(decoded);
}

static bool parse(const bt_metrics_file *file, const char *at, bt_metric_line *line)
{
    for (bt_metric metric = 0; metric < BT_METRIC_COUNT; metric++)
        line->values[metric] = NAN;
    for (size_t i = 0; i < file->selected_count; i++)
        line->selected[i] = NAN;
    line->names_hash = 0;
    line->text = at;
    bool has_escapes;
    for (const char *key; (key = strchr(at, '"')) && (at = find_key_end(++key, &has_escapes));) {
        size_t length = (size_t)(at++ - key);
        while (*at == ':' || *at == ' ')
            at++;
        if (file->selected_count)
            read_selected(file, key, length, has_escapes, at, line);
        bt_metric metric = find_fixed(key, length);
        if (metric < BT_METRIC_COUNT)
            at = read_number(at, &line->values[metric]);
        else
            line->names_hash = XXH3_64bits_withSeed(key, length, line->names_hash);
    }
    double step = line->values[BT_METRIC_STEP];
    line->step = step >= 1 && step <= 0x1p53 ? (int64_t)step : 0;
    return line->step > 0;
}

json_t *bt_metric_line_named(const bt_metric_line *line)
{
    json_t *named = line->names_hash ? json_loads(line->text, 0, NULL) : NULL;
    for (bt_metric metric = 0; metric < BT_METRIC_COUNT; metric++)
        json_object_del(named, names[metric].text);
    return named;
}

/* The read size doubles, so that sampling a few lines reads little and a scan makes few calls. */
static bool refill(bt_metrics_file *file)
{
    if (file->end - file->start == file->capacity &&
        (file->capacity >= LINE_BYTES_MAX ||
         !bt_array_reserve(&file->buffer, &file->capacity, 2 * file->capacity, 1)))
        file->start = file->end; /* no run wrote that line */
    memmove(file->buffer, file->buffer + file->start, file->end - file->start);
    file->offset += (off_t)file->start;
    file->end -= file->start;
    file->start = 0;
    ssize_t size = pread(file->descriptor, file->buffer + file->end,
                         BT_MIN(file->read_bytes, file->capacity - file->end),
                         file->offset + (off_t)file->end);
    file->read_bytes = BT_MIN(2 * file->read_bytes, BUFFER_BYTES);
    file->end += (size_t)BT_MAX(size, 0);
    return size > 0;
}

bool bt_metrics_next(bt_metrics_file *file, bt_metric_line *line)
{
    while (file) {
        char *text = file->buffer + file->start, *end = memchr(text, '\n', file->end - file->start);
        if (!end && !refill(file))
            break;
        if (!end)
            continue;
        *end = '\0';
        line->offset = file->offset + (off_t)file->start;
        file->start = (size_t)(end + 1 - file->buffer);
        if (*text == '{' && parse(file, text, line))
            return true;
    }
    return false;
}

int bt_metrics_sample_loss(const char *run, double *losses, int most)
{
    bt_metrics_file *file = bt_metrics_open(run);
    off_t size = bt_metrics_size(file);
    int count = 0;
    for (int place = 0; place < most; place++) {
        bt_metrics_seek(file, size * place / most);
        double sum = 0;
        int lines = 0;
        for (bt_metric_line line; lines < LINES_PER_SAMPLE && bt_metrics_next(file, &line) &&
                                  line.offset < size * (place + 1) / most;
             lines++)
            sum += line.values[BT_METRIC_LOSS];
        if (lines && isfinite(sum))
            losses[count++] = sum / lines;
    }
    bt_metrics_close(file);
    return count;
}
