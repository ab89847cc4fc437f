#include "base/limits.h"

#include <limits.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/array.h"
#include "base/units.h"

/* cgroup v1 writes "no limit" as a number just below 2^63. */
static const size_t no_limit_from = (size_t)1 << 62;

/* The number that follows `label` at the start of a line, after `skipped` others. SIZE_MAX if there
 * is none, as for "max" and "-1". */
static size_t read_field(const char *folder, const char *name, const char *label, int skipped)
{
    FILE *file = fopen(bt_path_format("%s/%s", folder, name).text, "re");
    if (!file)
        return SIZE_MAX;
    size_t number = SIZE_MAX;
    for (char line[256]; number == SIZE_MAX && fgets(line, sizeof line, file);) {
        if (strncmp(line, label, strlen(label)) != 0)
            continue;
        char *start = line + strlen(label), *end = start;
        for (int i = 0; i <= skipped; i++)
            number = strtoull(start = end, &end, 10);
        number = end > start && number < no_limit_from ? number : SIZE_MAX;
    }
    fclose(file);
    return number;
}

static size_t read_number(const char *folder, const char *name, const char *label)
{
    return read_field(folder, name, label, 0);
}

static size_t or_zero(size_t number)
{
    return number == SIZE_MAX ? 0 : number;
}

static void apply_memory_limit(const char *cgroup, bool is_v2, bt_cgroup_limits *limits)
{
    size_t limit = is_v2 ? BT_MIN(read_number(cgroup, "memory.max", ""),
                                  read_number(cgroup, "memory.high", ""))
                         : read_number(cgroup, "memory.limit_in_bytes", "");
    if (limit == SIZE_MAX)
        return;
    size_t used =
        or_zero(read_number(cgroup, is_v2 ? "memory.current" : "memory.usage_in_bytes", ""));
    size_t cached =
        or_zero(read_number(cgroup, "memory.stat", is_v2 ? "active_file " : "total_active_file ")) +
        or_zero(
            read_number(cgroup, "memory.stat", is_v2 ? "inactive_file " : "total_inactive_file "));
    used -= BT_MIN(used, cached);
    limits->memory_bytes = BT_MIN(limits->memory_bytes, limit);
    limits->free_memory_bytes = BT_MIN(limits->free_memory_bytes, limit - BT_MIN(limit, used));
}

static void apply_cpu_quota(const char *cgroup, bool is_v2, bt_cgroup_limits *limits)
{
    size_t quota = read_number(cgroup, is_v2 ? "cpu.max" : "cpu.cfs_quota_us", "");
    if (quota == SIZE_MAX)
        return;
    size_t period = read_field(cgroup, is_v2 ? "cpu.max" : "cpu.cfs_period_us", "", is_v2);
    if (period > 0 && period != SIZE_MAX)
        limits->cores = (int)BT_MIN((size_t)limits->cores, BT_MAX(quota / period, 1));
}

static bool lists(const char *words, const char *word)
{
    return strstr(bt_path_format(",%s,", words).text, bt_path_format(",%s,", word).text);
}

/* A line of /proc/self/cgroup is ID:CONTROLLERS:PATH, with no controllers under v2. */
static bool find_own_cgroup(const char *root, const char *controller, bt_path *path)
{
    FILE *file = fopen(bt_path_format("%s/proc/self/cgroup", root).text, "re");
    bool found = false;
    for (bt_path line; file && !found && fgets(line.text, sizeof line.text, file);) {
        char *rest = line.text;
        strsep(&rest, ":");
        const char *controllers = strsep(&rest, ":");
        if ((found = rest && lists(controllers, controller)))
            *path = bt_path_format("%s", strsep(&rest, "\n"));
    }
    if (file)
        fclose(file);
    return found;
}

typedef struct {
    const char *subtree; /* the part of the hierarchy that is mounted, as in a container */
    const char *point, *type, *options;
} mount_entry;

/* ID PARENT DEVICE SUBTREE POINT OPTIONS [TAGS] - TYPE SOURCE OPTIONS, as in proc(5). */
static bool parse_mount(char *line, mount_entry *mount)
{
    char *tail = strstr(line, " - ");
    if (!tail)
        return false;
    tail += strlen(" - ");
    for (int field = 0; field < 4; field++)
        mount->subtree = strsep(&line, " ");
    mount->point = strsep(&line, " ");
    mount->type = strsep(&tail, " ");
    strsep(&tail, " ");
    mount->options = strsep(&tail, "\n");
    return mount->point && mount->options;
}

typedef void limit_reader(const char *cgroup, bool is_v2, bt_cgroup_limits *limits);

static void follow_upward(const char *root, const mount_entry *mount, const char *controller,
                          limit_reader *apply, bt_cgroup_limits *limits)
{
    bool is_v2 = strcmp(mount->type, "cgroup2") == 0;
    bt_path own;
    if ((!is_v2 && (strcmp(mount->type, "cgroup") != 0 || !lists(mount->options, controller))) ||
        !find_own_cgroup(root, is_v2 ? "" : controller, &own))
        return;
    size_t hidden = strcmp(mount->subtree, "/") == 0 ? 0 : strlen(mount->subtree);
    if (strncmp(own.text, mount->subtree, hidden) != 0)
        return;
    for (char *below = own.text + hidden, *slash;; *slash = '\0') {
        apply(bt_path_format("%s%s%s", root, mount->point, below).text, is_v2, limits);
        if (!(slash = strrchr(below, '/')))
            return;
    }
}

bt_cgroup_limits bt_cgroup_limits_read(const char *root)
{
    bt_cgroup_limits limits = {SIZE_MAX, SIZE_MAX, INT_MAX};
    FILE *mounts = fopen(bt_path_format("%s/proc/self/mountinfo", root).text, "re");
    for (bt_path line; mounts && fgets(line.text, sizeof line.text, mounts);) {
        mount_entry mount;
        if (!parse_mount(line.text, &mount))
            continue;
        follow_upward(root, &mount, "memory", apply_memory_limit, &limits);
        follow_upward(root, &mount, "cpu", apply_cpu_quota, &limits);
    }
    if (mounts)
        fclose(mounts);
    return limits;
}

/* salloc sets some of these on the login node too, which is no part of the allocation. */
static size_t slurm_number(const char *variable)
{
    const char *text = getenv("SLURMD_NODENAME") ? getenv(variable) : NULL;
    return text ? strtoul(text, NULL, 10) : 0;
}

static size_t resident_bytes(void)
{
    return or_zero(read_number("/proc/self", "status", "RssAnon:")) << 10;
}

/* A site without cgroups may poll memory use, and kill a job that exceeds its allocation. A site
 * that does not schedule memory gives its nodes 1 MiB, which is no limit. */
static size_t slurm_memory(void)
{
    size_t mebibytes = slurm_number("SLURM_MEM_PER_NODE");
    if (!mebibytes)
        mebibytes = slurm_number("SLURM_MEM_PER_CPU") * slurm_number("SLURM_CPUS_ON_NODE");
    return mebibytes > 1 ? mebibytes << 20 : SIZE_MAX;
}

size_t bt_host_memory_limit(void)
{
    size_t cgroup = bt_cgroup_limits_read("").memory_bytes;
    return cgroup != SIZE_MAX ? cgroup : slurm_memory();
}

size_t bt_host_memory_free(void)
{
    size_t kibibytes = read_number("/proc", "meminfo", "MemAvailable:");
    size_t available = kibibytes == SIZE_MAX
                           ? (size_t)sysconf(_SC_AVPHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE)
                           : kibibytes << 10;
    size_t left = bt_cgroup_limits_read("").free_memory_bytes, granted = slurm_memory();
    if (left == SIZE_MAX && granted != SIZE_MAX) {
        size_t used = resident_bytes();
        left = granted - BT_MIN(granted, used);
    }
    return BT_MIN(available, left);
}

/* Slurm may bind each rank to cores of its own, or bind nothing. Either way the ranks share the
 * allocation. Elsewhere they share one affinity mask. */
int bt_host_cores_per_rank(int ranks)
{
    cpu_set_t mask;
    int allowed = sched_getaffinity(0, sizeof mask, &mask) == 0
                      ? CPU_COUNT(&mask)
                      : (int)sysconf(_SC_NPROCESSORS_ONLN);
    int granted = (int)slurm_number("SLURM_CPUS_ON_NODE"), quota = bt_cgroup_limits_read("").cores;
    int shared = BT_MIN(granted > 0 ? granted : allowed, quota);
    return BT_MAX(1, BT_MIN(allowed, shared / ranks));
}

size_t bt_memlock_raise(void)
{
    struct rlimit limit = {0};
    getrlimit(RLIMIT_MEMLOCK, &limit);
    setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){limit.rlim_max, limit.rlim_max});
    return limit.rlim_max == RLIM_INFINITY ? SIZE_MAX : limit.rlim_max;
}

static bt_path limit_text(size_t bytes)
{
    return bt_path_format("%s",
                          bytes == SIZE_MAX ? "unlimited" : bt_bytes_text((double)bytes).text);
}

bt_path bt_limits_text(void)
{
    struct rlimit files = {0}, locked = {0};
    getrlimit(RLIMIT_NOFILE, &files);
    getrlimit(RLIMIT_MEMLOCK, &locked);
    return bt_path_format("memory %s (%s free), cores %d, open files %ju, memlock %s",
                          limit_text(bt_host_memory_limit()).text,
                          limit_text(bt_host_memory_free()).text, bt_host_cores_per_rank(1),
                          (uintmax_t)files.rlim_cur, limit_text(locked.rlim_max).text);
}
