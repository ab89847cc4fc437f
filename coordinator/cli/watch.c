#include "coordinator/cli/watch.h"

#include <inttypes.h>
#include <langinfo.h>
#include <locale.h>
#include <math.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/array.h"
#include "base/clock.h"
#include "coordinator/job/metrics_file.h"

enum { CELLS_MIN = 10, CELLS_MAX = 48, COLUMNS_BESIDE_CELLS = 32, LEVELS = 8, SAMPLE_SECONDS = 1 };

typedef struct {
    const char *levels[LEVELS], *done, *to_do;
} glyphs;

static const glyphs *terminal_glyphs(void)
{
    static const glyphs plain = {{"_", ".", ",", "-", "=", "*", "^", "\""}, "#", "."};
    static const glyphs blocks = {{"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"}, "█", "░"};
    locale_t locale = newlocale(LC_CTYPE_MASK, "", NULL);
    bool has_blocks = locale && strcmp(nl_langinfo_l(CODESET, locale), "UTF-8") == 0;
    if (locale)
        freelocale(locale);
    return has_blocks ? &blocks : &plain;
}

static int count_cells(void)
{
    struct winsize window = {0};
    if (ioctl(STDERR_FILENO, TIOCGWINSZ, &window) != 0 || !window.ws_col)
        return CELLS_MAX / 2;
    return BT_MIN(BT_MAX(window.ws_col - COLUMNS_BESIDE_CELLS, CELLS_MIN), CELLS_MAX);
}

/* Sparkline heights use a square-root scale, or the early drop in loss would flatten the rest. */
static int level_of(const double *losses, int count, double loss)
{
    double least = loss, most = loss;
    for (int i = 0; i < count; i++) {
        least = fmin(least, losses[i]);
        most = fmax(most, losses[i]);
    }
    double share = most > least ? (loss - least) / (most - least) : 0;
    return (int)lround((LEVELS - 1) * sqrt(share));
}

const char *bt_watch_sparkline(bt_watch *watch, const Bt__Job *job)
{
    if (bt_job_is_active(job) && bt_clock_seconds() < watch->sampled_at + SAMPLE_SECONDS)
        return watch->sparkline.text;
    watch->sampled_at = bt_clock_seconds();
    double losses[CELLS_MAX];
    int count = bt_metrics_sample_loss(job->output, losses, count_cells());
    const glyphs *set = terminal_glyphs();
    char *end = watch->sparkline.text;
    *end = '\0';
    for (int i = 0; i < count; i++)
        end = stpcpy(end, set->levels[level_of(losses, count, losses[i])]);
    return watch->sparkline.text;
}

static void draw_line(bt_watch *watch, const char *text)
{
    fprintf(stderr, "%s\x1b[K\n", bt_printable(text).text);
    watch->lines_drawn++;
}

static bt_path bar_line(const Bt__Job *job)
{
    double share = (double)job->step / (double)BT_MAX(job->steps, 1);
    const glyphs *set = terminal_glyphs();
    bt_path bar = {""};
    char *end = bar.text;
    for (int cells = count_cells(), i = 0; i < cells; i++)
        end = stpcpy(end, i + 1 <= share * cells ? set->done : set->to_do);
    return bt_path_format("%s  %.0f%%", bar.text, floor(100 * share));
}

void bt_watch_draw(bt_watch *watch, const Bt__Job *job, const char *progress)
{
    /* Line wrapping is turned off, since a wrapped line could not be redrawn in place. */
    fputs("\x1b[?7l", stderr);
    if (watch->lines_drawn)
        fprintf(stderr, "\x1b[%dF", watch->lines_drawn);
    watch->lines_drawn = 0;
    draw_line(watch, bt_path_format("job %" PRId64 "  %s  %s  attempt %" PRId64, job->id, job->name,
                                    bt_state_name(job->state), job->attempts)
                         .text);
    draw_line(watch, bar_line(job).text);
    if (*bt_watch_sparkline(watch, job))
        draw_line(watch, bt_path_format(isnan(job->validation_loss) ? "%s  loss"
                                                                    : "%s  loss; validation %.4f",
                                        watch->sparkline.text, job->validation_loss)
                             .text);
    if (bt_job_is_active(job))
        draw_line(watch, progress);
    if (*job->incident)
        draw_line(watch, job->incident);
    fputs("\x1b[J\x1b[?7h", stderr);
}
