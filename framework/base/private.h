/* Files and folders that only this account can read, whatever its umask. */
#ifndef BT_BASE_PRIVATE_H
#define BT_BASE_PRIVATE_H

#include "base/files.h"

/* Missing parents get the usual mode, and a folder that exists keeps its own. */
bt_status bt_private_folder_create(const char *path, bt_error *err);

/* A reader sees the old content or the new. Unless `is_durable`, a power cut may lose both. */
bt_status bt_private_file_replace(const char *path, const void *bytes, size_t size, bool is_durable,
                                  bt_error *err);

/* Durably creates the file whole, and fails if it exists. Of several that try, one succeeds. */
bt_status bt_private_file_create(const char *path, const void *bytes, size_t size, bt_error *err);

/* The first gives BT_HOME or its default, and the second creates it with mode 700. */
bt_path bt_state_folder(void);
bt_status bt_state_folder_create(bt_error *err);

#endif
