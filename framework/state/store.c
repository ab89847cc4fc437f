#include "state/store.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "ops/collective.h"
#include "spec/registry.h"

enum { ALIGNED_ELEMENTS = 128 };

bt_store bt_store_start(bt_mesh mesh, bt_precision precision)
{
    return (bt_store){mesh, bt_precision_dtype(precision), .state_dtype = BT_F32};
}

void bt_store_train_with(bt_store *store, const bt_optimizer *optimizer,
                         const bt_spec_optimizer *settings)
{
    store->optimizer = *optimizer;
    store->groups = settings->groups;
    store->state_dtype = settings->state == BT_SPEC_STATE_BF16 ? BT_BF16 : BT_F32;
}

const bt_spec_group *bt_group_of_parameter(bt_spec_groups groups, const char *name)
{
    for (size_t i = 0; i < groups.count; i++)
        if (fnmatch(groups.items[i].match, name, 0) == 0)
            return &groups.items[i];
    return NULL;
}

static bt_update_rule rule_for(const bt_store *store, const bt_graph_io *io)
{
    if (io->frozen || !store->optimizer.update)
        return BT_RULE_FROZEN;
    if (io->averaged)
        return io->sign_rate > 0 ? BT_RULE_SIGN : BT_RULE_AVERAGE;
    return store->optimizer.of_matrices && !io->contracted ? BT_RULE_ADAMW : BT_RULE_OPTIMIZER;
}

const bt_optimizer *bt_bucket_optimizer(const bt_store *store, const bt_bucket *bucket)
{
    return bucket->rule == BT_RULE_OPTIMIZER ? &store->optimizer
           : bucket->rule == BT_RULE_ADAMW   ? bt_optimizers[0]
                                             : NULL;
}

static int64_t elements_of(const bt_parameter *parameter)
{
    bt_shape shape = bt_shard_extent_shape(&parameter->io.extent);
    return bt_shape_elements(&shape);
}

static size_t find_bucket(const bt_store *store, bt_bucket like)
{
    if (like.matrix || like.rule == BT_RULE_SIGN)
        return store->buckets.count;
    BT_EACH(bucket, store->buckets)
        if (!bucket->matrix && bucket->group == like.group &&
            bucket->tensor_sharded == like.tensor_sharded && bucket->partial == like.partial &&
            bucket->tied == like.tied && bucket->rule == like.rule &&
            bucket->replicas == like.replicas)
            return (size_t)(bucket - store->buckets.items);
    return store->buckets.count;
}

bt_status bt_store_add(bt_store *store, const bt_graph *g, bt_error *err)
{
    BT_EACH(io, g->ios) {
        if (!bt_graph_io_is_parameter(io))
            continue;
        const bt_graph_io *gradient = bt_graph_io_find(g, io->name.text, BT_IO_GRADIENT);
        bt_bucket like = {
            .matrix = io->kind == BT_IO_WEIGHT,
            .tensor_sharded = io->tensor_sharded,
            .partial = gradient && gradient->partial,
            .tied = io->tied,
            .quantized = !bt_dtype_is_real(bt_graph_io_type(g, io)->dtype),
            .in_base = io->in_base,
            .rule = rule_for(store, io),
            .group = bt_group_of_parameter(store->groups, io->name.text),
            .replicas = bt_replicas_of(&store->mesh, &io->extent.whole),
            .parameter = store->parameters.count,
        };
        bt_parameter parameter = {*io, .bucket = find_bucket(store, like)};
        if (parameter.bucket == store->buckets.count && !BT_PUSH(store->buckets, like))
            return BT_OUT_OF_MEMORY(err);
        bt_bucket *bucket = &store->buckets.items[parameter.bucket];
        parameter.first = bt_round_up(bucket->elements, ALIGNED_ELEMENTS);
        bucket->elements =
            parameter.first + (like.quantized && io->nf4
                                   ? elements_of(&parameter) / BT_NF4_BLOCK * BT_NF4_BLOCK_WORDS
                               : like.quantized ? bt_shape_elements(&bt_graph_io_type(g, io)->shape)
                                                : elements_of(&parameter));
        if (!BT_PUSH(store->parameters, parameter))
            return BT_OUT_OF_MEMORY(err);
    }
    return BT_OK;
}

/* A frozen matrix keeps its fp32 master only where a run's checkpoints are to hold it. */
bt_slot bt_bucket_primary_slot(const bt_store *store, const bt_bucket *bucket)
{
    if (bucket->quantized)
        return BT_SLOT_QUANTIZED;
    bool has_one_copy =
        bucket->in_base || (!store->optimizer.update && store->compute_dtype != BT_F32);
    return bucket->matrix && has_one_copy ? BT_SLOT_COMPUTE : BT_SLOT_MASTER;
}

bool bt_bucket_has(const bt_store *store, const bt_bucket *bucket, bt_slot slot)
{
    const bt_optimizer *optimizer = bt_bucket_optimizer(store, bucket);
    bt_slot primary = bt_bucket_primary_slot(store, bucket);
    if (slot == primary || primary != BT_SLOT_MASTER)
        return slot == primary;
    bool gathered_for_good = bt_bucket_is_sharded(store, bucket, BT_SLOT_MASTER) &&
                             !bt_bucket_is_sharded(store, bucket, BT_SLOT_COMPUTE);
    if (slot == BT_SLOT_COMPUTE)
        return bucket->matrix && (store->compute_dtype != BT_F32 || gathered_for_good);
    if (slot >= BT_SLOT_STATE)
        return optimizer && optimizer->state[slot - BT_SLOT_STATE];
    return slot == BT_SLOT_GRADIENT && bucket->rule != BT_RULE_FROZEN;
}

bool bt_bucket_is_sharded(const bt_store *store, const bt_bucket *bucket, bt_slot slot)
{
    int from_stage = slot == BT_SLOT_COMPUTE || slot == BT_SLOT_QUANTIZED ? 3
                     : slot == BT_SLOT_GRADIENT                           ? 2
                                                                          : 1;
    return bucket->matrix && store->mesh.zero >= from_stage &&
           bt_mesh_size(&store->mesh, bucket->replicas) > 1;
}

bool bt_bucket_is_original(const bt_store *store, const bt_bucket *bucket)
{
    return (bucket->tensor_sharded || bt_mesh_index(&store->mesh, BT_AXIS_TENSOR) == 0) &&
           (!bucket->tied || bt_mesh_index(&store->mesh, BT_AXIS_PIPELINE) == 0);
}

static int64_t shard_size(const bt_store *store, const bt_bucket *bucket)
{
    return bt_ceil_div(bucket->elements, bt_mesh_size(&store->mesh, bucket->replicas));
}

void bt_store_lay_out(bt_store *store)
{
    BT_EACH(bucket, store->buckets) {
        int replicas = bt_mesh_size(&store->mesh, bucket->replicas);
        for (bt_slot slot = 0; slot < BT_SLOT_COUNT; slot++) {
            /* An unsharded bucket has room for every replica's shard, for an in-place
             * all-gather. */
            int shards = bt_bucket_is_sharded(store, bucket, slot) ? 1 : replicas;
            bucket->starts[slot] = store->elements[slot];
            if (bt_bucket_has(store, bucket, slot))
                store->elements[slot] +=
                    bt_round_up(shards * shard_size(store, bucket), ALIGNED_ELEMENTS);
        }
    }
}

void bt_store_release(bt_store *store)
{
    for (bt_slot slot = 0; slot < BT_SLOT_COUNT; slot++)
        bt_tensor_release(&store->slots[slot]);
    free(store->parameters.items);
    free(store->buckets.items);
    *store = (bt_store){0};
}

static bt_type vector_type(const bt_store *store, bt_slot slot, int64_t elements)
{
    bt_dtype dtype = slot == BT_SLOT_COMPUTE     ? store->compute_dtype
                     : slot == BT_SLOT_QUANTIZED ? BT_I32
                     : slot >= BT_SLOT_STATE     ? store->state_dtype
                                                 : BT_F32;
    return (bt_type){dtype, BT_DIMS({elements, BT_ROLE_NONE})};
}

size_t bt_slot_bytes(const bt_store *store, bt_slot slot)
{
    bt_type type = vector_type(store, slot, store->elements[slot]);
    return bt_type_bytes(&type);
}

bt_status bt_store_allocate(bt_store *store, bt_device *device, bt_error *err)
{
    for (bt_slot slot = 0; slot < BT_SLOT_COUNT; slot++) {
        bt_type type = vector_type(store, slot, store->elements[slot]);
        if (store->elements[slot] > 0)
            BT_TRY(err, bt_tensor_create(device, type, &store->slots[slot], err));
    }
    return BT_OK;
}

bt_status bt_store_clear(const bt_store *store, bt_error *err)
{
    for (const bt_tensor *slot = store->slots; slot < store->slots + BT_SLOT_COUNT; slot++)
        if (slot->data)
            BT_TRY(err, bt_device_clear(slot->device, slot->data, bt_type_bytes(&slot->type), err));
    return BT_OK;
}

bt_tensor bt_bucket_view(const bt_store *store, const bt_bucket *bucket, bt_slot slot)
{
    bool sharded = bt_bucket_is_sharded(store, bucket, slot);
    bt_type type = vector_type(store, slot, sharded ? shard_size(store, bucket) : bucket->elements);
    if (!store->slots[slot].data || !bt_bucket_has(store, bucket, slot))
        return (bt_tensor){.type = type};
    return bt_tensor_view(&store->slots[slot], bucket->starts[slot], type.shape);
}

static const bt_bucket *bucket_of(const bt_store *store, const bt_parameter *parameter)
{
    return &store->buckets.items[parameter->bucket];
}

bt_piece bt_parameter_piece(const bt_store *store, const bt_parameter *parameter)
{
    const bt_bucket *bucket = bucket_of(store, parameter);
    bt_piece piece = {parameter->io.extent, 0, elements_of(parameter)};
    if (!bucket->quantized &&
        bt_bucket_is_sharded(store, bucket, bt_bucket_primary_slot(store, bucket))) {
        int64_t shard = shard_size(store, bucket);
        piece.first = BT_MIN(shard * bt_mesh_index(&store->mesh, bucket->replicas), piece.count);
        piece.count = BT_MIN(shard, piece.count - piece.first);
    }
    return piece;
}

/* The parameter's memory, in the shape of the compiled graph's input. */
static bt_tensor input_view(const bt_store *store, const bt_parameter *parameter, bt_slot slot)
{
    const bt_bucket *bucket = bucket_of(store, parameter);
    bt_tensor view = bt_bucket_view(store, bucket, slot);
    if (bt_bucket_is_sharded(store, bucket, slot) || bucket->quantized)
        return view;
    return bt_tensor_view(&view, parameter->first, bt_shard_extent_shape(&parameter->io.extent));
}

bt_tensor bt_piece_view(const bt_store *store, const bt_parameter *parameter, bt_slot slot)
{
    bt_tensor view = input_view(store, parameter, slot);
    if (slot != BT_SLOT_QUANTIZED && bt_bucket_is_sharded(store, bucket_of(store, parameter), slot))
        view.type.shape.dims[0].size = bt_parameter_piece(store, parameter).count;
    return view;
}

/* Random numbers go by their index in the whole tensor, so initialisation is the same under every
 * layout. */
static bt_status initialise(const bt_store *store, const bt_parameter *parameter, uint64_t seed,
                            bt_error *err)
{
    const bt_graph_io *io = &parameter->io;
    uint64_t key = bt_graph_io_key(io, seed);
    bt_piece piece = bt_parameter_piece(store, parameter);
    bt_tensor master =
        bt_piece_view(store, parameter, bt_bucket_primary_slot(store, bucket_of(store, parameter)));
    for (bt_run_of_elements run = {0};
         (run = bt_piece_run_from(&piece, run.in_whole + run.count)).count > 0;) {
        bt_tensor part = bt_tensor_view(&master, run.in_piece, BT_DIMS({run.count, BT_ROLE_NONE}));
        BT_TRY(err, bt_tensor_fill(&part, io->mean, io->init_std, key, run.in_whole, err));
    }
    return BT_OK;
}

bt_status bt_store_initialise(const bt_store *store, uint64_t seed, bt_error *err)
{
    BT_EACH(parameter, store->parameters)
        if (!bucket_of(store, parameter)->quantized)
            BT_TRY(err, initialise(store, parameter, seed, err));
    return BT_OK;
}

static bt_status refresh(const bt_store *store, const bt_bucket *bucket, const bt_groups *groups,
                         bt_error *err)
{
    bt_tensor master = bt_bucket_view(store, bucket, BT_SLOT_MASTER);
    bt_tensor compute = bt_bucket_view(store, bucket, BT_SLOT_COMPUTE);
    if (bt_bucket_is_sharded(store, bucket, BT_SLOT_MASTER) ==
        bt_bucket_is_sharded(store, bucket, BT_SLOT_COMPUTE))
        return bt_tensor_convert(&compute, &master, err);

    int64_t first = shard_size(store, bucket) * bt_mesh_index(&store->mesh, bucket->replicas);
    bt_tensor own = bt_tensor_view(&compute, first, master.type.shape);
    BT_TRY(err, bt_tensor_convert(&own, &master, err));
    bt_fault fault = BT_COLLECTIVE(groups, all_gather, bucket->replicas, &own.device->launch,
                                   own.data, compute.data, bt_type_bytes(&own.type));
    return bt_device_check(own.device, fault, err);
}

bt_status bt_store_refresh(const bt_store *store, const bt_groups *groups, bt_error *err)
{
    BT_EACH(bucket, store->buckets)
        if (bt_bucket_has(store, bucket, BT_SLOT_COMPUTE) &&
            bt_bucket_has(store, bucket, BT_SLOT_MASTER))
            BT_TRY(err, refresh(store, bucket, groups, err));
    return BT_OK;
}

bt_status bt_store_bind(const bt_store *store, bt_executable *executable, bt_error *err)
{
    BT_EACH(parameter, store->parameters) {
        const bt_graph_io *io = &parameter->io;
        const bt_bucket *bucket = bucket_of(store, parameter);
        bt_tensor view = input_view(store, parameter,
                                    bt_bucket_has(store, bucket, BT_SLOT_COMPUTE)
                                        ? BT_SLOT_COMPUTE
                                        : bt_bucket_primary_slot(store, bucket));
        BT_TRY(err, bt_executable_bind(executable, io->name.text, io->kind, &view, err));
        if (!bt_bucket_has(store, bucket, BT_SLOT_GRADIENT))
            continue;
        view = input_view(store, parameter, BT_SLOT_GRADIENT);
        BT_TRY(err, bt_executable_bind(executable, io->name.text, BT_IO_GRADIENT, &view, err));
    }
    return BT_OK;
}
