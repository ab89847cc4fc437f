#include "base/log.h"

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

#include "base/printable.h"

enum { LINE_MAX_BYTES = 2048, BAR_CELLS = 20 };

static bt_log_level threshold;
static FILE *copy;
static bool bar_showing;

static void format_line(char *line, const char *format, va_list arguments)
{
    vsnprintf(line, LINE_MAX_BYTES, format, arguments);
    bt_mask_control_characters(line);
}

static void append_to_copy(const char *label, const char *line)
{
    if (!copy)
        return;
    char stamp[32];
    time_t now = time(NULL);
    struct tm parts;
    strftime(stamp, sizeof stamp, "%F %T", localtime_r(&now, &parts));
    fprintf(copy, "%s %s%s\n", stamp, label, line);
    fflush(copy);
}

void bt_log(bt_log_level level, const char *format, ...)
{
    static const char *const labels[] = {"", "warning: ", "error: "};
    if (level < threshold)
        return;
    char line[LINE_MAX_BYTES];
    va_list arguments;
    va_start(arguments, format);
    format_line(line, format, arguments);
    va_end(arguments);
    fprintf(stderr, "%s%s%s\n", bar_showing ? "\r\x1b[K" : "", labels[level], line);
    bar_showing = false;
    append_to_copy(labels[level], line);
}

void bt_log_set_threshold(bt_log_level level)
{
    threshold = level;
}

bt_status bt_log_copy_to(const char *path, bt_error *err)
{
    FILE *file = fopen(path, "ae");
    if (!file)
        return BT_FAIL(err, BT_FAILED, "cannot write the log %s: %m", path);
    if (copy)
        fclose(copy);
    copy = file;
    return BT_OK;
}

static void draw_bar(double fraction, const char *line)
{
    char bar[BAR_CELLS + 1] = {0};
    for (int i = 0; i < BAR_CELLS; i++)
        bar[i] = i + 1 <= fraction * BAR_CELLS ? '#' : '.';
    /* A line that wraps could not be redrawn in place. */
    struct winsize window = {0};
    ioctl(STDERR_FILENO, TIOCGWINSZ, &window);
    int room = (window.ws_col > 2 * BAR_CELLS ? window.ws_col : 80) - BAR_CELLS - 4;
    bar_showing = fraction < 1;
    fprintf(stderr, "\r[%s] %.*s\x1b[K%s", bar, room, line, bar_showing ? "" : "\n");
}

void bt_log_progress(double fraction, const char *format, ...)
{
    if (threshold > BT_LOG_INFO)
        return;
    char line[LINE_MAX_BYTES];
    va_list arguments;
    va_start(arguments, format);
    format_line(line, format, arguments);
    va_end(arguments);
    if (isatty(STDERR_FILENO))
        draw_bar(fraction, line);
    else
        fprintf(stderr, "%s\n", line);
    append_to_copy("", line);
}

int bt_error_report(const bt_error *err)
{
    bt_log(BT_LOG_ERROR, "%s", err->message);
    if (getenv("BT_TRACE"))
        for (int i = 0; i < err->frame_count; i++)
            bt_log(BT_LOG_INFO, "    at %s:%d", err->frames[i].file, err->frames[i].line);
    return bt_exit_status(err->status);
}
