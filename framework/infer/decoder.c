#include "infer/decoder.h"

#include <stdlib.h>

#include "compiler/compile.h"
#include "infer/kv_cache.h"

struct bt_decoder {
    bt_device *device;
    bt_program *program;
    bt_executable *executable;
    bt_weights weights;
    void *arenas[BT_ARENA_COUNT];
    bt_tensor *ports; /* by port; those of parameters stay empty */
    const bt_tensor *token, *position, *logits;
};

static bt_status compile(bt_decoder *d, const bt_spec *spec, bt_precision precision,
                         int64_t capacity, bt_error *err)
{
    bt_model model;
    bt_graph *g;
    BT_TRY(err, bt_model_from_spec(&spec->model, &model, err));
    BT_TRY(err, bt_graph_create(precision, &g, err));
    bt_prediction prediction = bt_model_trace(&model, g, bt_token_shape(1, 1));
    bt_value logits = bt_affine(g, prediction.hidden, prediction.head, BT_NONE, 1);
    bt_output(g, "logits", bt_cast(g, logits, BT_F32));
    if (!bt_graph_failed(g))
        bt_cache_attention(g, bt_port_find(g, "positions", BT_PORT_DATA)->in, capacity);
    bt_compile_options options = {"decode", d->device->backend->target, .fuse = true};
    return bt_compile(g, &options, &d->program, err);
}

static const bt_tensor *port_tensor(const bt_decoder *d, const char *name)
{
    const bt_graph *g = d->program->graph;
    return &d->ports[bt_port_find(g, name, BT_PORT_DATA) - g->ports.items];
}

static bt_status allocate_ports(bt_decoder *d, bt_error *err)
{
    const bt_graph *g = d->program->graph;
    d->ports = calloc(g->ports.count, sizeof *d->ports);
    if (!d->ports)
        return BT_OUT_OF_MEMORY(err);
    BT_EACH(port, g->ports) {
        if (port->kind != BT_PORT_DATA)
            continue;
        bt_tensor *tensor = &d->ports[port - g->ports.items];
        BT_TRY(err, bt_tensor_create(d->device, *bt_port_type(g, port), tensor, err));
        BT_TRY(err, bt_executable_bind(d->executable, port->name.text, port->kind, tensor, err));
    }
    d->token = port_tensor(d, "tokens");
    d->position = port_tensor(d, "positions");
    d->logits = port_tensor(d, "logits");
    return BT_OK;
}

static bt_status decoder_init(bt_decoder *d, const bt_checkpoint *checkpoint,
                              bt_precision precision, int64_t capacity, bt_error *err)
{
    BT_TRY(err, compile(d, checkpoint->spec, precision, capacity, err));
    d->weights = bt_weights_start(BT_MESH_OF_ONE, precision, false);
    BT_TRY(err, bt_weights_add(&d->weights, d->program->graph, err));
    bt_weights_lay_out(&d->weights);
    BT_TRY(err, bt_weights_allocate(&d->weights, d->device, err));
    BT_TRY(err, bt_checkpoint_load(checkpoint, &d->weights, false, err));
    BT_TRY(err, bt_weights_refresh(&d->weights, NULL, err));
    BT_TRY(err, bt_device_allocate(d->device, d->program->arena_bytes[BT_ARENA_SCRATCH],
                                   &d->arenas[BT_ARENA_SCRATCH], err));
    BT_TRY(err, bt_executable_create(d->program, d->device, NULL, d->arenas, &d->executable, err));
    BT_TRY(err, bt_weights_bind(&d->weights, d->executable, err));
    return allocate_ports(d, err);
}

bt_status bt_decoder_create(const bt_checkpoint *checkpoint, bt_device *device,
                            bt_precision precision, int64_t capacity, bt_decoder **out,
                            bt_error *err)
{
    *out = NULL;
    bt_decoder *decoder = calloc(1, sizeof *decoder);
    if (!decoder)
        return BT_OUT_OF_MEMORY(err);
    decoder->device = device;
    if (decoder_init(decoder, checkpoint, precision, capacity, err) != BT_OK) {
        bt_decoder_destroy(decoder);
        return err->status;
    }
    *out = decoder;
    return BT_OK;
}

void bt_decoder_destroy(bt_decoder *decoder)
{
    if (!decoder)
        return;
    for (size_t i = 0; decoder->ports && i < decoder->program->graph->ports.count; i++)
        bt_tensor_release(&decoder->ports[i]);
    free(decoder->ports);
    bt_executable_destroy(decoder->executable);
    bt_device_free(decoder->device, decoder->arenas[BT_ARENA_SCRATCH]);
    bt_weights_release(&decoder->weights);
    bt_program_destroy(decoder->program);
    free(decoder);
}

bt_status bt_decoder_read(bt_decoder *decoder, int32_t token, int32_t position, bt_error *err)
{
    BT_TRY(err, bt_tensor_write(decoder->token, &token, err));
    BT_TRY(err, bt_tensor_write(decoder->position, &position, err));
    return bt_executable_run(decoder->executable, BT_BEFORE_PAUSE, err);
}

bt_status bt_decoder_logits(const bt_decoder *decoder, float *logits, bt_error *err)
{
    return bt_tensor_read(decoder->logits, logits, err);
}
