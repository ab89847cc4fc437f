/* Data mixtures: which source each sample comes from, and how far each source has been read.
 *
 * Samples are interleaved by the weights from `start` on. When the weights or the sources change,
 * the interleaving starts again at that sample and every source goes on from its own position, so
 * no sample repeats. */
#ifndef BT_DATA_MIX_H
#define BT_DATA_MIX_H

#include <jansson.h>
#include <stdint.h>

#include "base/array.h"
#include "base/error.h"

enum { BT_MIX_UNKNOWN = -1 };

typedef struct {
    uint64_t fingerprint; /* of its tokens, which identifies it wherever it is listed */
    uint64_t share;       /* of the samples that earlier sources leave, as in bt_share_of() */
    int64_t consumed;     /* samples before the mix's `start` */
    int64_t sequence;     /* the length of those samples */
    /* Its index and its first shard's when it joined the run, which seed its shuffle. */
    int64_t order, first_shard;
} bt_mix_source;

/* Start it as {0}, and free `sources.items`. */
typedef struct {
    BT_ARRAY(bt_mix_source) sources; /* the active ones, then those that the run has dropped */
    size_t active;
    int64_t start;
} bt_mix;

/* Returns the source of a sample, and changes *sample_index to its number within that source. */
size_t bt_mix_locate(const bt_mix *mix, int64_t *sample_index);

/* Makes a fresh mix take over from `before` at `sample_index`. A source whose content has changed
 * keeps the position of the one that it replaces; an added one starts at its beginning. */
bt_status bt_mix_continue(bt_mix *mix, const bt_mix *before, int64_t sample_index, bt_error *err);

/* From `sample_index` on, the active sources have these shares. */
void bt_mix_reweigh(bt_mix *mix, const uint64_t *shares, int64_t sample_index);

/* The positions at `sample_index`, as a checkpoint stores them (NULL when memory runs out); and
 * back. */
json_t *bt_mix_json(const bt_mix *mix, int64_t sample_index);
bt_status bt_mix_from_json(json_t *json, int64_t sample_index, bt_mix *mix, bt_error *err);

#endif
