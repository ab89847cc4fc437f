/* Starting other programs. Arguments are passed as they are, never through a shell. */
#ifndef BT_COORDINATOR_JOB_PROCESS_H
#define BT_COORDINATOR_JOB_PROCESS_H

#include <sys/types.h>

#include "base/array.h"
#include "base/files.h"

/* An argument list or an environment, which owns its strings and ends with NULL. Start it as {0}.
 * Running out of memory is remembered, and reported when they are used. */
typedef struct {
    BT_ARRAY(char *) list;
    bool incomplete;
} bt_strings;

#define BT_WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})

void bt_strings_add(bt_strings *strings, const char *format, ...) BT_PRINTF(2);
void bt_strings_append(bt_strings *strings, const char *const *words); /* which end with NULL */
void bt_strings_clear(bt_strings *strings);

typedef struct {
    const bt_strings *arguments;   /* the first is a path, or a name in this process's PATH */
    const bt_strings *environment; /* or NULL for this process's */
    const char *folder;            /* or NULL for this process's */
    int output, errors;      /* descriptors for its standard streams, or 0 for this process's */
    int inherited;           /* a descriptor that it keeps open, or 0 */
    int parent_death_signal; /* or 0 */
} bt_process;

/* The child's stdin is /dev/null, and it leads a new session, so the terminal's signals do not
 * reach it. The caller reaps it. */
bt_status bt_process_start(const bt_process *process, pid_t *pid, bt_error *err);

/* Waits for a child. A death by signal N gives 128 + N. */
int bt_process_wait(pid_t pid);

/* Runs a program to its end and keeps the start of its standard output, less the last line break.
 * Unless it exits with 0, its standard error becomes the message, with BT_BAD_INPUT for status 2.
 * `environment` may be NULL. */
bt_status bt_process_read(const char *const *words, const bt_strings *environment, char *output,
                          size_t size, bt_error *err);

/* A nameless file for a child's output, or -1. Reading it closes it. */
int bt_capture_open(void);
void bt_capture_read(int capture, char *text, size_t size);

/* Replaces this process, and so returns only on failure. */
bt_status bt_process_exec(const bt_strings *arguments, bt_error *err);

#endif
