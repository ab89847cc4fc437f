/* Preloaded into bt-worker, it flips a bit of the weights, or fails an allocation, a file
 * operation or an MPI call. It also aborts a thread that reads the environment.
 * tests/support/injection.py builds it and says how it is driven. */
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <execinfo.h>
#include <fcntl.h>
#include <ftw.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdio_ext.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "train/trainer.h"

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name,bugprone-macro-parentheses) */

#define REAL(name)                                                                                 \
    ({                                                                                             \
        static __typeof__(name) *real;                                                             \
        real ? real : (real = (__typeof__(name) *)dlsym(RTLD_NEXT, #name));                        \
    })

void *__libc_malloc(size_t size);
void *__libc_calloc(size_t count, size_t size);
void *__libc_realloc(void *memory, size_t size);
void *__libc_memalign(size_t alignment, size_t size);
void __libc_free(void *memory);

typedef enum { ALLOCATION, FILE_OPERATION, NO_CALL } call_kind;

static struct {
    call_kind kind;
    long nth; /* or 0 to fail none, and to list each call's stack */
    atomic_long calls;
    int stack_list;
} sweep = {.kind = NO_CALL};

static struct {
    long step; /* after which to flip, or -1 */
    int slot, bit;
    char name[128];
    volatile sig_atomic_t requested;
} flip = {.step = -1, .slot = BT_SLOT_MASTER, .bit = 22};

static volatile bool fails_next_write, fails_mpi, exits_in_mpi;
static bt_trainer *trainer;
static _Thread_local bool is_busy __attribute__((tls_model("initial-exec")));

static void list_stack(void)
{
    void *frames[6];
    uint64_t hash = 0;
    is_busy = true;
    for (int i = backtrace(frames, BT_COUNT(frames)); i-- > 0;)
        hash = hash * 1000003 + (uintptr_t)frames[i];
    (void)!REAL(write)(sweep.stack_list, &hash, sizeof hash);
    is_busy = false;
}

static bool is_nth(call_kind kind)
{
    if (sweep.kind != kind || is_busy)
        return false;
    if (!sweep.nth)
        list_stack();
    if (++sweep.calls != sweep.nth)
        return false;
    errno = kind == ALLOCATION ? ENOMEM : EIO;
    return true;
}

static bool is_in_worker(const void *address)
{
    Dl_info library;
    return dladdr(address, &library) && strstr(library.dli_fname, "bt-worker");
}

/* A getenv off the main thread crashes only if a setenv, such as MPI_Init's, moves the environment
 * just then. This makes that race a certain failure. */
char *getenv(const char *name)
{
    if (gettid() != getpid() && is_in_worker(__builtin_return_address(0))) {
        fprintf(stderr, "injected: a thread of the worker reads %s\n", name);
        abort();
    }
    return REAL(getenv)(name);
}

/* The program's own writes, but not MPI's, nor those of the watchdog, which blocks all signals. */
static bool is_next_write(const void *caller)
{
    sigset_t blocked;
    if (!fails_next_write || !is_in_worker(caller))
        return false;
    pthread_sigmask(SIG_BLOCK, NULL, &blocked);
    if (sigismember(&blocked, SIGTERM) ||
        !__atomic_exchange_n(&fails_next_write, false, __ATOMIC_SEQ_CST))
        return false;
    errno = EIO;
    return true;
}

#define READ_FAILS is_nth(FILE_OPERATION)
#define WRITE_FAILS (READ_FAILS || is_next_write(__builtin_return_address(0)))
#define WRAP(type, name, parameters, arguments, fails, failure)                                    \
    type name parameters                                                                           \
    {                                                                                              \
        return (fails) ? (failure) : REAL(name) arguments;                                         \
    }

/* clang-format off */
WRAP(FILE *, fopen, (const char *p, const char *m), (p, m), READ_FAILS, NULL)
WRAP(FILE *, fopen64, (const char *p, const char *m), (p, m), READ_FAILS, NULL)
WRAP(DIR *, opendir, (const char *p), (p), READ_FAILS, NULL)
WRAP(struct dirent *, readdir, (DIR *d), (d), READ_FAILS, NULL)
WRAP(char *, realpath, (const char *p, char *o), (p, o), READ_FAILS, NULL)
WRAP(int, stat, (const char *p, struct stat *s), (p, s), READ_FAILS, -1)
WRAP(int, lstat, (const char *p, struct stat *s), (p, s), READ_FAILS, -1)
WRAP(int, fstat, (int f, struct stat *s), (f, s), READ_FAILS, -1)
WRAP(int, access, (const char *p, int m), (p, m), READ_FAILS, -1)
WRAP(int, flock, (int f, int o), (f, o), READ_FAILS, -1)
WRAP(int, unlink, (const char *p), (p), READ_FAILS, -1)
WRAP(int, remove, (const char *p), (p), READ_FAILS, -1)
WRAP(int, nftw, (const char *p, __nftw_func_t v, int n, int o), (p, v, n, o), READ_FAILS, -1)
WRAP(int, renameat, (int a, const char *p, int b, const char *q), (a, p, b, q), READ_FAILS, -1)
WRAP(ssize_t, read, (int f, void *b, size_t n), (f, b, n), READ_FAILS, -1)
WRAP(ssize_t, pread, (int f, void *b, size_t n, off_t o), (f, b, n, o), READ_FAILS, -1)
WRAP(ssize_t, pwrite, (int f, const void *b, size_t n, off_t o), (f, b, n, o), WRITE_FAILS, -1)
WRAP(ssize_t, write, (int f, const void *b, size_t n), (f, b, n), f > 2 && WRITE_FAILS, -1)
WRAP(int, ftruncate, (int f, off_t n), (f, n), WRITE_FAILS, -1)
WRAP(int, mkdir, (const char *p, mode_t m), (p, m), WRITE_FAILS, -1)
WRAP(int, rename, (const char *p, const char *q), (p, q), WRITE_FAILS, -1)
WRAP(int, fflush, (FILE *f), (f), f && fileno(f) > 2 && WRITE_FAILS, (__fpurge(f), EOF))
/* clang-format on */

/* No sweep cuts the power, so it need not wait for the disk. */
int fsync(int descriptor)
{
    return WRITE_FAILS ? -1 : sweep.kind == NO_CALL ? REAL(fsync)(descriptor) : 0;
}

static mode_t mode_among(int flags, va_list arguments)
{
    return flags & (O_CREAT | __O_TMPFILE) ? va_arg(arguments, mode_t) : 0;
}

int open(const char *path, int flags, ...)
{
    va_list arguments;
    va_start(arguments, flags);
    mode_t mode = mode_among(flags, arguments);
    va_end(arguments);
    return READ_FAILS ? -1 : REAL(open)(path, flags, mode);
}

int openat(int folder, const char *path, int flags, ...)
{
    va_list arguments;
    va_start(arguments, flags);
    mode_t mode = mode_among(flags, arguments);
    va_end(arguments);
    return READ_FAILS ? -1 : REAL(openat)(folder, path, flags, mode);
}

void *mmap(void *address, size_t size, int protection, int flags, int descriptor, off_t offset)
{
    return is_nth(descriptor < 0 ? ALLOCATION : FILE_OPERATION)
               ? MAP_FAILED
               : REAL(mmap)(address, size, protection, flags, descriptor, offset);
}

void *malloc(size_t size)
{
    return is_nth(ALLOCATION) ? NULL : __libc_malloc(size);
}

void *realloc(void *memory, size_t size)
{
    return is_nth(ALLOCATION) ? NULL : __libc_realloc(memory, size);
}

void *aligned_alloc(size_t alignment, size_t size)
{
    return is_nth(ALLOCATION) ? NULL : __libc_memalign(alignment, size);
}

int posix_memalign(void **memory, size_t alignment, size_t size)
{
    *memory = is_nth(ALLOCATION) ? NULL : __libc_memalign(alignment, size);
    return *memory ? 0 : ENOMEM;
}

static bool has_trainer(void)
{
    return trainer && trainer->stage.plan == &trainer->plan;
}

/* The trainer is known by its size, and then by a pointer into itself. */
void *calloc(size_t count, size_t size)
{
    void *memory = is_nth(ALLOCATION) ? NULL : __libc_calloc(count, size);
    if (count == 1 && size == sizeof *trainer && !has_trainer())
        trainer = memory;
    return memory;
}

void free(void *memory)
{
    if (memory == trainer)
        trainer = NULL;
    __libc_free(memory);
}

/* In the first element of the first parameter with that in its name, or else of a norm's weight. */
static void flip_bit(void)
{
    const bt_store *store = &trainer->plan.store;
    BT_EACH(parameter, store->parameters) {
        if (!strstr(parameter->io.name.text, *flip.name ? flip.name : ".gain"))
            continue;
        const int64_t element = store->buckets.items[parameter->bucket].starts[flip.slot];
        const bool is_on_host = store->offloads && flip.slot >= BT_SLOT_REMAINDER;
        const bt_tensor *slot = &(is_on_host ? store->offloaded : store->slots)[flip.slot];
        const bt_device *device = slot->device;
        char *address = (char *)slot->data + flip.bit / 8 +
                        (element + parameter->first) * (slot->type.dtype == BT_F32 ? 4 : 2);
        unsigned char byte;
        device->backend->download(&device->launch, &byte, address, 1);
        byte ^= 1U << flip.bit % 8;
        device->backend->upload(&device->launch, address, &byte, 1);
        fprintf(stderr, "injected: bit %d of %s flipped after step %lld\n", flip.bit,
                parameter->io.name.text, (long long)trainer->position.step);
        return;
    }
}

/* The worker reads the clock right after each step, when no kernel can overwrite the flip. */
int clock_gettime(clockid_t clock, struct timespec *now)
{
    static int64_t seen;
    if (has_trainer() && trainer->position.step != seen && gettid() == getpid()) {
        bool follows = trainer->position.step == seen + 1;
        seen = trainer->position.step;
        if (follows && (seen == flip.step || flip.requested)) {
            flip.step = -1;
            flip.requested = false;
            flip_bit();
        }
    }
    return REAL(clock_gettime)(clock, now);
}

/* Any MPI's handles fit in these registers. A negative count makes it call its error handler. */
int MPI_Alltoall(void *from, int count, void *type, void *to, int to_count, void *to_type,
                 void *comm);
int MPI_Alltoall(void *from, int count, void *type, void *to, int to_count, void *to_type,
                 void *comm)
{
    if (exits_in_mpi)
        exit(143);
    return REAL(MPI_Alltoall)(from, fails_mpi ? -1 : count, type, to, to_count, to_type, comm);
}

static void take_request(int signal_number)
{
    if (signal_number == SIGRTMIN + 4)
        flip.requested = true;
    else if (signal_number == SIGRTMIN + 6)
        fails_mpi = true;
    else if (signal_number == SIGRTMIN + 7)
        exits_in_mpi = true;
    else
        fails_next_write = true;
}

/* For each line "KIND N" of standard input, forks a run that fails its Nth call of that kind, and
 * prints how it ended. That spares each run the loading of the program. */
static void serve_sweep(void)
{
    prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0); /* zeroing huge pages would take most of each run */
    backtrace(&(void *){0}, 1);            /* loads its library */
    for (char line[64]; fgets(line, sizeof line, stdin);) {
        pid_t child = fork();
        if (child == 0) {
            dup2(open("stderr.txt", O_WRONLY | O_CREAT | O_TRUNC, 0666), STDERR_FILENO);
            dup2(STDERR_FILENO, STDOUT_FILENO);
            dup2(open("/dev/null", O_RDONLY), STDIN_FILENO);
            sweep.nth = strtol(line + 2, NULL, 10);
            if (!sweep.nth)
                sweep.stack_list = open("stacks.bin", O_WRONLY | O_CREAT | O_TRUNC, 0666);
            alarm(120);
            sweep.kind = (call_kind)(line[0] - '0');
            return;
        }
        int status;
        waitpid(child, &status, 0);
        dprintf(STDOUT_FILENO, "%d\n", WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status));
    }
    _exit(0);
}

__attribute__((constructor)) static void start(void)
{
    if (strcmp(program_invocation_short_name, "bt-worker") != 0)
        return;
    const struct sigaction action = {.sa_handler = take_request, .sa_flags = SA_RESTART};
    for (int number = SIGRTMIN + 4; number <= SIGRTMIN + 7; number++)
        sigaction(number, &action, NULL);

    char *planned = getenv("INJECTED_FLIP");
    const char *rank = getenv("PMIX_RANK") ? getenv("PMIX_RANK") : getenv("PMI_RANK");
    if (planned && strtol(planned, &planned, 10) == (rank ? strtol(rank, NULL, 10) : 0)) {
        flip.step = strtol(planned, &planned, 10);
        flip.slot = (int)strtol(planned, &planned, 10);
        flip.bit = (int)strtol(planned, &planned, 10);
        snprintf(flip.name, sizeof flip.name, "%s", planned + strspn(planned, " "));
    }
    if (getenv("INJECTED_SWEEP"))
        serve_sweep();
}

/* NOLINTEND(readability-inconsistent-declaration-parameter-name,bugprone-macro-parentheses) */
