#include "train/rollouts.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/activity.h"
#include "state/hardware.h"
#include "train/reward.h"

/* They keep the samplers' random numbers apart from others that the seed gives. */
enum { TRAINING_STREAM = 0x5a31, VALIDATION_STREAM };
enum { REWARDS, TOKENS, COMPLETIONS };

/* TRL's, which keeps a group of equal rewards from dividing by zero. */
static const double advantage_epsilon = 1e-4;

static bt_decoder_sizes sizes_of(const bt_spec *spec, int64_t completions)
{
    const int64_t streams = bt_config_integer(spec->objective.config.fields, "streams");
    return bt_engine_sizes(bt_target_of(spec), BT_MIN(streams, completions), spec->data.sequence,
                           bt_model_size(&spec->model, "vocab_size"));
}

static bt_decoder_source with_model(const bt_spec *spec, bt_decoder_source source)
{
    source.model = &spec->model;
    source.precision = bt_precision_of(spec);
    source.temperature = bt_config_real(spec->objective.config.fields, "temperature");
    return source;
}

bt_status bt_rollouts_measure(const bt_spec *spec, int64_t completions, size_t *bytes,
                              bt_error *err)
{
    const bt_decoder_source source = with_model(spec, (bt_decoder_source){0});
    const bt_decoder_sizes sizes = sizes_of(spec, completions);
    return bt_decoder_measure(&source, bt_target_of(spec), &sizes, bytes, err);
}

bt_status bt_rollouts_open(bt_rollouts *rollouts, const bt_spec *spec, int64_t completions,
                           bt_decoder_source source, const bt_tokenizer *tokenizer,
                           bt_device *device, bt_error *err)
{
    bt_rollouts *r = rollouts;
    *r = (bt_rollouts){spec, .group = bt_sample_shape_of(spec).rows, .capacity = completions};
    r->prompts = calloc((size_t)(completions / r->group), sizeof *r->prompts);
    r->completions = calloc((size_t)completions, sizeof *r->completions);
    r->rewards = calloc((size_t)completions, sizeof *r->rewards);
    r->sequences = calloc((size_t)completions, sizeof *r->sequences);
    if (!r->prompts || !r->completions || !r->rewards || !r->sequences)
        return BT_OUT_OF_MEMORY(err);
    source = with_model(spec, source);
    return bt_engine_attach(&r->engine, &source, sizes_of(spec, completions), tokenizer, device,
                            err);
}

static void release_completions(bt_rollouts *r)
{
    for (int64_t i = 0; r->completions && i < r->capacity; i++)
        bt_engine_release(&r->engine, &r->completions[i]);
}

void bt_rollouts_close(bt_rollouts *rollouts)
{
    if (!rollouts->spec)
        return;
    release_completions(rollouts);
    bt_engine_close(&rollouts->engine);
    for (int64_t i = 0; rollouts->prompts && i < rollouts->capacity / rollouts->group; i++) {
        free(rollouts->prompts[i].ids.items);
        free(rollouts->prompts[i].row.items);
    }
    free(rollouts->prompts);
    free(rollouts->completions);
    free(rollouts->rewards);
    free(rollouts->sequences);
    free(rollouts->lines.items);
    free(rollouts->sample.items);
}

static bt_status submit(bt_rollouts *r, int64_t index, uint64_t seed, bt_error *err)
{
    const bt_prompt *prompt = &r->prompts[index / r->group];
    bt_completion *c = &r->completions[index];
    c->sampling = (bt_sampling){
        .temperature = 1, .top_p = 1, .seed = seed, .keeps_eos = true, .scored = true};
    c->sequence.max_tokens =
        (int32_t)bt_config_integer(r->spec->objective.config.fields, "max_tokens");
    BT_EACH(id, prompt->ids)
        if (!BT_PUSH(c->sequence.tokens, *id))
            return BT_OUT_OF_MEMORY(err);
    return bt_engine_submit(&r->engine, c, err);
}

static bt_status sample(bt_rollouts *r, const bt_dataset *dataset, bool training, int64_t first,
                        int64_t count, bt_error *err)
{
    const uint64_t key =
        bt_random_key((uint64_t)r->spec->seed, training ? TRAINING_STREAM : VALIDATION_STREAM);
    bt_activity_note(BT_ACTIVITY_READING);
    for (int64_t i = 0; i < count / r->group; i++)
        BT_TRY(err, (training ? bt_dataset_read_train : bt_dataset_read_validation)(
                        dataset, first + i, (bt_sequence){.prompt = &r->prompts[i]}, err));
    BT_TRY(err, bt_engine_reset(&r->engine, err));
    for (int64_t i = 0; i < count; i++)
        BT_TRY(err, submit(r, i, bt_random_key(key, (uint64_t)(first * r->group + i)), err));
    while (bt_engine_load(&r->engine) > 0) {
        bt_activity_note("sampling completions");
        BT_TRY(err, bt_engine_begin_step(&r->engine, err));
        BT_TRY(err, bt_engine_end_step(&r->engine, err));
    }
    return BT_OK;
}

static int append_bytes(const char *bytes, size_t size, void *text)
{
    return bt_text_append(text, bytes, size) ? 0 : -1;
}

static bool append_word(bt_text *text, const char *word)
{
    return bt_text_append(text, word, strlen(word));
}

/* Takes over the value. */
static bool append_json(bt_text *text, json_t *value)
{
    bool appended = value && json_dump_callback(value, append_bytes, text, JSON_ENCODE_ANY) == 0;
    json_decref(value);
    return appended;
}

static json_t *text_of(const bt_completion *c)
{
    const bt_text *text = &c->detokenizer.text;
    return json_stringn_nocheck(text->count ? text->items : "", text->count);
}

/* The row as it was written, on one line, and without its closing brace. */
static bool append_open_row(bt_text *text, const bt_text *row)
{
    const char *first = memchr(row->items, '{', row->count),
               *end = memrchr(row->items, '}', row->count);
    const size_t start = text->count;
    if (!first || end < first || !bt_text_append(text, first, (size_t)(end - first)))
        return false;
    for (char *byte = text->items + start; byte < text->items + text->count; byte++)
        *byte = (char)(*byte == '\n' ? ' ' : *byte);
    return true;
}

static bt_status score(bt_rollouts *r, int64_t count, bt_error *err)
{
    bt_text *lines = &r->lines;
    lines->count = 0;
    for (int64_t i = 0; i < count; i++)
        if (!append_open_row(lines, &r->prompts[i / r->group].row) ||
            !append_word(lines, ", \"completion\": ") ||
            !append_json(lines, text_of(&r->completions[i])) || !append_word(lines, "}\n"))
            return BT_OUT_OF_MEMORY(err);
    r->reward_failed = bt_reward_run(r->spec, lines, (size_t)count, r->rewards, err) != BT_OK;
    return r->reward_failed ? err->status : BT_OK;
}

static bt_status keep_sample(bt_rollouts *r, bt_error *err)
{
    bt_text *text = &r->sample;
    text->count = 0;
    bool fits = append_word(text, "\"row\": ") && append_open_row(text, &r->prompts->row) &&
                append_word(text, "}, \"completions\": [");
    for (int64_t i = 0; i < r->group; i++)
        fits = fits && append_word(text, i ? ", " : "") &&
               append_json(text, json_pack("{so sf}", "text", text_of(&r->completions[i]), "reward",
                                           r->rewards[i]));
    return fits && bt_text_append(text, "]", sizeof "]") ? BT_OK : BT_OUT_OF_MEMORY(err);
}

/* The standard deviation is the unbiased one, as in TRL. */
static void describe_group(bt_rollouts *r, int64_t first)
{
    const double *rewards = r->rewards + first, size = (double)r->group;
    double mean = 0, squares = 0;
    for (int64_t i = 0; i < r->group; i++)
        mean += rewards[i] / size;
    for (int64_t i = 0; i < r->group; i++)
        squares += (rewards[i] - mean) * (rewards[i] - mean);
    for (int64_t i = 0; i < r->group; i++) {
        const bt_completion *c = &r->completions[first + i];
        r->sequences[first + i] = (bt_sampled_sequence){
            c->sequence.tokens.items, (int64_t)c->sequence.tokens.count, c->sequence.prompt_length,
            c->scores.items,
            (float)((rewards[i] - mean) / (sqrt(squares / (size - 1)) + advantage_epsilon))};
        r->sums[REWARDS] += rewards[i];
        r->sums[TOKENS] += bt_decode_sequence_generated(&c->sequence);
        r->sums[COMPLETIONS]++;
    }
}

bt_status bt_rollouts_run(bt_rollouts *rollouts, const bt_dataset *dataset, bool training,
                          int64_t first, int64_t end, bt_batch_loader *loader, bt_error *err)
{
    bt_rollouts *r = rollouts;
    first += loader->first_row;
    const int64_t count = BT_MAX(BT_MIN(loader->rows, end - first), 0) * r->group;
    release_completions(r);
    r->reward_failed = false;
    if (training)
        memset(r->sums, 0, sizeof r->sums);
    if (count > 0) {
        BT_TRY(err, sample(r, dataset, training, first, count, err));
        BT_TRY(err, score(r, count, err));
    }
    if (count > 0 && training)
        BT_TRY(err, keep_sample(r, err));
    for (int64_t i = 0; i < count; i += r->group)
        describe_group(r, i);
    return bt_batch_loader_pack(loader, r->sequences, count, err);
}

size_t bt_rollouts_take_metrics(bt_rollouts *rollouts, bt_named_metric *out)
{
    double *sums = rollouts->sums;
    if (!rollouts->spec)
        return 0;
    out[0] = (bt_named_metric){"reward", sums[REWARDS] / sums[COMPLETIONS]};
    out[1] = (bt_named_metric){"completion_tokens", sums[TOKENS] / sums[COMPLETIONS]};
    memset(rollouts->sums, 0, sizeof rollouts->sums);
    return BT_ROLLOUT_METRICS;
}
