#include "train/update.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "ops/collective.h"
#include "passes/layout.h"

bt_adamw_settings bt_adamw_settings_of(const bt_spec_optimizer *optimizer)
{
    return (bt_adamw_settings){optimizer->betas[0], optimizer->betas[1], optimizer->eps,
                               .decay = optimizer->weight_decay};
}

static bt_name port_name(size_t bucket, bt_slot slot)
{
    static const char *const slots[] = {"master", "working", "gradient", "mean", "square"};
    bt_name name;
    snprintf(name.text, sizeof name.text, "bucket.%zu.%s", bucket, slots[slot]);
    return name;
}

static bt_value bucket_input(bt_graph *g, const bt_weights *weights, size_t index, bt_slot slot)
{
    bt_type type = bt_bucket_view(weights, &weights->buckets.items[index], slot).type;
    const bt_graph_io *known = bt_graph_io_find(g, port_name(index, slot).text, BT_IO_DATA);
    return known ? known->in : bt_input(g, port_name(index, slot).text, type.dtype, type.shape);
}

/* The sum over all ranks, of the part of the bucket that this rank updates. The last micro-batch
 * has already summed the matrices over the replicas. */
static bt_value summed_gradient(bt_graph *g, const bt_weights *weights, size_t index)
{
    const bt_mesh *mesh = &weights->mesh;
    const bt_bucket *bucket = &weights->buckets.items[index];
    if (bucket->rule == BT_RULE_FROZEN)
        return BT_NONE;
    bt_value stored = bucket_input(g, weights, index, BT_SLOT_GRADIENT), sum = stored;
    if (!bucket->matrix) {
        sum = bt_all_reduce(g, mesh, bucket->replicas, stored);
    } else if (bt_bucket_is_sharded(weights, bucket, BT_SLOT_MASTER) &&
               !bt_bucket_is_sharded(weights, bucket, BT_SLOT_GRADIENT)) {
        sum = bt_take_shard(g, mesh, bucket->replicas, &bt_op_own_part, stored);
        bt_overwrite(g, stored, bt_clear(g, stored));
    }
    if (bucket->partial)
        sum = bt_all_reduce(g, mesh, BT_AXIS_TENSOR, sum);
    return bucket->tied ? bt_all_reduce(g, mesh, BT_AXIS_EMBEDDING, sum) : sum;
}

static bool replicas_differ(const bt_mesh *mesh)
{
    return mesh->zero > 0 || mesh->expert > 1;
}

/* In a norm each number counts once, however many ranks hold it. */
static bool counts_here(const bt_weights *weights, const bt_bucket *bucket)
{
    const bt_mesh *mesh = &weights->mesh;
    bool is_first = !replicas_differ(mesh) || bt_mesh_index(mesh, bucket->replicas) == 0 ||
                    bt_bucket_is_sharded(weights, bucket, BT_SLOT_MASTER);
    return is_first && bucket->rule != BT_RULE_AVERAGE && bt_bucket_is_original(weights, bucket);
}

static bt_value sum_over_ranks(bt_graph *g, const bt_mesh *mesh, bt_value squares)
{
    if (replicas_differ(mesh))
        squares = bt_all_reduce(g, mesh, BT_AXIS_REPLICAS, squares);
    squares = bt_all_reduce(g, mesh, BT_AXIS_TENSOR, squares);
    return bt_all_reduce(g, mesh, BT_AXIS_PIPELINE, squares);
}

/* `counted` has room for each bucket. */
static bt_value global_squares(bt_graph *g, const bt_weights *weights, const bt_value *gradients,
                               bt_value *counted)
{
    for (size_t i = 0; i < weights->buckets.count; i++)
        counted[i] = counts_here(weights, &weights->buckets.items[i]) ? gradients[i] : BT_NONE;
    return sum_over_ranks(g, &weights->mesh,
                          bt_total_of_squares(g, counted, weights->buckets.count));
}

/* Of scalars, each of which may be BT_NONE for 0. */
static bt_value as_vector(bt_graph *g, const bt_value *scalars, size_t count)
{
    const bt_shape one = BT_DIMS({1, BT_ROLE_NONE});
    if (count == 1)
        return *scalars ? bt_reshape(g, *scalars, one) : bt_full(g, BT_F32, one, 0);
    bt_value first = as_vector(g, scalars, count / 2);
    return bt_concatenate(g, first, as_vector(g, scalars + count / 2, count - count / 2), 0);
}

/* The norms of the gradients before clipping, and of the weights before the update. */
static bt_value layer_norms(bt_graph *g, const bt_weights *weights, const bt_value *gradients,
                            const bt_metric_names *names)
{
    bt_value *squares = calloc(names->count + 2, sizeof *squares);
    if (!squares)
        return bt_graph_fail_allocation(g);
    BT_EACH(parameter, weights->parameters) {
        const bt_bucket *bucket = &weights->buckets.items[parameter->bucket];
        if (!gradients[parameter->bucket] || !counts_here(weights, bucket))
            continue;
        const bt_shape own = bt_shard_extent_shape(&parameter->io.box);
        bt_value *sums = squares + bt_layer_norm_index(names, parameter->io.name.text);
        for (int i = 0; i < 2; i++) {
            bt_value x = i ? bucket_input(g, weights, parameter->bucket, BT_SLOT_MASTER)
                           : gradients[parameter->bucket];
            if (!bucket->matrix)
                x = bt_slice(g, x, 0, parameter->first, parameter->first + bt_shape_elements(&own));
            x = bt_sum_of_squares(g, x);
            sums[i] = sums[i] ? bt_add(g, sums[i], x) : x;
        }
    }
    bt_value norms =
        bt_sqrt(g, sum_over_ranks(g, &weights->mesh, as_vector(g, squares, names->count)));
    free(squares);
    return norms;
}

/* Every rank that has a part of the matrix gathers it, works on all of it, and keeps its part. */
static bt_value muon_direction(bt_graph *g, const bt_weights *weights, const bt_bucket *bucket,
                               bt_value part)
{
    const bt_mesh *mesh = &weights->mesh;
    const bt_graph_io *io = &weights->parameters.items[bucket->parameter].io;
    const bt_shape vector = BT_DIMS({bucket->elements, BT_ROLE_NONE}),
                   box = bt_shard_extent_shape(&io->box);
    bool shared = bt_bucket_is_sharded(weights, bucket, BT_SLOT_MASTER);
    bt_shape whole = io->box.whole;
    int experts = bt_shape_find(&whole, BT_ROLE_EXPERT);
    if (experts >= 0)
        whole.dims[experts] = box.dims[experts];
    bt_layout split = bt_layout_by_roles(mesh, &whole, BT_BIT(BT_AXIS_TENSOR));

    bt_value x = bt_cast(g, part, weights->working_dtype);
    x = shared ? bt_gather_shards(g, mesh, bucket->replicas, x, vector) : x;
    x = bt_layout_convert(g, mesh, bt_reshape(g, x, box), &whole, split, BT_WHOLE);
    x = bt_orthogonalise(g, x, io->contracted);
    x = bt_reshape(g, bt_layout_convert(g, mesh, x, &whole, BT_WHOLE, split), vector);
    return shared ? bt_take_shard(g, mesh, bucket->replicas, &bt_op_own_part, x) : x;
}

typedef struct {
    const bt_weights *weights;
    const bt_spec_optimizer *optimizer;
    bt_value rates, lr, gradient_scale, number;
} step;

static bt_adamw_state descend(bt_graph *g, const step *s, const bt_bucket *bucket,
                              bt_adamw_state before)
{
    bt_adamw_settings settings = bt_adamw_settings_of(s->optimizer);
    settings.decay = bucket->matrix ? settings.decay : 0;
    /* Ranks that hold the same moments must round them alike. */
    bool shared = bt_bucket_is_sharded(s->weights, bucket, BT_SLOT_MASTER);
    const char *name = s->weights->parameters.items[bucket->parameter].io.name.text;
    settings.key = (int64_t)XXH3_64bits(name, strlen(name)) ^
                   (shared ? bt_mesh_index(&s->weights->mesh, bucket->replicas) : 0);
    before.step = s->number;
    if (bucket->rule == BT_RULE_ADAMW)
        return bt_adamw(g, before, s->rates, s->gradient_scale, settings);

    if (bucket->rule == BT_RULE_AVERAGE) {
        const double pace = 0.1;
        bt_value seen = bt_times(g, before.gradient, pace / (double)s->weights->micro_batches);
        bt_value average = bt_add(g, bt_times(g, before.master, 1 - pace), seen);
        return (bt_adamw_state){average, .gradient = bt_clear(g, before.gradient)};
    }

    bt_value gradient = bt_multiply(g, before.gradient, s->gradient_scale);
    bt_adamw_state after = {.gradient = bt_clear(g, before.gradient)};
    after.mean = bt_add(g, bt_times(g, before.mean, s->optimizer->momentum), gradient);
    bt_value direction = after.mean;
    if (bucket->rule == BT_RULE_MUON) {
        bt_value nesterov = bt_add(g, bt_times(g, after.mean, s->optimizer->momentum), gradient);
        direction = muon_direction(g, s->weights, bucket, nesterov);
    }
    after.master = bt_step_along(g, before.master, direction, s->lr, settings.decay);
    return after;
}

static void update_bucket(bt_graph *g, const step *s, size_t index, bt_value gradient)
{
    const bt_weights *weights = s->weights;
    const bt_bucket *bucket = &weights->buckets.items[index];
    bool has_working = bt_bucket_has(weights, bucket, BT_SLOT_COMPUTE);
    bool gathers = bt_bucket_is_sharded(weights, bucket, BT_SLOT_MASTER) &&
                   !bt_bucket_is_sharded(weights, bucket, BT_SLOT_COMPUTE);
    bt_adamw_state before = {.gradient = gradient};
    before.master = bucket_input(g, weights, index, BT_SLOT_MASTER);
    if (bt_bucket_has(weights, bucket, BT_SLOT_EXP_AVG))
        before.mean = bucket_input(g, weights, index, BT_SLOT_EXP_AVG);
    if (bucket->rule == BT_RULE_ADAMW)
        before.square = bucket_input(g, weights, index, BT_SLOT_EXP_AVG_SQ);
    if (bucket->rule == BT_RULE_ADAMW && has_working && !gathers)
        before.working = bucket_input(g, weights, index, BT_SLOT_COMPUTE);

    bt_adamw_state after = descend(g, s, bucket, before);
    bt_overwrite(g, before.master, after.master);
    if (before.mean)
        bt_overwrite(g, before.mean, after.mean);
    if (before.square)
        bt_overwrite(g, before.square, after.square);
    bt_graph_io *stored = bt_graph_io_find(g, port_name(index, BT_SLOT_GRADIENT).text, BT_IO_DATA);
    if (stored && !stored->out)
        stored->out = after.gradient;
    if (before.working) {
        bt_overwrite(g, before.working, after.working);
    } else if (has_working) {
        bt_type whole = bt_bucket_view(weights, bucket, BT_SLOT_COMPUTE).type;
        bt_value own = bt_cast(g, after.master, whole.dtype);
        bt_output(g, port_name(index, BT_SLOT_COMPUTE).text,
                  gathers ? bt_gather_shards(g, &weights->mesh, bucket->replicas, own, whole.shape)
                          : own);
    }
}

void bt_update_trace(bt_graph *g, const bt_weights *weights, const bt_spec_optimizer *optimizer,
                     const bt_metric_names *metrics)
{
    size_t count = weights->buckets.count;
    bt_value *gradients = calloc(2 * count + 1, sizeof *gradients);
    if (!gradients) {
        bt_graph_fail_allocation(g);
        return;
    }
    for (size_t i = 0; i < count; i++)
        gradients[i] = summed_gradient(g, weights, i);
    bt_value squares = global_squares(g, weights, gradients, gradients + count);
    bt_clipping clipping = bt_clip_factor(g, squares, optimizer->clip);
    bt_output(g, "grad_norm", clipping.norm);
    if (metrics->count > 0)
        bt_output(g, "metrics", layer_norms(g, weights, gradients, metrics));

    step s = {weights, optimizer, .gradient_scale = clipping.factor};
    s.number = bt_input(g, "step", BT_I64, BT_SCALAR);
    s.rates = bt_input(g, "rates", BT_F32, BT_DIMS({BT_ADAMW_RATES, BT_ROLE_NONE}));
    s.lr = bt_slice(g, s.rates, 0, 0, 1);
    for (size_t i = 0; i < count; i++)
        if (gradients[i])
            update_bucket(g, &s, i, gradients[i]);
    free(gradients);
}

bt_status bt_update_bind(bt_executable *update, const bt_weights *weights, bt_error *err)
{
    for (size_t i = 0; i < weights->buckets.count; i++) {
        for (bt_slot slot = 0; slot < BT_SLOT_COUNT; slot++) {
            bt_tensor view = bt_bucket_view(weights, &weights->buckets.items[i], slot);
            BT_TRY(err,
                   bt_executable_bind(update, port_name(i, slot).text, BT_IO_DATA, &view, err));
        }
    }
    return BT_OK;
}
