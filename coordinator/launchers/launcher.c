#include "coordinator/launchers/launcher.h"

#include <string.h>

const bt_launcher *bt_launcher_named(const char *name)
{
    return strcmp(name, bt_slurm_launcher.name) == 0 ? &bt_slurm_launcher : &bt_local_launcher;
}
