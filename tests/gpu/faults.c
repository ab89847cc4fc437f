/* Preloaded into a test's ranks. Once the file $FAULT_FILE exists, rank 1 of the first attempt has
 * the fault that $FAULT names: "reset" and "silence" in NCCL's sockets, or "hang" in its stream. */
#include <dlfcn.h>
#include <errno.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

static bool is_set_to(const char *variable, const char *value)
{
    const char *found = getenv(variable);
    return found && strcmp(found, value) == 0;
}

static bool strikes(const char *fault)
{
    const char *file = getenv("FAULT_FILE");
    return file && is_set_to("FAULT", fault) && is_set_to("OMPI_COMM_WORLD_RANK", "1") &&
           is_set_to("BT_JOB_ATTEMPT", "1") && access(file, F_OK) == 0;
}

static bool is_nccl(const void *address)
{
    Dl_info caller;
    return dladdr(address, &caller) && strstr(caller.dli_fname, "libnccl");
}

/* Nothing gets through in either direction, as with a cut cable. */
static bool is_cut(const void *caller)
{
    bool resets = strikes("reset");
    if (!(resets || strikes("silence")) || !is_nccl(caller))
        return false;
    errno = resets ? ECONNRESET : EAGAIN;
    return true;
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc's names are reserved. */
ssize_t send(int socket, const void *bytes, size_t size, int flags)
{
    return is_cut(__builtin_return_address(0)) ? -1 : sendto(socket, bytes, size, flags, NULL, 0);
}

ssize_t recv(int socket, void *bytes, size_t size, int flags)
{
    return is_cut(__builtin_return_address(0)) ? -1
                                               : recvfrom(socket, bytes, size, flags, NULL, NULL);
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */

static void never_return(void *unused)
{
    (void)unused;
    for (;;)
        pause();
}

/* The runtime was loaded with the CUDA module, where RTLD_NEXT does not look. */
static void *runtime_function(const char *name, const void *caller)
{
    Dl_info module;
    dladdr(caller, &module);
    return dlsym(dlopen(module.dli_fname, RTLD_LAZY | RTLD_NOLOAD), name);
}

int cudaGraphLaunch(void *graph, void *stream);
int cudaGraphLaunch(void *graph, void *stream)
{
    const void *caller = __builtin_return_address(0);
    int (*launch_graph)(void *, void *) = runtime_function("cudaGraphLaunch", caller);
    int (*launch_function)(void *, void (*)(void *), void *) =
        runtime_function("cudaLaunchHostFunc", caller);
    if (strikes("hang"))
        launch_function(stream, never_return, NULL);
    return launch_graph(graph, stream);
}
