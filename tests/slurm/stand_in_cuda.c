/* Takes the place of cuda.so, to show which GPU a rank would open. It has the GPUs that
 * CUDA_VISIBLE_DEVICES names, as GPU-NODE-NUMBER, and it prints the one that is opened and fails.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "device/backend.h"

static const char *visible(void)
{
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    return list ? list : "";
}

static int number_of(int index)
{
    const char *name = visible();
    while (index-- > 0)
        name += strcspn(name, ",") + 1;
    return (int)strtol(name, NULL, 10);
}

static bt_fault count(int *devices)
{
    *devices = 1;
    for (const char *c = visible(); *c; c++)
        *devices += *c == ',';
    return *visible() ? NULL : "no GPU is visible";
}

static bt_fault describe(int index, bt_device_info *info)
{
    const char *node = getenv("SLURMD_NODENAME");
    *info = (bt_device_info){"stand-in", .memory_bytes = (size_t)80 << 30, .capability = 90};
    snprintf(info->uuid, sizeof info->uuid, "GPU-%s-%d", node ? node : "here", number_of(index));
    return NULL;
}

static bt_fault open_device(int index, bt_launch *launch)
{
    (void)launch;
    bt_device_info info;
    describe(index, &info);
    fprintf(stderr, "opened %s among [%s]\n", info.uuid, visible());
    return "it is a stand-in";
}

static void close_device(bt_launch *launch)
{
    (void)launch;
}

const bt_backend bt_cuda_backend = {
    .size = sizeof(bt_backend),
    .target = BT_TARGET_CUDA,
    .count = count,
    .describe = describe,
    .open = open_device,
    .close = close_device,
};
