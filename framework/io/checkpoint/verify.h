/* Verifies a checkpoint's files against its manifest, on one rank or on all side by side. */
#ifndef BT_IO_CHECKPOINT_VERIFY_H
#define BT_IO_CHECKPOINT_VERIFY_H

#include "io/checkpoint/checkpoint.h"

/* Only what is known of a checkpoint's content counts as damage: a file that cannot be read, for
 * want of permission or by a fault of the storage, may be whole. */
#define BT_DAMAGE(checkpoint, err, ...)                                                            \
    ((checkpoint)->is_damaged = true, BT_FAIL((err), BT_BAD_INPUT, __VA_ARGS__))

bt_status bt_verify_present(bt_checkpoint *checkpoint, const char *path, bt_error *err);

/* `entry` is the file's in the manifest. */
bt_status bt_verify_file(bt_checkpoint *checkpoint, const char *name, const json_t *entry,
                         bt_error *err);

/* `helpers` is NULL, or the world of a call within BT_VERIFY_TOGETHER. */
bt_status bt_verify_files(bt_checkpoint *checkpoint, const bt_world *helpers, bt_error *err);

/* The sum of the checksums of a Hugging Face folder's safetensors files. */
bt_status bt_weights_checksum(const char *folder, uint64_t *checksum, bt_error *err);

/* Whether the ranks, each reading some of those files, find that sum. False without helpers, and
 * false proves nothing: the caller then reads them all itself. */
bool bt_verify_weights_together(const char *folder, uint64_t checksum, const bt_world *helpers);

/* Like BT_ON_FIRST_RANK, but the other ranks verify their shards of each checkpoint that `call`
 * opens with `world` as its helpers. */
#define BT_VERIFY_TOGETHER(world, err, call)                                                       \
    bt_verify_finish((world), (world)->rank == 0 ? (call) : BT_OK, (err))
bt_status bt_verify_finish(bt_world *world, bt_status status, bt_error *err);

#endif
