#include "worker/json_memory.h"

#include <jansson.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/log.h"

static void *allocate_or_exit(size_t bytes)
{
    void *memory = malloc(bytes);
    if (memory)
        return memory;
    bt_log(BT_LOG_ERROR, "out of host memory");
    _exit(BT_EXIT_FAILED);
}

void bt_json_exit_without_memory(void)
{
    json_set_alloc_funcs(allocate_or_exit, free);
}
