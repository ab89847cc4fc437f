/* Notices a token file that is written while a job reads it. The mapping shows such a change at
 * once, so the job would train on other samples than its checkpoints and its log say. */
#ifndef BT_DATA_SHARD_WATCH_H
#define BT_DATA_SHARD_WATCH_H

#include "data/shard.h"

/* A hash of about `tokens` of the shard's ids, in evenly spaced windows. */
uint64_t bt_shard_sample_hash(const bt_shard *shard, int64_t tokens);

/* Remembers a hash of about that many ids. */
void bt_shard_watch(bt_shard *shard, int64_t tokens);

/* Refuses a file whose content has changed. One that was only touched gets a warning, unless the
 * hash covers all of it. One that was moved, removed or renamed over is still mapped as it was. */
bt_status bt_shard_check_unchanged(bt_shard *shard, bt_error *err);

#endif
