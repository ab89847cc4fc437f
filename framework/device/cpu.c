/* The CPU back end. It has no stream: each call finishes its work before it returns. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/limits.h"
#include "device/backend.h"

enum { ALIGNMENT = 256, HUGE_PAGE = 2 << 20 };

int bt_cpu_cores(void)
{
    return bt_host_cores_per_rank(1);
}

static bt_fault count(int *devices)
{
    *devices = 1;
    return NULL;
}

static bt_fault describe(int index, bt_device_info *info)
{
    (void)index;
    *info = (bt_device_info){
        .memory_bytes = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE),
    };
    snprintf(info->name, sizeof info->name, "CPU (%s)", bt_cpu_instruction_set());
    return NULL;
}

static bt_fault open_device(int index, bt_launch *launch)
{
    (void)index;
    launch->workers = bt_cpu_cores();
    return NULL;
}

static void close_device(bt_launch *launch)
{
    (void)launch;
}

static void *allocate(size_t bytes)
{
    void *memory;
    bool huge = bytes >= HUGE_PAGE;
    if (posix_memalign(&memory, huge ? HUGE_PAGE : ALIGNMENT, bytes) != 0)
        return NULL;
    if (huge)
        madvise(memory, bytes, MADV_HUGEPAGE);
    return memory;
}

static bt_fault copy(const bt_launch *launch, void *target, const void *source, size_t bytes)
{
    (void)launch;
    memcpy(target, source, bytes);
    return NULL;
}

static bt_fault clear(const bt_launch *launch, void *memory, size_t bytes)
{
    (void)launch;
    memset(memory, 0, bytes);
    return NULL;
}

static bt_fault code_load(const char *path, void **code, void **entry)
{
    *code = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    *entry = *code ? dlsym(*code, "kernel") : NULL;
    return *entry ? NULL : dlerror();
}

static void code_free(void *code)
{
    dlclose(code);
}

static bt_fault place_mark(const bt_launch *launch, void **mark)
{
    (void)launch;
    double *seconds = malloc(sizeof *seconds);
    if (!seconds)
        return "out of memory";
    *seconds = bt_clock_seconds();
    *mark = seconds;
    return NULL;
}

static bt_fault seconds_between(void *earlier, void *later, double *seconds)
{
    *seconds = *(double *)later - *(double *)earlier;
    return NULL;
}

const bt_backend bt_cpu_backend = {
    .size = sizeof(bt_backend),
    .target = BT_TARGET_CPU,
#define BT_KERNEL(name) .kernels.name = bt_cpu_##name,
#include "kernels/kernels.def"
#undef BT_KERNEL
    .count = count,
    .describe = describe,
    .open = open_device,
    .close = close_device,
    .allocate = allocate,
    .release = free,
    .free_bytes = bt_host_memory_free,
    .upload = copy,
    .download = copy,
    .clear = clear,
    .code_load = code_load,
    .code_free = code_free,
    .mark = place_mark,
    .seconds_between = seconds_between,
    .mark_free = free,
};
