#include "infer/decoder.h"

#include <stdlib.h>
#include <string.h>

#include "base/units.h"
#include "infer/device_state.h"
#include "ops/decoding.h"
#include "passes/decode.h"
#include "passes/passes.h"
#include "passes/token_mixing.h"
#include "train/hardware.h"

typedef struct {
    int32_t tokens, draws;
    bt_program *program;
    bt_executable *executable;
} bucket;

struct bt_decoder {
    const bt_checkpoint *checkpoint;
    bt_device *device;
    bt_precision precision;
    bt_decoder_sizes sizes;
    BT_ARRAY(bucket) buckets; /* smallest first */
    bt_device_state residents;
    void *arenas[BT_ARENA_COUNT];
    bt_decoding_step step;
    char *inputs, *device_inputs; /* the step's arrays, which one copy takes there */
    void *device_choices;
};

static bt_status compile(const bt_decoder *d, bucket *b, int32_t pages, bt_error *err)
{
    bt_model model;
    bt_graph *g;
    BT_TRY(err, bt_model_from_spec(&d->checkpoint->spec->model, &model, err));
    BT_TRY(err, bt_graph_create(d->precision, &g, err));
    bt_prediction prediction = bt_model_trace(&model, g, bt_token_shape(b->tokens, 1));
    bt_dim draws = {b->draws, BT_ROLE_NONE}, words = {sizeof(bt_sample_options) / 4, BT_ROLE_NONE};
    bt_dim width = bt_shape_of(g, prediction.head).dims[1];
    bt_value rows = bt_input(g, "rows", BT_I32, BT_DIMS(draws));
    bt_value x = bt_reshape(g, prediction.hidden, BT_DIMS({b->tokens, BT_ROLE_NONE}, width));
    x = bt_embedding(g, x, rows);
    x = bt_affine(g, x, prediction.head, BT_NONE, 1);
    x = bt_sample(g, x, bt_input(g, "draws", BT_I32, BT_DIMS(draws, words)), d->sizes.vocab);
    bt_output(g, "choices", x);
    bt_prune(g);
    bt_fuse(g, false);
    bt_page_attention(g, pages);
    bt_skinny_layers(g, d->checkpoint);
    bt_compile_options options = {"decode", d->device->backend->target, .fuse = true};
    return bt_compile(g, &options, &b->program, err);
}

/* On a CPU the memory is shared with everything else. */
static bt_status fit_cache(bt_decoder *d, const bt_program *with_one_page, bt_error *err)
{
    const bt_graph *g = with_one_page->graph;
    double page = 0, room = (double)d->device->backend->free_bytes();
    BT_EACH(io, g->ios)
        page += io->in && io->out ? (double)bt_type_bytes(bt_graph_io_type(g, io)) : 0;
    bool gpu = d->device->backend->target == BT_TARGET_CUDA;
    room -=
        (double)(with_one_page->arena_bytes[BT_ARENA_SCRATCH] + (gpu ? BT_GPU_RESERVE_BYTES : 0));
    double usable = room * (!d->sizes.may_shrink ? 1 : gpu ? 0.9 : 0.25);
    if (d->sizes.may_shrink && usable < d->sizes.pages * page)
        d->sizes.pages = (int32_t)BT_MAX(usable / page, 1);
    if (room < d->sizes.pages * page)
        return BT_FAIL(err, BT_NO_MEMORY,
                       "a cache of %lld tokens needs %s, and the weights leave %s: lower "
                       "--cache-tokens, or export the model with --quantize mxfp4",
                       (long long)d->sizes.pages * BT_PAGE_TOKENS,
                       bt_bytes_text(d->sizes.pages * page).text,
                       bt_bytes_text(BT_MAX(room, 0)).text);
    return BT_OK;
}

static bt_status load_model(bt_decoder *d, bt_error *err)
{
    bt_model model;
    BT_TRY(err, bt_model_from_spec(&d->checkpoint->spec->model, &model, err));
    BT_TRY(err, bt_check_token_mixing(&model, err));
    bucket trial = {d->sizes.tokens, d->sizes.draws, NULL, NULL};
    BT_TRY(err, compile(d, &trial, 1, err));
    bt_status status =
        bt_device_state_load(&d->residents, trial.program->graph, d->checkpoint, err);
    if (status == BT_OK)
        status = fit_cache(d, trial.program, err);
    bt_program_destroy(trial.program);
    return status;
}

/* The pages come last, since only those in use are copied. */
static bt_status allocate_step(bt_decoder *d, bt_error *err)
{
    size_t tokens = (size_t)d->sizes.tokens, draws = (size_t)d->sizes.draws;
    size_t bytes =
        draws * sizeof(bt_sample_options) + (draws + 3 * tokens + d->sizes.pages) * sizeof(int32_t);
    bt_decoding_step *step = &d->step;
    step->draws = calloc(1, bytes);
    step->choices = calloc(draws, sizeof *step->choices);
    d->inputs = (char *)step->draws;
    if (!step->draws || !step->choices)
        return BT_OUT_OF_MEMORY(err);
    step->rows = (int32_t *)(step->draws + draws);
    step->tokens = step->rows + draws;
    step->positions = step->tokens + tokens;
    step->starts = step->positions + tokens;
    step->pages = step->starts + tokens;
    BT_TRY(err, bt_device_allocate(d->device, bytes, (void **)&d->device_inputs, err));
    return bt_device_allocate(d->device, draws * sizeof *step->choices, &d->device_choices, err);
}

/* NULL for a port that is none of the step's arrays. */
static void *step_memory(const bt_decoder *d, const char *name)
{
    const struct {
        const char *name;
        const void *array;
    } inputs[] = {
        {"draws", d->step.draws},         {"rows", d->step.rows},     {"tokens", d->step.tokens},
        {"positions", d->step.positions}, {"starts", d->step.starts}, {"pages", d->step.pages},
    };
    for (size_t i = 0; i < BT_COUNT(inputs); i++)
        if (strcmp(name, inputs[i].name) == 0)
            return d->device_inputs + ((const char *)inputs[i].array - d->inputs);
    return strcmp(name, "choices") == 0 ? d->device_choices : NULL;
}

static bt_status bind(bt_decoder *d, bucket *b, bt_error *err)
{
    const bt_graph *g = b->program->graph;
    BT_TRY(err, bt_executable_create(b->program, d->device, NULL, d->arenas, &b->executable, err));
    BT_EACH(io, g->ios) {
        bt_tensor tensor = {*bt_graph_io_type(g, io), d->device, step_memory(d, io->name.text)};
        if (!tensor.data)
            BT_TRY(err, bt_device_state_find(&d->residents, g, io, &tensor.data, err));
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
        if (!BT_PUSH(d->buckets, (bucket){size, BT_MIN(size, d->sizes.draws), NULL, NULL}))
            return BT_OUT_OF_MEMORY(err);
        bucket *b = &d->buckets.items[d->buckets.count - 1];
        BT_TRY(err, compile(d, b, d->sizes.pages, err));
        arena_bytes = BT_MAX(arena_bytes, b->program->arena_bytes[BT_ARENA_SCRATCH]);
    }
    BT_TRY(err, bt_device_allocate(d->device, arena_bytes, &d->arenas[BT_ARENA_SCRATCH], err));
    BT_EACH(b, d->buckets)
        BT_TRY(err, bind(d, b, err));
    return BT_OK;
}

bt_status bt_decoder_create(const bt_checkpoint *checkpoint, bt_device *device,
                            bt_precision precision, bt_decoder_sizes *sizes, bt_decoder **out,
                            bt_error *err)
{
    bt_decoder *d = *out = calloc(1, sizeof *d);
    if (!d)
        return BT_OUT_OF_MEMORY(err);
    *d = (bt_decoder){checkpoint, device, precision, *sizes, .residents.device = device};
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
    bt_device_state_release(&decoder->residents);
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
    return decoder->residents.parameter_bytes;
}

bt_decoding_step *bt_decoder_new_step(bt_decoder *decoder)
{
    bt_decoding_step *step = &decoder->step;
    step->token_count = step->page_count = step->draw_count = 0;
    return step;
}

static bt_status run(const bt_decoder *d, const bucket *b, bt_error *err)
{
    const bt_decoding_step *step = &d->step;
    for (int32_t i = step->token_count; i < b->tokens; i++)
        step->tokens[i] = step->positions[i] = 0, step->starts[i] = -1;
    for (int32_t i = step->draw_count; i < b->draws; i++)
        step->rows[i] = 0, step->draws[i] = (bt_sample_options){.given = 0};
    size_t bytes = (size_t)((char *)(step->pages + step->page_count) - d->inputs);
    BT_TRY(err, bt_device_upload(d->device, d->device_inputs, d->inputs, bytes, err));
    return bt_executable_run(b->executable, BT_BEFORE_PAUSE, err);
}

bt_status bt_decoder_start(bt_decoder *decoder, bt_error *err)
{
    const bucket *b = decoder->buckets.items;
    while (b->tokens < decoder->step.token_count)
        b++;
    return run(decoder, b, err);
}

/* A step that draws nothing is awaited too, so that the host never runs far ahead. */
bt_status bt_decoder_await(bt_decoder *decoder, bt_error *err)
{
    size_t bytes = (size_t)BT_MAX(decoder->step.draw_count, 1) * sizeof(bt_sample_result);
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
