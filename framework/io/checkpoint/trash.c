#include "io/checkpoint/trash.h"

static void *empty(void *argument)
{
    bt_trash *trash = argument;
    (void)bt_folder_remove(trash->path.text, &trash->error);
    return NULL;
}

bt_status bt_trash_put(bt_trash *trash, const char *folder, bt_error *err)
{
    BT_TRY(err, bt_trash_await_empty(trash, err));
    BT_TRY(err, bt_file_move(folder, trash->path.text, err));
    if (!bt_thread_start(&trash->remover, empty, trash))
        empty(trash);
    return BT_OK;
}

bt_status bt_trash_await_empty(bt_trash *trash, bt_error *err)
{
    bt_thread_join(&trash->remover);
    if (trash->error.status != BT_OK)
        *err = trash->error;
    return trash->error.status;
}
