#include "coordinator/job/job_folder.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/nfs.h"
#include "base/private.h"
#include "coordinator/job/home.h"

static const char PAUSE[] = "pause", CANCEL[] = "cancel", STATUS_FILE[] = "standing";
static const char LOCK[] = "lock", DEFERRED[] = "deferred", RESOLVED[] = "resolved";

static bt_path file_in(const char *folder, const char *name)
{
    return bt_path_format("%s/%s", folder, name);
}

bt_path bt_job_spec_path(const char *folder)
{
    return file_in(folder, "spec.yaml");
}

bt_path bt_job_log_path(const char *folder)
{
    return file_in(folder, "log");
}

bt_path bt_job_deferred_path(const char *folder)
{
    return file_in(folder, DEFERRED);
}

bt_path bt_job_resolved_path(const char *folder)
{
    return file_in(folder, RESOLVED);
}

bool bt_job_folder_has_tool(const char *folder)
{
    bt_job_info *info = bt_record_read(bt_job_info_path(folder).text, &bt__charter__descriptor);
    bool has_tool = info && info->n_command;
    bt_message_free(info);
    return has_tool;
}

static bt_status prepare(const char *folder, const Bt__Submission *submission, bool is_durable,
                         bt_error *err)
{
    static const char *const outdated[] = {PAUSE, CANCEL, STATUS_FILE, DEFERRED, RESOLVED};
    BT_TRY(err, bt_private_folder_create(folder, err));
    for (size_t i = 0; i < BT_COUNT(outdated); i++)
        unlink(file_in(folder, outdated[i]).text);
    bt_slurm_id_forget(folder);
    if (submission->deferred)
        BT_TRY(err, bt_record_write(bt_job_deferred_path(folder).text, &submission->deferred->base,
                                    is_durable ? BT_RECORD_DURABLE : BT_RECORD_VOLATILE, err));
    return bt_private_file_replace(bt_job_spec_path(folder).text, submission->spec,
                                   strlen(submission->spec), is_durable, err);
}

static bt_status write_job_info(const char *folder, const Bt__Submission *submission, int64_t id,
                                const char *address, bool is_durable, bt_error *err)
{
    bt_job_info job_info = BT__CHARTER__INIT;
    job_info.job = id;
    job_info.token = submission->token;
    job_info.address = (char *)address;
    job_info.allow_change = submission->allow_change;
    job_info.working_folder = submission->working_folder;
    job_info.stop_at = submission->stop_at;
    job_info.saves_nothing = submission->saves_nothing;
    job_info.measures_hardware = submission->measures_hardware;
    job_info.command = submission->command;
    job_info.n_command = submission->n_command;
    return bt_record_write(bt_job_info_path(folder).text, &job_info.base,
                           is_durable ? BT_RECORD_DURABLE : BT_RECORD_VOLATILE, err);
}

bt_status bt_job_folder_prepare(const char *folder, const Bt__Submission *submission, bt_error *err)
{
    return prepare(folder, submission, true, err);
}

bt_status bt_job_folder_register(const char *folder, const Bt__Submission *submission, int64_t id,
                                 const char *address, bt_error *err)
{
    return write_job_info(folder, submission, id, address, true, err);
}

bt_status bt_job_folder_create(const char *folder, const Bt__Submission *submission, int64_t id,
                               const char *address, bool is_durable, bt_error *err)
{
    BT_TRY(err, prepare(folder, submission, is_durable, err));
    return write_job_info(folder, submission, id, address, is_durable, err);
}

Bt__State bt_requested_state_read(const char *folder)
{
    bt_nfs_revalidate_parent(file_in(folder, CANCEL).text);
    if (bt_file_exists(file_in(folder, CANCEL).text))
        return BT__STATE__CANCELLED;
    return bt_file_exists(file_in(folder, PAUSE).text) ? BT__STATE__PAUSED : BT__STATE__RUNNING;
}

bt_status bt_requested_state_write(const char *folder, Bt__State wanted, bt_error *err)
{
    bt_path path = file_in(folder, wanted == BT__STATE__CANCELLED ? CANCEL : PAUSE);
    if (!bt_file_claim(path.text) && errno != EEXIST)
        return BT_FAIL(err, BT_FAILED, "cannot write %s: %m", path.text);
    return BT_OK;
}

bt_job_status *bt_job_status_read(const char *folder)
{
    return bt_record_read(file_in(folder, STATUS_FILE).text, &bt__standing__descriptor);
}

bt_status bt_job_status_write(const char *folder, const bt_job_status *job_status, bt_error *err)
{
    return bt_record_write(file_in(folder, STATUS_FILE).text, &job_status->base, BT_RECORD_DURABLE,
                           err);
}

int64_t bt_latest_attempt(const char *folder, int64_t known)
{
    while (bt_attempt_is_superseded((bt_attempt){folder, known}))
        known++;
    return known;
}

static bt_status start_with_lock(const char *folder, const char *role,
                                 const bt_strings *environment, int lock, bt_error *err)
{
    int log = open(bt_job_log_path(folder).text, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    if (log < 0)
        return BT_FAIL(err, BT_FAILED, "cannot write %s: %m", bt_job_log_path(folder).text);
    bt_strings arguments = {0};
    bt_strings_append(&arguments,
                      BT_WORDS(bt_installed_path("bin/bt-coordinator").text, role, folder));
    const bt_process helper = {&arguments, environment, .output = log, .errors = log,
                               .inherited = lock};
    bt_status status = bt_process_start(&helper, &(pid_t){0}, err);
    bt_strings_clear(&arguments);
    close(log);
    return status;
}

bt_status bt_job_helper_start(const char *folder, const char *role, const bt_strings *environment,
                              bt_error *err)
{
    int lock;
    BT_TRY(err, bt_lock_take(file_in(folder, LOCK).text, &lock, err));
    if (lock < 0)
        return BT_FAIL(err, BT_FAILED, "another process holds %s", file_in(folder, LOCK).text);
    bt_status status = start_with_lock(folder, role, environment, lock, err);
    close(lock);
    return status;
}

bool bt_job_helper_is_alive(const char *folder)
{
    return bt_lock_is_held(file_in(folder, LOCK).text);
}
