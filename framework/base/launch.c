#include "base/launch.h"

#include <stdlib.h>

#include "base/array.h"
#include "base/files.h"

static const char size_variable[] = "BT_WORLD_SIZE";

void bt_launch_announce(int ranks)
{
    setenv(size_variable, bt_path_format("%d", ranks).text, 1);
}

int bt_launch_size(void)
{
    const char *size = getenv(size_variable);
    return size ? (int)strtol(size, NULL, 10) : 0;
}

/* A lone rank may have inherited any of these from the shell that submitted it. */
int bt_launch_rank(void)
{
    static const char *const variables[] = {"OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK",
                                            "SLURM_PROCID"};
    for (size_t i = 0; i < BT_COUNT(variables) && bt_launch_size() != 1; i++)
        if (getenv(variables[i]))
            return (int)strtol(getenv(variables[i]), NULL, 10);
    return 0;
}
