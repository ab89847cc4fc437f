/* Checkpoints: weights, optimizer state, data position, spec and tokenizer, under logical names,
 * so that any number of ranks can read what any other number wrote. */
#ifndef BT_TRAIN_CHECKPOINT_CHECKPOINT_H
#define BT_TRAIN_CHECKPOINT_CHECKPOINT_H

#include "base/files.h"
#include "train/trainer.h"

typedef struct {
    const bt_trainer *trainer;
    const bt_tokenizer *tokenizer; /* or NULL */
    uint64_t data_fingerprint;
} bt_checkpoint_source;

/* Every rank writes its share into `staging`, which becomes `folder` once all of it is durable. */
bt_status bt_checkpoint_write(const bt_checkpoint_source *source, const char *staging,
                              const char *folder, bt_error *err);

typedef struct {
    bt_path folder;
    struct json_t *manifest;
    bt_position position;
    uint64_t data_fingerprint;
    bt_spec *spec;
    bool too_new; /* set when opening fails because a later release wrote it */
} bt_checkpoint;

/* Reads the manifest and the spec. With `verify`, first checks every file's checksum.
 * The caller closes the checkpoint either way. */
bt_status bt_checkpoint_open(const char *folder, bool verify, bt_checkpoint *checkpoint,
                             bt_error *err);
void bt_checkpoint_close(bt_checkpoint *checkpoint); /* accepts {0} */

/* Fills the pieces that this rank holds, whatever layout wrote them. Refresh the weights after. */
bt_status bt_checkpoint_load(const bt_checkpoint *checkpoint, const bt_weights *weights,
                             bool with_optimizer, bt_error *err);

#endif
