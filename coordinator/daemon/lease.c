#include "coordinator/daemon/lease.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/array.h"
#include "base/clock.h"
#include "base/private.h"
#include "coordinator/daemon/reserve.h"
#include "coordinator/job/job.h"

enum { RENEW_SECONDS = 3 };

static bt_path leases_folder(const bt_home *home)
{
    return bt_path_format("%s/leases", home->folder.text);
}

static bt_path lease_path(const bt_home *home, int64_t number)
{
    return bt_path_format("%s/%" PRId64, leases_folder(home).text, number);
}

static bt_path own_place(const bt_home *home)
{
    char host[256] = {0};
    gethostname(host, sizeof host - 1);
    return bt_path_format("%s:%s", host, home->socket.text);
}

/* The highest lease number, or -1, with errno, after a transient error. */
static int64_t highest_number(const bt_home *home)
{
    int64_t highest = 0;
    DIR *folder = opendir(leases_folder(home).text);
    if (!folder)
        return bt_errno_is_lasting(errno) ? 0 : -1;
    for (const struct dirent *entry; (errno = 0, entry = readdir(folder));) {
        char *end;
        int64_t number = strtoll(entry->d_name, &end, 10);
        if (!*end && number > highest)
            highest = number;
    }
    int failure = errno;
    closedir(folder);
    errno = failure;
    return failure ? -1 : highest;
}

bt_lease bt_lease_find(const bt_home *home)
{
    int64_t number = highest_number(home);
    if (number < 0)
        return (bt_lease){.failure = errno};
    Bt__Lease *record = bt_record_read(lease_path(home, number).text, &bt__lease__descriptor);
    bool is_known = record || errno == EINVAL || bt_errno_is_lasting(errno);
    return (bt_lease){record, .number = number, .failure = is_known ? 0 : errno};
}

/* A file's mtime, or -1 after a transient error. Opening the file makes NFS ask its server. */
static time_t changed_at(const char *path)
{
    struct stat info = {0};
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0)
        return bt_errno_is_lasting(errno) ? 0 : -1;
    bool is_known = fstat(descriptor, &info) == 0;
    close(descriptor);
    return is_known ? info.st_mtime : -1;
}

bool bt_lease_is_held_elsewhere(const bt_home *home, const bt_lease *lease)
{
    if (!lease->record || strcmp(lease->record->place, own_place(home).text) == 0)
        return false;
    /* Touching the folder reads the file server's clock, which also stamped the lease. */
    utimensat(AT_FDCWD, leases_folder(home).text, NULL, 0);
    time_t renewed = changed_at(lease_path(home, lease->number).text);
    return renewed < 0 || changed_at(leases_folder(home).text) < renewed + BT_LEASE_SECONDS;
}

bt_status bt_lease_prepare(const bt_home *home, bt_lease *lease, bt_error *err)
{
    if (lease->failure)
        return BT_FAIL(err, BT_FAILED, "cannot read the lease in %s: %s; try again",
                       leases_folder(home).text, strerror(lease->failure));
    if (!lease->record && !(lease->record = bt__lease__unpack(NULL, 0, NULL)))
        return BT_OUT_OF_MEMORY(err);
    Bt__Lease *record = lease->record;
    char **keys[] = {&record->private_key, &record->secret, &record->metrics_token};
    for (size_t i = 0; i < BT_COUNT(keys); i++) {
        bt_key key;
        BT_TRY(err, bt_key_generate(&key, err));
        if (!**keys[i])
            bt_job_set_text(keys[i], key.text);
    }
    bt_job_set_text(&record->place, own_place(home).text);
    lease->number++;
    return BT_OK;
}

bt_status bt_lease_take(const bt_home *home, bt_lease *lease, bool *taken, bt_error *err)
{
    bt_path path = lease_path(home, lease->number);
    BT_TRY(err, bt_private_folder_create(leases_folder(home).text, err));
    bt_status status = bt_record_write(path.text, &lease->record->base, BT_RECORD_EXCLUSIVE, err);
    while (status != BT_OK && !bt_file_exists(path.text) && bt_reserve_spend(home))
        status = bt_record_write(path.text, &lease->record->base, BT_RECORD_EXCLUSIVE, err);
    int64_t highest = highest_number(home);
    *taken = status == BT_OK && highest == lease->number;
    /* The previous lease stays, for a reader that has just listed the folder. */
    if (*taken)
        unlink(lease_path(home, lease->number - 2).text);
    return highest >= lease->number ? BT_OK : status;
}

bt_status bt_lease_renew(const bt_home *home, bt_lease *lease, bt_error *err)
{
    int64_t highest = highest_number(home);
    int failure = errno;
    lease->is_lost |= highest >= 0 && highest != lease->number;
    if (lease->is_lost)
        return BT_FAIL(err, BT_FAILED,
                       "%s has been removed, or another coordinator has taken it over",
                       home->folder.text);
    if (bt_clock_seconds() >= lease->renewed_at + RENEW_SECONDS) {
        utimensat(AT_FDCWD, lease_path(home, lease->number).text, NULL, 0);
        lease->renewed_at = bt_clock_seconds();
    }
    if (highest < 0)
        return BT_FAIL(err, BT_FAILED, "the coordinator cannot read %s: %s; try again",
                       leases_folder(home).text, strerror(failure));
    return BT_OK;
}

void bt_lease_release(const bt_home *home, const bt_lease *lease)
{
    utimensat(AT_FDCWD, lease_path(home, lease->number).text, (struct timespec[2]){0}, 0);
}
