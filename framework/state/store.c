#include "state/store.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "ops/collective.h"
#include "spec/registry.h"
#include "tensor/pinned.h"
#include "tensor/split.h"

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
    store->offloads = settings->offload;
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

/* Under ZB-V, one rank has both chunks that read a tied embedding. */
static bool holds(const bt_store *store, const bt_graph_io *io)
{
    BT_EACH(parameter, store->parameters)
        if (strcmp(parameter->io.name.text, io->name.text) == 0)
            return true;
    return false;
}

bt_status bt_store_add(bt_store *store, const bt_graph *g, bt_error *err)
{
    BT_EACH(io, g->ios) {
        if (!bt_graph_io_is_parameter(io) || (io->tied && holds(store, io)))
            continue;
        const bt_graph_io *gradient = bt_graph_io_find(g, io->name.text, BT_IO_GRADIENT);
        bt_bucket like = {
            .matrix = io->kind == BT_IO_WEIGHT,
            .tensor_sharded = io->tensor_sharded,
            .partial = gradient && gradient->partial,
            .tied = io->tied,
            .overwritten = io->kind == BT_IO_WEIGHT && gradient && gradient->overwritten,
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

/* Under ZeRO 1 and 2 the compute copy is whole and the master only a shard, so little would be
 * saved. */
bool bt_bucket_is_split(const bt_store *store, const bt_bucket *bucket)
{
    const bool is_sharded = bt_bucket_is_sharded(store, bucket, BT_SLOT_MASTER);
    const int64_t shards = is_sharded ? bt_mesh_size(&store->mesh, bucket->replicas) : 1;
    return bucket->matrix && store->compute_dtype == BT_BF16 &&
           bt_bucket_optimizer(store, bucket) &&
           is_sharded == bt_bucket_is_sharded(store, bucket, BT_SLOT_COMPUTE) &&
           bucket->elements % (shards * BT_REMAINDER_BLOCK) == 0;
}

/* A frozen matrix keeps its fp32 master only where a run's checkpoints are to hold it. */
bt_slot bt_bucket_primary_slot(const bt_store *store, const bt_bucket *bucket)
{
    if (bucket->quantized)
        return BT_SLOT_QUANTIZED;
    if (bt_bucket_is_split(store, bucket))
        return BT_SLOT_COMPUTE;
    bool has_one_copy =
        bucket->in_base || (!store->optimizer.update && store->compute_dtype != BT_F32);
    return bucket->matrix && has_one_copy ? BT_SLOT_COMPUTE : BT_SLOT_MASTER;
}

bool bt_bucket_has(const bt_store *store, const bt_bucket *bucket, bt_slot slot)
{
    const bt_optimizer *optimizer = bt_bucket_optimizer(store, bucket);
    bt_slot primary = bt_bucket_primary_slot(store, bucket);
    const bool is_split = bt_bucket_is_split(store, bucket);
    if (slot == primary || (primary != BT_SLOT_MASTER && !is_split))
        return slot == primary;
    if (slot == BT_SLOT_REMAINDER)
        return is_split;
    bool gathered_for_good = bt_bucket_is_sharded(store, bucket, BT_SLOT_MASTER) &&
                             !bt_bucket_is_sharded(store, bucket, BT_SLOT_COMPUTE);
    if (slot == BT_SLOT_COMPUTE)
        return bucket->matrix && (store->compute_dtype != BT_F32 || gathered_for_good);
    if (slot >= BT_SLOT_STATE)
        return optimizer && optimizer->state[slot - BT_SLOT_STATE];
    return slot == BT_SLOT_GRADIENT && bucket->rule != BT_RULE_FROZEN;
}

/* Master weights with no compute copy are what the forward pass reads, so they stay. */
bool bt_bucket_is_offloaded(const bt_store *store, const bt_bucket *bucket, bt_slot slot)
{
    if (!store->offloads || !bt_bucket_has(store, bucket, slot))
        return false;
    return slot == BT_SLOT_MASTER ? bt_bucket_has(store, bucket, BT_SLOT_COMPUTE)
                                  : slot == BT_SLOT_REMAINDER || slot >= BT_SLOT_STATE;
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

static int64_t in_slot_units(bt_slot slot, int64_t weights)
{
    return slot == BT_SLOT_REMAINDER ? bt_remainder_words(weights) : weights;
}

void bt_store_lay_out(bt_store *store)
{
    BT_EACH(bucket, store->buckets) {
        int replicas = bt_mesh_size(&store->mesh, bucket->replicas);
        for (bt_slot slot = 0; slot < BT_SLOT_COUNT; slot++) {
            /* An unsharded bucket has room for every replica's shard, for an in-place
             * all-gather. */
            int shards = bt_bucket_is_sharded(store, bucket, slot) ? 1 : replicas;
            int64_t *end = bt_bucket_is_offloaded(store, bucket, slot)
                               ? &store->offloaded_elements[slot]
                               : &store->elements[slot];
            bucket->starts[slot] = *end;
            if (bt_bucket_has(store, bucket, slot))
                *end += bt_round_up(in_slot_units(slot, shards * shard_size(store, bucket)),
                                    ALIGNED_ELEMENTS);
        }
    }
}

void bt_store_release(bt_store *store)
{
    if (store->written_back) {
        (void)bt_store_await_offloaded(store, &(bt_error){0});
        store->device->backend->mark_free(store->written_back);
    }
    for (bt_slot slot = 0; slot < BT_SLOT_COUNT; slot++) {
        bt_tensor_release(&store->slots[slot]);
        bt_pinned_release(store->device, &store->offloaded[slot]);
    }
    free(store->parameters.items);
    free(store->buckets.items);
    *store = (bt_store){0};
}

static bt_type vector_type(const bt_store *store, bt_slot slot, int64_t elements)
{
    bt_dtype dtype = slot == BT_SLOT_COMPUTE                                  ? store->compute_dtype
                     : slot == BT_SLOT_QUANTIZED || slot == BT_SLOT_REMAINDER ? BT_I32
                     : slot >= BT_SLOT_STATE                                  ? store->state_dtype
                                                                              : BT_F32;
    return (bt_type){dtype, BT_DIMS({elements, BT_ROLE_NONE})};
}

static size_t vector_bytes(const bt_store *store, bt_slot slot, int64_t elements)
{
    bt_type type = vector_type(store, slot, elements);
    return bt_type_bytes(&type);
}

size_t bt_slot_bytes(const bt_store *store, bt_slot slot)
{
    return vector_bytes(store, slot, store->elements[slot]);
}

size_t bt_slot_offloaded_bytes(const bt_store *store, bt_slot slot)
{
    return vector_bytes(store, slot, store->offloaded_elements[slot]);
}

double bt_slot_bytes_per_weight(const bt_store *store, bt_slot slot)
{
    return (double)vector_bytes(store, slot, in_slot_units(slot, BT_REMAINDER_BLOCK)) /
           BT_REMAINDER_BLOCK;
}

bt_status bt_store_allocate(bt_store *store, bt_device *device, bt_error *err)
{
    store->device = device;
    for (bt_slot slot = 0; slot < BT_SLOT_COUNT; slot++) {
        bt_type type = vector_type(store, slot, store->elements[slot]);
        if (store->elements[slot] > 0)
            BT_TRY(err, bt_tensor_create(device, type, &store->slots[slot], err));
        type = vector_type(store, slot, store->offloaded_elements[slot]);
        if (store->offloaded_elements[slot] > 0)
            BT_TRY(err, bt_pinned_create(device, type, &store->offloaded[slot], err));
    }
    if (!store->offloads || !device->backend->signal)
        return BT_OK;
    return bt_device_check(
        device, device->backend->signal(device->launch.stream, &store->written_back), err);
}

bt_status bt_store_await_offloaded(const bt_store *store, bt_error *err)
{
    const bt_device *device = store->device;
    if (!store->written_back)
        return BT_OK;
    const bt_fault fault = device->backend->await(device->launch.stream, store->written_back);
    BT_TRY(err, bt_device_check(device, fault, err));
    char byte; /* reading waits for the stream */
    return bt_device_download(device, &byte, device->launch.scratch, sizeof byte, err);
}

static bt_status clear(const bt_tensor *tensor, bt_error *err)
{
    return tensor->data
               ? bt_device_clear(tensor->device, tensor->data, bt_type_bytes(&tensor->type), err)
               : BT_OK;
}

bt_status bt_store_clear(const bt_store *store, bt_error *err)
{
    BT_TRY(err, bt_store_await_offloaded(store, err));
    for (bt_slot slot = 0; slot < BT_SLOT_COUNT; slot++) {
        BT_TRY(err, clear(&store->slots[slot], err));
        BT_TRY(err, clear(&store->offloaded[slot], err));
    }
    return BT_OK;
}

bt_tensor bt_bucket_view(const bt_store *store, const bt_bucket *bucket, bt_slot slot)
{
    const bool sharded = bt_bucket_is_sharded(store, bucket, slot);
    const bt_type type = vector_type(
        store, slot, in_slot_units(slot, sharded ? shard_size(store, bucket) : bucket->elements));
    const bt_tensor *all =
        bt_bucket_is_offloaded(store, bucket, slot) ? &store->offloaded[slot] : &store->slots[slot];
    if (!all->data || !bt_bucket_has(store, bucket, slot))
        return (bt_tensor){.type = type};
    return bt_tensor_view(all, bucket->starts[slot], type.shape);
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

bt_status bt_piece_write(const bt_store *store, const bt_parameter *parameter, bt_slot slot,
                         float *numbers, bt_error *err)
{
    const bt_bucket *bucket = bucket_of(store, parameter);
    const bt_tensor piece = bt_piece_view(store, parameter, slot);
    if (slot >= BT_SLOT_STATE || !bt_bucket_is_split(store, bucket))
        return bt_tensor_write_floats(&piece, numbers, err);
    const bt_tensor remainder = bt_bucket_view(store, bucket, BT_SLOT_REMAINDER);
    return bt_split_write(&piece, &remainder, numbers, err);
}

/* Random numbers go by their index in the whole tensor, so initialisation is the same under every
 * layout. The device draws them for offloaded weights too, since the host would round otherwise. */
static bt_status draw(const bt_store *store, const bt_parameter *parameter, bt_slot slot,
                      uint64_t seed, bt_error *err)
{
    const bt_graph_io *io = &parameter->io;
    uint64_t key = bt_graph_io_key(io, seed);
    bt_piece piece = bt_parameter_piece(store, parameter);
    bt_tensor target = bt_piece_view(store, parameter, slot);
    target.device = store->device;
    for (bt_run_of_elements run = {0};
         (run = bt_piece_run_from(&piece, run.in_whole + run.count)).count > 0;) {
        bt_tensor part = bt_tensor_view(&target, run.in_piece, BT_DIMS({run.count, BT_ROLE_NONE}));
        BT_TRY(err, bt_tensor_fill(&part, io->mean, io->init_std, key, run.in_whole, err));
    }
    return BT_OK;
}

/* A split matrix is drawn in its gradient's memory. */
static bt_status initialise(const bt_store *store, const bt_parameter *parameter, uint64_t seed,
                            bt_error *err)
{
    const bt_bucket *bucket = bucket_of(store, parameter);
    if (!bt_bucket_is_split(store, bucket))
        return draw(store, parameter, bt_bucket_primary_slot(store, bucket), seed, err);
    const bt_tensor master = bt_bucket_view(store, bucket, BT_SLOT_GRADIENT);
    const bt_tensor compute_copy = bt_bucket_view(store, bucket, BT_SLOT_COMPUTE);
    const bt_tensor remainder = bt_bucket_view(store, bucket, BT_SLOT_REMAINDER);
    BT_TRY(err, draw(store, parameter, BT_SLOT_GRADIENT, seed, err));
    BT_TRY(err, bt_split_assign(&compute_copy, &remainder, &master, err));
    return clear(&master, err);
}

bt_status bt_store_initialise(const bt_store *store, uint64_t seed, bt_error *err)
{
    BT_EACH(parameter, store->parameters)
        if (!bucket_of(store, parameter)->quantized)
            BT_TRY(err, initialise(store, parameter, seed, err));
    return bt_store_await_offloaded(store, err);
}

bool bt_bucket_is_gathered(const bt_store *store, const bt_bucket *bucket, bt_slot slot)
{
    return slot == BT_SLOT_COMPUTE && bt_bucket_has(store, bucket, BT_SLOT_MASTER) &&
           bt_bucket_is_sharded(store, bucket, BT_SLOT_MASTER) &&
           !bt_bucket_is_sharded(store, bucket, slot);
}

bt_tensor bt_bucket_own_view(const bt_store *store, const bt_bucket *bucket, bt_slot slot)
{
    const bt_tensor view = bt_bucket_view(store, bucket, slot);
    if (!bt_bucket_is_gathered(store, bucket, slot))
        return view;
    const bt_type type = vector_type(store, slot, shard_size(store, bucket));
    const int64_t first = shard_size(store, bucket) * bt_mesh_index(&store->mesh, bucket->replicas);
    return view.data ? bt_tensor_view(&view, first, type.shape) : (bt_tensor){.type = type};
}

bt_status bt_store_gather(const bt_store *store, const bt_groups *groups, bt_error *err)
{
    BT_EACH(bucket, store->buckets) {
        if (!bt_bucket_is_gathered(store, bucket, BT_SLOT_COMPUTE))
            continue;
        const bt_tensor own = bt_bucket_own_view(store, bucket, BT_SLOT_COMPUTE);
        const bt_fault fault = BT_COLLECTIVE(
            groups, all_gather, bucket->replicas, &own.device->launch, own.data,
            bt_bucket_view(store, bucket, BT_SLOT_COMPUTE).data, bt_type_bytes(&own.type));
        BT_TRY(err, bt_device_check(own.device, fault, err));
    }
    return BT_OK;
}

bt_status bt_store_refresh(const bt_store *store, const bt_groups *groups, bt_error *err)
{
    BT_EACH(bucket, store->buckets) {
        const bt_tensor master = bt_bucket_view(store, bucket, BT_SLOT_MASTER);
        const bt_tensor compute = bt_bucket_own_view(store, bucket, BT_SLOT_COMPUTE);
        if (bt_bucket_has(store, bucket, BT_SLOT_COMPUTE) &&
            bt_bucket_has(store, bucket, BT_SLOT_MASTER))
            BT_TRY(err, bt_tensor_convert(&compute, &master, err));
    }
    return bt_store_gather(store, groups, err);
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
