#include "coordinator/launchers/slurm/poll.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "coordinator/launchers/slurm/programs.h"

enum { INTERVAL_SECONDS_MIN = 1, INTERVAL_SECONDS_MAX = 30, PATIENCE_SECONDS = 120 };
enum { CALM_PER_INTERVAL = 8, FIELD_COUNT = 5 };

/* Names and comments are left out: they may hold anything, line breaks too. */
#define FIELDS "--Format=JobArrayID:|,State:|,exit_code:|,NodeList:|,Reason:"

void bt_survey_hasten(bt_schema_infer *survey)
{
    survey->changed_at = bt_clock_seconds();
}

static const bt_active_job *find_due(const bt_queue *queue)
{
    BT_EACH(job, *queue)
        if (job->sighting.is_due && *job->record->slurm_id)
            return job;
    return NULL;
}

static bool are_asked_together(const Bt__Job *a, const Bt__Job *b)
{
    return a->owner_uid == b->owner_uid &&
           strcmp(bt_slurm_id_cluster(a->slurm_id), bt_slurm_id_cluster(b->slurm_id)) == 0;
}

/* The caller frees the option. squeue fails for one unknown id, but not for a list of them. */
static char *list_jobs(const Bt__Job *first, bt_queue *queue)
{
    char *option = NULL;
    size_t size;
    FILE *out = open_memstream(&option, &size);
    if (out)
        fprintf(out, "--jobs=%s", bt_slurm_id_number(bt_slurm_id_of(first->slurm_id)).text);
    BT_EACH(job, *queue) {
        bt_sighting *sighting = &job->sighting;
        bool is_asked = *job->record->slurm_id && are_asked_together(first, job->record);
        sighting->asked = bt_slurm_id_of(is_asked ? job->record->slurm_id : "");
        sighting->is_due &= !is_asked;
        if (is_asked && out)
            fprintf(out, ",%s", bt_slurm_id_number(sighting->asked).text);
    }
    if (out)
        fclose(out);
    return option;
}

/* For a list of ids, squeue fetches the whole queue from the controller, unless it is given one
 * user. So there is one squeue for each account on each cluster. */
static void start(bt_schema_infer *survey, const Bt__Job *first, bt_queue *queue)
{
    char *jobs = list_jobs(first, queue);
    if (!jobs)
        return;
    bt_path user = bt_path_format("--user=%u", (unsigned)first->owner_uid);
    survey->started_at = bt_clock_seconds();
    survey->output = bt_capture_open();
    bt_error err = {0};
    if (bt_slurm_start(
            bt_slurm_id_of(first->slurm_id),
            BT_WORDS("squeue", "--noheader", "--states=all", "--array", FIELDS, user.text, jobs),
            survey->output, &survey->pid, &err) != BT_OK) {
        bt_log(BT_LOG_WARNING, "%s; start the coordinator where Slurm's programs work",
               err.message);
        close(survey->output);
        *survey = (bt_schema_infer){.started_at = survey->started_at};
    }
    free(jobs);
}

void bt_survey_advance(bt_schema_infer *survey, bt_queue *queue)
{
    double now = bt_clock_seconds(), age = now - survey->started_at;
    double interval = BT_MIN((now - survey->changed_at) / CALM_PER_INTERVAL, INTERVAL_SECONDS_MAX);
    if (survey->pid && age > PATIENCE_SECONDS)
        kill(survey->pid, SIGKILL);
    if (survey->pid)
        return;
    if (!find_due(queue) && age >= BT_MAX(interval, INTERVAL_SECONDS_MIN))
        BT_EACH(job, *queue)
            job->sighting.is_due = true;
    const bt_active_job *first = find_due(queue);
    if (first)
        start(survey, first->record, queue);
}

/* Slurm 23.02 and later print STATUS:SIGNAL, and earlier releases what wait() gives. */
static int parse_exit_code(const char *text)
{
    char *end;
    int number = (int)strtol(text, &end, 10);
    if (*end == ':')
        return strtol(end + 1, NULL, 10) == 0 ? number : BT_EXIT_FAILED;
    return WIFEXITED(number) ? WEXITSTATUS(number) : BT_EXIT_FAILED;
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
        if (!*sighting->asked.text || !bt_slurm_is_same_job(sighting->asked.text, fields[0]))
            continue;
        sighting->exit_status = parse_exit_code(fields[2]);
        snprintf(sighting->state, sizeof sighting->state, "%s", fields[1]);
        snprintf(sighting->reason, sizeof sighting->reason, "%s", fields[4]);
        bt_job_set_text(&job->record->nodes, bt_printable(fields[3]).text);
    }
}

static void read_rows(FILE *rows, bt_queue *queue)
{
    BT_EACH(job, *queue) {
        bt_slurm_id asked = job->sighting.asked;
        if (!*asked.text)
            continue;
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
void bt_survey_child_ended(bt_schema_infer *survey, bt_queue *queue, pid_t pid, int wait_status)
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
