#include "train/update.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "ops/collective.h"
#include "ops/split_master.h"
#include "passes/layout.h"
#include "state/model.h"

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
    bt_type type = bt_bucket_view(store, &store->buckets.items[index], slot).type;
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
 * micro-batch has already reduced the matrices over the replicas, or under HSDP over its shard
 * group. */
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
        bt_overwrite(g, stored, bt_clear(g, stored));
    }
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
    return sum_over_ranks(g, &store->mesh, bt_total_of_squares(g, counted, store->buckets.count));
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

struct bt_update_context {
    const bt_store *store;
    const bt_bucket *bucket;
};

/* The shapes of a bucket's matrix: this tensor rank's `part`, after ZeRO's all-gather, and the
 * `whole` of all tensor ranks. */
typedef struct {
    const bt_mesh *mesh;
    bt_axis replicas;
    bool is_sharded;
    bt_shape vector, part, whole;
    bt_layout layout;
} matrix_layout;

static matrix_layout matrix_layout_of(bt_graph *g, const bt_update *update)
{
    const bt_store *store = update->context->store;
    const bt_bucket *bucket = update->context->bucket;
    const bt_graph_io *io = &store->parameters.items[bucket->parameter].io;
    if (!bucket->matrix)
        bt_graph_fail(g, "%s is no matrix: set the optimizer's of_matrices", io->name.text);
    matrix_layout m = {&store->mesh,
                       bucket->replicas,
                       bt_bucket_is_sharded(store, bucket, BT_SLOT_MASTER),
                       BT_DIMS({bucket->elements, BT_ROLE_NONE}),
                       bt_shard_extent_shape(&io->extent),
                       .whole = io->extent.whole};
    int experts = bt_shape_find(&m.whole, BT_ROLE_EXPERT);
    if (experts >= 0)
        m.whole.dims[experts] = m.part.dims[experts];
    m.layout = bt_layout_by_roles(m.mesh, &m.whole, BT_BIT(BT_AXIS_TENSOR));
    return m;
}

static bt_value gather_matrix(bt_graph *g, const bt_update *update, bt_value shard)
{
    const matrix_layout m = matrix_layout_of(g, update);
    bt_value x = bt_cast(g, shard, update->context->store->compute_dtype);
    x = m.is_sharded ? bt_gather_shards(g, m.mesh, m.replicas, x, m.vector) : x;
    return bt_layout_convert(g, m.mesh, bt_reshape(g, x, m.part), &m.whole, m.layout, BT_WHOLE);
}

static bt_value shard_matrix(bt_graph *g, const bt_update *update, bt_value matrix)
{
    const matrix_layout m = matrix_layout_of(g, update);
    bt_value x = bt_layout_convert(g, m.mesh, matrix, &m.whole, BT_WHOLE, m.layout);
    x = bt_reshape(g, x, m.vector);
    return m.is_sharded ? bt_take_shard(g, m.mesh, m.replicas, &bt_op_own_part, x) : x;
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

/* `shared` has what is the same for all buckets. */
static bt_update update_of(bt_graph *g, const bt_update_source *source, size_t index,
                           bt_update shared, bt_value gradient)
{
    const bt_store *store = source->store;
    const bt_bucket *bucket = &store->buckets.items[index];
    const bt_graph_io *first = &store->parameters.items[bucket->parameter].io;
    const bt_spec_group *group = bucket->group;
    bool is_sharded = bt_bucket_is_sharded(store, bucket, BT_SLOT_MASTER);
    bt_update u = shared;
    u.weights = master_weights(g, store, index);
    u.unclipped_gradient = gradient;
    u.gradient = bt_multiply(g, gradient, u.clip_factor);
    for (int i = 0; i < BT_OPTIMIZER_STATES; i++)
        if (bt_bucket_has(store, bucket, BT_SLOT_STATE + i))
            u.state[i] = bucket_input(g, store, index, BT_SLOT_STATE + i);
    if (bt_bucket_has(store, bucket, BT_SLOT_COMPUTE) && !bt_bucket_is_split(store, bucket) &&
        is_sharded == bt_bucket_is_sharded(store, bucket, BT_SLOT_COMPUTE))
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

static void write_back(bt_graph *g, bt_value input, bt_value value, const char *what)
{
    if (!input || value == input || bt_graph_failed(g))
        return;
    value = like(g, input, value, what);
    /* One value cannot live in two slots, as it would after `state[1] = state[0]`. */
    bool is_taken = bt_graph_io_of(g, value) != NULL;
    for (size_t back = 1; back <= BT_MIN(g->ios.count, BT_SLOT_COUNT); back++)
        is_taken |= g->ios.items[g->ios.count - back].out == value;
    bt_overwrite(g, input, is_taken ? bt_times(g, value, 1) : value);
}

static void update_bucket(bt_graph *g, const bt_update_source *source, size_t index,
                          bt_update shared, bt_value gradient)
{
    const bt_store *store = source->store;
    const bt_bucket *bucket = &store->buckets.items[index];
    const bt_optimizer *optimizer = bt_bucket_optimizer(store, bucket);
    const struct bt_update_context context = {store, bucket};
    shared.context = &context;
    const size_t first_node = g->nodes.count;
    const bt_update before = update_of(g, source, index, shared, gradient);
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
    if (!is_split)
        write_back(g, before.weights, after.weights, "weights");
    for (int i = 0; i < BT_OPTIMIZER_STATES; i++) {
        /* Split weights have no slot for write_back() to find them in. */
        const bool is_weights = after.state[i] == before.weights || after.state[i] == after.weights;
        write_back(g, before.state[i],
                   is_split && is_weights ? bt_times(g, after.state[i], 1) : after.state[i],
                   "state");
    }
    const bt_graph_io *stored =
        bt_graph_io_find(g, bt_update_input_name(index, BT_SLOT_GRADIENT).text, BT_IO_DATA);
    if (stored && !stored->out) {
        bt_value input = stored->in, zeros = after.unclipped_gradient;
        bt_overwrite(g, input, zeros != gradient ? zeros : bt_clear(g, gradient));
    }
    if (is_split) {
        const bt_split_weights old = split_inputs(g, store, index);
        const bt_value master = like(g, before.weights, after.weights, "weights");
        const bt_split_weights new = bt_split_updated_master(g, first_node, old, master);
        bt_overwrite(g, old.compute_copy, new.compute_copy);
        bt_overwrite(g, old.remainder, new.remainder);
    } else if (after.compute_copy != before.compute_copy) {
        bt_overwrite(g, before.compute_copy, after.compute_copy);
    } else if (before.compute_copy) {
        bt_overwrite(g, before.compute_copy, bt_cast(g, after.weights, store->compute_dtype));
    } else if (bt_bucket_has(store, bucket, BT_SLOT_COMPUTE)) {
        bt_type whole = bt_bucket_view(store, bucket, BT_SLOT_COMPUTE).type;
        bt_value own = bt_cast(g, after.weights, whole.dtype);
        bt_output(g, bt_update_input_name(index, BT_SLOT_COMPUTE).text,
                  bt_gather_shards(g, &store->mesh, bucket->replicas, own, whole.shape));
    }
}

void bt_update_trace(bt_graph *g, const bt_update_source *source)
{
    const bt_store *store = source->store;
    size_t count = store->buckets.count;
    bt_value *gradients = calloc(2 * count + 1, sizeof *gradients);
    parameter_squares *measured = calloc(store->parameters.count + 1, sizeof *measured);
    if (!gradients || !measured) {
        free(gradients);
        free(measured);
        bt_graph_fail_allocation(g);
        return;
    }
    for (size_t i = 0; i < count; i++)
        gradients[i] = summed_gradient(g, store, i);
    bt_value squares = global_squares(g, store, gradients, gradients + count);
    bt_clipping clipping = bt_clip_factor(g, squares, source->optimizer->clip);
    bt_output(g, "grad_norm", clipping.norm);

    bt_update shared = {.clip_factor = clipping.factor,
                        .gather_matrix = gather_matrix,
                        .shard_matrix = shard_matrix};
    shared.step = bt_input(g, "step", BT_I64, BT_SCALAR);
    shared.adamw_rates = bt_input(g, "rates", BT_F32, BT_DIMS({BT_ADAMW_RATES, BT_ROLE_NONE}));
    shared.lr = bt_slice(g, shared.adamw_rates, 0, 0, 1);
    g->is_update = true;
    for (size_t i = 0; i < count; i++) {
        if (source->layer_norms->count > 0 && counts_here(store, &store->buckets.items[i]))
            measure_bucket(g, store, i, gradients[i], measured);
        if (gradients[i])
            update_bucket(g, source, i, shared, gradients[i]);
    }
    if (source->layer_norms->count > 0)
        bt_output(g, "layer_norms", layer_norms(g, store, measured, source->layer_norms));
    free(measured);
    bt_report_config(g, source->optimizer->config.fields, "optimizer");
    free(gradients);
}

bt_status bt_update_bind(bt_executable *update, const bt_store *store, bt_error *err)
{
    for (size_t i = 0; i < store->buckets.count; i++) {
        for (bt_slot slot = 0; slot < BT_SLOT_COUNT; slot++) {
            bt_tensor view = bt_bucket_view(store, &store->buckets.items[i], slot);
            BT_TRY(err, bt_executable_bind(update, bt_update_input_name(i, slot).text, BT_IO_DATA,
                                           &view, err));
        }
    }
    return BT_OK;
}
