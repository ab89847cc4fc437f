/* Paths, whole files and folders. Failing to write is BT_FAILED. Failing to read is BT_BAD_INPUT
 * where the cause is lasting, and BT_FAILED where another attempt may succeed. */
#ifndef BT_BASE_FILES_H
#define BT_BASE_FILES_H

#include <errno.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>
#include <time.h>

#include "base/array.h"
#include "base/error.h"

enum { BT_PATH_MAX = 4096 };

typedef struct {
    char text[BT_PATH_MAX];
} bt_path;

/* A path too long to hold comes back as one that every system call refuses as too long. */
bt_path bt_path_format(const char *format, ...) BT_PRINTF(1);

/* A path within this installation or build, such as "bin/bt-worker". */
bt_path bt_installed_path(const char *relative);

/* $BT_COMPILER if set, else this installation's bt-compile. */
bt_path bt_compiler_path(void);

/* $variable if set, else "blutrain" under $xdg_variable, else under ~/home_default. */
bt_path bt_user_folder(const char *variable, const char *xdg_variable, const char *home_default);

/* Names the folder of the submitted job that a rank belongs to. */
#define BT_JOB_FOLDER_VARIABLE "BT_JOB_FOLDER"

/* Whether an errno is a fact about the path (ENOENT, EACCES, EISDIR ...). Any other, such as EIO,
 * ESTALE, EMFILE or ENOMEM, is transient, and says nothing about the file. */
bool bt_errno_is_lasting(int number);

/* BT_FAIL after a system call, with BT_BAD_INPUT for a lasting errno and BT_FAILED for another. */
#define BT_FAIL_ERRNO(err, ...)                                                                    \
    (bt_errno_is_lasting(errno) ? BT_FAIL((err), BT_BAD_INPUT, __VA_ARGS__)                        \
                                : BT_FAIL((err), BT_FAILED, __VA_ARGS__))

typedef enum { BT_PATH_MISSING, BT_PATH_FILE, BT_PATH_FOLDER } bt_path_kind;

/* Fails where the answer is unknown. Use it wherever "missing" leads to a write or a fresh start.
 */
bt_status bt_path_probe(const char *path, bt_path_kind *kind, bt_error *err);

/* Makes this host look every name of the path up afresh. An NFS client remembers present and
 * missing names for up to a minute, so call it before reading what another host may have made or
 * replaced. */
void bt_path_refresh(const char *path);

/* Both are also false where the answer stays unknown after a few tries. */
bool bt_file_exists(const char *path);
bool bt_folder_exists(const char *path);
int bt_folder_count(const char *path); /* of its entries; -1 if it cannot be listed */

/* The names in a folder, but for . and .., in any order. Start the list as {0}, and release it
 * either way. */
typedef BT_ARRAY(char *) bt_names_list;
bt_status bt_folder_list(const char *path, bt_names_list *names, bt_error *err);
void bt_names_list_release(bt_names_list *names);

/* A regular file mapped for reading. An empty one has no bytes. */
typedef struct {
    const unsigned char *bytes;
    size_t size;
    ino_t inode;
    struct timespec modified;
} bt_mapping;

bt_status bt_file_map(const char *path, bt_mapping *out, bt_error *err);
void bt_file_unmap(bt_mapping *mapping); /* accepts {0} */

/* Takes the pages that were read out of this process's memory. The mapping stays valid. */
void bt_file_forget(const bt_mapping *mapping);

/* Writes every byte to a descriptor; `path` is for the message. */
bt_status bt_file_write_all(int descriptor, const void *bytes, size_t size, const char *path,
                            bt_error *err);

/* Renames a file or folder within its file system. */
bt_status bt_file_move(const char *from, const char *to, bt_error *err);

/* Creates an empty file. Of several that try, one succeeds and the others get EEXIST in errno. */
bool bt_file_claim(const char *path);

/* A temporary file that atomically replaces `path` once it is complete. */
typedef struct {
    bt_path path, own_path;
    int descriptor;
} bt_new_file;

/* The caller closes the file either way, which removes it unless it was published. */
bt_status bt_new_file_open(const char *path, bt_new_file *file, bt_error *err);
bt_status bt_new_file_append(const bt_new_file *file, const void *bytes, size_t size,
                             bt_error *err);
bt_status bt_new_file_publish(const bt_new_file *file, bt_error *err); /* durably */
void bt_new_file_close(bt_new_file *file);                             /* accepts {0} */

/* Replaces the file atomically and durably: a reader sees the old content or the new, never a part.
 */
bt_status bt_file_replace(const char *path, const void *bytes, size_t size, bt_error *err);

bt_status bt_folder_create(const char *path, bt_error *err); /* with its parents */
bt_status bt_folder_sync(const char *path, bt_error *err);   /* makes its entries durable */
bt_status bt_folder_remove(const char *path, bt_error *err); /* with its contents, if it exists */

#endif
