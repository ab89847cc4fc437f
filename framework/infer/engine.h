/* Continues many texts at once with a stored model. Completions join and leave between steps. One
 * thread makes every call. */
#ifndef BT_INFER_ENGINE_H
#define BT_INFER_ENGINE_H

#include "infer/decoder.h"
#include "infer/detokenizer.h"
#include "infer/scheduler.h"
#include "tokenizer/chat.h"

typedef struct {
    double temperature; /* 0 always takes the likeliest */
    double top_p;       /* the fewest tokens, of those left, with this much of the probability */
    int64_t top_k;      /* 0 for no limit */
    uint64_t seed;      /* a token's draw depends on this and its index alone */
    bt_stops stops;
    bool ignore_eos; /* goes on past the end of a document or a turn */
    bool echoes;     /* the text, and the scores, begin with the prompt's */
    bool scored;
    int64_t alternatives;
} bt_sampling;

typedef enum { BT_FINISH_NONE, BT_FINISH_STOP, BT_FINISH_LENGTH } bt_finish;

/* Start it with the sequence's prompt and max_tokens, and the sampling. An end token is not kept.
 */
typedef struct {
    bt_decode_sequence sequence;
    bt_sampling sampling;

    bt_detokenizer detokenizer;
    BT_ARRAY(bt_sample_result) scores; /* of the last tokens; an echoed prompt's first has none */
    bt_finish finish;
    int32_t known; /* tokens that need no draw, or have had theirs */
    bool submitted;
} bt_completion;

typedef struct {
    bt_spec_device device;
    bt_spec_precision precision;
    bt_policy policy;
    int64_t streams;      /* the most that run at once */
    int64_t cache_tokens; /* 0 for all that they could fill, as far as memory goes */
} bt_engine_options;

/* Others only read it, but for lowering `context` before the start. */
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
    bt_completion **sample_owners; /* whose each draw of the step is */
    int64_t prompt_tokens, generated_tokens;
} bt_engine;

/* Reads all but the weights. `model` is as bt_history_open_model() takes it. The caller closes the
 * engine either way, after releasing its completions. */
bt_status bt_engine_open(bt_engine *engine, const char *model, bt_error *err);
void bt_engine_close(bt_engine *engine); /* accepts {0} */

/* Loads the weights. A cache shorter than the context shortens that. */
bt_status bt_engine_start(bt_engine *engine, const bt_engine_options *options, bt_error *err);

/* The completion stays where it is until it is released. Its prompt has a token or more, all within
 * the vocabulary; with max_tokens less one, it is no longer than the context. */
bt_status bt_engine_submit(bt_engine *engine, bt_completion *completion, bt_error *err);

/* Frees what it holds, and cancels it if it is still under way. Accepts one never submitted. */
void bt_engine_release(bt_engine *engine, bt_completion *completion);

/* The completions that run or wait. */
size_t bt_engine_load(const bt_engine *engine);

/* A step, with a load. In between, a GPU works while completions may be submitted and released. */
bt_status bt_engine_begin_step(bt_engine *engine, bt_error *err);
bt_status bt_engine_end_step(bt_engine *engine, bt_error *err);

#endif
