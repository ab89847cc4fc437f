/* Which files a folder stands for, where data is named. */
#ifndef BT_BASE_DATA_FOLDER_H
#define BT_BASE_DATA_FOLDER_H

#include "base/files.h"

/* Appends the paths of the shards of `bt data tokenize`, or else of the folder's data files, which
 * must be of one kind. They are sorted as a glob's are, and subfolders are not searched. The caller
 * releases the list either way. */
bt_status bt_data_folder_list(const char *folder, bt_names_list *paths, bt_error *err);

#endif
