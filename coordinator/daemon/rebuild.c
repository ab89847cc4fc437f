#include "coordinator/daemon/rebuild.h"

#include <dirent.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/log.h"
#include "base/private.h"
#include "coordinator/job/job_folder.h"
#include "coordinator/job/progress.h"
#include "coordinator/launchers/launcher.h"
#include "spec/secrets.h"

static const char RECORD[] = "record", SUBMISSION[] = "submission";

typedef BT_ARRAY(int64_t) id_list;

static bt_path database_path(const bt_home *home)
{
    return bt_path_format("%s/jobs.sqlite", home->folder.text);
}

static bt_path jobs_folder(const bt_home *home)
{
    return bt_path_format("%s/jobs", home->folder.text);
}

bt_path bt_backup_folder(const bt_home *home, int64_t id)
{
    return bt_path_format("%s/%" PRId64, jobs_folder(home).text, id);
}

static bt_path backup_path(const bt_home *home, int64_t id, const char *name)
{
    return bt_path_format("%s/%s", bt_backup_folder(home, id).text, name);
}

static bt_status write_backup(const bt_home *home, int64_t id, const char *name,
                              const ProtobufCMessage *message, bt_error *err)
{
    BT_TRY(err, bt_private_folder_create(jobs_folder(home).text, err));
    BT_TRY(err, bt_private_folder_create(bt_backup_folder(home, id).text, err));
    return bt_record_write(backup_path(home, id, name).text, message, BT_RECORD_VOLATILE, err);
}

/* Leaves the message NULL if the copy is missing or damaged. */
static bt_status read_backup(const bt_home *home, int64_t id, const char *name,
                             const ProtobufCMessageDescriptor *type, void *message, bt_error *err)
{
    bt_mapping file;
    bt_status status = bt_file_map(backup_path(home, id, name).text, &file, err);
    if (status != BT_OK)
        return status == BT_BAD_INPUT ? BT_OK : status;
    bt_wire_decode(file.bytes, file.size, type, message, &(bt_error){0});
    bt_file_unmap(&file);
    return BT_OK;
}

bt_status bt_backup_submission(const bt_home *home, int64_t id, const Bt__Submission *submission,
                               bt_error *err)
{
    return write_backup(home, id, SUBMISSION, &submission->base, err);
}

static bool may_go_on(const Bt__Job *job)
{
    return job->state != BT__STATE__SUCCEEDED && job->state != BT__STATE__CANCELLED;
}

void bt_backup_record(const bt_home *home, const Bt__Job *job)
{
    write_backup(home, job->id, RECORD, &job->base, &(bt_error){0});
    if (!may_go_on(job))
        unlink(backup_path(home, job->id, SUBMISSION).text);
}

void bt_backup_ensure(const bt_home *home, const Bt__Job *job, const Bt__Submission *submission)
{
    if (bt_file_exists(backup_path(home, job->id, RECORD).text))
        return;
    bt_backup_record(home, job);
    bt_backup_submission(home, job->id, submission, &(bt_error){0});
}

/* True for the folder of a submission that a killed coordinator never stored or acknowledged. */
static bool is_abandoned(const bt_home *home, int64_t id)
{
    bt_path_kind record, log;
    return bt_file_exists(backup_path(home, id, SUBMISSION).text) &&
           bt_path_probe(backup_path(home, id, RECORD).text, &record, &(bt_error){0}) == BT_OK &&
           bt_path_probe(bt_job_log_path(bt_backup_folder(home, id).text).text, &log,
                         &(bt_error){0}) == BT_OK &&
           record == BT_PATH_MISSING && log == BT_PATH_MISSING;
}

static bool holds_job(const bt_home *home, int64_t id)
{
    return bt_file_exists(backup_path(home, id, RECORD).text) ||
           bt_file_exists(bt_job_info_path(bt_backup_folder(home, id).text).text);
}

static int compare_ids(const void *a, const void *b)
{
    return (*(const int64_t *)a > *(const int64_t *)b) -
           (*(const int64_t *)a < *(const int64_t *)b);
}

/* The caller frees the list either way. */
static bt_status list_folders_after(const bt_home *home, int64_t last, id_list *ids, bt_error *err)
{
    DIR *folder = opendir(jobs_folder(home).text);
    if (!folder)
        return errno == ENOENT ? BT_OK
                               : BT_FAIL_ERRNO(err, "cannot read %s: %m", jobs_folder(home).text);
    bt_status status = BT_OK;
    for (const struct dirent *entry; status == BT_OK && (entry = readdir(folder));) {
        char *end;
        int64_t id = strtoll(entry->d_name, &end, 10);
        if (!*end && *entry->d_name != '0' && id > last && !BT_PUSH(*ids, id))
            status = BT_OUT_OF_MEMORY(err);
    }
    closedir(folder);
    if (ids->count)
        qsort(ids->items, ids->count, sizeof *ids->items, compare_ids);
    return status;
}

/* The files from which a job's record is inferred when its folder has no backup, as in the first
 * release. */
typedef struct {
    bt_path folder;
    bt_job_info *job_info;
    bt_job_status *job_status;
    bt_spec *spec;
    char *spec_text;
    Bt__Submission submission;
} evidence;

static bool gather_evidence(evidence *e)
{
    e->job_info = bt_record_read(bt_job_info_path(e->folder.text).text, &bt__charter__descriptor);
    e->job_status = bt_job_status_read(e->folder.text);
    bt_error ignored;
    if (!e->job_info ||
        bt_spec_load_stored(bt_job_spec_path(e->folder.text).text, &e->spec, &ignored) != BT_OK ||
        bt_spec_format_with_secrets(e->spec, &e->spec_text, &ignored) != BT_OK)
        return false;
    Bt__Submission *s = &e->submission;
    bt__submission__init(s);
    s->token = e->job_info->token;
    s->spec = e->spec_text;
    s->allow_change = e->job_info->allow_change;
    s->working_folder = e->job_info->working_folder;
    s->stop_at = e->job_info->stop_at;
    s->saves_nothing = e->job_info->saves_nothing;
    s->measures_hardware = e->job_info->measures_hardware;
    s->command = e->job_info->command;
    s->n_command = e->job_info->n_command;
    s->launcher =
        (char *)(bt_address_key(e->job_info->address) ? &bt_slurm_launcher : &bt_local_launcher)
            ->name;
    for (s->environment = environ; environ[s->n_environment];)
        s->n_environment++;
    return true;
}

/* A job that never started may have been cancelled without a trace, so it is restored as paused. */
static void infer_state(const evidence *e, Bt__Job *job)
{
    const char *folder = e->folder.text;
    job->wanted_state = bt_requested_state_read(folder);
    job->attempts = e->job_status ? e->job_status->attempts : 0;
    if (e->job_status && !bt_state_is_active(e->job_status->state)) {
        job->state = e->job_status->state;
        job->exit_status = e->job_status->exit_status;
        bt_job_set_text(&job->reason, bt_printable(e->job_status->reason).text);
    } else if (bt_job_helper_is_alive(folder) || *bt_slurm_id_read(folder).text) {
        job->state = BT__STATE__RUNNING;
    } else {
        job->state = job->wanted_state = BT__STATE__PAUSED;
        bt_job_set_text(&job->reason, "the job database was lost; `bt resume` goes on");
    }
}

static Bt__Job *infer_record(const evidence *e, int64_t id)
{
    Bt__Job *job = bt_job_create();
    if (!job)
        return NULL;
    job->id = id;
    job->steps = e->spec->train.steps;
    bt_job_set_text(&job->name, e->spec->name);
    bt_job_set_text(&job->output, e->spec->output);
    bt_job_set_text(&job->folder, e->folder.text);
    bt_job_set_text(&job->launcher, e->submission.launcher);
    bt_job_set_text(&job->owner, bt_account_name(job->owner_uid = geteuid()).text);
    bt_launcher_named(job->launcher)->admit(job, e->spec, &e->submission, &(bt_error){0});
    infer_state(e, job);
    if (job->attempts && job->exit_status != BT_EXIT_BAD_INPUT)
        bt_progress_read_run(job);
    struct stat info = {0};
    stat(bt_job_info_path(e->folder.text).text, &info);
    job->submitted_at = (double)info.st_mtime;
    stat(e->folder.text, &info);
    if (!bt_job_is_active(job))
        job->ended_at = (double)info.st_mtime;
    return job;
}

static bt_status store_job(bt_job_store *store, Bt__Job *job, const Bt__Submission *submission,
                           bt_error *err)
{
    if (!submission && bt_job_is_active(job)) {
        job->state = BT__STATE__FAILED;
        job->ended_at = job->submitted_at;
        bt_job_set_text(&job->reason, "its submission was lost with the job database");
    }
    BT_TRY(err, bt_job_store_save(store, job, err));
    return submission && may_go_on(job)
               ? bt_job_store_save_submission(store, job->id, submission, err)
               : BT_OK;
}

static bt_status adopt(const bt_home *home, bt_job_store *store, int64_t id, size_t *adopted,
                       bt_error *err)
{
    Bt__Job *job = NULL;
    Bt__Submission *submission = NULL;
    evidence e = {.folder = bt_backup_folder(home, id)};
    bt_status status = read_backup(home, id, RECORD, &bt__job__descriptor, &job, err);
    if (status == BT_OK)
        status = read_backup(home, id, SUBMISSION, &bt__submission__descriptor, &submission, err);
    bool is_whole = job && (submission || !may_go_on(job));
    bool is_inferred = status == BT_OK && !is_whole && gather_evidence(&e);
    if (is_inferred && !job && !(job = infer_record(&e, id)))
        status = BT_OUT_OF_MEMORY(err);
    if (is_inferred && job && !submission && bt_job_is_active(job))
        bt_job_set_text(&job->incident, "its environment was lost with the job database, so a "
                                        "restart gets the coordinator's");
    if (status == BT_OK && job) {
        job->id = id;
        status =
            store_job(store, job, !submission && is_inferred ? &e.submission : submission, err);
        ++*adopted;
    } else if (status == BT_OK) {
        bt_log(BT_LOG_WARNING, "%s is too damaged to list, and is left as it is", e.folder.text);
    }
    bt_message_free(job);
    bt_message_free(submission);
    bt_message_free(e.job_info);
    bt_message_free(e.job_status);
    bt_spec_destroy(e.spec);
    free(e.spec_text);
    return status;
}

static bt_status adopt_all(const bt_home *home, bt_job_store *store, const id_list *ids,
                           bt_error *err)
{
    size_t adopted = 0;
    bt_status status = BT_OK;
    BT_TRY(err, bt_job_store_begin(store, err));
    for (size_t i = 0; i < ids->count && status == BT_OK; i++) {
        if (is_abandoned(home, ids->items[i]))
            bt_folder_remove(bt_backup_folder(home, ids->items[i]).text, &(bt_error){0});
        else if (holds_job(home, ids->items[i]))
            status = adopt(home, store, ids->items[i], &adopted, err);
    }
    BT_TRY(err, bt_job_store_finish(store, status, err));
    if (adopted)
        bt_log(BT_LOG_WARNING, "the job database lacked %zu job%s, now restored from %s", adopted,
               adopted == 1 ? "" : "s", jobs_folder(home).text);
    return BT_OK;
}

static bt_status set_aside(const bt_home *home, bt_error *err)
{
    bt_path path = database_path(home), kept;
    int number = 1;
    while (bt_file_exists((kept = bt_path_format("%s.damaged-%d", path.text, number)).text))
        number++;
    bt_log(BT_LOG_WARNING, "%s; it is kept as %s, and rebuilt", err->message, kept.text);
    BT_TRY(err, bt_file_move(path.text, kept.text, err));
    rename(bt_path_format("%s-journal", path.text).text,
           bt_path_format("%s-journal", kept.text).text);
    return BT_OK;
}

bt_status bt_rebuild_open_store(const bt_home *home, bt_job_store **out, bt_error *err)
{
    if (bt_job_store_open(database_path(home).text, out, err) != BT_OK) {
        if (!*out || !bt_job_store_is_lost(*out))
            return err->status;
        bt_job_store_close(*out);
        *out = NULL;
        BT_TRY(err, set_aside(home, err));
        BT_TRY(err, bt_job_store_open(database_path(home).text, out, err));
    }
    chmod(jobs_folder(home).text, 0700); /* the first release left it readable by every account */
    int64_t last;
    BT_TRY(err, bt_job_store_last_id(*out, &last, err));
    id_list ids = {0};
    bt_status status = list_folders_after(home, last, &ids, err);
    if (status == BT_OK && ids.count)
        status = adopt_all(home, *out, &ids, err);
    free(ids.items);
    return status;
}

bt_status bt_job_store_check(const bt_home *home, bt_error *err)
{
    static const char remedy[] =
        "`bt coordinator stop && bt jobs` rebuilds it from the jobs' folders";
    int64_t last = 0;
    bt_path path = database_path(home);
    bt_job_store *store = NULL;
    bt_status status =
        bt_file_exists(path.text) ? bt_job_store_inspect(path.text, &store, &last, err) : BT_OK;
    bool is_lost = store && bt_job_store_is_lost(store);
    bt_job_store_close(store);
    if (status != BT_OK)
        return is_lost ? BT_FAIL(err, BT_FAILED, "%s; %s", err->message, remedy) : status;
    id_list ids = {0};
    status = list_folders_after(home, last, &ids, err);
    BT_EACH(id, ids)
        if (status == BT_OK && holds_job(home, *id) && !is_abandoned(home, *id))
            status = BT_FAIL(err, BT_FAILED, "the job database %s lacks job %" PRId64 "; %s",
                             path.text, *id, remedy);
    free(ids.items);
    return status;
}
