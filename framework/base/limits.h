/* What this process may use of its machine: the limits of its cgroups, of its Slurm allocation, and
 * of setrlimit(). */
#ifndef BT_BASE_LIMITS_H
#define BT_BASE_LIMITS_H

#include "base/files.h"

typedef struct {
    size_t memory_bytes;      /* the tightest limit, or SIZE_MAX */
    size_t free_memory_bytes; /* the least that any limit leaves, counting page cache as free */
    int cores;                /* by the tightest CPU quota, or INT_MAX */
} bt_cgroup_limits;

/* Of this process's cgroups and all their ancestors, v1 and v2: Slurm sets its limits on the job's
 * cgroup, and runs tasks in cgroups below it. `root` is "", or a folder that stands in for "/". */
bt_cgroup_limits bt_cgroup_limits_read(const char *root);

/* The memory that the job has on this machine, or SIZE_MAX if nothing limits it. */
size_t bt_host_memory_limit(void);

/* What the job's processes on this machine can still allocate, together. */
size_t bt_host_memory_free(void);

/* The cores for each of `ranks` ranks on this machine; at least one. */
int bt_host_cores_per_rank(int ranks);

/* Raises the soft limit of locked memory to the hard one, and returns it; SIZE_MAX is unlimited.
 * InfiniBand pins its buffers, and Slurm hands a job the soft limit of whoever ran sbatch. */
size_t bt_memlock_raise(void);

/* All the limits, as one line for people. */
bt_path bt_limits_text(void);

#endif
