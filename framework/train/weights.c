#include "train/weights.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

enum { ALIGNED_ELEMENTS = 128 };

static bt_status fill_bucket(bt_weights *weights, const bt_graph *g, int block, bt_port_kind kind,
                             bt_error *err)
{
    bt_bucket bucket = {block, kind, .first = weights->elements};
    BT_EACH(port, g->ports) {
        if (port->block != block || port->kind != kind)
            continue;
        bt_parameter parameter = {*port, bt_shape_of(g, port->in), weights->elements};
        if (!BT_PUSH(weights->parameters, parameter))
            return BT_OUT_OF_MEMORY(err);
        int64_t count = bt_shape_elements(&parameter.shape);
        weights->count += count;
        weights->elements += bt_round_up(count, ALIGNED_ELEMENTS);
    }
    bucket.elements = weights->elements - bucket.first;
    if (bucket.elements > 0 && !BT_PUSH(weights->buckets, bucket))
        return BT_OUT_OF_MEMORY(err);
    return BT_OK;
}

bt_status bt_weights_lay_out(bt_weights *weights, const bt_graph *g, bool training, bt_error *err)
{
    for (bt_slot slot = 0; slot < BT_SLOT_COUNT; slot++)
        weights->has_slot[slot] = training || slot == BT_SLOT_MASTER;
    weights->has_slot[BT_SLOT_WORKING] = g->precision == BT_PRECISION_BF16;
    for (int block = BT_NO_BLOCK; block < g->blocks; block++) {
        BT_TRY(err, fill_bucket(weights, g, block, BT_PORT_WEIGHT, err));
        BT_TRY(err, fill_bucket(weights, g, block, BT_PORT_COEFFICIENTS, err));
    }
    return BT_OK;
}

void bt_weights_release(bt_weights *weights)
{
    for (bt_slot slot = 0; slot < BT_SLOT_COUNT; slot++)
        bt_tensor_release(&weights->slots[slot]);
    free(weights->parameters.items);
    free(weights->buckets.items);
    *weights = (bt_weights){0};
}

bt_dtype bt_slot_dtype(bt_slot slot)
{
    return slot == BT_SLOT_WORKING ? BT_BF16 : BT_F32;
}

static bt_type slot_type(const bt_weights *weights, bt_slot slot)
{
    return (bt_type){bt_slot_dtype(slot), BT_DIMS({weights->elements, BT_ROLE_NONE})};
}

size_t bt_weights_bytes(const bt_weights *weights)
{
    size_t bytes = 0;
    for (bt_slot slot = 0; slot < BT_SLOT_COUNT; slot++) {
        bt_type type = slot_type(weights, slot);
        bytes += weights->has_slot[slot] ? bt_type_bytes(&type) : 0;
    }
    return bytes;
}

bt_status bt_weights_allocate(bt_weights *weights, bt_device *device, bt_error *err)
{
    for (bt_slot slot = 0; slot < BT_SLOT_COUNT; slot++)
        if (weights->has_slot[slot])
            BT_TRY(err,
                   bt_tensor_create(device, slot_type(weights, slot), &weights->slots[slot], err));
    return BT_OK;
}

bt_tensor bt_parameter_view(const bt_weights *weights, const bt_parameter *parameter, bt_slot slot)
{
    return bt_tensor_view(&weights->slots[slot], parameter->first, parameter->shape);
}

bt_status bt_weights_initialise(const bt_weights *weights, uint64_t seed, bt_error *err)
{
    BT_EACH(parameter, weights->parameters) {
        const bt_port *port = &parameter->port;
        bt_tensor master = bt_parameter_view(weights, parameter, BT_SLOT_MASTER);
        uint64_t key = XXH3_64bits_withSeed(port->name.text, strlen(port->name.text), seed);
        BT_TRY(err, bt_tensor_fill(&master, port->mean, port->deviation, key, err));
    }
    return bt_weights_refresh(weights, err);
}

bt_status bt_weights_refresh(const bt_weights *weights, bt_error *err)
{
    if (!weights->has_slot[BT_SLOT_WORKING])
        return BT_OK;
    return bt_tensor_convert(&weights->slots[BT_SLOT_WORKING], &weights->slots[BT_SLOT_MASTER],
                             err);
}

bt_status bt_weights_bind(const bt_weights *weights, bt_executable *executable, bt_error *err)
{
    BT_EACH(parameter, weights->parameters) {
        const bt_port *port = &parameter->port;
        bool narrow = port->kind == BT_PORT_WEIGHT && weights->has_slot[BT_SLOT_WORKING];
        bt_tensor view =
            bt_parameter_view(weights, parameter, narrow ? BT_SLOT_WORKING : BT_SLOT_MASTER);
        BT_TRY(err, bt_executable_bind(executable, port->name.text, port->kind, &view, err));
        if (!weights->has_slot[BT_SLOT_GRADIENT])
            continue;
        view = bt_parameter_view(weights, parameter, BT_SLOT_GRADIENT);
        BT_TRY(err, bt_executable_bind(executable, port->name.text, BT_PORT_GRADIENT, &view, err));
    }
    return BT_OK;
}
