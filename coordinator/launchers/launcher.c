#include "coordinator/launchers/launcher.h"

#include <string.h>

#include "coordinator/launchers/local.h"

/* Slurm itself decides what fits. */
static bt_status admit_to_slurm(Bt__Job *job, const bt_spec *spec, const Bt__Submission *submission,
                                bt_error *err)
{
    (void)submission, (void)err;
    job->cores = job->gpu_count = 0;
    job->ranks = spec->resources.ranks;
    return BT_OK;
}

const bt_launcher bt_local_launcher = {"local", .admit = bt_local_admit};
const bt_launcher bt_slurm_launcher = {"slurm", .leaves_machine = true, admit_to_slurm};

const bt_launcher *bt_launcher_named(const char *name)
{
    return strcmp(name, bt_slurm_launcher.name) == 0 ? &bt_slurm_launcher : &bt_local_launcher;
}
