/* The API key that clients of `bt serve` must give. */
#ifndef BT_WORKER_SERVE_API_KEY_H
#define BT_WORKER_SERVE_API_KEY_H

#include "base/files.h"

/* Reads the key from a file. One that is missing is made first, for this account alone. */
bt_status bt_api_key_load(const char *path, bt_path *key, bt_error *err);

#endif
