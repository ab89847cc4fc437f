/* Preloaded into bt-worker by tests/parallel/test_steady_steps.py.
 *
 * Each blocking call on MPI_COMM_WORLD becomes a line of calls-RANK.txt. With STALLED_STEPS=N, all
 * storage stalls for N steps from the third on: file operations block, and so does a read of the
 * mapped tokens. If the main thread meets the stall, the rank ends at once. */
#include <dlfcn.h>
#include <fcntl.h>
#include <glob.h>
#include <mpi.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name,bugprone-macro-parentheses) */

#define REAL(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))

enum { FIRST_STALLED_STEP = 3, STEP_REDUCTION_DOUBLES_MIN = 8 };

static atomic_bool is_stalled, file_has_blocked, mapping_has_blocked;
static void *tokens;
static size_t token_bytes;

static void meet_stall(const char *operation, atomic_bool *has_blocked)
{
    if (is_stalled && gettid() == getpid()) {
        dprintf(STDERR_FILENO, "probe: a step waited for %s\n", operation);
        _exit(1);
    }
    for (; is_stalled; usleep(1000))
        *has_blocked = true;
}

#define STALLS(type, name, parameters, arguments)                                                  \
    type name parameters                                                                           \
    {                                                                                              \
        meet_stall(#name, &file_has_blocked);                                                      \
        return REAL(name) arguments;                                                               \
    }

/* clang-format off */
STALLS(FILE *, fopen, (const char *p, const char *m), (p, m))
STALLS(int, fflush, (FILE *f), (f))
STALLS(int, fsync, (int f), (f))
STALLS(int, stat, (const char *p, struct stat *s), (p, s))
STALLS(int, fstat, (int f, struct stat *s), (f, s))
STALLS(int, access, (const char *p, int m), (p, m))
STALLS(int, rename, (const char *p, const char *q), (p, q))
STALLS(int, renameat, (int a, const char *p, int b, const char *q), (a, p, b, q))
/* clang-format on */

static void meet_stalled_mapping(int signal_number)
{
    (void)signal_number;
    meet_stall("the mapped tokens", &mapping_has_blocked);
}

void *mmap(void *address, size_t size, int protection, int flags, int descriptor, off_t offset)
{
    void *mapped = REAL(mmap)(address, size, protection, flags, descriptor, offset);
    char link[64], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    if (readlink(link, path, sizeof path - 1) > 0 && strstr(path, "/tokens.npy")) {
        tokens = mapped;
        token_bytes = size;
    }
    return mapped;
}

/* It sleeps only when its queue is full. */
static bool prefetcher_sleeps(void)
{
    glob_t threads;
    bool sleeps = false;
    glob("/proc/self/task/*/stat", 0, NULL, &threads);
    for (size_t i = 0; i < threads.gl_pathc; i++) {
        char line[256] = "";
        const int file = open(threads.gl_pathv[i], O_RDONLY);
        sleeps |= read(file, line, sizeof line - 1) > 0 && strstr(line, "(bt-prefetch) S");
        close(file);
    }
    globfree(&threads);
    return sleeps;
}

static void count_step(int rank)
{
    static long step;
    const char *stalled_steps = getenv("STALLED_STEPS");
    if (stalled_steps && ++step == FIRST_STALLED_STEP) {
        while (!prefetcher_sleeps())
            usleep(1000);
        sigaction(SIGSEGV, &(struct sigaction){.sa_handler = meet_stalled_mapping}, NULL);
        is_stalled = true;
        mprotect(tokens, token_bytes, PROT_NONE);
    } else if (stalled_steps && step == FIRST_STALLED_STEP + strtol(stalled_steps, NULL, 10)) {
        while (!mapping_has_blocked || (rank == 0 && !file_has_blocked))
            usleep(1000);
        dprintf(STDERR_FILENO, "probe: rank %d reached step %ld during the stall\n", rank, step);
        mprotect(tokens, token_bytes, PROT_READ);
        is_stalled = false;
    }
}

static void list_call(const char *name, int count, MPI_Comm comm)
{
    static int list;
    int rank;
    if (comm != MPI_COMM_WORLD)
        return;
    PMPI_Comm_rank(comm, &rank);
    char path[32];
    snprintf(path, sizeof path, "calls-%d.txt", rank);
    list = list ? list : open(path, O_WRONLY | O_CREAT | O_TRUNC, 0666);
    dprintf(list, "%s %d\n", name, count);
    if (strcmp(name, "Allreduce") == 0 && count >= STEP_REDUCTION_DOUBLES_MIN)
        count_step(rank);
}

#define LISTED(name, parameters, arguments, count)                                                 \
    int MPI_##name parameters                                                                      \
    {                                                                                              \
        list_call(#name, count, c);                                                                \
        return PMPI_##name arguments;                                                              \
    }

/* clang-format off */
LISTED(Allreduce, (const void *a, void *b, int n, MPI_Datatype t, MPI_Op o, MPI_Comm c), (a, b, n, t, o, c), n)
LISTED(Allgather, (const void *a, int n, MPI_Datatype t, void *b, int m, MPI_Datatype u, MPI_Comm c), (a, n, t, b, m, u, c), n)
LISTED(Bcast, (void *a, int n, MPI_Datatype t, int r, MPI_Comm c), (a, n, t, r, c), n)
LISTED(Barrier, (MPI_Comm c), (c), 0)
LISTED(Send, (const void *a, int n, MPI_Datatype t, int r, int g, MPI_Comm c), (a, n, t, r, g, c), n)
LISTED(Comm_split_type, (MPI_Comm c, int t, int k, MPI_Info i, MPI_Comm *o), (c, t, k, i, o), 0)
/* clang-format on */

/* NOLINTEND(readability-inconsistent-declaration-parameter-name,bugprone-macro-parentheses) */
