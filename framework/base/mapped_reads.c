#include "base/mapped_reads.h"

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>

static _Thread_local sigjmp_buf *volatile escape;
static struct sigaction earlier_action;

static void on_bus_error(int signal_number)
{
    if (escape)
        siglongjmp(*escape, 1);
    sigaction(signal_number, &earlier_action, NULL);
    raise(signal_number);
}

/* SA_NODEFER leaves the signal mask alone, so that no read pays a system call to save it. */
static void install_handler(void)
{
    struct sigaction action = {.sa_handler = on_bus_error, .sa_flags = SA_NODEFER};
    sigaction(SIGBUS, &action, &earlier_action);
}

bool bt_read_mapped(void (*read)(void *context), void *context)
{
    static pthread_once_t installed = PTHREAD_ONCE_INIT;
    pthread_once(&installed, install_handler);
    sigjmp_buf here, *outer = escape;
    if (sigsetjmp(here, 0)) {
        escape = outer;
        return false;
    }
    escape = &here;
    read(context);
    escape = outer;
    return true;
}
