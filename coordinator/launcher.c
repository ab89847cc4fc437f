#include "coordinator/launcher.h"

#include <string.h>

static const bt_launcher *const launchers[] = {&bt_local_launcher};

const bt_launcher *bt_launcher_named(const char *name)
{
    for (size_t i = 0; i < BT_COUNT(launchers); i++)
        if (strcmp(launchers[i]->name, name) == 0)
            return launchers[i];
    return &bt_local_launcher; /* "auto" */
}
