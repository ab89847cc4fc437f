/* Which source of a mixture each draw comes from, and how far each source has been read.
 *
 * Draws are dealt by the weights from `start` on. When the weights or the sources change, dealing
 * starts again at that draw and every source goes on from its own position, so none replays. */
#ifndef BT_DATA_MIX_H
#define BT_DATA_MIX_H

#include <jansson.h>
#include <stdint.h>

#include "base/array.h"
#include "base/error.h"

enum { BT_MIX_UNKNOWN = -1 };

typedef struct {
    uint64_t fingerprint; /* of its tokens, which identifies it wherever it is listed */
    uint64_t share;       /* of the draws that earlier sources leave, as in bt_shard_of() */
    int64_t drawn;        /* samples before the mix's `start` */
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

/* Returns the source of a draw, and changes *draw to its number within that source. */
size_t bt_mix_locate(const bt_mix *mix, int64_t *draw);

/* Makes a fresh mix take over from `before` at `draw`. A source whose content has changed keeps the
 * position of the one that it replaces; an added one starts at its beginning. */
bt_status bt_mix_continue(bt_mix *mix, const bt_mix *before, int64_t draw, bt_error *err);

/* The positions at `draw`, as a checkpoint stores them (NULL when memory runs out); and back. */
json_t *bt_mix_json(const bt_mix *mix, int64_t draw);
bt_status bt_mix_from_json(json_t *json, int64_t draw, bt_mix *mix, bt_error *err);

#endif
