#include "infer/engine.h"

#include <stdlib.h>

#include "base/log.h"
#include "io/checkpoint/history.h"
#include "state/hardware.h"

/* Chunked prefill: a long prompt is read in chunks, so that decoding streams wait only so long for
 * a token. While none is decoding, a GPU takes larger chunks, which fill its GEMMs. */
enum {
    GPU_PREFILL_TOKENS = 4096,
    GPU_STEP_TOKENS = 1024,
    CPU_STEP_TOKENS = 256,
    LEAST_SAMPLES = 8
};

bt_status bt_engine_open(bt_engine *engine, const char *model, bt_error *err)
{
    *engine = (bt_engine){0};
    BT_TRY(err, bt_history_open_model(model, NULL, &engine->checkpoint, err));
    const bt_spec *spec = engine->checkpoint.spec;
    if (bt_spec_reads_table(&spec->model))
        return BT_FAIL(err, BT_BAD_INPUT, "this model classifies tables: use `bt predict`");
    BT_TRY(err, bt_tokenizer_load(engine->checkpoint.folder.text, &engine->tokenizer, err));
    /* A model that was trained before this run may have seen longer texts than it did here. */
    engine->context = spec->model.from ? bt_model_size(&spec->model, "max_position_embeddings")
                                       : spec->data.sequence;
    engine->sizes.vocab = bt_model_size(&spec->model, "vocab_size");
    if (!engine->tokenizer)
        return BT_OK;
    BT_TRY(err, bt_tokenizer_check(engine->tokenizer, err));
    /* A model's vocabulary may be padded beyond its tokenizer's. */
    engine->sizes.vocab =
        BT_MIN(bt_model_size(&spec->model, "vocab_size"), bt_tokenizer_vocab(engine->tokenizer));
    bt_chat_open(engine->tokenizer, &engine->chat, &engine->chat_refusal);
    return BT_OK;
}

void bt_engine_close(bt_engine *engine)
{
    free(engine->sample_owners);
    bt_scheduler_release(&engine->scheduler);
    bt_decoder_destroy(engine->decoder);
    if (engine->is_attached)
        return;
    bt_device_close(engine->device);
    bt_chat_close(&engine->chat);
    bt_tokenizer_destroy(engine->tokenizer);
    bt_checkpoint_close(&engine->checkpoint);
}

static int32_t pages_for(int64_t wanted)
{
    return (int32_t)BT_MIN(wanted, INT32_MAX / BT_PAGE_TOKENS);
}

bt_decoder_sizes bt_engine_sizes(bt_target target, int64_t streams, int64_t context, int64_t vocab)
{
    const int64_t usual = target == BT_TARGET_CUDA ? GPU_PREFILL_TOKENS : CPU_STEP_TOKENS;
    const int64_t tokens = BT_MAX(BT_MIN(usual, streams * context), 2 * streams);
    return (bt_decoder_sizes){
        .tokens = (int32_t)tokens,
        .samples = (int32_t)BT_MIN(BT_MAX(streams, LEAST_SAMPLES), tokens),
        .pages = pages_for(streams * bt_ceil_div(context, BT_PAGE_TOKENS)),
        .slots = (int32_t)streams,
        .context = context,
        .vocab = vocab,
    };
}

bt_status bt_engine_attach(bt_engine *engine, const bt_decoder_source *source,
                           bt_decoder_sizes sizes, const bt_tokenizer *tokenizer, bt_device *device,
                           bt_error *err)
{
    *engine = (bt_engine){.tokenizer = (bt_tokenizer *)tokenizer,
                          .context = sizes.context,
                          .device = device,
                          .sizes = sizes,
                          .is_attached = true};
    if (!(engine->sample_owners = calloc((size_t)sizes.samples, sizeof(bt_completion *))))
        return BT_OUT_OF_MEMORY(err);
    return bt_decoder_create(source, device, &engine->sizes, &engine->decoder, err);
}

bt_status bt_engine_reset(bt_engine *engine, bt_error *err)
{
    bt_scheduler_release(&engine->scheduler);
    BT_TRY(err, bt_scheduler_init(&engine->scheduler, BT_POLICY_FCFS, engine->sizes.slots,
                                  engine->sizes.pages, err));
    engine->scheduler.caches_prefixes = bt_decoder_can_share_pages(engine->decoder);
    return bt_decoder_clear(engine->decoder, err);
}

bt_status bt_engine_start(bt_engine *engine, const bt_engine_options *options, bt_error *err)
{
    /* The stored spec says where the model was trained, which need not be where it runs. */
    bt_spec *spec = engine->checkpoint.spec;
    spec->train.device = options->device;
    spec->train.precision = options->precision;
    spec->resources.gpus_per_node = 0;
    spec->resources.cpus_per_rank = BT_SPEC_AUTO;
    bt_world alone = BT_WORLD_OF_ONE;
    BT_TRY(err, bt_hardware_open(spec, &alone, &engine->device, err));

    bt_decoder_sizes *sizes = &engine->sizes;
    int64_t streams = options->streams, tokens = options->cache_tokens;
    *sizes = bt_engine_sizes(bt_target_of(spec), streams, engine->context, sizes->vocab);
    if (tokens)
        sizes->pages = pages_for(bt_ceil_div(tokens, BT_PAGE_TOKENS));
    sizes->may_shrink = tokens == 0;
    const bt_decoder_source source = {&spec->model, bt_precision_of(spec),
                                      .checkpoint = &engine->checkpoint};
    BT_TRY(err, bt_decoder_create(&source, engine->device, sizes, &engine->decoder, err));
    if (sizes->slots < streams)
        bt_log(BT_LOG_WARNING,
               "memory holds the recurrent states of only %d streams, so no more run at once",
               sizes->slots);
    engine->context = BT_MIN(engine->context, (int64_t)sizes->pages * BT_PAGE_TOKENS);
    if (!(engine->sample_owners = calloc((size_t)sizes->samples, sizeof(bt_completion *))))
        return BT_OUT_OF_MEMORY(err);
    BT_TRY(err,
           bt_scheduler_init(&engine->scheduler, options->policy, sizes->slots, sizes->pages, err));
    engine->scheduler.caches_prefixes =
        options->caches_prefixes && bt_decoder_can_share_pages(engine->decoder);
    return BT_OK;
}

static bool detokenize(const bt_engine *engine, bt_completion *c, int32_t token,
                       const bt_stops *stops)
{
    return !engine->tokenizer || token >= bt_tokenizer_vocab(engine->tokenizer) ||
           bt_detokenizer_add_token(&c->detokenizer, engine->tokenizer, token, stops);
}

bt_status bt_engine_submit(bt_engine *engine, bt_completion *completion, bt_error *err)
{
    bt_decode_sequence *sequence = &completion->sequence;
    bt_sampling *sampling = &completion->sampling;
    sequence->prompt_length = (int32_t)sequence->tokens.count;
    sampling->alternatives = BT_MIN(sampling->alternatives, engine->sizes.vocab);
    sequence->scores_prompt = sampling->echoes && sampling->scored;
    completion->known = sequence->scores_prompt ? 1 : sequence->prompt_length;
    completion->detokenizer.at_start |= sampling->echoes;
    int32_t start = engine->tokenizer ? bt_tokenizer_bos(engine->tokenizer) : -1;
    for (int32_t i = 0; sampling->echoes && i < sequence->prompt_length; i++)
        if ((i > 0 || sequence->tokens.items[i] != start) &&
            !detokenize(engine, completion, sequence->tokens.items[i], &(bt_stops){0}))
            return BT_OUT_OF_MEMORY(err);
    BT_TRY(err, bt_scheduler_add(&engine->scheduler, sequence, err));
    completion->submitted = true;
    engine->prompt_tokens += sequence->prompt_length;
    return BT_OK;
}

static void withdraw(bt_engine *engine, bt_completion *c)
{
    bt_scheduler_remove(&engine->scheduler, &c->sequence, c->finish != BT_FINISH_NONE);
    for (int32_t i = 0; i < engine->sizes.samples; i++)
        engine->sample_owners[i] = engine->sample_owners[i] == c ? NULL : engine->sample_owners[i];
}

void bt_engine_release(bt_engine *engine, bt_completion *completion)
{
    if (completion->submitted && completion->finish == BT_FINISH_NONE)
        withdraw(engine, completion);
    free(completion->sequence.tokens.items);
    free(completion->detokenizer.text.items);
    free(completion->scores.items);
    *completion = (bt_completion){0};
}

size_t bt_engine_load(const bt_engine *engine)
{
    return engine->scheduler.running.count + engine->scheduler.waiting.count;
}

/* How to sample the token at `index`. Within an echoed prompt, that token is given. */
static bt_sample_options sample_options_of(const bt_completion *c, int32_t index)
{
    const bt_sampling *sampling = &c->sampling;
    const bt_decode_sequence *sequence = &c->sequence;
    return (bt_sample_options){
        .key = bt_random_key(sampling->seed, (uint64_t)(index - sequence->prompt_length)),
        .temperature = sampling->temperature < 1e-6 ? 0 : (float)sampling->temperature,
        .top_p = sampling->top_p > 0 ? (float)sampling->top_p : 1e-9f,
        .top_k = (int32_t)BT_MIN(sampling->top_k, INT32_MAX),
        .given = index < sequence->prompt_length ? sequence->tokens.items[index] : -1,
        .alternatives = (int32_t)sampling->alternatives,
        .scored = sampling->scored,
    };
}

/* Adds the sequence's uncached tokens to the step, leaving a place for each of the `later`
 * sequences. */
static void add_to_step(bt_engine *engine, bt_completion *c, int32_t later, int32_t most_tokens)
{
    bt_decoding_step *step = engine->step;
    bt_decode_sequence *sequence = &c->sequence;
    if (sequence->sits_out)
        return;
    while (sequence->cached < (int32_t)sequence->tokens.count &&
           step->token_count + later < most_tokens &&
           step->sample_count + later < engine->sizes.samples) {
        int32_t row = step->token_count++, position = sequence->cached++;
        step->tokens[row] = sequence->tokens.items[position];
        step->positions[row] = position;
        step->starts[row] = step->page_count;
        step->lengths[row] = (int32_t)sequence->tokens.count;
        step->slots[row] = sequence->slot;
        if (position + 1 < c->known)
            continue;
        step->rows[step->sample_count] = row;
        step->samples[step->sample_count] = sample_options_of(c, position + 1);
        engine->sample_owners[step->sample_count++] = c;
    }
    BT_EACH(page, sequence->pages)
        step->pages[step->page_count++] = *page;
}

bt_status bt_engine_begin_step(bt_engine *engine, bt_error *err)
{
    bt_scheduler_plan(&engine->scheduler);
    engine->step = bt_decoder_new_step(engine->decoder);
    int32_t later = (int32_t)engine->scheduler.running.count;
    int32_t most_tokens = engine->sizes.tokens;
    BT_EACH(sequence, engine->scheduler.running)
        if (bt_decode_sequence_generated(*sequence) > 0)
            most_tokens =
                BT_MIN(most_tokens, BT_MAX(GPU_STEP_TOKENS, 2 * engine->scheduler.streams));
    BT_EACH(sequence, engine->scheduler.running)
        add_to_step(engine, (bt_completion *)*sequence, --later, most_tokens);
    return bt_decoder_start(engine->decoder, err);
}

static bool finish(bt_engine *engine, bt_completion *c, bt_finish why)
{
    c->finish = why;
    withdraw(engine, c);
    return bt_detokenizer_end(&c->detokenizer);
}

/* Appends a sampled token, or finishes the completion. False when memory runs out. */
static bool take_choice(bt_engine *engine, bt_completion *c, const bt_sample_result *choice)
{
    bt_decode_sequence *sequence = &c->sequence;
    int32_t token = choice->chosen.token;
    if (c->known++ < sequence->prompt_length)
        return BT_PUSH(c->scores, *choice);
    if (sequence->max_tokens == 0)
        return finish(engine, c, BT_FINISH_LENGTH);
    if (!c->sampling.ignore_eos && engine->tokenizer &&
        bt_token_list_has(&bt_tokenizer_special(engine->tokenizer)->stops, token))
        return (!c->sampling.keeps_eos ||
                (BT_PUSH(sequence->tokens, token) && BT_PUSH(c->scores, *choice))) &&
               finish(engine, c, BT_FINISH_STOP);
    if (!BT_PUSH(sequence->tokens, token) || (c->sampling.scored && !BT_PUSH(c->scores, *choice)) ||
        !detokenize(engine, c, token, &c->sampling.stops))
        return false;
    engine->generated_tokens++;
    if ((int64_t)sequence->tokens.count == bt_decoder_length_threshold(engine->decoder) + 1)
        sequence->cached = 0;
    if (c->detokenizer.stopped)
        return finish(engine, c, BT_FINISH_STOP);
    return bt_decode_sequence_generated(sequence) < sequence->max_tokens ||
           finish(engine, c, BT_FINISH_LENGTH);
}

bt_status bt_engine_end_step(bt_engine *engine, bt_error *err)
{
    BT_TRY(err, bt_decoder_await(engine->decoder, err));
    for (int32_t i = 0; i < engine->step->sample_count; i++)
        if (engine->sample_owners[i] &&
            !take_choice(engine, engine->sample_owners[i], &engine->step->choices[i]))
            return BT_OUT_OF_MEMORY(err);
    return BT_OK;
}
