#include "base/nfs.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

/* Close-to-open consistency: opening a folder fetches its attributes, and if they have changed the
 * client drops the names that it has cached. See nfs(5). */
void bt_nfs_revalidate(const char *folder)
{
    int saved = errno, descriptor = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (descriptor >= 0)
        close(descriptor);
    errno = saved;
}

void bt_nfs_revalidate_parent(const char *path)
{
    char copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", path);
    bt_nfs_revalidate(dirname(copy));
    int saved = errno;
    (void)!link("/", path); /* fails, after a lookup that FUSE too does not answer from its cache */
    errno = saved;
}
