#include "coordinator/daemon/reserve.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

enum { RESERVE_BYTES = 512 << 10, PART_BYTES = 64 << 10 };

static bt_path reserve_path(const bt_home *home)
{
    return bt_path_format("%s/jobs.reserve", home->folder.text);
}

void bt_reserve_fill(const bt_home *home)
{
    bt_path path = reserve_path(home);
    int descriptor = open(path.text, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
    if (descriptor < 0)
        return;
    struct stat info;
    /* A failed posix_fallocate() may keep the blocks that it got, and so fill the disk. */
    if (fstat(descriptor, &info) == 0 && info.st_size < RESERVE_BYTES &&
        posix_fallocate(descriptor, 0, RESERVE_BYTES) != 0 &&
        ftruncate(descriptor, info.st_size) != 0)
        unlink(path.text);
    close(descriptor);
}

bool bt_reserve_spend(const bt_home *home)
{
    bt_path path = reserve_path(home);
    struct stat info;
    if (lstat(path.text, &info) != 0 || !S_ISREG(info.st_mode))
        return false;
    return (info.st_size > PART_BYTES && truncate(path.text, info.st_size - PART_BYTES) == 0) ||
           unlink(path.text) == 0;
}
