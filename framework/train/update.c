#include "train/update.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "ops/collective.h"
#include "ops/newton_schulz.h"
#include "ops/split_master.h"
#include "state/model.h"
#include "train/matrix_owners.h"

bt_name bt_update_input_name(size_t bucket, bt_slot slot)
{
    static const char *const slots[] = {"master",    "compute",   "gradient",
                                        "quantized", "remainder", "state"};
    bt_name name;
    snprintf(name.text, sizeof name.text, "bucket.%zu.%s%.0d", bucket,
             slots[BT_MIN(slot, BT_SLOT_STATE)], BT_MAX((int)slot - BT_SLOT_STATE, 0));
    return name;
}

static bt_value bucket_input(bt_graph *g, const bt_store *store, size_t index, bt_slot slot)
{
    bt_type type = bt_bucket_own_view(store, &store->buckets.items[index], slot).type;
    const bt_graph_io *known =
        bt_graph_io_find(g, bt_update_input_name(index, slot).text, BT_IO_DATA);
    return known ? known->in
                 : bt_input(g, bt_update_input_name(index, slot).text, type.dtype, type.shape);
}

static bt_split_weights split_inputs(bt_graph *g, const bt_store *store, size_t index)
{
    const bt_value compute_copy = bucket_input(g, store, index, BT_SLOT_COMPUTE);
    return (bt_split_weights){compute_copy, bucket_input(g, store, index, BT_SLOT_REMAINDER)};
}

static bt_value master_weights(bt_graph *g, const bt_store *store, size_t index)
{
    return bt_bucket_is_split(store, &store->buckets.items[index])
               ? bt_join_master(g, split_inputs(g, store, index))
               : bucket_input(g, store, index, BT_SLOT_MASTER);
}

/* The gradient, reduced over all ranks, of the shard of the bucket that this rank updates. The last
 * micro-batch has already reduced the matrices over the replicas. */
static bt_value summed_gradient(bt_graph *g, const bt_store *store, size_t index)
{
    const bt_mesh *mesh = &store->mesh;
    const bt_bucket *bucket = &store->buckets.items[index];
    if (bucket->rule == BT_RULE_FROZEN)
        return BT_NONE;
    bt_value stored = bucket_input(g, store, index, BT_SLOT_GRADIENT), sum = stored;
    if (!bucket->matrix) {
        sum = bt_all_reduce(g, mesh, bucket->replicas, stored);
    } else if (bt_bucket_is_sharded(store, bucket, BT_SLOT_MASTER) &&
               !bt_bucket_is_sharded(store, bucket, BT_SLOT_GRADIENT)) {
        sum = bt_take_shard(g, mesh, bucket->replicas, &bt_op_own_part, stored);
        if (!bucket->overwritten)
            bt_overwrite(g, stored, bt_clear(g, stored));
    }
    if (!bucket->matrix)
        sum = bt_all_reduce(g, mesh, BT_AXIS_REPLICATE, sum);
    if (bucket->partial)
        sum = bt_all_reduce(g, mesh, BT_AXIS_TENSOR, sum);
    return bucket->tied ? bt_all_reduce(g, mesh, BT_AXIS_EMBEDDING, sum) : sum;
}

static bool replicas_differ(const bt_mesh *mesh)
{
    return mesh->zero > 0 || mesh->expert > 1;
}

/* Whether this rank counts the bucket in a norm, where each element counts once however many ranks
 * hold it. */
static bool counts_here(const bt_store *store, const bt_bucket *bucket)
{
    const bt_mesh *mesh = &store->mesh;
    bool is_first = !replicas_differ(mesh) || bt_mesh_index(mesh, bucket->replicas) == 0 ||
                    bt_bucket_is_sharded(store, bucket, BT_SLOT_MASTER);
    return is_first && bt_bucket_optimizer(store, bucket) && bt_bucket_is_original(store, bucket);
}

static bt_value sum_over_ranks(bt_graph *g, const bt_mesh *mesh, bt_value squares)
{
    if (replicas_differ(mesh))
        squares = bt_all_reduce(g, mesh, bt_mesh_zero_axis(mesh), squares);
    squares = bt_all_reduce(g, mesh, BT_AXIS_TENSOR, squares);
    return bt_all_reduce(g, mesh, BT_AXIS_PIPELINE, squares);
}

/* The square of the global gradient norm. `counted` is scratch, with an element for each bucket. */
static bt_value global_squares(bt_graph *g, const bt_store *store, const bt_value *gradients,
                               bt_value *counted)
{
    for (size_t i = 0; i < store->buckets.count; i++)
        counted[i] = counts_here(store, &store->buckets.items[i]) ? gradients[i] : BT_NONE;
    bt_value total = bt_total_of_squares(g, counted, store->buckets.count);
    /* An optimizer may read a gradient only on its matrix's owner. Elsewhere, pruning would then
     * take out the rank's part in the gradient's collectives. */
    for (size_t i = 0; store->optimizer.of_matrices && i < store->buckets.count; i++)
        if (store->buckets.items[i].rule == BT_RULE_OPTIMIZER &&
            !bt_bucket_is_original(store, &store->buckets.items[i]))
            total = bt_add(g, total, bt_times(g, bt_sum_of_squares(g, gradients[i]), 0));
    return sum_over_ranks(g, &store->mesh, total);
}

/* Concatenates scalars, each of which may be BT_NONE for 0. */
static bt_value as_vector(bt_graph *g, const bt_value *scalars, size_t count)
{
    const bt_shape one = BT_DIMS({1, BT_ROLE_NONE});
    if (count == 1)
        return *scalars ? bt_reshape(g, *scalars, one) : bt_full(g, BT_F32, one, 0);
    bt_value first = as_vector(g, scalars, count / 2);
    return bt_concatenate(g, first, as_vector(g, scalars + count / 2, count - count / 2), 0);
}

/* The sums of squares of a parameter's gradient before clipping, and of its weights before the
 * update. */
typedef struct {
    bt_value of[2];
} parameter_squares;

/* It comes right before the bucket's update, so that offloaded weights are staged only once. */
static void measure_bucket(bt_graph *g, const bt_store *store, size_t index, bt_value gradient,
                           parameter_squares *squares)
{
    const bt_bucket *bucket = &store->buckets.items[index];
    const size_t end = bucket->matrix ? bucket->parameter + 1 : store->parameters.count;
    const bt_value vectors[] = {gradient, master_weights(g, store, index)};
    for (size_t p = bucket->parameter; p < end; p++) {
        const bt_parameter *parameter = &store->parameters.items[p];
        const bt_shape own = bt_shard_extent_shape(&parameter->io.extent);
        for (int i = 0; i < 2 && parameter->bucket == index; i++) {
            bt_value x = vectors[i];
            if (!bucket->matrix)
                x = bt_slice(g, x, 0, parameter->first, parameter->first + bt_shape_elements(&own));
            squares[p].of[i] = bt_sum_of_squares(g, x);
        }
    }
}

static bt_value layer_norms(bt_graph *g, const bt_store *store, const parameter_squares *measured,
                            const bt_metric_names *names)
{
    bt_value *squares = calloc(names->count + 2, sizeof *squares);
    if (!squares)
        return bt_graph_fail_allocation(g);
    for (size_t p = 0; p < store->parameters.count; p++) {
        if (!measured[p].of[0])
            continue;
        bt_value *sums =
            squares + bt_layer_norm_index(names, store->parameters.items[p].io.name.text);
        for (int i = 0; i < 2; i++)
            sums[i] = sums[i] ? bt_add(g, sums[i], measured[p].of[i]) : measured[p].of[i];
    }
    bt_value norms =
        bt_sqrt(g, sum_over_ranks(g, &store->mesh, as_vector(g, squares, names->count)));
    free(squares);
    return norms;
}

/* A running statistic moves towards the micro-batches' mean, with a momentum of 0.1. */
static void move_average(bt_graph *g, const bt_store *store, bt_update *u)
{
    const double pace = 0.1;
    bt_value seen = bt_times(g, u->unclipped_gradient, pace / (double)store->micro_batches);
    u->weights = bt_add(g, bt_times(g, u->weights, 1 - pace), seen);
}

static void move_by_sign(bt_graph *g, double rate, bt_update *u)
{
    u->weights = bt_subtract(g, u->weights, bt_times(g, bt_sign(g, u->unclipped_gradient), rate));
}

typedef struct {
    bt_graph *g;
    const bt_update_source *source;
    bt_update shared;    /* what is the same for all buckets */
    bt_value *gradients; /* by bucket; BT_NONE once it is updated */
    parameter_squares *measured;
    struct bt_update_context *round; /* of buckets that are traced together */
} tracer;

static bt_update update_of(const tracer *t, struct bt_update_context *context)
{
    bt_graph *g = t->g;
    const bt_update_source *source = t->source;
    const size_t index = context->bucket;
    const bt_value gradient = t->gradients[index];
    const bt_store *store = source->store;
    const bt_bucket *bucket = &store->buckets.items[index];
    const bt_graph_io *first = &store->parameters.items[bucket->parameter].io;
    const bt_spec_group *group = bucket->group;
    bool is_sharded = bt_bucket_is_sharded(store, bucket, BT_SLOT_MASTER);
    bt_update u = t->shared;
    bt_update_attach(&u, context);
    u.weights = master_weights(g, store, index);
    u.unclipped_gradient = gradient;
    u.gradient = bt_multiply(g, gradient, u.clip_factor);
    for (int i = 0; i < BT_OPTIMIZER_STATES; i++)
        if (bt_bucket_has(store, bucket, BT_SLOT_STATE + i))
            u.state[i] = bucket_input(g, store, index, BT_SLOT_STATE + i);
    if (bt_bucket_has(store, bucket, BT_SLOT_COMPUTE) && !bt_bucket_is_split(store, bucket) &&
        store->compute_dtype == BT_BF16)
        u.compute_copy = bucket_input(g, store, index, BT_SLOT_COMPUTE);
    u.weight_decay = group && group->weight_decay >= 0 ? group->weight_decay
                     : bucket->matrix                  ? source->optimizer->weight_decay
                                                       : 0;
    if (group && group->lr_scale != 1) {
        u.lr = bt_times(g, u.lr, group->lr_scale);
        u.adamw_rates =
            bt_concatenate(g, u.lr, bt_slice(g, u.adamw_rates, 0, 1, BT_ADAMW_RATES), 0);
    }
    u.contracted = first->contracted;
    /* Ranks that hold the same state must round it alike. */
    u.rounding_key = (int64_t)XXH3_64bits(first->name.text, strlen(first->name.text)) ^
                     (is_sharded ? bt_mesh_index(&store->mesh, bucket->replicas) : 0);
    return u;
}

static bt_value like(bt_graph *g, bt_value before, bt_value value, const char *what)
{
    const bt_shape shape = bt_shape_of(g, before);
    if (!value || !bt_shape_equal(&shape, &bt_type_of(g, value)->shape))
        bt_graph_fail(g, "an optimizer must leave its %s a vector like %s, not %s", what,
                      bt_type_text(bt_type_of(g, before)).text,
                      bt_type_text(bt_type_of(g, value)).text);
    return bt_cast(g, value, bt_dtype_of(g, before));
}

/* `taken` has the values that other slots hold, and gets this one's. */
static void write_back(bt_graph *g, bt_value input, bt_value value, const char *what,
                       bt_value taken[BT_SLOT_COUNT], bt_slot slot)
{
    if (!input || value == input || bt_graph_failed(g))
        return;
    value = like(g, input, value, what);
    /* One value cannot live in two slots, as it would after `state[1] = state[0]`. */
    bool is_taken = bt_graph_io_of(g, value) != NULL;
    for (bt_slot other = 0; other < BT_SLOT_COUNT; other++)
        is_taken |= taken[other] == value;
    taken[slot] = value;
    bt_overwrite(g, input, is_taken ? bt_times(g, value, 1) : value);
}

/* Under ZeRO 1 and 2 a rank's part of the compute copy may start at any element, where a generated
 * kernel cannot write. A reshape copies it there. */
static bt_value for_any_alignment(bt_graph *g, bt_value vector)
{
    const bt_shape shape = bt_shape_of(g, vector);
    if (bt_type_bytes(bt_type_of(g, vector)) % 16 == 0)
        return vector;
    return bt_reshape(g, bt_reshape(g, vector, BT_DIMS({1, BT_ROLE_NONE}, shape.dims[0])), shape);
}

static void trace_dry(void *opaque, struct bt_update_context *context)
{
    const tracer *t = opaque;
    bt_update update = update_of(t, context);
    t->g->metric_scale = -1;
    t->source->store->optimizer.update(t->g, &update, t->source->optimizer->config.fields);
}

static void update_bucket(const tracer *t, struct bt_update_context *context)
{
    bt_graph *g = t->g;
    const bt_update_source *source = t->source;
    const bt_store *store = source->store;
    const size_t index = context->bucket;
    const bt_bucket *bucket = &store->buckets.items[index];
    const bt_optimizer *optimizer = bt_bucket_optimizer(store, bucket);
    const bt_value gradient = t->gradients[index];
    if (source->layer_norms->count > 0 && counts_here(store, bucket))
        measure_bucket(g, store, index, gradient, t->measured);
    const size_t first_node = g->nodes.count;
    const bt_update before = update_of(t, context);
    bt_update after = before;
    /* The host sums a metric over all ranks, so one of those that hold an element counts it. */
    bool counts = bt_bucket_is_original(store, bucket) &&
                  bt_mesh_index(&store->mesh, BT_AXIS_REPLICATE) == 0 &&
                  (bt_bucket_is_sharded(store, bucket, BT_SLOT_MASTER) ||
                   bt_mesh_index(&store->mesh, bucket->replicas) == 0);
    g->metric_scale = counts ? 1 / (double)source->trained_elements : 0;
    if (optimizer)
        optimizer->update(g, &after, source->optimizer->config.fields);
    else if (bucket->rule == BT_RULE_SIGN)
        move_by_sign(g, store->parameters.items[bucket->parameter].io.sign_rate, &after);
    else
        move_average(g, store, &after);

    const bool is_split = bt_bucket_is_split(store, bucket);
    bt_value taken[BT_SLOT_COUNT] = {0};
    if (is_split) {
        taken[BT_SLOT_COMPUTE] = before.weights;
        taken[BT_SLOT_REMAINDER] = after.weights;
    } else {
        write_back(g, before.weights, after.weights, "weights", taken, BT_SLOT_MASTER);
    }
    for (int i = 0; i < BT_OPTIMIZER_STATES; i++)
        write_back(g, before.state[i], after.state[i], "state", taken, BT_SLOT_STATE + i);
    const bt_graph_io *stored =
        bt_graph_io_find(g, bt_update_input_name(index, BT_SLOT_GRADIENT).text, BT_IO_DATA);
    if (stored && !stored->out && !bucket->overwritten) {
        bt_value input = stored->in, zeros = after.unclipped_gradient;
        bt_overwrite(g, input, zeros != gradient ? zeros : bt_clear(g, gradient));
    }
    if (is_split) {
        const bt_split_weights old = split_inputs(g, store, index);
        const bt_value master = like(g, before.weights, after.weights, "weights");
        const bt_split_weights new = bt_split_updated_master(g, first_node, old, master);
        if (new.remainder != old.remainder) {
            bt_overwrite(g, old.compute_copy, new.compute_copy);
            bt_overwrite(g, old.remainder, new.remainder);
        }
    } else if (after.compute_copy != before.compute_copy) {
        bt_overwrite(g, before.compute_copy, after.compute_copy);
    } else if (before.compute_copy) {
        bt_overwrite(g, before.compute_copy,
                     for_any_alignment(g, bt_cast(g, after.weights, store->compute_dtype)));
    } else if (bt_bucket_has(store, bucket, BT_SLOT_COMPUTE)) {
        bt_output(g, bt_update_input_name(index, BT_SLOT_COMPUTE).text,
                  for_any_alignment(g, bt_times(g, after.weights, 1)));
    }
}

static bool are_alike(const bt_store *store, const bt_bucket *a, const bt_bucket *b)
{
    const bt_graph_io *x = &store->parameters.items[a->parameter].io;
    const bt_graph_io *y = &store->parameters.items[b->parameter].io;
    return a->matrix == b->matrix && a->rule == b->rule && a->replicas == b->replicas &&
           x->contracted == y->contracted && bt_shape_equal(&x->extent.whole, &y->extent.whole);
}

/* A round is as many matrices like that one as have an owner each, or as one rank takes in a batch.
 * Returns their number. */
static int choose_round(const tracer *t, size_t first, int holders)
{
    const bt_store *store = t->source->store;
    const bt_bucket *buckets = store->buckets.items;
    const int most = holders > 1 ? holders : bt_newton_schulz_batch(buckets[first].elements);
    int left = 0;
    for (size_t i = first; i < store->buckets.count; i++)
        if (t->gradients[i] && are_alike(store, &buckets[first], &buckets[i]) && left++ < most)
            t->round[left - 1] = (struct bt_update_context){store, .bucket = i};
    return (int)bt_ceil_div(left, bt_ceil_div(left, most));
}

static void update_round(tracer *t, size_t first)
{
    const bt_store *store = t->source->store;
    const bt_bucket *bucket = &store->buckets.items[first];
    int count = 1, holders = 1;
    *t->round = (struct bt_update_context){store, .bucket = first};
    if (bucket->rule == BT_RULE_OPTIMIZER && store->optimizer.of_matrices && bucket->matrix) {
        const bt_matrix_layout layout = bt_matrix_layout_of(store, bucket);
        holders = bt_matrix_holders(&layout);
        count = choose_round(t, first, holders);
    }
    if (holders > 1)
        bt_divide_matrices(t->g, &(bt_dry_tracer){trace_dry, t, &t->shared}, t->round, count);
    size_t starts[BT_NEWTON_SCHULZ_BATCH] = {0};
    for (int i = 0; i < count; i++) {
        if (holders == 1)
            starts[i] = t->g->nodes.count;
        update_bucket(t, &t->round[i]);
        t->gradients[t->round[i].bucket] = BT_NONE;
    }
    if (holders == 1 && count > 1)
        bt_batch_newton_schulz(t->g, starts, count);
}

static void trace_update(tracer *t)
{
    bt_graph *g = t->g;
    const bt_update_source *source = t->source;
    const bt_store *store = source->store;
    const size_t count = store->buckets.count;
    for (size_t i = 0; i < count; i++)
        t->gradients[i] = summed_gradient(g, store, i);
    bt_value squares = global_squares(g, store, t->gradients, t->gradients + count);
    bt_clipping clipping = bt_clip_factor(g, squares, source->optimizer->clip);
    bt_output(g, "grad_norm", clipping.norm);

    bt_update *shared = &t->shared;
    shared->clip_factor = clipping.factor;
    shared->step = bt_input(g, "step", BT_I64, BT_SCALAR);
    shared->adamw_rates = bt_input(g, "rates", BT_F32, BT_DIMS({BT_ADAMW_RATES, BT_ROLE_NONE}));
    shared->lr = bt_slice(g, shared->adamw_rates, 0, 0, 1);
    g->is_update = true;
    for (size_t i = 0; i < count; i++)
        if (t->gradients[i])
            update_round(t, i);
    if (source->layer_norms->count > 0)
        bt_output(g, "layer_norms", layer_norms(g, store, t->measured, source->layer_norms));
    bt_report_config(g, source->optimizer->config.fields, "optimizer");
}

void bt_update_trace(bt_graph *g, const bt_update_source *source)
{
    const bt_store *store = source->store;
    tracer t = {
        g,
        source,
        .gradients = calloc(2 * store->buckets.count + 1, sizeof *t.gradients),
        .measured = calloc(store->parameters.count + 1, sizeof *t.measured),
        .round = calloc(store->buckets.count + 1, sizeof *t.round),
    };
    if (t.gradients && t.measured && t.round)
        trace_update(&t);
    else
        bt_graph_fail_allocation(g);
    free(t.gradients);
    free(t.measured);
    free(t.round);
}

bt_status bt_update_bind(bt_executable *update, const bt_store *store, bt_error *err)
{
    for (size_t i = 0; i < store->buckets.count; i++) {
        for (bt_slot slot = 0; slot < BT_SLOT_COUNT; slot++) {
            bt_tensor view = bt_bucket_own_view(store, &store->buckets.items[i], slot);
            BT_TRY(err, bt_executable_bind(update, bt_update_input_name(i, slot).text, BT_IO_DATA,
                                           &view, err));
        }
    }
    return BT_OK;
}
