#include "coordinator/launchers/slurm/excluded_nodes.h"

#include <string.h>

#include "base/log.h"

enum { FAILURES_TO_EXCLUDE = 2, FAILED_NODES_BYTES_MAX = 2000 };

int bt_nodes_count_in(const char *list, const char *node)
{
    int count = 0;
    for (size_t length; *list; list += length + (list[length] == ',')) {
        length = strcspn(list, ",");
        count += length == strlen(node) && strncmp(list, node, length) == 0;
    }
    return count;
}

static bt_path join(const char *first, const char *second)
{
    return bt_path_format("%s%s%s", first, *first && *second ? "," : "", second);
}

bt_path bt_excluded_nodes(const bt_job_status *job_status)
{
    bt_path bad = {""}, failed_nodes = bt_path_format("%s", job_status->suspects);
    for (char *rest, *node = strtok_r(failed_nodes.text, ",", &rest); node;
         node = strtok_r(NULL, ",", &rest))
        if (bt_nodes_count_in(job_status->suspects, node) >= FAILURES_TO_EXCLUDE &&
            !bt_nodes_count_in(bad.text, node))
            bad = join(bad.text, node);
    return bad;
}

/* Until a node is excluded for its failures, Slurm's exclude list is the user's or the site's. */
static bt_path excluded_by_user(const bt_job_status *job_status)
{
    return *bt_excluded_nodes(job_status).text
               ? bt_path_format("%s", job_status->excluded_by_user)
               : bt_slurm_excluded(bt_slurm_id_of(job_status->slurm_id));
}

void bt_excluded_nodes_count_failure(bt_job_status *job_status, const char *node)
{
    bt_job_set_text(&job_status->excluded_by_user, excluded_by_user(job_status).text);
    if (bt_nodes_count_in(job_status->suspects, node) < FAILURES_TO_EXCLUDE &&
        strlen(job_status->suspects) < FAILED_NODES_BYTES_MAX)
        bt_job_set_text(&job_status->suspects, join(job_status->suspects, node).text);
}

static bt_status try_excluding(const char *folder, const bt_spec *spec, const char *nodes)
{
    return bt_slurm_submit(&(bt_sbatch){folder, spec, .excluded = nodes, .is_test_only = true},
                           &(bt_error){0});
}

bt_path bt_excluded_nodes_for_sbatch(const char *folder, const bt_spec *spec,
                                     const bt_job_status *job_status, bool *avoids)
{
    bt_path bad = bt_excluded_nodes(job_status), usual = excluded_by_user(job_status);
    bt_path both = join(usual.text, bad.text);
    *avoids = *bad.text && try_excluding(folder, spec, both.text) == BT_OK;
    return *avoids ? both : usual;
}

/* Slurm gives ReqNodeNotAvail for nodes that are only busy too, so sbatch --test-only is asked with
 * and without the exclusion. */
static bt_status readmit(const char *folder, const bt_spec *spec, const bt_job_status *job_status,
                         bt_error *err)
{
    bt_slurm_id id = bt_slurm_id_read(folder);
    bt_path excluded = bt_slurm_excluded(id), usual = excluded_by_user(job_status);
    if (strcmp(excluded.text, usual.text) == 0 ||
        try_excluding(folder, spec, excluded.text) != BT_BAD_INPUT ||
        try_excluding(folder, spec, usual.text) != BT_OK)
        return BT_OK;
    bt_log(BT_LOG_WARNING, "too few other nodes are up, so the job may run on %s again",
           bt_excluded_nodes(job_status).text);
    return bt_slurm_run(id,
                        BT_WORDS("scontrol", "update",
                                 bt_path_format("JobId=%s", bt_slurm_id_number(id).text).text,
                                 bt_path_format("ExcNodeList=%s", usual.text).text),
                        excluded.text, sizeof excluded.text, err);
}

bt_status bt_excluded_nodes_readmit(const char *folder, bt_error *err)
{
    bt_spec *spec;
    BT_TRY(err, bt_slurm_enter_job(folder, &spec, err));
    bt_job_status *job_status = bt_job_status_read(folder);
    bt_status status = job_status ? readmit(folder, spec, job_status, err) : BT_OK;
    bt_message_free(job_status);
    bt_spec_destroy(spec);
    return status;
}
