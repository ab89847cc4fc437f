/* Removes a checkpoint while training goes on: a file system takes seconds to free gigabytes. */
#ifndef BT_IO_CHECKPOINT_TRASH_H
#define BT_IO_CHECKPOINT_TRASH_H

#include "base/files.h"
#include "base/thread.h"

typedef struct {
    bt_path path; /* on the checkpoints' file system */
    bt_thread remover;
    bt_error error;
} bt_trash;

/* The folder is moved at once, so that a crash leaves no half of it in sight. */
bt_status bt_trash_put(bt_trash *trash, const char *folder, bt_error *err);

bt_status bt_trash_await_empty(bt_trash *trash, bt_error *err);

#endif
