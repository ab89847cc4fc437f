#include "coordinator/slurm/survey.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"

enum { INTERVAL_SECONDS_MIN = 1, INTERVAL_SECONDS_MAX = 30, PATIENCE_SECONDS = 120 };
enum { CALM_PER_INTERVAL = 8, FIELD_COUNT = 5 };

/* Names and comments are left out: they may hold anything, line breaks too. */
#define FIELDS "--Format=JobArrayID:|,State:|,exit_code:|,NodeList:|,Reason:"

void bt_survey_hasten(bt_survey *survey)
{
    survey->changed_at = bt_clock_seconds();
}

/* The caller frees the option. squeue fails for one unknown id, but not for a list of them. */
static char *list_jobs(bt_queue *queue)
{
    char *option = NULL;
    size_t size;
    FILE *out = NULL;
    BT_EACH(job, *queue) {
        job->sighting.asked = bt_slurm_id_of(job->record->slurm_id);
        if (!*job->sighting.asked.text)
            continue;
        if (!out && (out = open_memstream(&option, &size)))
            fprintf(out, "--jobs=%s", job->sighting.asked.text);
        if (out)
            fprintf(out, ",%s", job->sighting.asked.text);
    }
    if (out)
        fclose(out);
    return option;
}

static void start(bt_survey *survey, bt_queue *queue)
{
    char *jobs = list_jobs(queue);
    if (!jobs)
        return;
    bt_strings command = {0};
    bt_strings_append(&command,
                      BT_WORDS("squeue", "--noheader", "--states=all", "--array", FIELDS, jobs));
    survey->started_at = bt_clock_seconds();
    survey->output = bt_capture_open();
    bt_error err = {0};
    if (bt_process_start(&(bt_process){&command, .output = survey->output}, &survey->pid, &err) !=
        BT_OK) {
        bt_log(BT_LOG_WARNING, "%s; start the coordinator where Slurm's programs work",
               err.message);
        close(survey->output);
        *survey = (bt_survey){.started_at = survey->started_at};
    }
    bt_strings_clear(&command);
    free(jobs);
}

void bt_survey_advance(bt_survey *survey, bt_queue *queue)
{
    double now = bt_clock_seconds(), age = now - survey->started_at;
    double interval = BT_MIN((now - survey->changed_at) / CALM_PER_INTERVAL, INTERVAL_SECONDS_MAX);
    if (survey->pid && age > PATIENCE_SECONDS)
        kill(survey->pid, SIGKILL);
    else if (!survey->pid && age >= BT_MAX(interval, INTERVAL_SECONDS_MIN))
        start(survey, queue);
}

static void read_row(char *row, bt_queue *queue)
{
    const char *fields[FIELD_COUNT];
    row[strcspn(row, "\n")] = '\0';
    for (int i = 0; i < FIELD_COUNT; i++)
        if (!(fields[i] = strsep(&row, "|")))
            return;
    BT_EACH(job, *queue) {
        bt_sighting *sighting = &job->sighting;
        if (!*sighting->asked.text || strcmp(sighting->asked.text, fields[0]) != 0)
            continue;
        int wait_status = (int)strtol(fields[2], NULL, 10);
        sighting->exit_status = WIFEXITED(wait_status) ? WEXITSTATUS(wait_status) : BT_EXIT_FAILED;
        snprintf(sighting->state, sizeof sighting->state, "%s", fields[1]);
        snprintf(sighting->reason, sizeof sighting->reason, "%s", fields[4]);
        bt_job_set_text(&job->record->nodes, bt_printable(fields[3]).text);
    }
}

static void read_rows(FILE *rows, bt_queue *queue)
{
    BT_EACH(job, *queue) {
        bt_slurm_id asked = job->sighting.asked;
        job->sighting = (bt_sighting){asked, asked, .is_new = true};
        job->look_at = 0;
    }
    rewind(rows);
    char *row = NULL;
    for (size_t capacity = 0; getline(&row, &capacity, rows) > 0;)
        read_row(row, queue);
    free(row);
}

/* A failed squeue says nothing about any job: the controller may just be down. */
void bt_survey_child_ended(bt_survey *survey, bt_queue *queue, pid_t pid, int wait_status)
{
    if (pid != survey->pid)
        return;
    survey->pid = 0;
    FILE *rows = fdopen(survey->output, "r");
    if (rows && wait_status == 0)
        read_rows(rows, queue);
    if (rows)
        fclose(rows);
}
