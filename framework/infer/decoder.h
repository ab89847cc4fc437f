/* The decoder: a stored model, its paged KV cache and its recurrent states on a device. A step
 * reads tokens of many sequences, and samples the next token of some of them. It runs the smallest
 * of a few compiled batch sizes that has room for it. */
#ifndef BT_INFER_DECODER_H
#define BT_INFER_DECODER_H

#include "io/checkpoint/checkpoint.h"

typedef struct {
    int32_t tokens, samples; /* the most in a step */
    int32_t pages;           /* of the KV cache */
    int32_t slots;           /* of recurrent states: one for each running sequence */
    int64_t context;         /* the most tokens of one sequence */
    bool may_shrink;         /* to fewer pages and slots, where the device has no room for them */
    int64_t vocab;           /* the ids that may be sampled */
} bt_decoder_sizes;

/* One step's batch. The arrays are the decoder's, and the first four are those of
 * bt_paged_attention_args. */
typedef struct {
    int32_t token_count, page_count, sample_count;
    int32_t *tokens, *positions, *starts, *pages;
    int32_t *lengths; /* of each token's sequence so far */
    int32_t *slots;   /* for each token: see kernels/recurrent_state.h */
    int32_t *rows;    /* for each sample, the index of the token whose logits it uses */
    bt_sample_options *samples;
    bt_sample_result *choices;
} bt_decoding_step;

/* Where a decoder's weights are: in a checkpoint, or in a trainer's store. All is borrowed. */
typedef struct {
    const bt_spec_model *model;
    bt_precision precision;
    const bt_checkpoint *checkpoint;

    const bt_store *store; /* which holds each matrix whole */
    char *memory;          /* on the device, for the KV cache, between the trainer's steps */
    size_t bytes;
    double temperature; /* divides the logits, so that log-probabilities have it too; or 0 */
} bt_decoder_source;

/* The `bytes` that a decoder of a store needs. It uses no device. */
bt_status bt_decoder_measure(const bt_decoder_source *source, bt_target target,
                             const bt_decoder_sizes *sizes, size_t *bytes, bt_error *err);

typedef struct bt_decoder bt_decoder;

/* Settles sizes->pages and sizes->slots. The device is borrowed. The caller destroys *out either
 * way. */
bt_status bt_decoder_create(const bt_decoder_source *source, bt_device *device,
                            bt_decoder_sizes *sizes, bt_decoder **out, bt_error *err);
void bt_decoder_destroy(bt_decoder *decoder); /* accepts NULL */

/* Zeroes the KV cache of a decoder of a store, whose memory has held activations. */
bt_status bt_decoder_clear(const bt_decoder *decoder, bt_error *err);

size_t bt_decoder_parameter_bytes(const bt_decoder *decoder);

/* The KV cache of a sequence is stale once it grows past this length, as under LongRoPE; or 0. */
int64_t bt_decoder_length_threshold(const bt_decoder *decoder);

/* Whether pages are all that a sequence keeps, and each depends only on the tokens up to its end.
 * That is not so with a recurrent state, or with a length threshold. */
bool bt_decoder_can_share_pages(const bt_decoder *decoder);

/* Captures every program's CUDA graph, which its first two steps would otherwise wait for. */
bt_status bt_decoder_warm_up(bt_decoder *decoder, bt_error *err);

/* Fill the empty step, start it, and await its sampled tokens. A GPU works in between. */
bt_decoding_step *bt_decoder_new_step(bt_decoder *decoder);
bt_status bt_decoder_start(bt_decoder *decoder, bt_error *err);
bt_status bt_decoder_await(bt_decoder *decoder, bt_error *err);

#endif
