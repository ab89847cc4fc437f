/* A bound takes every cost in the profile to divide evenly among the ranks that can share it, and
 * leaves out scratch memory, padding, vectors, the pipeline's transfers and the latency of
 * collectives on activations. */
#include "planner/lower_bound.h"

#include <math.h>

#include "ops/collective.h"
#include "planner/estimate.h"
#include "train/auto_micro_batch.h"

/* Sharding changes which nodes fuse, so a rank can do a little less than its share of the work. */
static const double margin = 0.99;

typedef struct {
    bt_job_profile *profile;
    const bt_mesh *mesh;
    const bt_network *network;
    int stage;
    double micro_batch;
    double memory_bytes;
    bt_simulated_step step;
    bt_communication communication;
} stage_bound;

static bool is_on_stage(const stage_bound *b, int block)
{
    const bt_job_profile *p = b->profile;
    const int stages = b->mesh->sizes[BT_AXIS_PIPELINE];
    const bool frozen = block >= p->trained_blocks;
    const int blocks = frozen ? p->blocks - p->trained_blocks : p->trained_blocks;
    return stages == 1 ||
           (blocks >= stages && bt_chunk_of_block(block - (frozen ? p->trained_blocks : 0), blocks,
                                                  stages) == b->stage);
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
    const double micro_batches = (double)b->step.micro_batches;
    const double in_flight = fmin(micro_batches, b->mesh->sizes[BT_AXIS_PIPELINE] - b->stage);
    b->step.flops += micro_batches * share * work->flops;
    b->step.bytes_moved += micro_batches * share * work->bytes_moved;
    b->memory_bytes += in_flight * share * work->saved_bytes;
}

static void add_blocks(stage_bound *b, const bt_block_cost *costs)
{
    const double expert_parts = b->mesh->sizes[BT_AXIS_TENSOR] * BT_MAX(b->mesh->expert / 2, 1);
    for (int block = 0; block < BT_MAX(b->profile->blocks, 1); block++) {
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
                         : axis == BT_AXIS_CONTEXT ? 4 * ring_share(b->mesh, axis)
                                                   : (size - 1) * b->mesh->sizes[BT_AXIS_TENSOR];
    const double rows = b->micro_batch * (double)b->step.micro_batches;
    double sent = 0;
    for (int block = 0; costs && block < b->profile->blocks; block++)
        if (is_on_stage(b, block))
            sent += rows * scale / parts * costs[block].sent[axis];
    b->communication.blocking += bt_bandwidth_seconds(b->network, axis, sent);
}

/* `store` has the layout's mesh, and `sizes` the bytes of an element in each slot. */
static void add_matrix(stage_bound *b, const bt_store *store, const double *sizes,
                       const bt_matrix_use *use)
{
    bt_bucket bucket = *use->bucket;
    const bt_axis axis = bucket.replicas =
        bt_replicas_of(b->mesh, &store->parameters.items[bucket.parameter].io.extent.whole);
    const double replicas = bt_mesh_size(b->mesh, axis);
    const double elements = (double)bucket.elements / b->mesh->sizes[BT_AXIS_TENSOR] /
                            (axis == BT_AXIS_EXPERT_REPLICAS ? b->mesh->expert : 1);
    for (bt_slot slot = 0; slot < BT_SLOT_COUNT; slot++)
        if (bt_bucket_has(store, &bucket, slot) && !bt_bucket_is_offloaded(store, &bucket, slot))
            b->memory_bytes += elements * sizes[slot] /
                               (bt_bucket_is_sharded(store, &bucket, slot) ? replicas : 1);

    const double micro_batches = (double)b->step.micro_batches;
    const double sent = elements * ring_share(b->mesh, axis);
    const double weights = bucket.quantized                  ? sizes[BT_SLOT_QUANTIZED]
                           : store->compute_dtype == BT_BF16 ? 2
                                                             : sizeof(float);
    const double gather = bt_collective_seconds(b->network, BT_ALL_GATHER, axis, sent * weights);
    bt_communication *time = &b->communication;
    if (b->mesh->zero == 3)
        time->overlapping += micro_batches * (use->read_forward + use->read_backward) * gather;
    if (bucket.rule != BT_RULE_FROZEN) {
        time->overlapping +=
            (b->mesh->zero >= 2 ? micro_batches : 1) *
            bt_collective_seconds(b->network, BT_REDUCE_SCATTER, axis, sent * sizeof(float));
        time->blocking += b->mesh->zero == 3 ? 0 : gather;
    }
    if (bucket.rule == BT_RULE_OPTIMIZER)
        b->step.bytes_moved += elements / replicas * b->profile->update_bytes_moved;
}

static void add_matrices(stage_bound *b)
{
    bt_store store = b->profile->store;
    store.mesh = *b->mesh;
    double sizes[BT_SLOT_COUNT];
    for (bt_slot slot = 0; slot < BT_SLOT_COUNT; slot++)
        sizes[slot] = bt_slot_bytes_per_weight(&store, slot);
    BT_EACH(use, b->profile->matrices)
        if (is_on_stage(b, use->block))
            add_matrix(b, &store, sizes, use);
}

bt_lower_bound bt_lower_bound_of(bt_job_profile *profile, const bt_machine *machine,
                                 const bt_spec *spec, const bt_mesh *mesh)
{
    bt_lower_bound bound = {0};
    const bt_block_cost *costs = bt_job_profile_work(profile, spec->train.recompute);
    if (costs && mesh->expert > 1)
        costs = bt_job_profile_expert_work(profile, spec->train.recompute);
    const bt_network network = bt_machine_network(machine, spec, mesh);
    const int stages = mesh->sizes[BT_AXIS_PIPELINE];
    const int64_t micro_batches =
        bt_ceil_div(bt_rows_per_rank(spec, mesh), spec->train.micro_batch);
    for (int stage = 0; costs && stage < stages; stage++) {
        if (!bt_stage_is_simulated(spec, mesh, stage))
            continue;
        stage_bound b = {profile, mesh, &network, stage,
                         .micro_batch = (double)spec->train.micro_batch};
        b.step.micro_batches = micro_batches;
        b.step.bubble = (stages - 1.0) / (double)(micro_batches + stages - 1);
        add_blocks(&b, costs);
        add_traffic(&b, BT_AXIS_EXPERT, costs);
        for (bt_axis axis = BT_AXIS_TENSOR; axis <= BT_AXIS_CONTEXT; axis++)
            if (mesh->sizes[axis] > 1)
                add_traffic(&b, axis, bt_job_profile_traffic(profile, axis));
        add_matrices(&b);
        if (bt_stage_may_be_fullest(spec, mesh, stage))
            bound.memory_bytes = fmax(bound.memory_bytes, margin * b.memory_bytes);
        const bt_step_time time = bt_step_time_of(machine, spec, mesh, &b.step, b.communication);
        bound.step_seconds = fmax(bound.step_seconds, margin * time.seconds);
    }
    return bound;
}
