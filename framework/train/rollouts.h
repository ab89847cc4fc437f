/* Rollouts, for objectives that read prompts. Each data rank samples a group of completions for
 * each of its prompts with the serving engine, from the weights being trained, and has the reward
 * program score them. The KV cache lies in the memory that the step's activations use afterwards.
 *
 * A completion's tokens depend on the seed, its prompt's number in the run and the weights, and the
 * engine starts each batch afresh, so rollouts repeat bit for bit. */
#ifndef BT_TRAIN_ROLLOUTS_H
#define BT_TRAIN_ROLLOUTS_H

#include "base/metrics.h"
#include "infer/engine.h"
#include "train/batch_loader.h"

/* The device memory that a rank's rollouts take. */
bt_status bt_rollouts_measure(const bt_spec *spec, int64_t completions, size_t *bytes,
                              bt_error *err);

enum { BT_ROLLOUT_SUMS = 3 };

/* Start it as {0}. */
typedef struct {
    const bt_spec *spec;
    bt_engine engine;
    int64_t group, capacity; /* the completions of a prompt, and of a whole batch on this rank */
    bt_prompt *prompts;
    bt_completion *completions;
    double *rewards;
    bt_sampled_sequence *sequences;
    bt_text lines;
    bt_text sample; /* the first group of the last training batch, as members of a JSON object */
    /* Of rewards, tokens and completions, since the metrics were last taken. */
    double sums[BT_ROLLOUT_SUMS];
    bool reward_failed; /* which leaves the trainer's state as it was */
} bt_rollouts;

/* All is borrowed. The caller closes them either way. */
bt_status bt_rollouts_open(bt_rollouts *rollouts, const bt_spec *spec, int64_t completions,
                           bt_decoder_source source, const bt_tokenizer *tokenizer,
                           bt_device *device, bt_error *err);
void bt_rollouts_close(bt_rollouts *rollouts); /* accepts {0} */

/* Samples and scores this rank's part of the batch from sample `first`, up to `end`, into the
 * loader. */
bt_status bt_rollouts_run(bt_rollouts *rollouts, const bt_dataset *dataset, bool training,
                          int64_t first, int64_t end, bt_batch_loader *loader, bt_error *err);

enum { BT_ROLLOUT_METRICS = 2 };

/* Once `sums` are over all ranks: writes the means, zeroes the sums, and returns how many it wrote.
 */
size_t bt_rollouts_take_metrics(bt_rollouts *rollouts, bt_named_metric *out);

#endif
