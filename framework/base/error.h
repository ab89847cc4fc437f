/* Raising and passing on errors. A function that uses BT_TRY holds no resource of its own. */
#ifndef BT_BASE_ERROR_H
#define BT_BASE_ERROR_H

#include <stdarg.h>

#include "blutrain/error.h"

#define BT_PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

/* Records a cause and evaluates to `status`. In the format, %m is errno's text. */
#define BT_FAIL(err, status, ...)                                                                  \
    (bt_error_set((err), (status), __FILE__, __LINE__, __VA_ARGS__), (status))

#define BT_OUT_OF_MEMORY(err) BT_FAIL((err), BT_NO_MEMORY, "out of host memory")

#define BT_TRY(err, call)                                                                          \
    do {                                                                                           \
        if ((call) != BT_OK)                                                                       \
            return bt_error_trace((err), __FILE__, __LINE__);                                      \
    } while (0)

void bt_error_set(bt_error *err, bt_status status, const char *file, int line, const char *format,
                  ...) BT_PRINTF(5);
void bt_error_set_list(bt_error *err, bt_status status, const char *format, va_list arguments);

/* Adds a frame and returns the error's status. */
bt_status bt_error_trace(bt_error *err, const char *file, int line);

/* Puts "CONTEXT: " before the message and returns the error's status. */
bt_status bt_error_prefix(bt_error *err, const char *format, ...) BT_PRINTF(2);

enum { BT_EXIT_DONE = 0, BT_EXIT_FAILED = 1, BT_EXIT_BAD_INPUT = 2, BT_EXIT_STOPPED = 75 };

int bt_exit_status(bt_status status);

#endif
