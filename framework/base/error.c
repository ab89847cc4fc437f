#include "base/error.h"

#include <stdio.h>
#include <string.h>

void bt_error_set_list(bt_error *err, bt_status status, const char *format, va_list arguments)
{
    /* Formatted aside, since an argument may be the old message. */
    char message[BT_ERROR_MESSAGE_MAX];
    vsnprintf(message, sizeof message, format, arguments);
    memcpy(err->message, message, strlen(message) + 1);
    err->status = status;
    err->frame_count = 0;
}

void bt_error_set(bt_error *err, bt_status status, const char *file, int line, const char *format,
                  ...)
{
    va_list arguments;
    va_start(arguments, format);
    bt_error_set_list(err, status, format, arguments);
    va_end(arguments);
    bt_error_trace(err, file, line);
}

bt_status bt_error_trace(bt_error *err, const char *file, int line)
{
    if (err->frame_count < BT_ERROR_FRAMES_MAX) {
        err->frames[err->frame_count].file = file;
        err->frames[err->frame_count++].line = line;
    }
    return err->status;
}

bt_status bt_error_prefix(bt_error *err, const char *format, ...)
{
    char joined[2 * BT_ERROR_MESSAGE_MAX + 2];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(joined, BT_ERROR_MESSAGE_MAX, format, arguments);
    va_end(arguments);
    size_t length = strlen(joined);
    snprintf(joined + length, sizeof joined - length, ": %s", err->message);
    joined[BT_ERROR_MESSAGE_MAX - 1] = '\0';
    memcpy(err->message, joined, strlen(joined) + 1);
    return err->status;
}

int bt_exit_status(bt_status status)
{
    if (status == BT_OK)
        return BT_EXIT_DONE;
    return status == BT_FAILED ? BT_EXIT_FAILED : BT_EXIT_BAD_INPUT;
}
