#include "train/metric_sums.h"

#include <stdlib.h>
#include <string.h>

#include "ops/ops.h"

/* The accumulators lie apart, since generated kernels need aligned tensors. */
enum { STRIDE = 4 };

bt_status bt_metric_names_collect(bt_metric_names *names, const bt_graph *g, bt_error *err)
{
    const size_t earlier = names->count;
    BT_EACH(io, g->ios) {
        bool is_new = io->kind == BT_IO_DATA &&
                      strncmp(io->name.text, BT_METRIC_PREFIX, strlen(BT_METRIC_PREFIX)) == 0;
        for (size_t i = 0; is_new && i < earlier; i++)
            is_new = strcmp(names->items[i].text, io->name.text) != 0;
        if (is_new && !BT_PUSH(*names, io->name))
            return BT_OUT_OF_MEMORY(err);
    }
    return BT_OK;
}

static size_t count_of(const bt_metric_sums *m)
{
    return m->names ? m->names->count : 0;
}

bt_status bt_metric_sums_open(bt_metric_sums *m, const bt_metric_names *names, bt_device *device,
                              bt_error *err)
{
    *m = (bt_metric_sums){.names = names};
    if (names->count == 0)
        return BT_OK;
    m->staging = calloc(names->count * STRIDE, sizeof *m->staging);
    m->sums = calloc(names->count, sizeof *m->sums);
    if (!m->staging || !m->sums)
        return BT_OUT_OF_MEMORY(err);
    const bt_type vector = {BT_F32, BT_DIMS({(int64_t)names->count * STRIDE, BT_ROLE_NONE})};
    return bt_tensor_create(device, vector, &m->accumulators, err);
}

void bt_metric_sums_release(bt_metric_sums *m)
{
    bt_tensor_release(&m->accumulators);
    free(m->staging);
    free(m->sums);
    *m = (bt_metric_sums){0};
}

bt_status bt_metric_sums_bind(const bt_metric_sums *m, bt_executable *executable, bt_error *err)
{
    for (size_t i = 0; i < count_of(m); i++) {
        bt_tensor one = bt_tensor_view(&m->accumulators, (int64_t)i * STRIDE, BT_SCALAR);
        BT_TRY(err, bt_executable_bind(executable, m->names->items[i].text, BT_IO_DATA, &one, err));
    }
    return BT_OK;
}

bt_status bt_metric_sums_clear(const bt_metric_sums *m, bt_error *err)
{
    const bt_tensor *all = &m->accumulators;
    return count_of(m) ? bt_device_clear(all->device, all->data, bt_type_bytes(&all->type), err)
                       : BT_OK;
}

bt_status bt_metric_sums_read(const bt_metric_sums *m, bt_error *err)
{
    if (count_of(m))
        BT_TRY(err, bt_tensor_read(&m->accumulators, m->staging, err));
    for (size_t i = 0; i < count_of(m); i++)
        m->sums[i] += m->staging[i * STRIDE];
    return BT_OK;
}

void bt_metric_sums_forget(const bt_metric_sums *m)
{
    for (size_t i = 0; i < count_of(m); i++)
        m->sums[i] = 0;
}

void bt_metric_sums_reduce(const bt_metric_sums *m, const bt_world *world)
{
    if (count_of(m))
        bt_world_sum_each(world, m->sums, count_of(m));
}

size_t bt_metric_sums_finish(const bt_metric_sums *m, double scale, bt_named_metric *out)
{
    for (size_t i = 0; i < count_of(m); i++)
        out[i] = (bt_named_metric){m->names->items[i].text + strlen(BT_METRIC_PREFIX),
                                   m->sums[i] * scale};
    bt_metric_sums_forget(m);
    return count_of(m);
}
