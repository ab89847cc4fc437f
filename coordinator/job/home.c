#include "coordinator/job/home.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/private.h"

/* Not under XDG_RUNTIME_DIR or TMPDIR: the first goes at logout, and the second differs between
 * logins, while running jobs must find the next coordinator where they left the last. */
static bt_status prepare_socket(bt_home *home, bt_error *err)
{
    const char *chosen = getenv("BT_SOCKETS");
    bt_path folder = chosen && *chosen ? bt_path_format("%s", chosen)
                                       : bt_path_format("/tmp/blutrain-%u", (unsigned)geteuid());
    BT_TRY(err, bt_private_folder_create(folder.text, err));
    struct stat info;
    if (*folder.text != '/' || lstat(folder.text, &info) != 0 || !S_ISDIR(info.st_mode) ||
        info.st_uid != geteuid() || (info.st_mode & (S_IRWXG | S_IRWXO)))
        return BT_FAIL(err, BT_FAILED,
                       "%s is not a folder that only this account can enter; set BT_SOCKETS to the "
                       "absolute path of one on local disk",
                       folder.text);
    home->socket = bt_path_format("%s/%016" PRIx64, folder.text,
                                  XXH64(home->folder.text, strlen(home->folder.text), 0));
    /* The backends' paths have the same length, as a socket's path is limited to 107 bytes. */
    home->local_backend = home->network_backend = home->socket;
    home->local_backend.text[strlen(home->socket.text) - 1] = 'l';
    home->network_backend.text[strlen(home->socket.text) - 1] = 'r';
    home->lock = bt_path_format("%s.lock", home->socket.text);
    home->address = bt_path_format("ipc://%s", home->socket.text);
    return BT_OK;
}

bt_status bt_home_prepare(bt_home *home, bt_error *err)
{
    bt_path folder = bt_state_folder();
    BT_TRY(err, bt_state_folder_create(err));
    if (!realpath(folder.text, home->folder.text))
        return BT_FAIL(err, BT_FAILED, "cannot find the folder %s: %m", folder.text);
    return prepare_socket(home, err);
}

bt_status bt_lock_take(const char *path, int *descriptor, bt_error *err)
{
    *descriptor = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (*descriptor < 0)
        return BT_FAIL(err, BT_FAILED, "cannot open %s: %m", path);
    if (fcntl(*descriptor, F_OFD_SETLK, &(struct flock){.l_type = F_WRLCK}) == 0)
        return BT_OK;
    bt_status status = errno == EAGAIN || errno == EACCES
                           ? BT_OK
                           : BT_FAIL(err, BT_FAILED,
                                     "cannot lock %s: %m; set BT_HOME to a folder on a file system "
                                     "that has locks",
                                     path);
    close(*descriptor);
    *descriptor = -1;
    return status;
}

bool bt_lock_is_held(const char *path)
{
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0)
        return false;
    struct flock lock = {.l_type = F_RDLCK};
    bool held = fcntl(descriptor, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
    close(descriptor);
    return held;
}
