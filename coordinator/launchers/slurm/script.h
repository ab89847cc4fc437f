/* The batch script of a job. */
#ifndef BT_COORDINATOR_LAUNCHERS_SLURM_SCRIPT_H
#define BT_COORDINATOR_LAUNCHERS_SLURM_SCRIPT_H

#include "spec/spec.h"

/* Fills in resources.template, or the usual script. The caller frees *script, even after a failure.
 */
bt_status bt_slurm_script(const bt_spec *spec, const char *job_folder, char **script,
                          bt_error *err);

#endif
