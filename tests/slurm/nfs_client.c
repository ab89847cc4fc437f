/* Imitates a Linux NFS client with FUSE, for one node of the test cluster.
 *
 *     nfs-client FOLDER PID_FILE
 *
 * It enters a new mount namespace and there mounts FOLDER over itself, so the real folder plays the
 * server. `nsenter --mount --target PID` runs a command on this client. As in nfs(5):
 *
 * - A name that was looked up is remembered, present or missing, for ACDIRMIN_SECONDS, or until
 *   this client opens its folder or changes something in it.
 * - Files are known by handle, so a remembered name leads to a file that has since been renamed.
 * - A file that another client has removed or replaced gives ESTALE, even while it is open.
 *
 * The kernel caches nothing here, so that the daemon alone decides what is stale. Attributes are
 * always fresh, and a file that is removed while open leaves no .nfsXXXX entry. */
#define FUSE_USE_VERSION 35
#include <dirent.h>
#include <errno.h>
#include <fuse3/fuse_lowlevel.h>
#include <sched.h>
#include <search.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

enum { ACDIRMIN_SECONDS = 30 };

typedef struct cached_name cached_name;

typedef struct {
    ino_t number;
    int handle;          /* O_PATH */
    uint64_t references; /* by the kernel and by cached names */
    int open_count;
    bool was_removed_here;
    cached_name *names;
} inode;

struct cached_name {
    cached_name *next;
    inode *target; /* NULL for a missing name */
    time_t expires_at;
    char text[];
};

static inode root = {.references = 1};
static void *inodes; /* a tsearch() tree, by number */

static inode *inode_of(fuse_ino_t id)
{
    return id == FUSE_ROOT_ID ? &root : (inode *)id; /* NOLINT(performance-no-int-to-ptr) */
}

static int compare_inodes(const void *a, const void *b)
{
    ino_t first = ((const inode *)a)->number, second = ((const inode *)b)->number;
    return (first > second) - (first < second);
}

static void *allocate(size_t bytes)
{
    void *memory = calloc(1, bytes);
    if (!memory)
        abort();
    return memory;
}

static void forget_names(inode *folder);

static void release_inode(inode *node, uint64_t references)
{
    if (!node || node == &root || (node->references -= references) > 0)
        return;
    forget_names(node);
    tdelete(node, &inodes, compare_inodes);
    close(node->handle);
    free(node);
}

static void forget_names(inode *folder)
{
    for (cached_name *name; (name = folder->names);) {
        folder->names = name->next;
        release_inode(name->target, 1);
        free(name);
    }
}

typedef struct {
    char text[32];
} handle_path;

static handle_path path_of(const inode *node)
{
    handle_path path;
    snprintf(path.text, sizeof path.text, "/proc/self/fd/%d", node->handle);
    return path;
}

/* Returns 0 or an errno. NFS keeps a file for the client that removed it while it was open. */
static int get_attributes(const inode *node, struct stat *info)
{
    if (fstat(node->handle, info) != 0)
        return errno;
    return info->st_nlink > 0 || (node->was_removed_here && node->open_count > 0) ? 0 : ESTALE;
}

static bool is_stale(const inode *node)
{
    return get_attributes(node, &(struct stat){0}) == ESTALE;
}

/* Adds a reference. NULL, with errno, if the server has no such name. */
static inode *look_up_on_server(const inode *folder, const char *name)
{
    int handle = openat(folder->handle, name, O_PATH | O_NOFOLLOW);
    struct stat info;
    if (handle < 0 || fstat(handle, &info) != 0)
        return NULL;
    inode **known = tfind(&(inode){.number = info.st_ino}, &inodes, compare_inodes), *node;
    if (known) {
        close(handle);
        node = *known;
    } else {
        node = allocate(sizeof *node);
        *node = (inode){.number = info.st_ino, .handle = handle};
        tsearch(node, &inodes, compare_inodes);
    }
    node->references++;
    return node;
}

/* Returns 0 or an errno. A stale handle sends a real client back to the server, too. */
static int look_up(inode *folder, const char *text, struct fuse_entry_param *entry)
{
    cached_name *name = folder->names;
    while (name && strcmp(name->text, text) != 0)
        name = name->next;
    if (!name) {
        name = allocate(sizeof *name + strlen(text) + 1);
        memcpy(name->text, text, strlen(text));
        name->next = folder->names;
        folder->names = name;
    }
    if (time(NULL) >= name->expires_at || (name->target && is_stale(name->target))) {
        inode *target = look_up_on_server(folder, text);
        if (!target && errno != ENOENT)
            return errno;
        release_inode(name->target, 1);
        name->target = target;
        name->expires_at = time(NULL) + ACDIRMIN_SECONDS;
    }
    if (!name->target)
        return ENOENT;
    *entry = (struct fuse_entry_param){.ino = (fuse_ino_t)name->target};
    name->target->references++;
    return fstat(name->target->handle, &entry->attr) == 0 ? 0 : errno;
}

static void on_lookup(fuse_req_t request, fuse_ino_t parent, const char *name)
{
    struct fuse_entry_param entry;
    int error = look_up(inode_of(parent), name, &entry);
    error ? fuse_reply_err(request, error) : fuse_reply_entry(request, &entry);
}

static void on_forget(fuse_req_t request, fuse_ino_t id, uint64_t references)
{
    release_inode(inode_of(id), references);
    fuse_reply_none(request);
}

static void on_getattr(fuse_req_t request, fuse_ino_t id, struct fuse_file_info *file)
{
    (void)file;
    struct stat info;
    int error = get_attributes(inode_of(id), &info);
    error ? fuse_reply_err(request, error) : fuse_reply_attr(request, &info, 0);
}

static struct timespec time_to_set(struct timespec given, bool is_set, bool is_now)
{
    return is_set && !is_now ? given
                             : (struct timespec){.tv_nsec = is_now ? UTIME_NOW : UTIME_OMIT};
}

static void on_setattr(fuse_req_t request, fuse_ino_t id, struct stat *to, int which,
                       struct fuse_file_info *file)
{
    handle_path path = path_of(inode_of(id));
    const struct timespec times[] = {
        time_to_set(to->st_atim, which & FUSE_SET_ATTR_ATIME, which & FUSE_SET_ATTR_ATIME_NOW),
        time_to_set(to->st_mtim, which & FUSE_SET_ATTR_MTIME, which & FUSE_SET_ATTR_MTIME_NOW)};
    if (((which & FUSE_SET_ATTR_MODE) && chmod(path.text, to->st_mode) != 0) ||
        ((which & FUSE_SET_ATTR_SIZE) && truncate(path.text, to->st_size) != 0) ||
        utimensat(AT_FDCWD, path.text, times, 0) != 0)
        fuse_reply_err(request, errno);
    else
        on_getattr(request, id, file);
}

static void on_readlink(fuse_req_t request, fuse_ino_t id)
{
    char target[PATH_MAX] = "";
    if (readlinkat(inode_of(id)->handle, "", target, sizeof target - 1) < 0)
        fuse_reply_err(request, errno);
    else
        fuse_reply_readlink(request, target);
}

/* The server's reply to a change tells the client that the folder has changed. */
static int note_change(fuse_ino_t parent, int result)
{
    int error = result < 0 ? errno : 0;
    forget_names(inode_of(parent));
    return error == ENOENT && is_stale(inode_of(parent)) ? ESTALE : error;
}

static void reply_made(fuse_req_t request, fuse_ino_t parent, const char *name, int result)
{
    int error = note_change(parent, result);
    error ? (void)fuse_reply_err(request, error) : on_lookup(request, parent, name);
}

static void on_mkdir(fuse_req_t request, fuse_ino_t parent, const char *name, mode_t mode)
{
    reply_made(request, parent, name, mkdirat(inode_of(parent)->handle, name, mode));
}

static void on_symlink(fuse_req_t request, const char *target, fuse_ino_t parent, const char *name)
{
    reply_made(request, parent, name, symlinkat(target, inode_of(parent)->handle, name));
}

static void on_link(fuse_req_t request, fuse_ino_t id, fuse_ino_t parent, const char *name)
{
    reply_made(request, parent, name,
               linkat(AT_FDCWD, path_of(inode_of(id)).text, inode_of(parent)->handle, name,
                      AT_SYMLINK_FOLLOW));
}

static void note_removal(fuse_ino_t parent, const char *name)
{
    inode *node = look_up_on_server(inode_of(parent), name);
    if (node)
        node->was_removed_here = true;
    release_inode(node, 1);
}

static void on_unlink(fuse_req_t request, fuse_ino_t parent, const char *name)
{
    note_removal(parent, name);
    fuse_reply_err(request, note_change(parent, unlinkat(inode_of(parent)->handle, name, 0)));
}

static void on_rmdir(fuse_req_t request, fuse_ino_t parent, const char *name)
{
    int result = unlinkat(inode_of(parent)->handle, name, AT_REMOVEDIR);
    fuse_reply_err(request, note_change(parent, result));
}

/* NFS has none of renameat2's flags. */
static void on_rename(fuse_req_t request, fuse_ino_t parent, const char *name,
                      fuse_ino_t new_parent, const char *new_name, unsigned flags)
{
    if (flags) {
        fuse_reply_err(request, EINVAL);
        return;
    }
    note_removal(new_parent, new_name);
    int result = renameat(inode_of(parent)->handle, name, inode_of(new_parent)->handle, new_name);
    int error = note_change(parent, result);
    forget_names(inode_of(new_parent));
    fuse_reply_err(request, error);
}

static void on_create(fuse_req_t request, fuse_ino_t parent, const char *name, mode_t mode,
                      struct fuse_file_info *file)
{
    struct fuse_entry_param entry;
    int descriptor = openat(inode_of(parent)->handle, name, file->flags | O_CREAT, mode);
    int error = note_change(parent, descriptor);
    if (error || (error = look_up(inode_of(parent), name, &entry))) {
        close(descriptor);
        fuse_reply_err(request, error);
        return;
    }
    file->fh = (uint64_t)descriptor;
    inode_of(entry.ino)->open_count++;
    fuse_reply_create(request, &entry, file);
}

static void on_open(fuse_req_t request, fuse_ino_t id, struct fuse_file_info *file)
{
    inode *node = inode_of(id);
    int descriptor = is_stale(node) ? -1 : open(path_of(node).text, file->flags & ~O_NOFOLLOW);
    if (descriptor < 0) {
        fuse_reply_err(request, is_stale(node) ? ESTALE : errno);
        return;
    }
    forget_names(node); /* close-to-open consistency, for a folder */
    file->fh = (uint64_t)descriptor;
    node->open_count++;
    fuse_reply_open(request, file);
}

static void on_release(fuse_req_t request, fuse_ino_t id, struct fuse_file_info *file)
{
    inode_of(id)->open_count--;
    close((int)file->fh);
    fuse_reply_err(request, 0);
}

static void on_read(fuse_req_t request, fuse_ino_t id, size_t size, off_t offset,
                    struct fuse_file_info *file)
{
    char *bytes = allocate(size);
    ssize_t done = pread((int)file->fh, bytes, size, offset);
    int error = done < 0 ? errno : is_stale(inode_of(id)) ? ESTALE : 0;
    error ? fuse_reply_err(request, error) : fuse_reply_buf(request, bytes, (size_t)done);
    free(bytes);
}

static void on_write(fuse_req_t request, fuse_ino_t id, const char *bytes, size_t size,
                     off_t offset, struct fuse_file_info *file)
{
    ssize_t done = pwrite((int)file->fh, bytes, size, offset);
    int error = done < 0 ? errno : is_stale(inode_of(id)) ? ESTALE : 0;
    error ? fuse_reply_err(request, error) : fuse_reply_write(request, (size_t)done);
}

static void on_readdir(fuse_req_t request, fuse_ino_t id, size_t size, off_t offset,
                       struct fuse_file_info *file)
{
    (void)id;
    char *entries = allocate(size), *reply = allocate(size);
    lseek((int)file->fh, offset, SEEK_SET);
    ssize_t filled = getdents64((int)file->fh, entries, size);
    size_t used = 0;
    for (ssize_t at = 0; at < filled;) {
        const struct dirent64 *entry = (const struct dirent64 *)(entries + at);
        const struct stat info = {.st_ino = entry->d_ino, .st_mode = DTTOIF(entry->d_type)};
        size_t needed = fuse_add_direntry(request, reply + used, size - used, entry->d_name, &info,
                                          entry->d_off);
        if (needed > size - used)
            break;
        used += needed;
        at += entry->d_reclen;
    }
    fuse_reply_buf(request, reply, used);
    free(entries);
    free(reply);
}

static void on_statfs(fuse_req_t request, fuse_ino_t id)
{
    struct statvfs info;
    fstatvfs(inode_of(id)->handle, &info) ? fuse_reply_err(request, errno)
                                          : fuse_reply_statfs(request, &info);
}

/* The server holds locks for all clients. A blocking request would stall this daemon's one thread,
 * so it fails as it does where the server has no lock manager. */
static void on_flock(fuse_req_t request, fuse_ino_t id, struct fuse_file_info *file, int operation)
{
    (void)id;
    int error = flock((int)file->fh, operation | LOCK_NB) == 0 ? 0 : errno;
    fuse_reply_err(request, error == EWOULDBLOCK && !(operation & LOCK_NB) ? ENOLCK : error);
}

static const struct fuse_lowlevel_ops operations = {
    .lookup = on_lookup,
    .forget = on_forget,
    .getattr = on_getattr,
    .setattr = on_setattr,
    .readlink = on_readlink,
    .mkdir = on_mkdir,
    .symlink = on_symlink,
    .link = on_link,
    .unlink = on_unlink,
    .rmdir = on_rmdir,
    .rename = on_rename,
    .create = on_create,
    .open = on_open,
    .opendir = on_open,
    .release = on_release,
    .releasedir = on_release,
    .read = on_read,
    .write = on_write,
    .readdir = on_readdir,
    .statfs = on_statfs,
    .flock = on_flock,
};

int main(int argc, char **argv)
{
    if (argc != 3) {
        fputs("usage: nfs-client FOLDER PID_FILE\n", stderr);
        return 2;
    }
    struct rlimit files; /* each known inode holds one */
    getrlimit(RLIMIT_NOFILE, &files);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
    umask(0);
    FILE *pid_file = fopen(argv[2], "we");
    root.handle = open(argv[1], O_PATH | O_DIRECTORY);
    if (!pid_file || root.handle < 0 || unshare(CLONE_NEWNS) != 0 ||
        mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) != 0) {
        perror("nfs-client");
        return 1;
    }
    struct fuse_args arguments = FUSE_ARGS_INIT(1, argv);
    struct fuse_session *session =
        fuse_session_new(&arguments, &operations, sizeof operations, NULL);
    if (!session || fuse_session_mount(session, argv[1]) != 0)
        return 1;
    pid_t daemon = fork();
    if (daemon != 0)
        return daemon < 0 || fprintf(pid_file, "%d\n", (int)daemon) < 0 || fclose(pid_file) != 0;
    setsid();
    for (int stream = STDIN_FILENO; stream <= STDERR_FILENO; stream++)
        dup2(open("/dev/null", O_RDWR), stream);
    /* A real client is in the kernel, where spinning ranks cannot starve it. */
    setpriority(PRIO_PROCESS, 0, -10);
    return fuse_session_loop(session) != 0;
}
