#include "infer/device_state.h"

#include <stdlib.h>
#include <string.h>

#include "kernels/mxfp4.h"

void bt_device_state_release(bt_device_state *residents)
{
    BT_EACH(resident, residents->all)
        bt_device_free(residents->device, resident->data);
    free(residents->all.items);
}

bt_status bt_device_state_find(bt_device_state *residents, const bt_graph *g, const bt_graph_io *io,
                               void **data, bt_error *err)
{
    BT_EACH(resident, residents->all) {
        *data = resident->data;
        if (strcmp(resident->name.text, io->name.text) == 0)
            return BT_OK;
    }
    if (!BT_RESERVE(residents->all, residents->all.count + 1))
        return BT_OUT_OF_MEMORY(err);
    size_t bytes = bt_type_bytes(bt_graph_io_type(g, io));
    BT_TRY(err, bt_device_allocate(residents->device, bytes, data, err));
    residents->all.items[residents->all.count++] = (bt_device_tensor){io->name, *data};
    return BT_OK;
}

/* The numbers came out of MXFP4, so packing them again changes none. */
static bt_status write_packed(const bt_tensor *tensor, const float *numbers, int64_t count,
                              bt_error *err)
{
    uint8_t *packed = calloc(1, bt_type_bytes(&tensor->type));
    if (!packed)
        return BT_OUT_OF_MEMORY(err);
    bt_mxfp4_pack(numbers, count / BT_MXFP4_BLOCK, packed, packed + count / 2);
    bt_status status = bt_tensor_write(tensor, packed, err);
    free(packed);
    return status;
}

static bt_status load(bt_device_state *residents, const bt_graph *g, const bt_graph_io *io,
                      bt_checkpoint_reader *reader, bt_error *err)
{
    bt_tensor tensor = {*bt_graph_io_type(g, io), residents->device, NULL};
    bt_piece whole = {io->box, 0, bt_shape_elements(&io->box.whole)};
    if (!BT_RESERVE(reader->staging, (size_t)whole.count))
        return BT_OUT_OF_MEMORY(err);
    float *numbers = reader->staging.items;
    BT_TRY(err, bt_device_state_find(residents, g, io, &tensor.data, err));
    BT_TRY(err, bt_checkpoint_read(reader, io->name.text, &whole, numbers, err));
    residents->parameter_bytes += bt_type_bytes(&tensor.type);
    return bt_dtype_is_real(tensor.type.dtype) ? bt_tensor_write_floats(&tensor, numbers, err)
                                               : write_packed(&tensor, numbers, whole.count, err);
}

bt_status bt_device_state_load(bt_device_state *residents, const bt_graph *g,
                               const bt_checkpoint *checkpoint, bt_error *err)
{
    bt_checkpoint_reader reader = {.checkpoint = checkpoint};
    bt_status status = BT_OK;
    BT_EACH(io, g->ios)
        if (status == BT_OK && bt_graph_io_is_parameter(io))
            status = load(residents, g, io, &reader, err);
    bt_checkpoint_reader_close(&reader);
    return status;
}
