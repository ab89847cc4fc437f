/* The inference engine, with continuous batching: completions join and leave the batch between
 * steps. One thread makes every call. */
#ifndef BT_INFER_ENGINE_H
#define BT_INFER_ENGINE_H

#include "infer/decoder.h"
#include "infer/detokenizer.h"
#include "infer/scheduler.h"
#include "tokenizer/chat.h"

typedef struct {
    double temperature; /* 0 is greedy */
    double top_p;       /* nucleus sampling, applied after top_k */
    int64_t top_k;      /* 0 for no limit */
    uint64_t seed;      /* a token's sample depends on this and its index alone */
    bt_stops stops;
    bool ignore_eos; /* goes on past EOS */
    bool keeps_eos;  /* among the tokens and the scores, but not in the text */
    bool echoes;     /* the text and the log-probabilities begin with the prompt's */
    bool scored;
    int64_t alternatives;
} bt_sampling;

typedef enum { BT_FINISH_NONE, BT_FINISH_STOP, BT_FINISH_LENGTH } bt_finish;

/* Initialise it with the sequence's prompt and max_tokens, and the sampling options. */
typedef struct {
    bt_decode_sequence sequence;
    bt_sampling sampling;

    bt_detokenizer detokenizer;
    BT_ARRAY(bt_sample_result)
    scores; /* log-probabilities; an echoed prompt's first token has none */
    bt_finish finish;
    int32_t known; /* tokens that need no sampling, or have had it */
    bool submitted;
} bt_completion;

typedef struct {
    bt_spec_device device;
    bt_spec_precision precision;
    bt_policy policy;
    int64_t streams;      /* the most that run at once */
    int64_t cache_tokens; /* of the KV cache; 0 for all that the streams need, if it fits */
    bool caches_prefixes; /* where the model allows it; the weights must never change */
} bt_engine_options;

/* Callers only read the engine, except that they may lower `context` before bt_engine_start. */
typedef struct {
    bt_checkpoint checkpoint;
    bt_tokenizer *tokenizer; /* or NULL */
    int64_t context;         /* the most tokens that the model sees at once */
    bt_chat chat;
    bt_error chat_refusal; /* why the model cannot chat, if it cannot */
    bt_device *device;
    bt_decoder *decoder;
    bt_decoder_sizes sizes;
    bt_scheduler scheduler;
    bt_decoding_step *step;
    bt_completion **sample_owners; /* the completion of each of the step's samples */
    bool is_attached;
    int64_t prompt_tokens, generated_tokens;
} bt_engine;

/* Reads all but the weights. `model` is as bt_history_open_model() takes it. The caller closes the
 * engine either way, after releasing its completions. */
bt_status bt_engine_open(bt_engine *engine, const char *model, bt_error *err);
void bt_engine_close(bt_engine *engine); /* accepts {0} */

/* Loads the weights. A KV cache that is shorter than the context shortens the context. */
bt_status bt_engine_start(bt_engine *engine, const bt_engine_options *options, bt_error *err);

/* In place of opening and starting: an engine that samples from a trainer's weights, in order of
 * arrival, and with a KV cache that every stream fits in. It borrows the tokenizer and the device.
 * bt_engine_sizes gives the sizes of its decoder. */
bt_decoder_sizes bt_engine_sizes(bt_target target, int64_t streams, int64_t context, int64_t vocab);
bt_status bt_engine_attach(bt_engine *engine, const bt_decoder_source *source,
                           bt_decoder_sizes sizes, const bt_tokenizer *tokenizer, bt_device *device,
                           bt_error *err);

/* For such an engine without completions, after a training step: forgets its KV cache and all that
 * it has scheduled, so that what follows depends on the next completions alone. */
bt_status bt_engine_reset(bt_engine *engine, bt_error *err);

/* The completion stays where it is until it is released. Its prompt has a token or more, all within
 * the vocabulary; with max_tokens less one, it is no longer than the context. */
bt_status bt_engine_submit(bt_engine *engine, bt_completion *completion, bt_error *err);

/* Frees what it holds, and cancels it if it is still under way. Accepts one never submitted. */
void bt_engine_release(bt_engine *engine, bt_completion *completion);

/* The number of completions that are running or waiting. */
size_t bt_engine_load(const bt_engine *engine);

/* One decoding step, for an engine with a completion or more. Between the two calls a GPU works,
 * while completions may be submitted and released. */
bt_status bt_engine_begin_step(bt_engine *engine, bt_error *err);
bt_status bt_engine_end_step(bt_engine *engine, bt_error *err);

#endif
