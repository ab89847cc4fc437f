#include "data/dataset.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <xxhash.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/mapped_reads.h"
#include "base/permutation.h"
#include "data/shard_watch.h"

enum {
    CHECKED_TOKENS_MAX = 50 * 1000 * 1000, /* a larger corpus is checked only as it is read */
    WINDOW_TOKENS = 4096,
    FINGERPRINT_WINDOWS = 256,
    SOURCE_HASHED_TOKENS = 1 << 16, /* identify a source of a mix */
    WATCHED_TOKENS = 1 << 20,       /* of a corpus that is not checked whole */
    OFFSET_MIN_SAMPLES =
        256,           /* a file with this many gives one up, so that any epoch offset fits */
    FILES_MAX = 60000, /* Linux allows a process about 65,000 mappings */
};

/* The part of a shard that belongs to the training or the validation split. */
typedef struct {
    size_t shard;
    int64_t start, tokens;
    int64_t samples, samples_before;
    bt_packing packing; /* of examples */
} token_range;

typedef struct {
    BT_ARRAY(token_range) ranges;
    int64_t tokens, samples;
    size_t first_shard;
    uint64_t share; /* in the mix that the dataset was opened with */
} split;

struct bt_dataset {
    BT_ARRAY(bt_shard) shards;
    BT_ARRAY(split) sources;
    bt_mix mix; /* with an entry for each of those */
    split validation;
    BT_ARRAY(bt_sample_range) sets; /* of it, where they are named */
    double next_check;              /* by the clock */
    int64_t train_tokens, train_samples, sequence;
    int64_t completion_tokens;
    bool shuffle, packed, of_pairs;
    bt_long_examples long_examples;
    uint64_t seed;
    bt_row_table *table;
};

bt_status bt_files_hold_text(const char *const *paths, size_t count, bt_bare_format bare,
                             bool *text, bt_error *err)
{
    bt_file_kind kind = BT_FILE_TOKENS;
    for (size_t i = 0; i < count && kind == BT_FILE_TOKENS; i++)
        BT_TRY(err, bt_file_kind_of(paths[i], bare, &kind, err));
    *text = kind != BT_FILE_TOKENS;
    return BT_OK;
}

static bt_status pack(bt_dataset *dataset, token_range *part, bt_error *err)
{
    const bt_shard *shard = &dataset->shards.items[part->shard];
    dataset->packed = true;
    if ((dataset->of_pairs ? bt_pack_pairs : bt_pack)(
            &shard->file, part->start, part->start + part->tokens, dataset->sequence,
            dataset->long_examples, &part->packing, err) != BT_OK)
        return bt_error_prefix(err, "%s", shard->name);
    static const char *const outcomes[] = {[BT_LONG_SPLIT] =
                                               "are cut into parts that do not see each other, so "
                                               "an answer may be trained without its question",
                                           [BT_LONG_TRUNCATE] = "are truncated",
                                           [BT_LONG_DROP] = "are dropped"};
    const bt_packing_counts *counts = &part->packing.counts;
    if (counts->too_long)
        bt_log(BT_LOG_WARNING,
               "%s: %" PRId64 " examples are longer than data.sequence, and %s. The first is %s. "
               "Raise data.sequence to %" PRId64
               ", or set data.long_examples to split, truncate or drop",
               shard->name, counts->too_long,
               outcomes[dataset->of_pairs ? BT_MAX(dataset->long_examples, BT_LONG_TRUNCATE)
                                          : dataset->long_examples],
               bt_shard_place_of(shard, counts->first_too_long).text, counts->longest);
    if (counts->pairs)
        bt_log(BT_LOG_WARNING,
               "%s: %" PRId64
               " examples are preference pairs, of which only the chosen side is trained on",
               shard->name, counts->pairs);
    if (counts->left_out)
        bt_log(BT_LOG_WARNING,
               "%s: %" PRId64
               " pairs are left out, as a side has no completion within data.sequence",
               shard->name, counts->left_out);
    part->samples = (int64_t)part->packing.rows.count / (dataset->of_pairs ? 2 : 1);
    return BT_OK;
}

/* A completion's last token is only a label, so it takes no place in the sequence. */
static bt_status pack_prompts(bt_dataset *dataset, token_range *part, bt_error *err)
{
    const bt_shard *shard = &dataset->shards.items[part->shard];
    const int64_t after = dataset->completion_tokens - 1;
    dataset->packed = true;
    if (bt_pack_prompts(&shard->file, part->start, part->start + part->tokens,
                        dataset->sequence - after, &part->packing, err) != BT_OK)
        return bt_error_prefix(err, "%s", shard->name);
    const bt_packing_counts *counts = &part->packing.counts;
    part->samples = (int64_t)part->packing.rows.count;
    if (!counts->too_long)
        return BT_OK;
    const bt_path found = bt_path_format(
        "%s: %" PRId64
        " prompts leave too little of data.sequence for objective.max_tokens, the first at %s",
        shard->name, counts->too_long, bt_shard_place_of(shard, counts->first_too_long).text);
    if (dataset->long_examples != BT_LONG_DROP)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s; raise data.sequence to %" PRId64 ", or set data.long_examples to drop",
                       found.text, counts->longest + after);
    bt_log(BT_LOG_WARNING, "%s, and are dropped", found.text);
    return BT_OK;
}

static bt_status add_range(bt_dataset *dataset, split *to, token_range added, bt_error *err)
{
    if (!added.tokens)
        return BT_OK;
    if (!BT_PUSH(to->ranges, added))
        return BT_OUT_OF_MEMORY(err);
    token_range *part = &to->ranges.items[to->ranges.count - 1];
    int64_t whole = (part->tokens - 1) / dataset->sequence;
    if (dataset->shards.items[part->shard].file.span_count)
        BT_TRY(err, (dataset->completion_tokens ? pack_prompts : pack)(dataset, part, err));
    else if (dataset->of_pairs || dataset->completion_tokens)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s holds plain text, and the objective needs rows with %s",
                       dataset->shards.items[part->shard].name,
                       dataset->of_pairs ? "\"chosen\" and \"rejected\"" : "a \"prompt\"");
    else if (to == &dataset->validation)
        part->samples = whole + ((part->tokens - 1) % dataset->sequence > 0);
    else
        part->samples = whole - (dataset->shuffle && whole >= OFFSET_MIN_SAMPLES);
    part->samples_before = to->samples;
    to->samples += part->samples;
    to->tokens += part->tokens;
    return BT_OK;
}

/* Adds shards for the files. The first `fraction` of their tokens go to `to`, and the rest
 * validate. */
static bt_status add_files(bt_dataset *dataset, const bt_dataset_source *source,
                           const char *const *paths, size_t count, double fraction, split *to,
                           bt_error *err)
{
    size_t first_shard = dataset->shards.count;
    int64_t tokens = 0;
    for (size_t done = 0, taken = 0; done < count; done += taken) {
        if (dataset->shards.count == FILES_MAX)
            return BT_FAIL(err, BT_BAD_INPUT, "a job reads at most %d token files; join some",
                           FILES_MAX);
        if (!BT_PUSH(dataset->shards, (bt_shard){0}))
            return BT_OUT_OF_MEMORY(err);
        bt_shard *shard = &dataset->shards.items[dataset->shards.count - 1];
        bt_documents rest = {paths + done, count - done, source->tokenizer, count > 1,
                             source->fields};
        BT_TRY(err, bt_shard_open(rest, source->bare, source->vocab, shard, &taken, err));
        shard->vocab_role = source->vocab_role;
        tokens += shard->file.count;
    }
    int64_t left = (int64_t)((double)tokens * fraction);
    for (size_t i = first_shard; i < dataset->shards.count; i++) {
        int64_t all = dataset->shards.items[i].file.count, kept = BT_MIN(all, left);
        BT_TRY(err, add_range(dataset, to, (token_range){i, .tokens = kept}, err));
        BT_TRY(err, add_range(dataset, &dataset->validation,
                              (token_range){i, kept, .tokens = all - kept}, err));
        left -= kept;
    }
    return BT_OK;
}

static bt_status add_source(bt_dataset *dataset, const bt_dataset_source *source,
                            const char *const *paths, size_t count, uint64_t share, bt_error *err)
{
    if (!BT_PUSH(dataset->sources, (split){.first_shard = dataset->shards.count, .share = share}))
        return BT_OUT_OF_MEMORY(err);
    split *added = &dataset->sources.items[dataset->sources.count - 1];
    BT_TRY(err,
           add_files(dataset, source, paths, count, 1 - source->validation_fraction, added, err));
    if (count && !added->samples)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s%s: %" PRId64 " training tokens give no sample, which takes %" PRId64
                       " from one file; add data, or lower data.sequence",
                       paths[0], count > 1 ? " and the files after it" : "", added->tokens,
                       dataset->sequence + 1);
    dataset->train_tokens += added->tokens;
    dataset->train_samples += added->samples;

    bt_mix_source mixed = {.share = share,
                           .sequence = dataset->sequence,
                           .order = (int64_t)dataset->mix.active++,
                           .first_shard = (int64_t)added->first_shard};
    int64_t shards = (int64_t)(dataset->shards.count - added->first_shard);
    for (size_t i = added->first_shard; i < dataset->shards.count; i++)
        mixed.fingerprint =
            bt_keyed_hash(mixed.fingerprint, bt_shard_sample_hash(&dataset->shards.items[i],
                                                                  SOURCE_HASHED_TOKENS / shards));
    return BT_PUSH(dataset->mix.sources, mixed) ? BT_OK : BT_OUT_OF_MEMORY(err);
}

uint64_t bt_mixture_source_share(const bt_mixture_source *mix, size_t count, size_t index)
{
    double rest = 0;
    for (size_t later = index; later < count; later++)
        rest += mix[later].weight;
    return bt_share_of(rest > 0 ? mix[index].weight / rest : 1);
}

bt_status bt_dataset_reweigh(bt_dataset *dataset, const double *weights, int64_t sample_index,
                             bt_error *err)
{
    size_t count = dataset->sources.count;
    bt_mixture_source *mix = calloc(count, sizeof *mix);
    uint64_t *shares = calloc(count, sizeof *shares);
    bool allocated = mix && shares;
    for (size_t i = 0; allocated && i < count; i++)
        mix[i].weight = weights[i];
    for (size_t i = 0; allocated && i < count; i++)
        shares[i] = bt_mixture_source_share(mix, count, i);
    if (allocated)
        bt_mix_reweigh(&dataset->mix, shares, sample_index);
    free(mix);
    free(shares);
    return allocated ? BT_OK : BT_OUT_OF_MEMORY(err);
}

static bt_status add_sources(bt_dataset *dataset, const bt_dataset_source *source, bt_error *err)
{
    const bt_mixture_source everything = {source->train_count, 1};
    const bt_mixture_source *mix = source->mix_count ? source->mix : &everything;
    const char *const *paths = source->train;
    for (size_t i = 0, count = BT_MAX(source->mix_count, 1); i < count; paths += mix[i++].files)
        BT_TRY(err, add_source(dataset, source, paths, mix[i].files,
                               bt_mixture_source_share(mix, count, i), err));
    return BT_OK;
}

static bt_status check_ids(const bt_dataset *dataset, bt_error *err)
{
    int32_t window[WINDOW_TOKENS];
    BT_EACH(shard, dataset->shards)
        for (int64_t at = 0; at < shard->file.count; at += WINDOW_TOKENS)
            BT_TRY(err, bt_shard_read(shard, at, BT_MIN(WINDOW_TOKENS, shard->file.count - at),
                                      window, err));
    return BT_OK;
}

static bt_status add_validation(bt_dataset *dataset, const bt_dataset_source *source, bt_error *err)
{
    split *validation = &dataset->validation;
    const char *const *paths = source->validation;
    if (!source->set_count)
        return add_files(dataset, source, paths, source->validation_count, 0, validation, err);
    for (size_t i = 0; i < source->set_count; paths += source->set_files[i++]) {
        int64_t first = validation->samples;
        BT_TRY(err, add_files(dataset, source, paths, source->set_files[i], 0, validation, err));
        if (validation->samples == first)
            return BT_FAIL(err, BT_BAD_INPUT,
                           "data.validation: the set with %s gives no sample, which takes 2 tokens "
                           "from one file, or a whole example; give it more, or remove it",
                           paths[0]);
        if (!BT_PUSH(dataset->sets, (bt_sample_range){first, validation->samples - first}))
            return BT_OUT_OF_MEMORY(err);
    }
    return BT_OK;
}

static bt_status dataset_init(bt_dataset *dataset, const bt_dataset_source *source, bt_error *err)
{
    split *validation = &dataset->validation;
    BT_TRY(err, add_sources(dataset, source, err));
    BT_TRY(err, add_validation(dataset, source, err));
    if ((source->validation_count || source->validation_fraction > 0) && !validation->samples)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "data.validation gives %" PRId64 " tokens, and validating takes 2 from one "
                       "file, or a whole example; give it more, or remove the key",
                       validation->tokens);
    bool small = dataset->train_tokens + validation->tokens <= CHECKED_TOKENS_MAX;
    BT_EACH(shard, dataset->shards)
        bt_shard_watch(shard,
                       small ? shard->file.count : WATCHED_TOKENS / (int64_t)dataset->shards.count);
    return small ? check_ids(dataset, err) : BT_OK;
}

bt_status bt_dataset_open(const bt_dataset_source *source, bt_dataset **out, bt_error *err)
{
    *out = NULL;
    bt_dataset *dataset = malloc(sizeof *dataset);
    if (!dataset)
        return BT_OUT_OF_MEMORY(err);
    *dataset = (bt_dataset){.sequence = source->sequence,
                            .completion_tokens = source->completion_tokens,
                            .shuffle = source->shuffle,
                            .of_pairs = source->of_pairs,
                            .long_examples = source->long_examples,
                            .seed = source->seed};
    if (dataset_init(dataset, source, err) != BT_OK) {
        bt_dataset_close(dataset);
        return bt_error_trace(err, __FILE__, __LINE__);
    }
    *out = dataset;
    return BT_OK;
}

bt_status bt_dataset_of_table(bt_dataset **out, bt_row_table **table, bt_error *err)
{
    *out = calloc(1, sizeof **out);
    return *out && (*table = (*out)->table = calloc(1, sizeof **table)) ? BT_OK
                                                                        : BT_OUT_OF_MEMORY(err);
}

const bt_row_table *bt_dataset_table(const bt_dataset *dataset)
{
    return dataset->table;
}

static void release_split(split *released)
{
    BT_EACH(part, released->ranges) {
        free(part->packing.segments.items);
        free(part->packing.rows.items);
    }
    free(released->ranges.items);
}

void bt_dataset_close(bt_dataset *dataset)
{
    if (!dataset)
        return;
    BT_EACH(shard, dataset->shards)
        bt_shard_close(shard);
    BT_EACH(source, dataset->sources)
        release_split(source);
    release_split(&dataset->validation);
    if (dataset->table)
        bt_row_table_release(dataset->table);
    free(dataset->table);
    free(dataset->shards.items);
    free(dataset->sources.items);
    free(dataset->sets.items);
    free(dataset->mix.sources.items);
    free(dataset);
}

int64_t bt_dataset_train_tokens(const bt_dataset *dataset)
{
    return dataset->train_tokens;
}

int64_t bt_dataset_train_samples(const bt_dataset *dataset)
{
    return dataset->table ? dataset->table->train_rows : dataset->train_samples;
}

int64_t bt_dataset_validation_samples(const bt_dataset *dataset)
{
    return dataset->table ? dataset->table->validation_rows : dataset->validation.samples;
}

bt_sample_range bt_dataset_validation_set(const bt_dataset *dataset, size_t set)
{
    return dataset->sets.count ? dataset->sets.items[set]
                               : (bt_sample_range){0, bt_dataset_validation_samples(dataset)};
}

bool bt_dataset_is_packed(const bt_dataset *dataset)
{
    return dataset->packed;
}

void bt_dataset_log_examples(const bt_dataset *dataset)
{
    bt_packing_counts all = {0};
    BT_EACH(source, dataset->sources)
        BT_EACH(part, source->ranges) {
            all.examples += part->packing.counts.examples;
            all.too_long += part->packing.counts.too_long;
            all.labels += part->packing.counts.labels;
            all.unmasked += part->packing.counts.unmasked;
        }
    if (all.examples)
        bt_log(BT_LOG_INFO,
               "data: %" PRId64 " examples with %" PRId64
               " tokens, of which %.1f%% are unmasked labels; %" PRId64
               " are longer than data.sequence",
               all.examples, all.labels,
               100.0 * (double)all.unmasked / (double)BT_MAX(all.labels, 1), all.too_long);
}

static uint64_t hash_range(const bt_token_file *file, const token_range *part, int64_t stride,
                           uint64_t hash)
{
    hash = bt_keyed_hash(hash, (uint64_t)part->tokens);
    for (int64_t at = 0; at < part->tokens; at += stride) {
        int32_t window[WINDOW_TOKENS];
        int64_t count = bt_token_file_read(
            file, part->start + at, BT_MIN(WINDOW_TOKENS, part->tokens - at), INT32_MAX, window);
        hash = XXH64(window, count * sizeof *window, hash);
    }
    if (file->span_count)
        hash = XXH64(file->spans, BT_MIN(file->span_count, WINDOW_TOKENS) * sizeof(bt_span), hash);
    return hash;
}

/* Hashes evenly spaced windows, which cover the whole of a small corpus. Checkpoints store it. */
uint64_t bt_dataset_fingerprint(const bt_dataset *dataset)
{
    int64_t stride = BT_MAX(WINDOW_TOKENS, dataset->train_tokens / FINGERPRINT_WINDOWS);
    uint64_t hash = dataset->table ? dataset->table->fingerprint : 0;
    for (size_t i = 0; i < dataset->sources.count; i++) {
        if (dataset->sources.count > 1)
            hash = bt_keyed_hash(hash, dataset->sources.items[i].share);
        BT_EACH(part, dataset->sources.items[i].ranges)
            hash = hash_range(&dataset->shards.items[part->shard].file, part, stride, hash);
    }
    return hash;
}

static int locate_sample(const void *sample, const void *candidate)
{
    const token_range *part = candidate;
    int64_t within = *(const int64_t *)sample - part->samples_before;
    return within < 0 ? -1 : within >= part->samples;
}

bt_mix *bt_dataset_mix(bt_dataset *dataset)
{
    return &dataset->mix;
}

/* Guards what a check remembers: the time of the next, and the files' times of modification. */
static pthread_mutex_t checking = PTHREAD_MUTEX_INITIALIZER;

static bt_status check_read_shards(bt_dataset *dataset, bool always, bt_error *err)
{
    double started = bt_clock_seconds();
    if (!always && started < dataset->next_check)
        return BT_OK;
    BT_EACH(shard, dataset->shards) {
        if (!shard->was_read)
            continue;
        shard->was_read = false; /* first, so that a read during the check counts for the next */
        if (bt_shard_check_unchanged(shard, err) != BT_OK) {
            shard->was_read = true;
            return err->status;
        }
    }
    dataset->next_check = started + 100 * (bt_clock_seconds() - started);
    return BT_OK;
}

bt_status bt_dataset_check_unchanged(bt_dataset *dataset, bool always, bt_error *err)
{
    pthread_mutex_lock(&checking);
    const bt_status status = check_read_shards(dataset, always, err);
    pthread_mutex_unlock(&checking);
    return status;
}

typedef struct {
    const bt_shard *shard;
    const token_range *part;
    int64_t within, length;
    uint64_t shift; /* of the samples of a run of ids, modulo what they leave over */
    int rows;       /* of the packing, in a sample */
    bt_sequence out;
    bt_status status;
    bt_error *err;
} reading;

static void read_from_shard(void *context)
{
    reading *r = context;
    const token_range *part = r->part;
    if (r->out.prompt) {
        r->status =
            bt_shard_read_prompt(r->shard, &part->packing, r->within, r->out.prompt, r->err);
        return;
    }
    if (r->shard->file.span_count) {
        for (int64_t row = 0, at = 0; row < r->rows && r->status == BT_OK; row++, at += r->length) {
            const bt_sequence own = {r->out.inputs + at, r->out.targets + at,
                                     .positions = r->out.positions + at};
            r->status = bt_shard_read_row(r->shard, &part->packing, r->within * r->rows + row,
                                          r->length, own, r->err);
        }
        return;
    }
    int64_t at = r->within * r->length;
    if (r->shift)
        at += (int64_t)(r->shift % (uint64_t)(part->tokens - part->samples * r->length));
    r->status =
        bt_shard_read_run(r->shard, part->start + at, BT_MIN(r->length, part->tokens - 1 - at),
                          r->length, r->out, r->err);
}

/* How an epoch shifts the samples within each shard of a source. */
typedef struct {
    uint64_t key;
    int64_t first_shard;
} epoch;

static bt_status read_sample(const bt_dataset *dataset, const split *from, int64_t sample,
                             const epoch *shuffled, bt_sequence out, bt_error *err)
{
    const token_range *part = bsearch(&sample, from->ranges.items, from->ranges.count,
                                      sizeof(token_range), locate_sample);
    bt_shard *shard = &dataset->shards.items[part->shard];
    reading r = {shard,
                 part,
                 sample - part->samples_before,
                 dataset->sequence,
                 .rows = dataset->of_pairs ? 2 : 1,
                 .out = out,
                 .err = err};
    if (shuffled)
        r.shift = bt_keyed_hash(shuffled->key, 1 + (uint64_t)shuffled->first_shard + part->shard -
                                                   from->first_shard);
    bool was_readable = bt_read_mapped(read_from_shard, &r);
    shard->was_read = true; /* only now, or another thread's check could clear it too early */
    if (was_readable && r.status == BT_OK)
        return BT_OK;
    pthread_mutex_lock(&checking);
    const bt_status unchanged = bt_shard_check_unchanged(shard, err);
    pthread_mutex_unlock(&checking);
    BT_TRY(err, unchanged);
    return was_readable
               ? r.status
               : BT_FAIL(err, BT_FAILED,
                         "cannot read %s: it has been cut short, or its storage has failed",
                         shard->name);
}

bt_status bt_dataset_read_train(const bt_dataset *dataset, int64_t sample_index, bt_sequence out,
                                bt_error *err)
{
    if (!dataset->train_samples || sample_index < dataset->mix.start)
        return BT_FAIL(err, BT_FAILED, "there is no training sample %" PRId64, sample_index);
    size_t index = bt_mix_locate(&dataset->mix, &sample_index);
    const split *from = &dataset->sources.items[index];
    const bt_mix_source *source = &dataset->mix.sources.items[index];
    int64_t sample = sample_index % from->samples;
    if (!dataset->shuffle)
        return read_sample(dataset, from, sample, NULL, out, err);
    const epoch shuffled = {bt_keyed_hash(dataset->seed, (uint64_t)(sample_index / from->samples)),
                            source->first_shard};
    uint64_t order_key = bt_keyed_hash(shuffled.key, -(uint64_t)source->order);
    return read_sample(dataset, from, bt_permute(order_key, from->samples, sample), &shuffled, out,
                       err);
}

bt_status bt_dataset_read_validation(const bt_dataset *dataset, int64_t sample, bt_sequence out,
                                     bt_error *err)
{
    int64_t samples = dataset->validation.samples;
    if (sample < 0 || sample >= samples)
        return BT_FAIL(err, BT_FAILED, "there is no validation sample %" PRId64, sample);
    bt_sample_range set = bt_dataset_validation_set(dataset, 0);
    for (size_t i = 1; sample >= set.first + set.count; i++)
        set = bt_dataset_validation_set(dataset, i);
    /* A fixed shuffle, so that the first few batches already cover every mixture source. */
    if (dataset->sources.count > 1)
        sample = set.first + bt_permute(0, set.count, sample - set.first);
    return read_sample(dataset, &dataset->validation, sample, NULL, out, err);
}
