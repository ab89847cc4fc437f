/* Sequence packing: SFT examples, packed whole into rows of a fixed length. */
#ifndef BT_DATA_PACKING_H
#define BT_DATA_PACKING_H

#include "base/array.h"
#include "data/token_file.h"

enum { BT_ROW_ENDS = -1 };

/* A document, or a part of one that is longer than a row. Its last id is only a target. */
typedef struct {
    int64_t start, inputs;
    int64_t span; /* that holds its first target */
    int64_t next; /* in its row, or BT_ROW_ENDS */
} bt_segment;

/* What becomes of an example that is longer than a row: data.long_examples. */
typedef enum { BT_LONG_SPLIT, BT_LONG_TRUNCATE, BT_LONG_DROP } bt_long_examples;

typedef struct {
    int64_t examples, too_long, pairs; /* of a pair, only the chosen side is packed */
    int64_t left_out;                  /* pairs, with too little left of a side */
    int64_t labels, unmasked;          /* of what was packed */
    int64_t first_too_long;            /* its index among the file's documents */
    int64_t longest;                   /* the sequence length that every example would fit */
} bt_packing_counts;

/* Start it as {0}, and free both lists. */
typedef struct {
    BT_ARRAY(bt_segment) segments;
    BT_ARRAY(int64_t) rows; /* the first segment of each */
    bt_packing_counts counts;
} bt_packing;

/* Packs the documents that begin at `first` or later, and before `end`. Every row has an unmasked
 * label. Stored runs rely on this exact order. */
bt_status bt_pack(const bt_token_file *file, int64_t first, int64_t end, int64_t sequence,
                  bt_long_examples long_examples, bt_packing *out, bt_error *err);

/* The same for preference pairs, whose sides take a row each: the chosen, then the rejected. A side
 * cannot be split, so it is truncated instead. A pair is left out if a side then has no unmasked
 * label. */
bt_status bt_pack_pairs(const bt_token_file *file, int64_t first, int64_t end, int64_t sequence,
                        bt_long_examples long_examples, bt_packing *out, bt_error *err);

/* The same for prompts of up to `longest` tokens, which leaves longer ones out.
 * Each row is the prompt's segment, and then that of its JSON. */
bt_status bt_pack_prompts(const bt_token_file *file, int64_t first, int64_t end, int64_t longest,
                          bt_packing *out, bt_error *err);

/* Applies the loss mask: overwrites a segment's masked labels with `filler`. */
void bt_segment_mask(const bt_token_file *file, const bt_segment *segment, int32_t filler,
                     int32_t *targets);

#endif
