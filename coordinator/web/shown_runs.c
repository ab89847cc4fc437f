#include "coordinator/web/shown_runs.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/clock.h"
#include "base/private.h"
#include "coordinator/job/attempts.h"
#include "coordinator/job/progress.h"
#include "spec/spec.h"

/* A run counts as dead once it has written nothing for this many seconds plus this many steps'
 * time. */
enum { SILENT_SECONDS = 120, SILENT_STEPS = 5 };

static bt_path link_path(const bt_home *home, const char *id)
{
    return bt_path_format("%s/shown/%s", home->folder.text, id);
}

static bool is_id(const char *id)
{
    return id[0] == 'f' && !id[strspn(id, "0123456789abcdef")];
}

bt_status bt_shown_run_add(const bt_home *home, const char *run, bt_path *id, bt_error *err)
{
    bt_path folder;
    if (!bt_file_exists(bt_path_format("%s/spec.yaml", run).text) || !realpath(run, folder.text))
        return BT_FAIL(err, BT_BAD_INPUT,
                       "'%s' is neither a job's id nor a run folder, which holds a spec.yaml", run);
    *id = bt_path_format("f%016" PRIx64, XXH64(folder.text, strlen(folder.text), 0));
    BT_TRY(err, bt_private_folder_create(link_path(home, "").text, err));
    if (symlink(folder.text, link_path(home, id->text).text) != 0 && errno != EEXIST)
        return BT_FAIL(err, BT_FAILED, "cannot write %s: %m", link_path(home, id->text).text);
    return BT_OK;
}

void bt_shown_run_remove(const bt_home *home, const char *id)
{
    if (is_id(id))
        unlink(link_path(home, id).text);
}

void bt_shown_run_list(const bt_home *home, bt_strings *ids)
{
    bt_names_list names = {0};
    bt_folder_list(link_path(home, "").text, &names, &(bt_error){0});
    BT_EACH(name, names)
        if (is_id(*name))
            bt_strings_add(ids, "%s", *name);
    bt_names_list_release(&names);
}

/* Infers a run's state from its files. Testing its lock would be certain, but could make a starting
 * run fail. */
static void judge(Bt__Job *job, const json_t *attempt)
{
    const json_t *exit_status = json_object_get(attempt, "exit_status");
    const char *cause = json_string_value(json_object_get(attempt, "cause"));
    double heard_at =
        fmax(job->advanced_at, json_number_value(json_object_get(attempt, "updated_at")));
    double timeout = SILENT_SECONDS + SILENT_STEPS * 1e-3 * fmax(job->step_ms, 0);
    job->started_at = job->submitted_at = json_number_value(json_object_get(attempt, "started_at"));
    job->ended_at = heard_at;
    if (job->checkpoint_step >= job->steps) {
        job->state = BT__STATE__SUCCEEDED;
    } else if (!exit_status && bt_clock_date() < heard_at + timeout) {
        job->state = BT__STATE__RUNNING;
        job->ended_at = NAN;
    } else if (exit_status && !(cause && *cause)) {
        job->state = BT__STATE__PAUSED;
        bt_job_set_text(&job->reason, "stopped after a checkpoint; the same spec goes on");
    } else {
        job->state = BT__STATE__FAILED;
        bt_job_set_text(&job->reason,
                        cause ? cause : "it stopped writing metrics, and was probably killed");
    }
}

Bt__Job *bt_shown_run_read(const bt_home *home, const char *id)
{
    bt_path folder;
    bt_spec *spec;
    if (!is_id(id) || !realpath(link_path(home, id).text, folder.text) ||
        bt_spec_load_stored(bt_path_format("%s/spec.yaml", folder.text).text, &spec,
                            &(bt_error){0}) != BT_OK)
        return NULL;
    Bt__Job *job = bt_job_create();
    if (job) {
        bt_job_set_text(&job->name, spec->name);
        bt_job_set_text(&job->output, folder.text);
        bt_job_set_text(&job->owner, bt_account_name(job->owner_uid = geteuid()).text);
        job->wanted_state = BT__STATE__RUNNING;
        job->steps = spec->train.steps;
        job->ranks = spec->resources.ranks;
        bt_progress_read_run(job);
        json_t *attempt =
            json_load_file(bt_latest_log_path(folder.text, "attempt", "json").text, 0, NULL);
        judge(job, attempt);
        json_decref(attempt);
    }
    bt_spec_destroy(spec);
    return job;
}
