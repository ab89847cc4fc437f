/* A bound takes every cost in the profile to divide evenly among the ranks that can share it, and
 * leaves out scratch memory, padding, vectors, the pipeline's transfers and the latency of
 * collectives. It takes every collective that may overlap compute to be hidden. */
#include "planner/lower_bound.h"

#include <math.h>
#include <string.h>

#include "ops/collective.h"
#include "planner/estimate.h"
#include "state/hardware.h"

/* Sharding changes which nodes fuse, so a rank can do a little less than its share of the work. */
static const double margin = 0.99;

typedef struct {
    bt_job_profile *profile;
    const bt_mesh *mesh;
    const bt_network *network;
    int stage;
    double micro_batch, micro_batches;
    double memory_bytes;
    bt_block_work work; /* of one micro-batch */
    double update_bytes_moved;
    double communication[BT_STREAM_COUNT]; /* seconds */
    double narrowing[BT_STREAM_COUNT];     /* the least of them that compute loses */
    double last_reduction;                 /* which only the last micro-batch can hide */
} stage_bound;

static bool is_on_stage(const stage_bound *b, int block)
{
    return bt_mesh_stage_of_chunk(b->mesh, b->profile->cut.loads[block].chunk) == b->stage;
}

/* Returns its seconds. */
static double communicate(stage_bound *b, bt_axis axis, double sent)
{
    enum { MOST_SMS = 132 };
    const double seconds =
        bt_mesh_size(b->mesh, axis) > 1 ? bt_bandwidth_seconds(b->network, axis, sent) : 0;
    const bt_stream_id stream = bt_mesh_stream(b->mesh, axis);
    b->communication[stream] += seconds;
    b->narrowing[stream] += seconds * bt_mesh_sms(b->mesh, axis) / MOST_SMS;
    return seconds;
}

/* The fraction of a tensor that a rank sends in a ring collective. */
static double ring_share(const bt_mesh *mesh, bt_axis axis)
{
    return 1 - 1.0 / bt_mesh_size(mesh, axis);
}

static double sequence_parts(const bt_mesh *mesh)
{
    return mesh->sizes[BT_AXIS_TENSOR] * mesh->sizes[BT_AXIS_CONTEXT];
}

static void add_work(stage_bound *b, const bt_block_work *work, double share)
{
    const double in_flight = fmin(b->micro_batches, b->mesh->sizes[BT_AXIS_PIPELINE] - b->stage);
    b->work.flops += share * work->flops;
    b->work.bytes_moved += share * work->bytes_moved;
    b->memory_bytes += in_flight * share * work->saved_bytes;
}

static void add_blocks(stage_bound *b, const bt_block_cost *costs)
{
    const double expert_parts = b->mesh->sizes[BT_AXIS_TENSOR] * BT_MAX(b->mesh->expert / 2, 1);
    for (int block = 0; block < BT_MAX(b->profile->cut.blocks, 1); block++) {
        if (!is_on_stage(b, block))
            continue;
        add_work(b, &costs[block].per_row, b->micro_batch / sequence_parts(b->mesh));
        add_work(b, &costs[block].on_experts, 1 / expert_parts);
    }
}

/* Scales what one of two ranks sends by the formulas of docs/parallel.md. */
static void add_traffic(stage_bound *b, bt_axis axis, const bt_block_cost *costs)
{
    const double size = bt_mesh_size(b->mesh, axis), parts = sequence_parts(b->mesh);
    const double scale = axis == BT_AXIS_TENSOR    ? 2 * (size - 1)
                         : axis == BT_AXIS_CONTEXT ? 4 * ring_share(b->mesh, BT_AXIS_ULYSSES)
                         : b->mesh->dispatch == BT_DISPATCH_ALL_GATHER
                             ? (size - 1) * b->mesh->sizes[BT_AXIS_TENSOR]
                             : 0.5 * ring_share(b->mesh, axis) * b->mesh->sizes[BT_AXIS_TENSOR];
    const double rows = b->micro_batch * b->micro_batches;
    double sent = 0;
    for (int block = 0; costs && block < b->profile->cut.blocks; block++)
        if (is_on_stage(b, block))
            sent += rows * scale / parts * costs[block].sent[axis];
    communicate(b, axis == BT_AXIS_CONTEXT ? BT_AXIS_ULYSSES : axis, sent);
}

/* `store` has the layout's mesh, and `sizes` the bytes of an element in each slot. */
static void shard_matrix(const bt_store *store, const double *sizes, bt_matrix_use *use)
{
    const bt_mesh *mesh = &store->mesh;
    bt_bucket bucket = *use->bucket;
    use->axis = bucket.replicas =
        bt_replicas_of(mesh, &store->parameters.items[bucket.parameter].io.extent.whole);
    use->replicas = bt_mesh_size(mesh, use->axis);
    use->elements = (double)bucket.elements / mesh->sizes[BT_AXIS_TENSOR] /
                    (use->axis == BT_AXIS_EXPERT_REPLICAS ? mesh->expert : 1);
    use->stored_bytes = 0;
    for (bt_slot slot = 0; slot < BT_SLOT_COUNT; slot++)
        if (bt_bucket_has(store, &bucket, slot) && !bt_bucket_is_offloaded(store, &bucket, slot))
            use->stored_bytes += use->elements * sizes[slot] /
                                 (bt_bucket_is_sharded(store, &bucket, slot) ? use->replicas : 1);
}

/* A search asks for many micro-batches of one layout in a row. */
static void shard_matrices(bt_job_profile *profile, const bt_mesh *mesh)
{
    const bt_mesh *last = &profile->sharded_for;
    if (memcmp(last->sizes, mesh->sizes, sizeof mesh->sizes) == 0 && last->zero == mesh->zero &&
        last->shard == mesh->shard && last->expert == mesh->expert)
        return;
    bt_store store = profile->store;
    store.mesh = profile->sharded_for = *mesh;
    double sizes[BT_SLOT_COUNT];
    for (bt_slot slot = 0; slot < BT_SLOT_COUNT; slot++)
        sizes[slot] = bt_slot_bytes_per_weight(&store, slot);
    BT_EACH(use, profile->matrices)
        shard_matrix(&store, sizes, use);
}

/* Adds to `sent`, which is by axis, and of that to `sent_last`. */
static void add_matrix(stage_bound *b, const bt_matrix_use *use, double *sent, double *sent_last)
{
    const bt_store *store = &b->profile->store;
    const double elements = use->elements * (1 - 1 / use->replicas);
    const double weights = use->bucket->quantized
                               ? bt_slot_bytes_per_weight(store, BT_SLOT_QUANTIZED)
                           : store->compute_dtype == BT_BF16 ? 2
                                                             : sizeof(float);
    const int zero = b->mesh->zero;
    const bool is_trained = use->bucket->rule != BT_RULE_FROZEN;
    const double gradients = !is_trained ? 0 : b->mesh->bf16_reduce ? 2 : sizeof(float);
    const double gathers = zero == 3 ? b->micro_batches * (use->read_forward + use->read_backward)
                                     : zero > 0 && is_trained;
    b->memory_bytes += use->stored_bytes;
    sent[use->axis] +=
        elements * (weights * gathers + gradients * (zero >= 2 ? b->micro_batches : 1));
    sent_last[use->axis] += zero < 2 ? elements * gradients : 0;
    if (use->bucket->rule == BT_RULE_OPTIMIZER)
        b->update_bytes_moved += use->elements / use->replicas * b->profile->update_bytes_moved;
}

static void add_matrices(stage_bound *b)
{
    double sent[BT_AXIS_COUNT] = {0}, sent_last[BT_AXIS_COUNT] = {0};
    BT_EACH(use, b->profile->matrices)
        if (is_on_stage(b, use->block))
            add_matrix(b, use, sent, sent_last);
    for (bt_axis axis = 0; axis < BT_AXIS_COUNT; axis++)
        if (sent[axis] > 0)
            b->last_reduction += communicate(b, axis, sent[axis]) * sent_last[axis] / sent[axis];
}

static double busy_seconds(const stage_bound *b, double micro_batch_seconds, bool overlaps)
{
    const double compute =
        b->micro_batches * micro_batch_seconds + b->communication[BT_STREAM_COMPUTE];
    double seconds =
               fmax(compute, (b->micro_batches - 1) * micro_batch_seconds + b->last_reduction),
           serial = compute;
    for (bt_stream_id stream = BT_STREAM_COMPUTE + 1; stream < BT_STREAM_COUNT; stream++) {
        seconds = fmax(seconds, fmax(b->communication[stream], compute + b->narrowing[stream]));
        serial += b->communication[stream];
    }
    return overlaps ? seconds : serial;
}

bt_lower_bound bt_lower_bound_of(bt_job_profile *profile, const bt_machine *machine,
                                 const bt_spec *spec, const bt_mesh *mesh)
{
    bt_lower_bound bound = {0};
    const bt_block_cost *costs = bt_job_profile_work(profile, spec->train.recompute);
    if (costs && mesh->expert > 1)
        costs = bt_job_profile_expert_work(profile, spec->train.recompute);
    bt_stage_cut *cut = &profile->cut;
    if (!costs || !cut->loads ||
        (cut->chunks != bt_mesh_chunks(mesh) && !bt_stage_cut_balance(cut, mesh)))
        return bound;
    shard_matrices(profile, mesh);
    const bt_network network = bt_machine_network(machine, spec, mesh);
    const int64_t micro_batches =
        bt_ceil_div(bt_rows_per_rank(spec, mesh), spec->train.micro_batch);
    /* Under 1F1B a stage waits for one micro-batch to pass through the earlier ones, and back. */
    double earlier = 0;
    for (int stage = 0; stage < mesh->sizes[BT_AXIS_PIPELINE]; stage++) {
        stage_bound b = {profile,
                         mesh,
                         &network,
                         stage,
                         (double)spec->train.micro_batch,
                         .micro_batches = (double)micro_batches};
        add_blocks(&b, costs);
        const double each = bt_machine_compute_seconds(machine, spec, b.work.flops) +
                            bt_machine_memory_seconds(machine, b.work.bytes_moved);
        const double waiting = mesh->interleave == 1 ? earlier : 0;
        earlier += each;
        if (!bt_stage_stands_out(cut, mesh, stage))
            continue;
        add_traffic(&b, BT_AXIS_EXPERT, costs);
        for (bt_axis axis = BT_AXIS_TENSOR; axis <= BT_AXIS_CONTEXT; axis++)
            if (mesh->sizes[axis] > 1)
                add_traffic(&b, axis, bt_job_profile_traffic(profile, axis));
        add_matrices(&b);
        const double seconds = waiting +
                               busy_seconds(&b, each, bt_target_of(spec) == BT_TARGET_CUDA) +
                               bt_machine_memory_seconds(machine, b.update_bytes_moved);
        bound.memory_bytes = fmax(bound.memory_bytes, margin * b.memory_bytes);
        bound.step_seconds = fmax(bound.step_seconds, margin * seconds);
    }
    return bound;
}
