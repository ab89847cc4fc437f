/* What the writer and the reader of checkpoints share. docs/runs.md describes the format. */
#ifndef BT_IO_CHECKPOINT_MANIFEST_H
#define BT_IO_CHECKPOINT_MANIFEST_H

#include "io/safetensors.h"
#include "state/store.h"

#define BT_CHECKPOINT_FORMAT "blutrain-checkpoint"
#define BT_RANK_FILE_PREFIX "rank-"
#define BT_MANIFEST_FILE "manifest.json"
#define BT_MANIFEST_CHECKSUM_FILE "manifest.xxh3"

enum { BT_CHECKPOINT_VERSION = 1 };

/* Checkpoints omit gradients, which are zero between steps, and the compute copy, which follows
 * from the master weights. */
bool bt_slot_is_stored(const bt_store *store, const bt_parameter *parameter, bt_slot slot);
bt_named_tensor bt_stored_tensor(const bt_store *store, const bt_parameter *parameter,
                                 bt_slot slot);

/* Converts a piece to its entry in the manifest, or NULL when memory runs out; and back, for a
 * tensor of that shape. `file` then points into the entry. */
json_t *bt_piece_json(const bt_piece *piece, const char *file);
bool bt_piece_from_json(json_t *entry, const bt_shape *whole, bt_piece *piece, const char **file);

typedef struct {
    char text[17];
} bt_hex;

bt_hex bt_hex_of(uint64_t number);
bt_status bt_file_digest_of(const char *path, bt_file_digest *digest, bt_error *err);

#endif
