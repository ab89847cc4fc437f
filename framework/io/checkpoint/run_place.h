/* Where an attempt at a run keeps what it has not published yet. */
#ifndef BT_IO_CHECKPOINT_RUN_PLACE_H
#define BT_IO_CHECKPOINT_RUN_PLACE_H

#include <stdint.h>

#include "base/files.h"

/* What every rank knows of a run folder. */
typedef struct {
    bt_path path;
    int attempt;
    uint64_t nonce; /* random, so that no other run's attempt has this one's paths */
} bt_run_place;

/* The folder of any attempt, which fences earlier ones off; and this attempt's own within it. */
bt_path bt_fence_folder(const bt_run_place *place, int attempt);
bt_path bt_private_folder(const bt_run_place *place);

/* A path in a folder that only this attempt uses, on the checkpoints' file system. All that an
 * attempt publishes or prunes is renamed from or to there. That fails once a later attempt has
 * begun, or another folder has taken the run's path. */
bt_path bt_attempt_path(const bt_run_place *place, const char *name);

#endif
