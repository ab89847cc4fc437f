#include "coordinator/launchers/slurm/excluded_nodes.h"

#include <string.h>

#include "base/log.h"

enum { FAILURES_TO_AVOID = 2, SUSPECTS_BYTES_MAX = 2000 };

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

bt_path bt_suspects_to_avoid(const Bt__Standing *standing)
{
    bt_path bad = {""}, suspects = bt_path_format("%s", standing->suspects);
    for (char *rest, *node = strtok_r(suspects.text, ",", &rest); node;
         node = strtok_r(NULL, ",", &rest))
        if (bt_nodes_count_in(standing->suspects, node) >= FAILURES_TO_AVOID &&
            !bt_nodes_count_in(bad.text, node))
            bad = join(bad.text, node);
    return bad;
}

/* Until there is a node to avoid, all that Slurm excludes was asked for by the user or the site. */
static bt_path excluded_by_user(const Bt__Standing *standing)
{
    return *bt_suspects_to_avoid(standing).text
               ? bt_path_format("%s", standing->excluded_by_user)
               : bt_slurm_excluded(bt_slurm_id_of(standing->slurm_id));
}

void bt_suspects_add(Bt__Standing *standing, const char *node)
{
    bt_job_set_text(&standing->excluded_by_user, excluded_by_user(standing).text);
    if (bt_nodes_count_in(standing->suspects, node) < FAILURES_TO_AVOID &&
        strlen(standing->suspects) < SUSPECTS_BYTES_MAX)
        bt_job_set_text(&standing->suspects, join(standing->suspects, node).text);
}

static bt_status try_excluding(const char *folder, const bt_spec *spec, const char *nodes)
{
    return bt_slurm_submit(&(bt_sbatch){folder, spec, .excluded = nodes, .is_trial = true},
                           &(bt_error){0});
}

bt_path bt_suspects_exclusion(const char *folder, const bt_spec *spec, const Bt__Standing *standing,
                              bool *avoids)
{
    bt_path bad = bt_suspects_to_avoid(standing), usual = excluded_by_user(standing);
    bt_path both = join(usual.text, bad.text);
    *avoids = *bad.text && try_excluding(folder, spec, both.text) == BT_OK;
    return *avoids ? both : usual;
}

/* Slurm says that a job lacks nodes also when they are only busy, so it is asked both ways. */
static bt_status readmit(const char *folder, const bt_spec *spec, const Bt__Standing *standing,
                         bt_error *err)
{
    bt_slurm_id id = bt_slurm_id_read(folder);
    bt_path excluded = bt_slurm_excluded(id), usual = excluded_by_user(standing);
    if (strcmp(excluded.text, usual.text) == 0 ||
        try_excluding(folder, spec, excluded.text) != BT_BAD_INPUT ||
        try_excluding(folder, spec, usual.text) != BT_OK)
        return BT_OK;
    bt_log(BT_LOG_WARNING, "too few other nodes are up, so the job may run on %s again",
           bt_suspects_to_avoid(standing).text);
    return bt_slurm_run(id,
                        BT_WORDS("scontrol", "update",
                                 bt_path_format("JobId=%s", bt_slurm_id_number(id).text).text,
                                 bt_path_format("ExcNodeList=%s", usual.text).text),
                        excluded.text, sizeof excluded.text, err);
}

bt_status bt_suspects_readmit(const char *folder, bt_error *err)
{
    bt_spec *spec;
    BT_TRY(err, bt_slurm_enter_job(folder, &spec, err));
    Bt__Standing *standing = bt_standing_read(folder);
    bt_status status = standing ? readmit(folder, spec, standing, err) : BT_OK;
    bt_message_free(standing);
    bt_spec_destroy(spec);
    return status;
}
