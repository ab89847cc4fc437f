#include "runtime/kernel_cache.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/activity.h"
#include "base/log.h"
#include "base/nfs.h"
#include "ops/call.h"

/* Raise it when bt-compile makes other code from the same source. */
enum { LOWERING_VERSION = 1 };

enum { KERNELS_PER_CALL = 32 };

bt_path bt_kernel_folder(void)
{
    const char *own = getenv("BT_KERNEL_CACHE");
    if (own && *own)
        return bt_path_format("%s", own);
    return bt_path_format("%s/kernels",
                          bt_user_folder("BT_CACHE", "XDG_CACHE_HOME", ".cache").text);
}

const char *bt_kernel_flavour(bt_target target)
{
    return target == BT_TARGET_CUDA ? "ptx" : bt_cpu_instruction_set();
}

const char *const *bt_kernel_flavours(bt_target target)
{
    static const char *const gpu[] = {"ptx", NULL};
    static const char *const cpu[] = {
#ifdef __x86_64__
        "avx512", "avx2",
#endif
        "portable", NULL};
    return target == BT_TARGET_CUDA ? gpu : cpu;
}

bt_path bt_kernel_path(const bt_generated *kernel, const char *flavour)
{
    XXH128_hash_t hash =
        XXH3_128bits_withSeed(kernel->source, strlen(kernel->source), LOWERING_VERSION);
    return bt_path_format("%s/%016" PRIx64 "%016" PRIx64 ".%s", bt_kernel_folder().text,
                          hash.high64, hash.low64, flavour);
}

/* `arguments` has room for the program's name at its start. */
static bool run_compiler(char **arguments, bool quietly)
{
    bt_path program = bt_compiler_path();
    arguments[0] = program.text;
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    for (int stream = STDOUT_FILENO; quietly && stream <= STDERR_FILENO; stream++)
        posix_spawn_file_actions_addopen(&actions, stream, "/dev/null", O_WRONLY, 0);
    pid_t child;
    int status = -1;
    if (posix_spawn(&child, program.text, &actions, NULL, arguments, environ) == 0)
        while (waitpid(child, &status, 0) < 0 && errno == EINTR)
            continue;
    posix_spawn_file_actions_destroy(&actions);
    arguments[0] = NULL;
    return status == 0;
}

bool bt_compiler_runs(void)
{
    static bool asked, runs;
    if (!asked)
        runs = run_compiler((char *[]){NULL, "--help", NULL}, true);
    asked = true;
    return runs;
}

bool bt_kernels_are_obtainable(const bt_graph *g, bt_target target)
{
    static bool warned;
    bool cached = true;
    bt_nfs_revalidate(bt_kernel_folder().text);
    BT_EACH(kernel, g->generated)
        cached &= bt_file_exists(bt_kernel_path(kernel, bt_kernel_flavour(target)).text);
    if (cached || bt_compiler_runs())
        return true;
    if (!warned)
        bt_log(BT_LOG_WARNING,
               "bt-compile does not run here and %s lacks this job's kernels, so it goes on "
               "unfused: install MLIR 19 and build again, or run `bt compile` where there is one",
               bt_kernel_folder().text);
    warned = true;
    return false;
}

/* The folder holds code, so nobody else may write to it. */
static bt_status create_folder(bt_error *err)
{
    bt_path folder = bt_kernel_folder();
    if (bt_folder_exists(folder.text))
        return BT_OK;
    BT_TRY(err, bt_folder_create(folder.text, err));
    chmod(folder.text, S_IRWXU);
    return BT_OK;
}

typedef struct {
    bt_path path, temporary, temporary_source;
} compilation;

/* The first to finish wins, and nobody replaces its file: on NFS that would kill a rank of another
 * host that has the old one mapped. A file system without hard links gets a rename. */
static bt_status publish(const char *temporary, const char *path, bt_error *err)
{
    if (link(temporary, path) == 0 || errno == EEXIST)
        return BT_OK;
    if (errno == EPERM || errno == ENOTSUP)
        return bt_file_move(temporary, path, err);
    return BT_FAIL(err, BT_FAILED, "cannot write %s: %m", path);
}

/* Each kernel's source goes beside it, as PATH.mlir. `count` is set to the compilations that were
 * begun. */
static bt_status compile_missing(const bt_generated *kernels, size_t kernel_count,
                                 const char *flavour, compilation *pending, size_t *count,
                                 bt_error *err)
{
    char *arguments[KERNELS_PER_CALL + 4] = {NULL, "--target", (char *)flavour};
    char host[64] = "";
    gethostname(host, sizeof host - 1);
    for (const bt_generated *kernel = kernels; kernel < kernels + kernel_count; kernel++) {
        compilation *c = &pending[*count];
        c->path = bt_kernel_path(kernel, flavour);
        if (bt_file_exists(c->path.text))
            continue;
        c->temporary = bt_path_format("%s.%s.%d.%zu", c->path.text, host, (int)getpid(), *count);
        c->temporary_source = bt_path_format("%s.mlir", c->temporary.text);
        arguments[3 + (*count)++] = c->temporary_source.text;
        BT_TRY(err, create_folder(err));
        BT_TRY(err, bt_file_replace(c->temporary_source.text, kernel->source,
                                    strlen(kernel->source), err));
    }
    bt_activity_note("compiling kernels");
    bool compiled = *count == 0 || run_compiler(arguments, false);
    for (const compilation *c = pending; c < pending + *count; c++) {
        BT_TRY(err, publish(c->temporary_source.text, bt_path_format("%s.mlir", c->path.text).text,
                            err));
        if (compiled)
            BT_TRY(err, publish(c->temporary.text, c->path.text, err));
    }
    return compiled ? BT_OK : BT_FAIL(err, BT_FAILED, "bt-compile failed");
}

static bt_status build_some(const bt_generated *kernels, size_t kernel_count, const char *flavour,
                            compilation *pending, bt_error *err)
{
    size_t count = 0;
    bt_nfs_revalidate(bt_kernel_folder().text);
    bt_status status = compile_missing(kernels, kernel_count, flavour, pending, &count, err);
    for (const compilation *c = pending; c < pending + count; c++) {
        unlink(c->temporary.text);
        unlink(c->temporary_source.text);
    }
    return status;
}

bt_status bt_kernels_build(const bt_graph *g, const char *flavour, bt_error *err)
{
    compilation *pending = malloc(KERNELS_PER_CALL * sizeof *pending);
    bt_status status = pending ? BT_OK : BT_OUT_OF_MEMORY(err);
    for (size_t i = 0; i < g->generated.count && status == BT_OK; i += KERNELS_PER_CALL)
        status =
            build_some(g->generated.items + i, BT_MIN(g->generated.count - i, KERNELS_PER_CALL),
                       flavour, pending, err);
    free(pending);
    if (status != BT_OK)
        bt_error_prefix(
            err, "cannot make kernels (choose another BT_CACHE, or set train.compile to false)");
    return status;
}
