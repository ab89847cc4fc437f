#include "base/files.h"

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <libgen.h>
#include <link.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/nfs.h"

enum { PROBE_TRIES = 4, PROBE_PAUSE_MICROSECONDS = 5000 };

bt_path bt_path_format(const char *format, ...)
{
    bt_path path;
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(path.text, sizeof path.text, format, arguments);
    va_end(arguments);
    /* A truncated path could name another file, so it is replaced by a name that is too long to
     * exist. */
    if (length < 0 || length >= BT_PATH_MAX) {
        memset(path.text, '~', BT_PATH_MAX - 1);
        path.text[BT_PATH_MAX - 1] = '\0';
    }
    return path;
}

/* Programs are in bin/, and the shared library in lib/. */
bt_path bt_installed_path(const char *relative)
{
    char own[BT_PATH_MAX];
    Dl_info info;
    struct link_map *object = NULL;
    dladdr1((void *)bt_installed_path, &info, (void **)&object, RTLD_DL_LINKMAP);
    if (!realpath(object && *object->l_name ? object->l_name : "/proc/self/exe", own))
        return bt_path_format("%s", relative);
    return bt_path_format("%s/%s", dirname(dirname(own)), relative);
}

bt_path bt_compiler_path(void)
{
    const char *chosen = getenv("BT_COMPILER");
    return chosen ? bt_path_format("%s", chosen) : bt_installed_path("bin/bt-compile");
}

bt_path bt_user_folder(const char *variable, const char *xdg_variable, const char *home_default)
{
    const char *own = getenv(variable), *xdg = getenv(xdg_variable), *home = getenv("HOME");
    if (own && *own)
        return bt_path_format("%s", own);
    if (xdg && *xdg)
        return bt_path_format("%s/blutrain", xdg);
    if (!home || !*home) {
        const struct passwd *account = getpwuid(getuid());
        home = account ? account->pw_dir : ".";
    }
    return bt_path_format("%s/%s/blutrain", home, home_default);
}

bool bt_errno_is_lasting(int number)
{
    switch (number) {
    case ENOENT:
    case ENOTDIR:
    case EISDIR:
    case EACCES:
    case EPERM:
    case EROFS:
    case ELOOP:
    case ENAMETOOLONG:
    case ENXIO: /* a socket */
        return true;
    default:
        return false;
    }
}

bt_status bt_path_probe(const char *path, bt_path_kind *kind, bt_error *err)
{
    struct stat info;
    *kind = BT_PATH_MISSING;
    if (stat(path, &info) == 0)
        *kind = S_ISDIR(info.st_mode) ? BT_PATH_FOLDER : BT_PATH_FILE;
    else if (errno != ENOENT && errno != ENOTDIR)
        return BT_FAIL_ERRNO(err, "cannot read %s: %m", path);
    return BT_OK;
}

void bt_path_refresh(const char *path)
{
    bt_path copy = bt_path_format("%s", path);
    const char *parent = dirname(copy.text);
    if (strlen(parent) < strlen(path))
        bt_path_refresh(parent);
    bt_nfs_revalidate_parent(path);
    bt_nfs_revalidate(path);
}

/* A missing file often leads to a default, so one transient error must not count as missing. */
static bt_path_kind kind_with_retries(const char *path)
{
    bt_path_kind kind;
    for (int tries = 1;
         bt_path_probe(path, &kind, &(bt_error){0}) == BT_FAILED && tries < PROBE_TRIES; tries++)
        usleep(PROBE_PAUSE_MICROSECONDS);
    return kind;
}

bool bt_file_exists(const char *path)
{
    return kind_with_retries(path) == BT_PATH_FILE;
}

bool bt_folder_exists(const char *path)
{
    return kind_with_retries(path) == BT_PATH_FOLDER;
}

int bt_folder_count(const char *path)
{
    bt_names_list names = {0};
    int count = bt_folder_list(path, &names, &(bt_error){0}) == BT_OK ? (int)names.count : -1;
    bt_names_list_release(&names);
    return count;
}

static bt_status read_names(DIR *folder, const char *path, bt_names_list *names, bt_error *err)
{
    for (const struct dirent *entry; (errno = 0, entry = readdir(folder));) {
        if (strcmp(entry->d_name, ".") == 0 || strcmp(entry->d_name, "..") == 0)
            continue;
        char *name = strdup(entry->d_name);
        if (!name || !BT_PUSH(*names, name)) {
            free(name);
            return BT_OUT_OF_MEMORY(err);
        }
    }
    return errno ? BT_FAIL_ERRNO(err, "cannot read %s: %m", path) : BT_OK;
}

bt_status bt_folder_list(const char *path, bt_names_list *names, bt_error *err)
{
    DIR *folder = opendir(path);
    if (!folder)
        return BT_FAIL_ERRNO(err, "cannot read %s: %m", path);
    bt_status status = read_names(folder, path, names, err);
    closedir(folder);
    return status;
}

void bt_names_list_release(bt_names_list *names)
{
    BT_EACH(name, *names)
        free(*name);
    free(names->items);
    *names = (bt_names_list){0};
}

static bt_status map_descriptor(int descriptor, const char *path, bt_mapping *out, bt_error *err)
{
    struct stat info;
    if (fstat(descriptor, &info) != 0)
        return BT_FAIL_ERRNO(err, "cannot read %s: %m", path);
    if (!S_ISREG(info.st_mode))
        return BT_FAIL(err, BT_BAD_INPUT, "%s is not a regular file", path);
    if (info.st_size == 0)
        return BT_OK;
    void *bytes = mmap(NULL, (size_t)info.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (bytes == MAP_FAILED)
        return BT_FAIL(err, BT_FAILED, "cannot map %s: %m", path);
    *out = (bt_mapping){bytes, (size_t)info.st_size, info.st_ino, info.st_mtim};
    return BT_OK;
}

bt_status bt_file_map(const char *path, bt_mapping *out, bt_error *err)
{
    *out = (bt_mapping){0};
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0)
        return BT_FAIL_ERRNO(err, "cannot read %s: %m", path);
    bt_status status = map_descriptor(descriptor, path, out, err);
    close(descriptor);
    return status;
}

void bt_file_unmap(bt_mapping *mapping)
{
    if (mapping->bytes)
        munmap((void *)mapping->bytes, mapping->size);
    *mapping = (bt_mapping){0};
}

void bt_file_forget(const bt_mapping *mapping)
{
    madvise((void *)mapping->bytes, mapping->size, MADV_DONTNEED);
}

bt_status bt_file_write_all(int descriptor, const void *bytes, size_t size, const char *path,
                            bt_error *err)
{
    for (size_t done = 0; done < size;) {
        ssize_t written = write(descriptor, (const char *)bytes + done, size - done);
        if (written < 0 && errno != EINTR)
            return BT_FAIL(err, BT_FAILED, "cannot write %s: %m", path);
        done += written > 0 ? (size_t)written : 0;
    }
    return BT_OK;
}

bt_status bt_file_move(const char *from, const char *to, bt_error *err)
{
    if (rename(from, to) != 0)
        return BT_FAIL(err, BT_FAILED, "cannot move %s to %s: %m", from, to);
    return BT_OK;
}

bool bt_file_claim(const char *path)
{
    int descriptor = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    return descriptor >= 0 && close(descriptor) == 0;
}

bt_status bt_new_file_open(const char *path, bt_new_file *file, bt_error *err)
{
    char host[64] = {0};
    gethostname(host, sizeof host - 1);
    file->path = bt_path_format("%s", path);
    file->own_path = bt_path_format("%s.%s.%d.draft", path, host, (int)getpid());
    file->descriptor = open(file->own_path.text, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    return file->descriptor < 0 ? BT_FAIL(err, BT_FAILED, "cannot write %s: %m", path) : BT_OK;
}

bt_status bt_new_file_append(const bt_new_file *file, const void *bytes, size_t size, bt_error *err)
{
    return bt_file_write_all(file->descriptor, bytes, size, file->path.text, err);
}

bt_status bt_new_file_publish(const bt_new_file *file, bt_error *err)
{
    bt_path path = file->path;
    if (fsync(file->descriptor) != 0 || rename(file->own_path.text, path.text) != 0)
        return BT_FAIL(err, BT_FAILED, "cannot write %s: %m", path.text);
    return bt_folder_sync(dirname(path.text), err);
}

void bt_new_file_close(bt_new_file *file)
{
    if (*file->own_path.text && file->descriptor >= 0) {
        close(file->descriptor);
        unlink(file->own_path.text);
    }
    *file->own_path.text = '\0';
}

bt_status bt_file_replace(const char *path, const void *bytes, size_t size, bt_error *err)
{
    bt_new_file file;
    bt_status status = bt_new_file_open(path, &file, err);
    if (status == BT_OK)
        status = bt_new_file_append(&file, bytes, size, err);
    if (status == BT_OK)
        status = bt_new_file_publish(&file, err);
    bt_new_file_close(&file);
    return status;
}

bt_status bt_folder_create(const char *path, bt_error *err)
{
    if (bt_folder_exists(path))
        return BT_OK;
    bt_path copy = bt_path_format("%s", path);
    const char *parent = dirname(copy.text);
    if (strlen(parent) < strlen(path))
        BT_TRY(err, bt_folder_create(parent, err));
    if (mkdir(path, 0777) != 0 && !(errno == EEXIST && bt_folder_exists(path)))
        return BT_FAIL(err, BT_FAILED, "cannot create the folder %s: %m", path);
    return BT_OK;
}

bt_status bt_folder_sync(const char *path, bt_error *err)
{
    int descriptor = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    bt_status status = BT_OK;
    /* Some network file systems cannot sync a folder, and need not. */
    if (descriptor < 0 || (fsync(descriptor) != 0 && errno != EINVAL))
        status = BT_FAIL(err, BT_FAILED, "cannot sync the folder %s: %m", path);
    if (descriptor >= 0)
        close(descriptor);
    return status;
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *place)
{
    (void)info, (void)kind, (void)place;
    return remove(path);
}

bt_status bt_folder_remove(const char *path, bt_error *err)
{
    if (nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS) != 0 && errno != ENOENT)
        return BT_FAIL(err, BT_FAILED, "cannot remove %s: %m", path);
    return BT_OK;
}
