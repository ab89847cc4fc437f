/* Frozen models: a LoRA run's base, and an objective's reference model or teacher. Checkpoints do
 * not hold them, but a record of each, {path, checksum}, in the manifest's "frozen".
 *
 * A Hugging Face folder stays where it is. Any other model is kept once in RUN/frozen/CHECKSUM,
 * since its own run may prune it. That place is looked at first, so that run folders can move. */
#ifndef BT_IO_CHECKPOINT_FROZEN_H
#define BT_IO_CHECKPOINT_FROZEN_H

#include "io/checkpoint/checkpoint.h"

#define BT_FROZEN_FOLDER "frozen"

/* The record in that checkpoint's manifest, or NULL. */
json_t *bt_frozen_record(const bt_checkpoint *checkpoint, const char *role);

/* Finds the folder that a checkpoint records. With `verify`, reads all of it for its checksum.
 * `helpers` is as for bt_verify_files. */
bt_status bt_frozen_find(const bt_checkpoint *checkpoint, const char *role, bool verify,
                         const bt_world *helpers, bt_path *folder, bt_error *err);

/* The same, and opens it. The caller closes *out either way. */
bt_status bt_frozen_open(const bt_checkpoint *checkpoint, const char *role, bool verify,
                         const bt_world *helpers, bt_checkpoint *out, bt_error *err);

/* Makes a model last as long as the run, with its own base, and adds its record under `role`. */
bt_status bt_frozen_keep(const char *run, bt_checkpoint *model, const char *role, json_t *records,
                         bt_error *err);

/* Adds the record of a folder of safetensors files, such as a PEFT adapter. */
bt_status bt_frozen_note_folder(const char *folder, const char *role, json_t *records,
                                bt_error *err);

/* Keeps the initialisation of the spec's model, without adapters, as a checkpoint of step 0. */
bt_status bt_frozen_keep_initial(const bt_spec *spec, const bt_tokenizer *tokenizer,
                                 bt_path *folder, bt_error *err);

#endif
