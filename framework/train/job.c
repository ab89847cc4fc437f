#include "train/job.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/activity.h"
#include "base/log.h"
#include "data/corpus_tokenizer.h"
#include "data/shard_records.h"
#include "io/checkpoint/history.h"
#include "io/checkpoint/verify.h"
#include "spec/budget.h"
#include "state/hardware.h"
#include "state/library.h"
#include "train/data_position.h"
#include "train/data_settings.h"
#include "train/tables.h"
#include "train/untrained_tokens.h"

enum { BYTES_VOCAB_MAX = 512 };

static const bt_bare_format bare_formats[] = {
    [BT_SPEC_FORMAT_AUTO] = BT_BARE_UNKNOWN,
    [BT_SPEC_FORMAT_UINT16] = BT_BARE_UINT16,
    [BT_SPEC_FORMAT_UINT32] = BT_BARE_UINT32,
};

static bt_status open_chosen(bt_job *job, bt_error *err)
{
    BT_TRY(err, bt_history_open_model(job->chosen, job->world, &job->start, err));
    if (job->start.pretrained)
        return bt_pretrained_check(job->start.pretrained, &job->spec->model, err);
    bt_spec as_its_run = *job->spec;
    as_its_run.output = job->start.folder.text;
    return bt_spec_check_resume(job->start.spec, &as_its_run, true, err);
}

static void warn_of_unused_origin(const bt_job *job, const char *key, const char *origin,
                                  const char *stored)
{
    if (origin && (!stored || strcmp(origin, stored) != 0))
        bt_log(BT_LOG_WARNING,
               "%s is not read, as %s has checkpoints of its own: to start from %s, choose another "
               "output",
               key, job->spec->output, origin);
}

static bt_status find_start(bt_job *job, bt_error *err)
{
    if (job->chosen)
        return open_chosen(job, err);
    BT_TRY(err, bt_history_open_newest(job->spec->output, job->world, &job->start, err));
    if (job->start.manifest) {
        const bt_spec *stored = job->start.spec;
        warn_of_unused_origin(job, "train.from", job->spec->train.from, stored->train.from);
        warn_of_unused_origin(job, "model.from", job->spec->model.from, stored->model.from);
    }
    job->branching = !job->start.manifest && job->spec->train.from;
    if (job->branching)
        BT_TRY(err, bt_history_open_model(job->spec->train.from, job->world, &job->start, err));
    job->resuming = job->start.manifest != NULL;
    if (job->resuming && job->start.pretrained)
        return BT_FAIL(
            err, BT_BAD_INPUT,
            "%s has no optimizer state to branch from: name it in model.from, not train.from",
            job->start.folder.text);
    const char *from = job->spec->model.from;
    if (job->resuming || !from)
        return BT_OK;
    if (bt_pretrained_is_config_alone(from)) {
        bt_log(BT_LOG_INFO, "%s gives only a config, so the weights are fresh", from);
        return BT_OK;
    }
    BT_TRY(err, bt_history_open_model(from, job->world, &job->start, err));
    return job->start.pretrained
               ? bt_pretrained_check(job->start.pretrained, &job->spec->model, err)
               : BT_OK;
}

/* The first rank chooses, so that all start from the same checkpoint. */
static bt_status agree_on_start(bt_job *job, bt_error *err)
{
    BT_TRY(err, BT_VERIFY_TOGETHER(job->world, err, find_start(job, err)));
    bt_world_broadcast(job->world, 0, &job->resuming, sizeof job->resuming);
    bt_world_broadcast(job->world, 0, &job->branching, sizeof job->branching);
    BT_TRY(err, bt_checkpoint_share(job->world, &job->start, err));
    job->skipped =
        job->resuming ? json_incref(json_object_get(job->start.manifest, "skipped")) : NULL;
    return BT_OK;
}

static bt_status default_tokenizer(const bt_spec *spec, const char **name, bt_error *err)
{
    bool text;
    const bt_spec_paths *train = &spec->data.train;
    BT_TRY(err, bt_files_hold_text((const char *const *)train->items, train->count,
                                   bare_formats[spec->data.format], &text, err));
    if (text && bt_model_size(&spec->model, "vocab_size") > BYTES_VOCAB_MAX)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "the data is text, and a vocabulary of %" PRId64 " needs a tokenizer: set "
                       "data.tokenizer to a tokenizer.json, or to bytes or chars",
                       bt_model_size(&spec->model, "vocab_size"));
    *name = text ? "bytes" : NULL;
    return BT_OK;
}

/* `chars` must know the validation text's characters too. */
static bt_status open_named_tokenizer(const char *name, const bt_spec_data *data,
                                      bt_tokenizer **out, bt_error *err)
{
    bt_fields fields;
    BT_TRY(err, bt_data_settings_fields(data, &fields, err));
    size_t count = data->train.count + data->validation.count;
    const char **paths = calloc(count, sizeof *paths);
    if (!paths)
        return BT_OUT_OF_MEMORY(err);
    for (size_t i = 0; i < count; i++)
        paths[i] = i < data->train.count ? data->train.items[i]
                                         : data->validation.items[i - data->train.count];
    bt_status status =
        bt_corpus_tokenizer_open(name, (bt_documents){paths, count, .fields = &fields}, out, err);
    free(paths);
    return status;
}

/* Tokens that only one of the two has, such as added ones, do no harm. */
static void warn_of_other_tokenizer(const bt_job *job)
{
    bt_tokenizer *own;
    bt_error ignored = {0};
    if (bt_tokenizer_load(job->start.folder.text, &own, &ignored) != BT_OK || !own)
        return;
    int64_t common = BT_MIN(bt_tokenizer_vocab(own), bt_tokenizer_vocab(job->tokenizer));
    if (bt_vocabulary_hash(own, common) != bt_vocabulary_hash(job->tokenizer, common))
        bt_log(BT_LOG_WARNING,
               "data.tokenizer is not the tokenizer that %s was trained with, so its ids stand for "
               "other text: leave the key out to use the model's own",
               job->start.folder.text);
    bt_tokenizer_destroy(own);
}

/* A checkpoint's own comes first: `chars` made anew from other text would number them otherwise. */
static bt_status open_tokenizer(bt_job *job, bt_error *err)
{
    const bt_spec *spec = job->spec, *stored = job->start.spec;
    const char *name = spec->data.tokenizer;
    if (stored && (!name || (stored->data.tokenizer && strcmp(name, stored->data.tokenizer) == 0)))
        BT_TRY(err, bt_tokenizer_load(job->start.folder.text, &job->tokenizer, err));
    if (job->tokenizer)
        return BT_OK;
    if (!name)
        BT_TRY(err, default_tokenizer(spec, &name, err));
    if (name)
        BT_TRY(err, open_named_tokenizer(name, &spec->data, &job->tokenizer, err));
    if (name && stored && job->world->rank == 0)
        warn_of_other_tokenizer(job);
    return BT_OK;
}

static bt_status open_configured_tokenizer(bt_job *job, bt_error *err)
{
    BT_TRY(err, open_tokenizer(job, err));
    const char *continued = job->resuming || job->chosen ? job->start.folder.text : NULL;
    return job->tokenizer ? bt_data_settings_apply(&job->spec->data, continued, job->tokenizer, err)
                          : BT_OK;
}

/* A tokenizer may have a few ids more than its model, such as those for images. So the embedding
 * grows unasked only for a token that starts or ends the examples. */
static bt_status grow_vocab(const bt_job *job, bt_error *err)
{
    bt_spec_model *model = &job->spec->model;
    int64_t stored = bt_model_size(&job->start.spec->model, "vocab_size"),
            size = bt_model_size(model, "vocab_size");
    bool needs_more = size == BT_SPEC_AUTO;
    if (job->tokenizer && size == stored) {
        needs_more = bt_tokenizer_bos(job->tokenizer) >= stored;
        BT_EACH(stop, bt_tokenizer_special(job->tokenizer)->stops)
            needs_more |= *stop >= stored;
    }
    if (needs_more) {
        size = BT_MAX(stored, job->tokenizer ? bt_tokenizer_vocab(job->tokenizer) : 0);
        BT_TRY(err, bt_model_settle_size(model, "vocab_size", size, err));
        BT_TRY(err, bt_pretrained_check(job->start.pretrained, model, err));
    }
    if (size > stored)
        bt_log(BT_LOG_INFO, "the embedding grows from %" PRId64 " to %" PRId64 " tokens", stored,
               size);
    if (size > stored && model->lora_rank && !model->lora_train.count)
        bt_log(BT_LOG_WARNING,
               "LoRA leaves the added tokens' rows frozen and equal, so the model "
               "cannot learn to tell them apart: train in full, or set model.lora_train to "
               "[embed_tokens, lm_head]");
    return BT_OK;
}

static bt_status settle_vocab(const bt_job *job, bt_error *err)
{
    if (job->start.pretrained)
        return grow_vocab(job, err);
    /* A run keeps the size that it took from the model that it started from. */
    if (job->resuming && job->spec->model.from &&
        bt_model_size(&job->spec->model, "vocab_size") == BT_SPEC_AUTO)
        return bt_model_settle_size(&job->spec->model, "vocab_size",
                                    bt_model_size(&job->start.spec->model, "vocab_size"), err);
    if (bt_model_size(&job->spec->model, "vocab_size") != BT_SPEC_AUTO)
        return BT_OK;
    if (!job->tokenizer)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "token files do not say how large their vocabulary is: set model.vocab, or "
                       "data.tokenizer");
    return bt_model_settle_size(&job->spec->model, "vocab_size", bt_tokenizer_vocab(job->tokenizer),
                                err);
}

bt_status bt_job_open_model(bt_job *job, bt_error *err)
{
    BT_TRY(err, agree_on_start(job, err));
    const char *stored = job->start.manifest ? job->start.folder.text : NULL;
    if (bt_spec_reads_table(&job->spec->model)) {
        bt_status status = bt_tables_open_encoding(job->spec, stored, &job->encoding, err);
        BT_TRY(err, bt_world_agree(job->world, status, err));
    } else {
        BT_TRY(err, bt_world_agree(job->world, open_configured_tokenizer(job, err), err));
        BT_TRY(err, bt_world_agree(job->world, settle_vocab(job, err), err));
    }
    job->frozen = (bt_frozen_models){job->spec, job->world, &job->start,
                                     job->resuming || job->chosen, .tokenizer = job->tokenizer};
    return bt_frozen_models_open(&job->frozen, err);
}

static bt_status open_tokens(bt_job *job, bt_error *err)
{
    const bt_spec *spec = job->spec;
    bt_fields fields;
    BT_TRY(err, bt_data_settings_fields(&spec->data, &fields, err));
    bt_mixture_source *mix = calloc(spec->data.mix_count + 1, sizeof *mix);
    if (!mix)
        return BT_OUT_OF_MEMORY(err);
    for (size_t i = 0; i < spec->data.mix_count; i++)
        mix[i] = (bt_mixture_source){spec->data.mix[i].files, spec->data.mix[i].weight};
    size_t set_files[BT_SPEC_VALIDATION_SETS_MAX];
    for (size_t i = 0; i < spec->data.set_count; i++)
        set_files[i] = spec->data.sets[i].files;
    const int64_t vocab = bt_model_size(&spec->model, "vocab_size");
    const bt_spec_model frozen = bt_frozen_model_spec(spec);
    const int64_t frozen_vocab = bt_model_size(&frozen, "vocab_size");
    bt_dataset_source source = {
        .train = (const char *const *)spec->data.train.items,
        .train_count = spec->data.train.count,
        .validation = (const char *const *)spec->data.validation.items,
        .validation_count = spec->data.validation.count,
        .mix = mix,
        .mix_count = spec->data.mix_count,
        .set_files = set_files,
        .set_count = spec->data.set_count,
        .bare = bare_formats[spec->data.format],
        .validation_fraction = spec->data.validation_fraction,
        .tokenizer = job->tokenizer,
        .fields = &fields,
        .long_examples = (bt_long_examples)spec->data.long_examples,
        .completion_tokens = spec->data.of_prompts
                                 ? bt_config_integer(spec->objective.config.fields, "max_tokens")
                                 : 0,
        .of_pairs = bt_objective_reads(spec) == BT_READS_PAIRS,
        .vocab = BT_MIN(vocab, frozen_vocab),
        .vocab_role = frozen_vocab < vocab ? job->frozen.role : NULL,
        .sequence = spec->data.sequence,
        .shuffle = spec->data.shuffle,
        .seed = (uint64_t)spec->seed,
    };
    if (job->world->rank == 0) {
        bt_shard_records_check(source.train, source.train_count, job->tokenizer);
        bt_shard_records_check(source.validation, source.validation_count, job->tokenizer);
    }
    bt_status status = bt_dataset_open(&source, &job->dataset, err);
    free(mix);
    if (status == BT_OK)
        bt_dataset_log_examples(job->dataset);
    return status;
}

static bt_status apply_phase(bt_job *job, bt_position position, bt_error *err)
{
    bt_current_phase phase = bt_phase_after(&job->spec->train, position.step);
    job->spec->train.batch = phase.batch;
    return phase.weights ? bt_dataset_reweigh(job->dataset, phase.weights, position.samples, err)
                         : BT_OK;
}

/* Skipped batches do not count against the budget, so a resumed run keeps its length. */
static bt_status settle_budget(bt_job *job, bt_error *err)
{
    const bt_position position = job->resuming ? job->start.position : (bt_position){0};
    bt_budget_origin origin = {position.step, position.tokens, bt_tokens_per_sample(job->spec)};
    size_t index;
    const json_t *skip;
    json_array_foreach(job->skipped, index, skip)
        origin.tokens -= json_integer_value(json_object_get(skip, "samples")) *
                         bt_tokens_per_sample(job->start.spec);
    BT_TRY(err, bt_budget_settle(job->spec, bt_dataset_train_samples(job->dataset), origin, err));
    return apply_phase(job, (bt_position){.step = position.step}, err);
}

static bt_status open_dataset(bt_job *job, bool allow_change, bt_error *err)
{
    if (job->resuming)
        BT_TRY(err, bt_spec_check_resume(job->start.spec, job->spec, allow_change, err));
    bt_activity_note("opening the data");
    BT_TRY(err, job->encoding ? bt_tables_open_dataset(job->spec, job->encoding, &job->dataset, err)
                              : open_tokens(job, err));
    if (job->resuming && !allow_change &&
        bt_dataset_fingerprint(job->dataset) != job->start.data_fingerprint)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "the training data has changed since %s was saved: pass --allow-change to "
                       "go on with it, or train into another output folder",
                       job->start.folder.text);
    BT_TRY(err, settle_budget(job, err));
    return job->resuming ? bt_data_position_resume(job->dataset, job->spec, &job->start, err)
                         : BT_OK;
}

static bt_status open_same_dataset(bt_job *job, bool allow_change, uint64_t fingerprint,
                                   bt_error *err)
{
    BT_TRY(err, open_dataset(job, allow_change, err));
    if (bt_dataset_fingerprint(job->dataset) != fingerprint)
        return BT_FAIL(err, BT_FAILED,
                       "the training data is not what the first rank read: it is being written, or "
                       "differs between hosts");
    return BT_OK;
}

/* The first rank goes first, and leaves the tokens of any text in the cache for the others. */
bt_status bt_job_open_data(bt_job *job, bool allow_change, bt_error *err)
{
    bool first = job->world->rank == 0;
    allow_change |= job->branching;
    BT_TRY(err,
           bt_world_agree(job->world, first ? open_dataset(job, allow_change, err) : BT_OK, err));
    uint64_t fingerprint = first ? bt_dataset_fingerprint(job->dataset) : 0;
    bt_world_broadcast(job->world, 0, &fingerprint, sizeof fingerprint);
    return bt_world_agree(
        job->world, first ? BT_OK : open_same_dataset(job, allow_change, fingerprint, err), err);
}

/* Padding follows the last member. */
static bool same_layout(const bt_spec_parallel *a, const bt_spec_parallel *b)
{
    return memcmp(a, b, offsetof(bt_spec_parallel, overlap)) == 0 && a->overlap == b->overlap;
}

/* What `auto` chose before gives the same bits again, if it is chosen again. */
static void repeat_choices(bt_spec *spec, const bt_checkpoint *start, int ranks)
{
    bt_spec_train *train = &spec->train;
    const bt_spec *stored = start->spec;
    const json_t *batch = json_object_get(start->manifest, "batch");
    if (stored->resources.ranks != ranks ||
        (batch ? json_integer_value(batch) : stored->train.batch) != train->batch ||
        stored->train.device != train->device || !same_layout(&stored->parallel, &spec->parallel))
        return;
    if (train->micro_batch == BT_SPEC_AUTO)
        train->micro_batch = stored->train.micro_batch;
    if (train->recompute == BT_SPEC_RECOMPUTE_AUTO)
        train->recompute = stored->train.recompute;
}

static bt_status load_weights(const bt_job *job, bool training, bt_error *err)
{
    const bt_store *store = &job->trainer->plan.store;
    BT_TRY(err, bt_store_initialise(store, (uint64_t)job->spec->seed, err));
    if (!job->start.manifest)
        return bt_frozen_models_load(&job->frozen, store, err);
    if (job->start.spec->model.lora_rank && !job->spec->model.lora_rank)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s has LoRA adapters, which model.lora_rank 0 would drop: start from what "
                       "`bt export` makes of it",
                       job->start.folder.text);
    if (job->resuming)
        job->trainer->position = job->start.position;
    BT_TRY(err, bt_checkpoint_load(&job->start, store, training && job->resuming, err));
    BT_TRY(err, bt_frozen_models_load_adapter(&job->frozen, store, err));
    return bt_frozen_models_load(&job->frozen, store, err);
}

bt_status bt_job_open_trainer(bt_job *job, bool training, bt_error *err)
{
    job->spec->resources.ranks = job->world->size;
    job->spec->data.packed = job->dataset && bt_dataset_is_packed(job->dataset);
    BT_TRY(err, bt_hardware_open(job->spec, job->world, &job->device, err));
    job->asked = job->spec->train;
    if (job->resuming)
        repeat_choices(job->spec, &job->start, job->world->size);
    BT_TRY(err, bt_trainer_create(job->spec, job->world, job->device, job->tokenizer, training,
                                  &job->trainer, err));
    if (training && !job->resuming)
        BT_TRY(err,
               BT_ON_FIRST_RANK(job->world, err,
                                bt_warn_of_untrained_tokens(job->spec, &job->start, job->tokenizer,
                                                            job->dataset, err)));
    if (training)
        BT_TRY(err, bt_frozen_models_keep(&job->frozen, &job->trainer->plan.store, err));
    BT_TRY(err, bt_world_agree(job->world, load_weights(job, training, err), err));
    return bt_store_refresh(&job->trainer->plan.store, &job->trainer->groups, err);
}

static bt_status load_own(bt_job *job, const char *folder, bt_checkpoint *checkpoint, bt_error *err)
{
    BT_TRY(err,
           BT_VERIFY_TOGETHER(job->world, err,
                              bt_checkpoint_open_verified(folder, job->world, checkpoint, err)));
    BT_TRY(err, bt_checkpoint_share(job->world, checkpoint, err));
    bt_status status = bt_checkpoint_load(checkpoint, &job->trainer->plan.store, true, err);
    return bt_world_agree(job->world,
                          status == BT_OK
                              ? bt_frozen_models_load(&job->frozen, &job->trainer->plan.store, err)
                              : status,
                          err);
}

bt_status bt_job_restore(bt_job *job, const char *checkpoint, bt_error *err)
{
    const bt_store *store = &job->trainer->plan.store;
    BT_TRY(err, bt_world_agree(job->world, bt_trainer_clear(job->trainer, err), err));
    bt_checkpoint own = {0};
    bt_status status = checkpoint ? load_own(job, checkpoint, &own, err)
                                  : bt_world_agree(job->world, load_weights(job, true, err), err);
    bt_checkpoint_close(&own);
    return status == BT_OK ? bt_store_refresh(store, &job->trainer->groups, err) : status;
}

bt_status bt_job_enter_phase(bt_job *job, const char *checkpoint, bt_error *err)
{
    bt_spec_train *train = &job->spec->train;
    const bt_position position = job->trainer->position;
    const int64_t batch = train->batch;
    BT_TRY(err, bt_world_agree(job->world, apply_phase(job, position, err), err));
    if (train->batch == batch)
        return BT_OK;
    bt_activity_note("planning for another batch");
    bt_trainer_destroy(job->trainer);
    bt_allocator_trim(&job->device->allocator);
    train->micro_batch = job->asked.micro_batch;
    train->recompute = job->asked.recompute;
    BT_TRY(err, bt_trainer_create(job->spec, job->world, job->device, job->tokenizer, true,
                                  &job->trainer, err));
    BT_TRY(err, bt_job_restore(job, checkpoint, err));
    job->trainer->position = position;
    return BT_OK;
}

void bt_job_close(bt_job *job)
{
    json_decref(job->skipped);
    bt_trainer_destroy(job->trainer);
    bt_device_close(job->device);
    bt_dataset_close(job->dataset);
    bt_tokenizer_destroy(job->tokenizer);
    bt_encoding_destroy(job->encoding);
    bt_checkpoint_close(&job->start);
    bt_frozen_models_close(&job->frozen);
}
