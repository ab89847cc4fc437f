/* Models that are named as on the Hugging Face Hub, and lie in the user's cache of it. */
#ifndef BT_SPEC_HUB_H
#define BT_SPEC_HUB_H

#include "base/files.h"

/* `path` if something is there, or else the cache's folder for the model `name` if it has one. */
bt_path bt_hub_resolve(const char *path, const char *name);

/* Succeeds if something is at `path`. The message says how to download `name`, if it could be a
 * model's. */
bt_status bt_hub_check(const char *path, const char *name, bt_error *err);

/* The model's name if the path is its snapshot in the cache, and otherwise the path. */
bt_path bt_hub_name(const char *path);

#endif
