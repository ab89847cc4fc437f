/* A job's training and validation samples. Reading has no position of its own: a sample depends
 * on the seed, its number and the mix alone, so any rank can read any, and resuming replays none.
 */
#ifndef BT_DATA_DATASET_H
#define BT_DATA_DATASET_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "data/fields.h"
#include "data/formats.h"
#include "data/mix.h"
#include "data/packing.h"
#include "data/sample.h"
#include "tabular/table.h"
#include "tokenizer/tokenizer.h"

/* A source of a data mixture: the next `files` training files, and its sampling weight. */
typedef struct {
    size_t files;
    double weight;
} bt_mixture_source;

typedef struct {
    const char *const *train, *const *validation; /* text or token files */
    size_t train_count, validation_count;
    const bt_mixture_source *mix; /* with none, the training files are one corpus */
    size_t mix_count;
    const size_t *set_files; /* how many of the validation files each named set has */
    size_t set_count;
    double validation_fraction;    /* holds back the end of each source's tokens */
    const bt_tokenizer *tokenizer; /* borrowed; with NULL, text is refused */
    const bt_fields *fields;       /* or NULL */
    bt_long_examples long_examples;
    int64_t completion_tokens; /* for prompts: what must fit in `sequence` after each */
    bool of_pairs; /* a sample is then a preference pair, of `sequence` items for each side */
    bt_bare_format bare;
    int64_t vocab;          /* the model's: every id must be below it */
    const char *vocab_role; /* such as "teacher", where a frozen model has the smaller one */
    int64_t sequence;
    bool shuffle;
    uint64_t seed;
} bt_dataset_source;

typedef struct bt_dataset bt_dataset;

/* Does any of these files hold text, and so need a tokenizer? */
bt_status bt_files_hold_text(const char *const *paths, size_t count, bt_bare_format bare,
                             bool *text, bt_error *err);

/* Text is tokenised once, into the cache under BT_CACHE. On success the caller owns *out. */
bt_status bt_dataset_open(const bt_dataset_source *source, bt_dataset **out, bt_error *err);
void bt_dataset_close(bt_dataset *dataset); /* accepts NULL */

/* A dataset whose samples are the rows of *table, which the caller fills. The caller closes *out
 * either way. Its rows are read from the table, which is NULL for any other dataset. */
bt_status bt_dataset_of_table(bt_dataset **out, bt_row_table **table, bt_error *err);
const bt_row_table *bt_dataset_table(const bt_dataset *dataset);

int64_t bt_dataset_train_tokens(const bt_dataset *dataset);
int64_t bt_dataset_train_samples(const bt_dataset *dataset);
int64_t bt_dataset_validation_samples(const bt_dataset *dataset); /* 0 without validation data */

/* The validation samples of a named set. Without names, set 0 has them all. */
typedef struct {
    int64_t first, count;
} bt_sample_range;

bt_sample_range bt_dataset_validation_set(const bt_dataset *dataset, size_t set);

/* Can a sample hold several documents, which attention must keep apart? */
bool bt_dataset_is_packed(const bt_dataset *dataset);

/* Logs the examples, tokens, unmasked share and over-long examples of packed training data. */
void bt_dataset_log_examples(const bt_dataset *dataset);

/* Tells one training corpus from another by content, not by path, in time that does not grow
 * with the corpus. */
uint64_t bt_dataset_fingerprint(const bt_dataset *dataset);

/* A resumed run continues the checkpoint's mix in this one before it reads. A table has no sources.
 */
bt_mix *bt_dataset_mix(bt_dataset *dataset);

/* Gives the sources these weights from `sample_index` on. One may be 0. */
bt_status bt_dataset_reweigh(bt_dataset *dataset, const double *weights, int64_t sample_index,
                             bt_error *err);

/* The `share` in a mix of the item `index` of `count`. */
uint64_t bt_mixture_source_share(const bt_mixture_source *mix, size_t count, size_t index);

/* Refuses a token file that was read since the last check and has been written since it was opened.
 * Unless `always`, it passes where checking would take over 1% of the time. Threads may check and
 * read at the same time. */
bt_status bt_dataset_check_unchanged(bt_dataset *dataset, bool always, bt_error *err);

/* Each refuses an id beyond the vocabulary with its file and position. `sample_index` counts
 * samples since the run began, across epochs. Validation samples cover every target once: a file's
 * last is filled up with input 0 and BT_NO_TARGET. */
bt_status bt_dataset_read_train(const bt_dataset *dataset, int64_t sample_index, bt_sequence out,
                                bt_error *err);
bt_status bt_dataset_read_validation(const bt_dataset *dataset, int64_t sample, bt_sequence out,
                                     bt_error *err);

#endif
