#include "coordinator/progress.h"

#include <dirent.h>
#include <fcntl.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/array.h"

enum { TAIL_BYTES = 128 << 10 };

static const double STEP_TIME_SMOOTHING = 0.1;

static void apply_step(Bt__Job *job, const Bt__Step *step)
{
    /* The first step of an attempt includes its warm-up, so a faster one replaces the average. */
    bool settled = isfinite(job->step_ms) && step->step_ms > job->step_ms / 2;
    job->step_ms = settled ? job->step_ms + STEP_TIME_SMOOTHING * (step->step_ms - job->step_ms)
                           : step->step_ms;
    job->step = step->step;
    job->loss = step->loss;
    job->tokens_per_s = step->tokens_per_s;
    if (step->validated)
        job->validation_loss = step->validation_loss;
}

void bt_progress_apply(Bt__Job *job, const Bt__Report *report)
{
    if (report->kind_case == BT__REPORT__KIND_STEP && report->step)
        apply_step(job, report->step);
    else if (report->kind_case == BT__REPORT__KIND_CHECKPOINT)
        job->checkpoint_step = report->checkpoint;
}

static void apply_metrics(Bt__Job *job, const char *line)
{
    json_t *metrics = json_loads(line, JSON_DECODE_INT_AS_REAL, NULL);
    Bt__Step step = BT__STEP__INIT;
    double number;
    if (json_unpack(metrics, "{sF sF sF sF s?F}", "step", &number, "loss", &step.loss, "step_ms",
                    &step.step_ms, "tokens_per_s", &step.tokens_per_s, "validation_loss",
                    &step.validation_loss) == 0 &&
        number >= 0 && number <= INT32_MAX) {
        step.step = (int64_t)number;
        step.validated = json_object_get(metrics, "validation_loss") != NULL;
        apply_step(job, &step);
    }
    json_decref(metrics);
}

/* Takes the lines at the end of a file, of which the first may lack its start. The file is read,
 * not mapped, since a new attempt may cut it short. */
static void apply_last_metrics(Bt__Job *job, const char *path)
{
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0)
        return;
    char *tail = calloc(TAIL_BYTES + 1, 1);
    off_t size = lseek(descriptor, 0, SEEK_END);
    if (tail && pread(descriptor, tail, TAIL_BYTES, BT_MAX(size - TAIL_BYTES, 0)) > 0)
        for (char *rest, *line = strtok_r(tail, "\n", &rest); line;
             line = strtok_r(NULL, "\n", &rest))
            apply_metrics(job, line);
    free(tail);
    close(descriptor);
}

int64_t bt_newest_checkpoint(const char *output)
{
    static const char prefix[] = "step-";
    int64_t newest = 0;
    DIR *folder = opendir(bt_path_format("%s/checkpoints", output).text);
    if (!folder)
        return 0;
    for (const struct dirent *entry; (entry = readdir(folder));) {
        if (strncmp(entry->d_name, prefix, strlen(prefix)) != 0)
            continue;
        char *end;
        int64_t step = strtoll(entry->d_name + strlen(prefix), &end, 10);
        if (!*end && step > newest)
            newest = step;
    }
    closedir(folder);
    return newest;
}

void bt_progress_read_run(Bt__Job *job)
{
    apply_last_metrics(job, bt_path_format("%s/metrics.jsonl", job->output).text);
    job->checkpoint_step = bt_newest_checkpoint(job->output);
}
