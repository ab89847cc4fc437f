#include "infer/decoder.h"

#include <stdlib.h>
#include <string.h>

#include "base/units.h"
#include "ops/decoding.h"
#include "passes/compile.h"
#include "passes/decode.h"
#include "passes/passes.h"
#include "passes/token_mixing.h"
#include "state/hardware.h"
#include "state/model.h"

enum { CHECKED_ROWS = 7, ALIGNMENT = 1024 };

typedef struct {
    int32_t tokens, samples;
    bt_program *program;
    bt_executable *executable;
} bucket;

/* What an op keeps between steps, such as a KV cache. All the programs share it. */
typedef struct {
    bt_name name;
    bt_tensor tensor;
    bool is_borrowed;
} state;

struct bt_decoder {
    bt_decoder_source source;
    bt_target target;
    bt_device *device;
    bt_decoder_sizes sizes;
    BT_ARRAY(bucket) buckets; /* smallest first */
    bt_store store;           /* unless the source has one */
    size_t bytes_used;        /* of the source's memory */
    bool owns_arena;
    BT_ARRAY(state) states;
    void *arenas[BT_ARENA_COUNT];
    bt_decoding_step step;
    char *inputs, *device_inputs; /* the step's arrays, uploaded in one copy */
    void *device_choices;
};

static bool is_mxfp4(const void *context, const bt_graph_io *weight)
{
    const bt_checkpoint *checkpoint = context;
    return checkpoint && checkpoint->pretrained &&
           bt_pretrained_is_mxfp4(checkpoint->pretrained, weight->name.text, &weight->extent.whole);
}

static bt_status compile(const bt_decoder *d, bucket *b, bt_decode_capacity capacity, bt_error *err)
{
    bt_model model;
    bt_graph *g;
    BT_TRY(err, bt_model_from_spec(d->source.model, &model, err));
    BT_TRY(err, bt_graph_create(d->source.precision, &g, err));
    bt_prediction prediction = bt_model_trace(&model, g, bt_token_shape(b->tokens, 1));
    bt_dim samples = {b->samples, BT_ROLE_NONE},
           words = {sizeof(bt_sample_options) / 4, BT_ROLE_NONE};
    bt_dim width = bt_shape_of(g, prediction.head).dims[1];
    bt_value rows = bt_input(g, "rows", BT_I32, BT_DIMS(samples));
    bt_value x = bt_reshape(g, prediction.hidden, BT_DIMS({b->tokens, BT_ROLE_NONE}, width));
    x = bt_embedding(g, x, rows);
    x = bt_affine(g, x, prediction.head, BT_NONE, 1);
    if (g->logit_cap > 0)
        x = bt_times(g, bt_tanh(g, bt_times(g, bt_cast(g, x, BT_F32), 1 / g->logit_cap)),
                     g->logit_cap);
    if (d->source.temperature > 0 && d->source.temperature != 1)
        x = bt_times(g, bt_cast(g, x, BT_F32), 1 / d->source.temperature);
    x = bt_sample(g, x, bt_input(g, "samples", BT_I32, BT_DIMS(samples, words)), d->sizes.vocab);
    bt_output(g, "choices", x);
    bt_prune(g);
    bt_fuse(g, false);
    bt_add_decode_state(g, capacity);
    bt_skinny_layers(g, is_mxfp4, d->source.checkpoint);
    bt_compile_options options = {"decode", d->target, .fuse = true};
    return bt_compile(g, &options, &b->program, err);
}

/* The bytes of all the recurrent states, or of all the KV caches. */
static double state_bytes(const bt_graph *g, bool recurrent)
{
    const size_t length = strlen(BT_RECURRENT_STATE_PREFIX);
    double bytes = 0;
    BT_EACH(io, g->ios)
        if (io->in && io->out &&
            (strncmp(io->name.text, BT_RECURRENT_STATE_PREFIX, length) == 0) == recurrent)
            bytes += (double)bt_type_bytes(bt_graph_io_type(g, io));
    return bytes;
}

/* Fits the recurrent states and the KV cache into the free memory, from a program with one slot and
 * one page. On a CPU they take less, since other programs share the memory. */
static bt_status size_states(bt_decoder *d, const bt_program *probe, bt_error *err)
{
    bt_decoder_sizes *sizes = &d->sizes;
    const double page = state_bytes(probe->graph, false), slot = state_bytes(probe->graph, true);
    const bool gpu = d->device->backend->target == BT_TARGET_CUDA;
    const double room =
        (double)d->device->backend->free_bytes() -
        (double)(probe->arena_bytes[BT_ARENA_SCRATCH] + (gpu ? BT_GPU_RESERVE_BYTES : 0));
    if (sizes->may_shrink) {
        /* Where both are short of memory, each gets half. */
        double usable = room * (gpu ? 0.9 : 0.25);
        double for_slots = usable - BT_MIN(sizes->pages * page, usable / 2);
        if (slot > 0 && for_slots < sizes->slots * slot)
            sizes->slots = (int32_t)BT_MAX(for_slots / slot, 1);
        usable -= sizes->slots * slot;
        if (page > 0 && usable < sizes->pages * page)
            sizes->pages = (int32_t)BT_MAX(usable / page, 1);
    }
    const double cache = sizes->pages * page, recurrent = sizes->slots * slot;
    if (cache + recurrent <= room)
        return BT_OK;
    if (slot > 0)
        return BT_FAIL(
            err, BT_NO_MEMORY,
            "a KV cache of %lld tokens needs %s, the recurrent states of %d streams need %s, "
            "and the weights leave %s: lower --cache-tokens or --streams",
            (long long)sizes->pages * BT_PAGE_TOKENS, bt_bytes_text(cache).text, sizes->slots,
            bt_bytes_text(recurrent).text, bt_bytes_text(BT_MAX(room, 0)).text);
    return BT_FAIL(err, BT_NO_MEMORY,
                   "a KV cache of %lld tokens needs %s, and the weights leave %s: lower "
                   "--cache-tokens, or export the model with --quantize mxfp4",
                   (long long)sizes->pages * BT_PAGE_TOKENS, bt_bytes_text(cache).text,
                   bt_bytes_text(BT_MAX(room, 0)).text);
}

static bt_status check_mixing(const bt_model *model, bt_shape tokens, int dim, bt_error *err)
{
    if (tokens.dims[dim].size == 1)
        return BT_OK;
    bt_graph *g;
    BT_TRY(err, bt_graph_create(BT_PRECISION_FP32, &g, err));
    bt_output(g, "hidden", bt_model_trace(model, g, tokens).hidden);
    bt_check_token_mixing(g, dim, tokens.dims[dim]);
    bt_status status = bt_graph_status(g, err);
    bt_graph_destroy(g);
    return status;
}

static bt_status load_weights(bt_decoder *d, const bt_graph *g, bt_error *err)
{
    BT_TRY(err, bt_store_add(&d->store, g, err));
    bt_store_lay_out(&d->store);
    BT_TRY(err, bt_store_allocate(&d->store, d->device, err));
    return bt_checkpoint_load(d->source.checkpoint, &d->store, false, err);
}

static bt_status load_model(bt_decoder *d, bt_error *err)
{
    bt_model model;
    BT_TRY(err, bt_model_from_spec(d->source.model, &model, err));
    /* A model may take another path past some length, such as its sliding window, so check the
     * longest. */
    BT_TRY(err, check_mixing(&model, bt_token_shape(1, model.config.context.size), 1, err));
    BT_TRY(err, check_mixing(&model, bt_token_shape(CHECKED_ROWS, 1), 0, err));
    if (d->source.store)
        return BT_OK;
    bucket probe = {d->sizes.tokens, d->sizes.samples, NULL, NULL};
    BT_TRY(err, compile(d, &probe, (bt_decode_capacity){1, 1, 1}, err));
    bt_status status = load_weights(d, probe.program->graph, err);
    if (status == BT_OK)
        status = size_states(d, probe.program, err);
    bt_program_destroy(probe.program);
    return status;
}

/* Sequences may share pages, so a step can list more of them than there are. */
static bt_decode_capacity capacity_of(const bt_decoder *d)
{
    const bt_decoder_sizes *sizes = &d->sizes;
    const int64_t each = BT_MIN(bt_ceil_div(sizes->context, BT_PAGE_TOKENS), sizes->pages);
    return (bt_decode_capacity){sizes->pages, sizes->slots * each, sizes->slots};
}

/* The pages come last, since only those in use are copied. */
static bt_status allocate_step(bt_decoder *d, bt_error *err)
{
    size_t tokens = (size_t)d->sizes.tokens, samples = (size_t)d->sizes.samples;
    size_t bytes = samples * sizeof(bt_sample_options) +
                   (samples + 5 * tokens + (size_t)capacity_of(d).listed_pages) * sizeof(int32_t);
    bt_decoding_step *step = &d->step;
    step->samples = calloc(1, bytes);
    step->choices = calloc(samples, sizeof *step->choices);
    d->inputs = (char *)step->samples;
    if (!step->samples || !step->choices)
        return BT_OUT_OF_MEMORY(err);
    step->rows = (int32_t *)(step->samples + samples);
    step->tokens = step->rows + samples;
    step->positions = step->tokens + tokens;
    step->starts = step->positions + tokens;
    step->lengths = step->starts + tokens;
    step->slots = step->lengths + tokens;
    step->pages = step->slots + tokens;
    BT_TRY(err, bt_device_allocate(d->device, bytes, (void **)&d->device_inputs, err));
    return bt_device_allocate(d->device, samples * sizeof *step->choices, &d->device_choices, err);
}

/* NULL for an input that is none of the step's arrays. */
static void *step_memory(const bt_decoder *d, const char *name)
{
    const struct {
        const char *name;
        const void *array;
    } inputs[] = {
        {"samples", d->step.samples},
        {"rows", d->step.rows},
        {"tokens", d->step.tokens},
        {"positions", d->step.positions},
        {"starts", d->step.starts},
        {"pages", d->step.pages},
        {BT_DOCUMENT_LENGTHS, d->step.lengths},
        {"slots", d->step.slots},
    };
    for (size_t i = 0; i < BT_COUNT(inputs); i++)
        if (strcmp(name, inputs[i].name) == 0)
            return d->device_inputs + ((const char *)inputs[i].array - d->inputs);
    return strcmp(name, "choices") == 0 ? d->device_choices : NULL;
}

static size_t aligned(size_t bytes)
{
    return (size_t)bt_round_up((int64_t)bytes, ALIGNMENT);
}

/* NULL if the source has no more memory. */
static void *borrow(bt_decoder *d, size_t bytes)
{
    if (!d->source.memory || d->bytes_used + aligned(bytes) > d->source.bytes)
        return NULL;
    d->bytes_used += aligned(bytes);
    return d->source.memory + d->bytes_used - aligned(bytes);
}

static bt_status find_state(bt_decoder *d, const bt_name *name, bt_tensor *tensor, bt_error *err)
{
    BT_EACH(known, d->states)
        if (strcmp(known->name.text, name->text) == 0)
            tensor->data = known->tensor.data;
    if (tensor->data)
        return BT_OK;
    if (!BT_RESERVE(d->states, d->states.count + 1))
        return BT_OUT_OF_MEMORY(err);
    const bool is_borrowed = (tensor->data = borrow(d, bt_type_bytes(&tensor->type))) != NULL;
    if (!is_borrowed)
        BT_TRY(err, bt_tensor_create(d->device, tensor->type, tensor, err));
    d->states.items[d->states.count++] = (state){*name, *tensor, is_borrowed};
    return BT_OK;
}

static bt_status bind(bt_decoder *d, bucket *b, bt_error *err)
{
    const bt_graph *g = b->program->graph;
    BT_TRY(err, bt_executable_create(b->program, d->device, NULL, d->arenas, &b->executable, err));
    BT_TRY(err, bt_store_bind(d->source.store ? d->source.store : &d->store, b->executable, err));
    BT_EACH(io, g->ios) {
        if (bt_graph_io_is_parameter(io))
            continue;
        bt_tensor tensor = {*bt_graph_io_type(g, io), d->device, step_memory(d, io->name.text)};
        if (!tensor.data)
            BT_TRY(err, find_state(d, &io->name, &tensor, err));
        BT_TRY(err, bt_executable_bind(b->executable, io->name.text, io->kind, &tensor, err));
    }
    return BT_OK;
}

/* 1, 2, 3, 4, 6, 8, 12 and so on: padding takes less than a third of a step. */
static int32_t next_size(int32_t size)
{
    bool power_of_two = (size & (size - 1)) == 0;
    return size < 2 ? size + 1 : power_of_two ? size / 2 * 3 : size / 3 * 4;
}

static bt_status prepare_programs(bt_decoder *d, bt_error *err)
{
    size_t arena_bytes = 0;
    for (int32_t size = 0; size < d->sizes.tokens;) {
        size = BT_MIN(next_size(size), d->sizes.tokens);
        if (!BT_PUSH(d->buckets, (bucket){size, BT_MIN(size, d->sizes.samples), NULL, NULL}))
            return BT_OUT_OF_MEMORY(err);
        bucket *b = &d->buckets.items[d->buckets.count - 1];
        BT_TRY(err, compile(d, b, capacity_of(d), err));
        arena_bytes = BT_MAX(arena_bytes, b->program->arena_bytes[BT_ARENA_SCRATCH]);
    }
    if ((d->owns_arena = !(d->arenas[BT_ARENA_SCRATCH] = borrow(d, arena_bytes))))
        BT_TRY(err, bt_device_allocate(d->device, arena_bytes, &d->arenas[BT_ARENA_SCRATCH], err));
    BT_EACH(b, d->buckets)
        BT_TRY(err, bind(d, b, err));
    return BT_OK;
}

/* By the largest program. What a smaller one needs beyond that, the decoder allocates. */
bt_status bt_decoder_measure(const bt_decoder_source *source, bt_target target,
                             const bt_decoder_sizes *sizes, size_t *bytes, bt_error *err)
{
    const bt_decoder d = {*source, target, .sizes = *sizes};
    bucket largest = {sizes->tokens, sizes->samples, NULL, NULL};
    BT_TRY(err, compile(&d, &largest, capacity_of(&d), err));
    const bt_graph *g = largest.program->graph;
    *bytes = aligned(largest.program->arena_bytes[BT_ARENA_SCRATCH]);
    BT_EACH(io, g->ios)
        *bytes += io->in && io->out ? aligned(bt_type_bytes(bt_graph_io_type(g, io))) : 0;
    bt_program_destroy(largest.program);
    return BT_OK;
}

bt_status bt_decoder_clear(const bt_decoder *decoder, bt_error *err)
{
    return decoder->bytes_used
               ? bt_device_clear(decoder->device, decoder->source.memory, decoder->bytes_used, err)
               : BT_OK;
}

bt_status bt_decoder_create(const bt_decoder_source *source, bt_device *device,
                            bt_decoder_sizes *sizes, bt_decoder **out, bt_error *err)
{
    bt_decoder *d = *out = calloc(1, sizeof *d);
    if (!d)
        return BT_OUT_OF_MEMORY(err);
    *d = (bt_decoder){*source, device->backend->target, device, *sizes,
                      .store = bt_store_start(BT_MESH_OF_ONE, source->precision)};
    BT_TRY(err, load_model(d, err));
    *sizes = d->sizes;
    BT_TRY(err, allocate_step(d, err));
    return prepare_programs(d, err);
}

void bt_decoder_destroy(bt_decoder *decoder)
{
    if (!decoder)
        return;
    BT_EACH(b, decoder->buckets) {
        bt_executable_destroy(b->executable);
        bt_program_destroy(b->program);
    }
    bt_store_release(&decoder->store);
    BT_EACH(each, decoder->states)
        if (!each->is_borrowed)
            bt_tensor_release(&each->tensor);
    free(decoder->states.items);
    if (decoder->owns_arena)
        bt_device_free(decoder->device, decoder->arenas[BT_ARENA_SCRATCH]);
    bt_device_free(decoder->device, decoder->device_inputs);
    bt_device_free(decoder->device, decoder->device_choices);
    free(decoder->buckets.items);
    free(decoder->inputs);
    free(decoder->step.choices);
    free(decoder);
}

size_t bt_decoder_parameter_bytes(const bt_decoder *decoder)
{
    size_t bytes = 0;
    BT_EACH(io, decoder->buckets.items[0].program->graph->ios)
        if (bt_graph_io_is_parameter(io))
            bytes += bt_type_bytes(bt_graph_io_type(decoder->buckets.items[0].program->graph, io));
    return bytes;
}

int64_t bt_decoder_length_threshold(const bt_decoder *decoder)
{
    return decoder->buckets.items[0].program->graph->length_threshold;
}

bool bt_decoder_can_share_pages(const bt_decoder *decoder)
{
    const bt_graph *g = decoder->buckets.items[0].program->graph;
    return state_bytes(g, true) == 0 && g->length_threshold == 0;
}

bt_decoding_step *bt_decoder_new_step(bt_decoder *decoder)
{
    bt_decoding_step *step = &decoder->step;
    step->token_count = step->page_count = step->sample_count = 0;
    return step;
}

static bt_status run(const bt_decoder *d, const bucket *b, bt_error *err)
{
    const bt_decoding_step *step = &d->step;
    for (int32_t i = step->token_count; i < b->tokens; i++)
        step->tokens[i] = step->positions[i] = 0, step->starts[i] = step->slots[i] = -1;
    for (int32_t i = step->sample_count; i < b->samples; i++)
        step->rows[i] = 0, step->samples[i] = (bt_sample_options){.given = 0};
    size_t bytes = (size_t)((char *)(step->pages + step->page_count) - d->inputs);
    BT_TRY(err, bt_device_upload(d->device, d->device_inputs, d->inputs, bytes, err));
    return bt_executable_run(b->executable, BT_SEGMENT_FORWARD, err);
}

bt_status bt_decoder_start(bt_decoder *decoder, bt_error *err)
{
    const bucket *b = decoder->buckets.items;
    while (b->tokens < decoder->step.token_count)
        b++;
    return run(decoder, b, err);
}

/* A step that samples nothing is awaited too, so that the host never runs far ahead. */
bt_status bt_decoder_await(bt_decoder *decoder, bt_error *err)
{
    size_t bytes = (size_t)BT_MAX(decoder->step.sample_count, 1) * sizeof(bt_sample_result);
    return bt_device_download(decoder->device, decoder->step.choices, decoder->device_choices,
                              bytes, err);
}

bt_status bt_decoder_warm_up(bt_decoder *decoder, bt_error *err)
{
    bt_decoder_new_step(decoder);
    for (int pass = 0; pass < 2 && decoder->device->backend->replay; pass++)
        BT_EACH(b, decoder->buckets)
            BT_TRY(err, run(decoder, b, err));
    return bt_decoder_await(decoder, err);
}
