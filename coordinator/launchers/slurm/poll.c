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

enum { INTERVAL_SECONDS_MIN = 1, INTERVAL_SECONDS_MAX = 30, TIMEOUT_SECONDS = 120 };
enum { CALM_PER_INTERVAL = 8, FIELD_COUNT = 5 };

/* Job names and comments are not requested: they may hold anything, even line breaks. */
#define FIELDS "--Format=JobArrayID:|,State:|,exit_code:|,NodeList:|,Reason:"

void bt_slurm_poll_hasten(bt_schema_infer *poll)
{
    poll->changed_at = bt_clock_seconds();
}

static const bt_active_job *find_due(const bt_queue *queue)
{
    BT_EACH(job, *queue)
        if (job->squeue.is_due && *job->record->slurm_id)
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
        bt_squeue_row *squeue = &job->squeue;
        bool is_asked = *job->record->slurm_id && are_asked_together(first, job->record);
        squeue->asked = bt_slurm_id_of(is_asked ? job->record->slurm_id : "");
        squeue->is_due &= !is_asked;
        if (is_asked && out)
            fprintf(out, ",%s", bt_slurm_id_number(squeue->asked).text);
    }
    if (out)
        fclose(out);
    return option;
}

/* For a list of ids, squeue fetches the whole queue from the controller, unless it is given one
 * user. So there is one squeue for each account on each cluster. */
static void start(bt_schema_infer *poll, const Bt__Job *first, bt_queue *queue)
{
    char *jobs = list_jobs(first, queue);
    if (!jobs)
        return;
    bt_path user = bt_path_format("--user=%u", (unsigned)first->owner_uid);
    poll->started_at = bt_clock_seconds();
    poll->output = bt_capture_open();
    bt_error err = {0};
    if (bt_slurm_start(
            bt_slurm_id_of(first->slurm_id),
            BT_WORDS("squeue", "--noheader", "--states=all", "--array", FIELDS, user.text, jobs),
            poll->output, &poll->pid, &err) != BT_OK) {
        bt_log(BT_LOG_WARNING, "%s; start the coordinator where Slurm's programs work",
               err.message);
        close(poll->output);
        *poll = (bt_schema_infer){.started_at = poll->started_at};
    }
    free(jobs);
}

void bt_slurm_poll_advance(bt_schema_infer *poll, bt_queue *queue)
{
    double now = bt_clock_seconds(), age = now - poll->started_at;
    double interval = BT_MIN((now - poll->changed_at) / CALM_PER_INTERVAL, INTERVAL_SECONDS_MAX);
    if (poll->pid && age > TIMEOUT_SECONDS)
        kill(poll->pid, SIGKILL);
    if (poll->pid)
        return;
    if (!find_due(queue) && age >= BT_MAX(interval, INTERVAL_SECONDS_MIN))
        BT_EACH(job, *queue)
            job->squeue.is_due = true;
    const bt_active_job *first = find_due(queue);
    if (first)
        start(poll, first->record, queue);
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
        bt_squeue_row *squeue = &job->squeue;
        if (!*squeue->asked.text || !bt_slurm_is_same_job(squeue->asked.text, fields[0]))
            continue;
        squeue->exit_status = parse_exit_code(fields[2]);
        snprintf(squeue->state, sizeof squeue->state, "%s", fields[1]);
        snprintf(squeue->reason, sizeof squeue->reason, "%s", fields[4]);
        bt_job_set_text(&job->record->nodes, bt_printable(fields[3]).text);
    }
}

static void read_rows(FILE *rows, bt_queue *queue)
{
    BT_EACH(job, *queue) {
        bt_slurm_id asked = job->squeue.asked;
        if (!*asked.text)
            continue;
        job->squeue = (bt_squeue_row){asked, asked, .is_new = true};
        job->check_at = 0;
    }
    rewind(rows);
    char *row = NULL;
    for (size_t capacity = 0; getline(&row, &capacity, rows) > 0;)
        read_row(row, queue);
    free(row);
}

/* A failed squeue says nothing about any job: the controller may just be down. */
void bt_slurm_poll_child_ended(bt_schema_infer *poll, bt_queue *queue, pid_t pid, int wait_status)
{
    if (pid != poll->pid)
        return;
    poll->pid = 0;
    FILE *rows = fdopen(poll->output, "r");
    if (rows && wait_status == 0)
        read_rows(rows, queue);
    if (rows)
        fclose(rows);
}
