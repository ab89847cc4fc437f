/* The host as a device. Its "stream" does the work before each call returns. */
#include <dlfcn.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/array.h"
#include "base/clock.h"
#include "device/backend.h"

enum { ALIGNMENT = 256, HUGE_PAGE = 2 << 20 };

int bt_cpu_cores(void)
{
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0)
        return CPU_COUNT(&allowed);
    return (int)sysconf(_SC_NPROCESSORS_ONLN);
}

/* The number that follows `label` at the start of a line, or SIZE_MAX. */
static size_t read_number(const char *path, const char *label)
{
    size_t number = SIZE_MAX, label_length = strlen(label);
    FILE *file = fopen(path, "re");
    if (!file)
        return number;
    for (char line[256], *end; number == SIZE_MAX && fgets(line, sizeof line, file);) {
        if (strncmp(line, label, label_length) != 0)
            continue;
        size_t parsed = strtoull(line + label_length, &end, 10);
        number = end > line + label_length ? parsed : SIZE_MAX;
    }
    fclose(file);
    return number;
}

static size_t free_bytes(void)
{
    size_t kibibytes = read_number("/proc/meminfo", "MemAvailable:");
    size_t available = kibibytes == SIZE_MAX ? SIZE_MAX : kibibytes << 10;
    size_t container_limit = read_number("/sys/fs/cgroup/memory.max", "");
    return BT_MIN(available, container_limit);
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
    .free_bytes = free_bytes,
    .upload = copy,
    .download = copy,
    .clear = clear,
    .code_load = code_load,
    .code_free = code_free,
    .mark = place_mark,
    .seconds_between = seconds_between,
    .mark_free = free,
};
