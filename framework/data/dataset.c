#include "data/dataset.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/log.h"
#include "data/formats.h"
#include "data/permutation.h"
#include "data/token_cache.h"

enum {
    CHECKED_TOKENS_MAX = 50 * 1000 * 1000, /* a larger corpus is checked only as it is read */
    WINDOW_TOKENS = 4096,
    FINGERPRINT_WINDOWS = 256,
    ROOMY_SAMPLES = 256, /* a file with this many gives one up, so that any offset fits */
};

/* A token file, or neighbouring text files tokenised as one. No sample crosses from one to the
 * next. */
typedef struct {
    bt_token_file file;
    char *name;
} shard;

/* The part of a shard that belongs to a split. */
typedef struct {
    size_t shard;
    int64_t start, tokens;
    int64_t samples, samples_before;
} stretch;

typedef struct {
    BT_ARRAY(stretch) stretches;
    int64_t tokens, samples;
} split;

struct bt_dataset {
    BT_ARRAY(shard) shards;
    split train, validation;
    int64_t vocab, sequence;
    bool shuffle;
    uint64_t seed;
};

bt_status bt_files_hold_text(const char *const *paths, size_t count, bool *text, bt_error *err)
{
    *text = false;
    for (size_t i = 0; i < count && !*text; i++)
        BT_TRY(err, bt_file_holds_text(paths[i], text, err));
    return BT_OK;
}

static bt_status open_text(bt_documents documents, shard *opened, bt_error *err)
{
    if (!documents.tokenizer)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s is text, and no tokenizer is known; set data.tokenizer to bytes, chars "
                       "or the model's tokenizer.json",
                       documents.paths[0]);
    opened->name = strdup(bt_path_format("%s%s, as tokenised", documents.paths[0],
                                         documents.count > 1 ? " and the files after it" : "")
                              .text);
    return bt_token_cache_open(&documents, &opened->file, err);
}

static bt_status open_tokens(const char *path, int64_t vocab, shard *opened, bt_error *err)
{
    opened->name = strdup(path);
    BT_TRY(err, bt_token_file_open(path, &opened->file, err));
    if (opened->file.width == 2 && vocab > UINT16_MAX + 1)
        bt_log(BT_LOG_WARNING,
               "%s has 16-bit ids, but the vocabulary has %" PRId64 ": larger ids may have wrapped",
               path, vocab);
    return BT_OK;
}

/* Opens the first file, with the text files that follow a text file, and says how many it took. */
static bt_status open_shard(bt_documents rest, int64_t vocab, shard *opened, size_t *taken,
                            bt_error *err)
{
    size_t texts = 0;
    for (bool text = true; text && texts < rest.count; texts += text)
        BT_TRY(err, bt_file_holds_text(rest.paths[texts], &text, err));
    *taken = BT_MAX(texts, 1);
    rest.count = texts;
    BT_TRY(err,
           texts ? open_text(rest, opened, err) : open_tokens(rest.paths[0], vocab, opened, err));
    return opened->name ? BT_OK : BT_OUT_OF_MEMORY(err);
}

static bt_status add_stretch(split *to, size_t shard_index, int64_t start, int64_t tokens,
                             bt_error *err)
{
    if (tokens && !BT_PUSH(to->stretches, (stretch){shard_index, start, tokens, 0, 0}))
        return BT_OUT_OF_MEMORY(err);
    to->tokens += tokens;
    return BT_OK;
}

/* Adds shards for the files, and counts their tokens. */
static bt_status open_shards(bt_dataset *dataset, const bt_tokenizer *tokenizer,
                             const char *const *paths, size_t count, int64_t *tokens, bt_error *err)
{
    int32_t end_token = tokenizer && count > 1 ? bt_tokenizer_end_token(tokenizer) : -1;
    for (size_t done = 0, taken = 0; done < count; done += taken) {
        if (!BT_PUSH(dataset->shards, (shard){0}))
            return BT_OUT_OF_MEMORY(err);
        shard *opened = &dataset->shards.items[dataset->shards.count - 1];
        bt_documents rest = {paths + done, count - done, tokenizer, end_token};
        BT_TRY(err, open_shard(rest, dataset->vocab, opened, &taken, err));
        *tokens += opened->file.count;
    }
    return BT_OK;
}

/* The first `train_tokens` tokens of the shards train; the rest validate. */
static bt_status divide(bt_dataset *dataset, int64_t train_tokens, bt_error *err)
{
    for (size_t i = 0; i < dataset->shards.count; i++) {
        int64_t count = dataset->shards.items[i].file.count;
        int64_t training = BT_MIN(count, train_tokens - dataset->train.tokens);
        BT_TRY(err, add_stretch(&dataset->train, i, 0, training, err));
        BT_TRY(err, add_stretch(&dataset->validation, i, training, count - training, err));
    }
    return BT_OK;
}

static void number_samples(bt_dataset *dataset)
{
    BT_EACH(part, dataset->train.stretches) {
        part->samples = (part->tokens - 1) / dataset->sequence;
        part->samples -= dataset->shuffle && part->samples >= ROOMY_SAMPLES;
        part->samples_before = dataset->train.samples;
        dataset->train.samples += part->samples;
    }
    BT_EACH(part, dataset->validation.stretches) {
        part->samples = (part->tokens - 1 + dataset->sequence - 1) / dataset->sequence;
        part->samples_before = dataset->validation.samples;
        dataset->validation.samples += part->samples;
    }
}

static bt_status read_ids(const bt_dataset *dataset, const shard *from, int64_t first,
                          int64_t count, int32_t *ids, bt_error *err)
{
    int64_t valid = bt_token_file_read(&from->file, first, count, dataset->vocab, ids);
    if (valid == count)
        return BT_OK;
    return BT_FAIL(
        err, BT_BAD_INPUT,
        "%s: the id %" PRId64 " at position %" PRId64 " is outside the vocabulary of %" PRId64
        "; raise model.vocab, or tokenise with the model's own tokenizer",
        from->name, bt_token_file_at(&from->file, first + valid), first + valid, dataset->vocab);
}

static bt_status check_ids(const bt_dataset *dataset, bt_error *err)
{
    int32_t window[WINDOW_TOKENS];
    BT_EACH(checked, dataset->shards)
        for (int64_t at = 0; at < checked->file.count; at += WINDOW_TOKENS)
            BT_TRY(err, read_ids(dataset, checked, at,
                                 BT_MIN(WINDOW_TOKENS, checked->file.count - at), window, err));
    return BT_OK;
}

static bt_status check_sizes(const bt_dataset *dataset, const bt_dataset_source *source,
                             bt_error *err)
{
    if (source->train_count && !dataset->train.samples)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s%s: %" PRId64 " training tokens give no sample, which takes %" PRId64
                       " from one file; add data, or lower data.sequence",
                       source->train[0], source->train_count > 1 ? " and the files after it" : "",
                       dataset->train.tokens, dataset->sequence + 1);
    if ((source->validation_count || source->validation_fraction > 0) &&
        !dataset->validation.samples)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "data.validation gives %" PRId64 " tokens, and validating takes 2 from one "
                       "file; give it more, or remove the key",
                       dataset->validation.tokens);
    return BT_OK;
}

static bt_status dataset_init(bt_dataset *dataset, const bt_dataset_source *source, bt_error *err)
{
    int64_t tokens = 0;
    BT_TRY(err, open_shards(dataset, source->tokenizer, source->train, source->train_count, &tokens,
                            err));
    int64_t train_tokens = (int64_t)((double)tokens * (1 - source->validation_fraction));
    BT_TRY(err, open_shards(dataset, source->tokenizer, source->validation,
                            source->validation_count, &tokens, err));
    BT_TRY(err, divide(dataset, train_tokens, err));
    number_samples(dataset);
    BT_TRY(err, check_sizes(dataset, source, err));
    return tokens <= CHECKED_TOKENS_MAX ? check_ids(dataset, err) : BT_OK;
}

bt_status bt_dataset_open(const bt_dataset_source *source, bt_dataset **out, bt_error *err)
{
    *out = NULL;
    bt_dataset *dataset = malloc(sizeof *dataset);
    if (!dataset)
        return BT_OUT_OF_MEMORY(err);
    *dataset = (bt_dataset){.vocab = source->vocab,
                            .sequence = source->sequence,
                            .shuffle = source->shuffle,
                            .seed = source->seed};
    if (dataset_init(dataset, source, err) != BT_OK) {
        bt_dataset_close(dataset);
        return bt_error_trace(err, __FILE__, __LINE__);
    }
    *out = dataset;
    return BT_OK;
}

void bt_dataset_close(bt_dataset *dataset)
{
    if (!dataset)
        return;
    BT_EACH(opened, dataset->shards) {
        bt_file_unmap(&opened->file.mapping);
        free(opened->name);
    }
    free(dataset->shards.items);
    free(dataset->train.stretches.items);
    free(dataset->validation.stretches.items);
    free(dataset);
}

int64_t bt_dataset_train_tokens(const bt_dataset *dataset)
{
    return dataset->train.tokens;
}

int64_t bt_dataset_validation_samples(const bt_dataset *dataset)
{
    return dataset->validation.samples;
}

/* Hashes evenly spaced windows, which cover the whole of a small corpus. Checkpoints store it. */
uint64_t bt_dataset_fingerprint(const bt_dataset *dataset)
{
    int64_t stride = BT_MAX(WINDOW_TOKENS, dataset->train.tokens / FINGERPRINT_WINDOWS);
    uint64_t hash = 0;
    BT_EACH(part, dataset->train.stretches) {
        hash = bt_keyed_hash(hash, (uint64_t)part->tokens);
        for (int64_t at = 0; at < part->tokens; at += stride) {
            int32_t window[WINDOW_TOKENS];
            int64_t count =
                bt_token_file_read(&dataset->shards.items[part->shard].file, part->start + at,
                                   BT_MIN(WINDOW_TOKENS, part->tokens - at), INT32_MAX, window);
            hash = XXH64(window, count * sizeof *window, hash);
        }
    }
    return hash;
}

static int locate_sample(const void *sample, const void *candidate)
{
    const stretch *part = candidate;
    int64_t within = *(const int64_t *)sample - part->samples_before;
    return within < 0 ? -1 : within >= part->samples;
}

static const stretch *stretch_of(const split *in, int64_t sample)
{
    return bsearch(&sample, in->stretches.items, in->stretches.count, sizeof(stretch),
                   locate_sample);
}

static bt_status read_sample(const bt_dataset *dataset, const stretch *part, int64_t sample,
                             int64_t offset, int32_t *inputs, int32_t *targets, bt_error *err)
{
    const shard *from = &dataset->shards.items[part->shard];
    int64_t at = (sample - part->samples_before) * dataset->sequence + offset;
    int64_t count = BT_MIN(dataset->sequence, part->tokens - 1 - at);
    BT_TRY(err, read_ids(dataset, from, part->start + at, 1, inputs, err));
    BT_TRY(err, read_ids(dataset, from, part->start + at + 1, count, targets, err));
    memcpy(inputs + 1, targets, (count - 1) * sizeof *inputs);
    for (int64_t i = count; i < dataset->sequence; i++) {
        inputs[i] = 0;
        targets[i] = BT_NO_TARGET;
    }
    return BT_OK;
}

bt_status bt_dataset_read_train(const bt_dataset *dataset, int64_t draw, int32_t *inputs,
                                int32_t *targets, bt_error *err)
{
    const split *train = &dataset->train;
    if (!train->samples || draw < 0)
        return BT_FAIL(err, BT_FAILED, "there is no training sample %" PRId64, draw);
    int64_t sample = draw % train->samples, offset = 0;
    uint64_t epoch_key = bt_keyed_hash(dataset->seed, (uint64_t)(draw / train->samples));
    if (dataset->shuffle)
        sample = bt_permute(bt_keyed_hash(epoch_key, 0), train->samples, sample);
    const stretch *part = stretch_of(train, sample);
    if (dataset->shuffle) {
        uint64_t offsets = (uint64_t)(part->tokens - part->samples * dataset->sequence);
        offset = (int64_t)(bt_keyed_hash(epoch_key, 1 + part->shard) % offsets);
    }
    return read_sample(dataset, part, sample, offset, inputs, targets, err);
}

bt_status bt_dataset_read_validation(const bt_dataset *dataset, int64_t sample, int32_t *inputs,
                                     int32_t *targets, bt_error *err)
{
    if (sample < 0 || sample >= dataset->validation.samples)
        return BT_FAIL(err, BT_FAILED, "there is no validation sample %" PRId64, sample);
    return read_sample(dataset, stretch_of(&dataset->validation, sample), sample, 0, inputs,
                       targets, err);
}
