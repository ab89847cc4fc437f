/* A job's frozen models: the base of a run with model.lora_targets, and the objective's reference
 * model or teacher. io/checkpoint/frozen.h says how they are kept. Every rank makes the same calls.
 */
#ifndef BT_TRAIN_FROZEN_MODELS_H
#define BT_TRAIN_FROZEN_MODELS_H

#include "io/checkpoint/checkpoint.h"

/* Start it with the first five, which are the job's. */
typedef struct {
    bt_spec *spec;
    bt_world *world;
    bt_checkpoint *start;
    bool continues; /* the start is a checkpoint of this run, or of the one that it branches from */
    const bt_tokenizer *tokenizer;

    const char *role;    /* the spec's key for the objective's model, or NULL if it has none */
    bt_checkpoint model; /* that model; no manifest for fresh weights */
    bt_path adapter;     /* model.adapter, where it is part of that model; or empty */
    json_t *records;     /* on the first rank, for the manifests; or NULL */
} bt_frozen_models;

/* Checks model.adapter, and opens the objective's model. The caller closes them either way. */
bt_status bt_frozen_models_open(bt_frozen_models *frozen, bt_error *err);
void bt_frozen_models_close(bt_frozen_models *frozen); /* accepts {0} */

/* Makes them last as long as the run, and leaves their records. Fresh weights that are to stay
 * frozen become the start. */
bt_status bt_frozen_models_keep(bt_frozen_models *frozen, const bt_store *store, bt_error *err);

/* Loads model.adapter over the starting weights, unless those have adapters of their own. */
bt_status bt_frozen_models_load_adapter(const bt_frozen_models *frozen, const bt_store *store,
                                        bt_error *err);

/* Loads the objective's model. */
bt_status bt_frozen_models_load(const bt_frozen_models *frozen, const bt_store *store,
                                bt_error *err);

#endif
