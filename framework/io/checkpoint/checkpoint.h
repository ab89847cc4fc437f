/* Distributed checkpoints: weights, optimizer state, data position, spec and tokenizer. Tensors are
 * stored under logical names and resharded on load, so that any layout can read what any other
 * wrote. */
#ifndef BT_IO_CHECKPOINT_CHECKPOINT_H
#define BT_IO_CHECKPOINT_CHECKPOINT_H

#include "base/files.h"
#include "io/huggingface/import.h"
#include "io/safetensors.h"
#include "state/checksums.h"
#include "tabular/encoding.h"
#include "tokenizer/tokenizer.h"

/* How far a run has come. With the seed and the data mixture, that is all the state of its data and
 * its dropout. */
typedef struct {
    int64_t step, samples, tokens;
} bt_position;

/* All is borrowed. */
typedef struct {
    const bt_spec *spec;
    const bt_store *store;
    const bt_position *position;
    const bt_tensor *checksum_scratch; /* for bt_checksums_take(), on the weights' device */
    bt_world *world;
    const bt_tokenizer *tokenizer; /* or NULL */
    uint64_t data_fingerprint;
    const bt_encoding *encoding; /* or NULL */
} bt_checkpoint_source;

/* Writes a run's checkpoints in the background, one at a time. Every rank makes the same calls.
 */
typedef struct bt_saver bt_saver;

bt_status bt_saver_create(bt_checkpoint_source source, bt_saver **out, bt_error *err);
void bt_saver_destroy(bt_saver *saver); /* before the weights; accepts NULL */

/* Call it before each update: it waits until a checkpoint has read what that will change. */
bt_status bt_saver_await_copy(bt_saver *saver, bt_error *err);

/* Allocates the host's staging memory ahead of a checkpoint that training will overlap. A rank may
 * call it alone. */
void bt_saver_prepare(bt_saver *saver);

/* Each rank begins to write its shard of the present step into `staging`, which is new, in a folder
 * that exists. It takes over `fields`, an object to add to the manifest; NULL is an error. */
bt_status bt_saver_begin(bt_saver *saver, const char *staging, json_t *fields, bt_error *err);

/* bt_saver_await waits until every shard is durable, and bt_saver_is_writing, which a rank may call
 * alone, tells whether its own is not yet. The checksums are of this rank's whole state, taken
 * after its shard was copied and before any update. */
bool bt_saver_is_writing(const bt_saver *saver);
bt_status bt_saver_await(bt_saver *saver, bool *is_finite, bt_checksums *checksums, bt_error *err);

/* After bt_saver_await, `publish` renames the staging folder to `folder`. `discard` removes it, at
 * any time. */
bt_status bt_saver_publish(bt_saver *saver, const char *folder, bt_error *err);
void bt_saver_discard(bt_saver *saver);

typedef struct bt_checkpoint {
    bt_path folder;
    struct json_t *manifest;
    bt_position position;
    uint64_t data_fingerprint, manifest_checksum;
    uint64_t run_id; /* 0 where the first release began the run */
    bt_spec *spec;
    bt_pretrained *pretrained;  /* for a Hugging Face folder, whose manifest is empty */
    uint64_t weights_checksum;  /* of such a folder, or 0 until it is needed */
    struct bt_checkpoint *base; /* has the weights that a LoRA run's checkpoint leaves out */
    bool is_damaged;            /* opening failed because a file is missing or fails its checksum */
} bt_checkpoint;

/* Reads the manifest and the spec. With `verify`, first checks every file's checksum.
 * A Hugging Face folder opens as weights alone. The caller closes the checkpoint either way. */
bt_status bt_checkpoint_open(const char *folder, bool verify, bt_checkpoint *checkpoint,
                             bt_error *err);

/* The same with `verify`. io/checkpoint/verify.h explains `helpers`, which may be NULL. */
bt_status bt_checkpoint_open_verified(const char *folder, const bt_world *helpers,
                                      bt_checkpoint *checkpoint, bt_error *err);

bt_status bt_checkpoint_open_manifest(const char *folder, bt_checkpoint *checkpoint, bt_error *err);
void bt_checkpoint_close(bt_checkpoint *checkpoint); /* accepts {0} */

/* The other ranks open what the first has verified, and make sure that their hosts see the same. */
bt_status bt_checkpoint_share(bt_world *world, bt_checkpoint *checkpoint, bt_error *err);

/* Loads the pieces that this rank holds, whatever layout wrote them. Call bt_store_refresh after
 * it. */
bt_status bt_checkpoint_load(const bt_checkpoint *checkpoint, const bt_store *store,
                             bool with_optimizer, bt_error *err);

/* The same for the parameters of the objective's frozen model, which that leaves alone. */
bt_status bt_checkpoint_load_frozen(const bt_checkpoint *checkpoint, const bt_store *store,
                                    bt_error *err);

/* Start it with the checkpoint, which is borrowed. */
typedef struct {
    const bt_checkpoint *checkpoint;
    BT_ARRAY(bt_safetensors) files; /* those opened so far */
    BT_ARRAY(float) staging;
} bt_checkpoint_reader;

/* Reads a piece of a parameter's master weights into host memory. */
bt_status bt_checkpoint_read(bt_checkpoint_reader *reader, const char *parameter,
                             const bt_piece *wanted, float *numbers, bt_error *err);
void bt_checkpoint_reader_close(bt_checkpoint_reader *reader);

#endif
