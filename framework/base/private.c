#include "base/private.h"

#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

bt_status bt_private_folder_create(const char *path, bt_error *err)
{
    bt_path copy = bt_path_format("%s", path);
    BT_TRY(err, bt_folder_create(dirname(copy.text), err));
    if (mkdir(path, 0700) != 0 && !bt_folder_exists(path))
        return BT_FAIL(err, BT_FAILED, "cannot create the folder %s: %m", path);
    return BT_OK;
}

/* `publish` is rename() or link(). */
static bt_status write_whole(const char *path, const void *bytes, size_t size, bool is_durable,
                             int (*publish)(const char *, const char *), bt_error *err)
{
    bt_path temporary = bt_path_format("%s.XXXXXX", path);
    int descriptor = mkostemp(temporary.text, O_CLOEXEC);
    if (descriptor < 0)
        return BT_FAIL(err, BT_FAILED, "cannot write %s: %m", path);
    bt_status status = bt_file_write_all(descriptor, bytes, size, path, err);
    if (status == BT_OK && is_durable && fsync(descriptor) != 0)
        status = BT_FAIL(err, BT_FAILED, "cannot write %s: %m", path);
    if ((close(descriptor) != 0 && status == BT_OK) ||
        (status == BT_OK && publish(temporary.text, path) != 0))
        status = BT_FAIL(err, BT_FAILED, "cannot write %s: %m", path);
    if (status != BT_OK || publish == link)
        unlink(temporary.text);
    BT_TRY(err, status);
    return is_durable ? bt_folder_sync(dirname(temporary.text), err) : BT_OK;
}

bt_status bt_private_file_replace(const char *path, const void *bytes, size_t size, bool is_durable,
                                  bt_error *err)
{
    return write_whole(path, bytes, size, is_durable, rename, err);
}

bt_status bt_private_file_create(const char *path, const void *bytes, size_t size, bt_error *err)
{
    return write_whole(path, bytes, size, true, link, err);
}

bt_path bt_state_folder(void)
{
    return bt_user_folder("BT_HOME", "XDG_STATE_HOME", ".local/state");
}

bt_status bt_state_folder_create(bt_error *err)
{
    if (bt_private_folder_create(bt_state_folder().text, err) != BT_OK)
        return BT_FAIL(err, BT_FAILED, "%s; set BT_HOME to a folder for BluTrain's state",
                       err->message);
    return BT_OK;
}
