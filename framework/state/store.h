/* The parameter store: a rank's parameters, with their gradients and optimizer state. Training,
 * evaluation and decoding all keep their weights in one.
 *
 * Each slot is one flat tensor, cut into buckets that are reduced and updated as one vector. A
 * matrix is a bucket of its own, which ZeRO (FSDP) shards among its replicas. Norm weights and
 * biases that are treated alike share one. The gaps that align them hold zeros, and stay so.
 *
 * In bf16 a trained matrix is split, where it can be: it has no master slot, and its master weights
 * are its compute copy and a remainder. Under optimizer.offload, what only the update reads is in a
 * second tensor of its slot, in pinned host memory. */
#ifndef BT_STATE_STORE_H
#define BT_STATE_STORE_H

#include "blutrain/optim.h"
#include "runtime/executable.h"
#include "spec/spec.h"

typedef enum {
    BT_SLOT_MASTER,
    BT_SLOT_COMPUTE, /* the compute copy of matrices: in bf16, or gathered under ZeRO 1 and 2 */
    BT_SLOT_GRADIENT,
    BT_SLOT_QUANTIZED, /* frozen matrices in MXFP4 or NF4, as words */
    BT_SLOT_REMAINDER, /* of split matrices, as words: see kernels/split_master.h */
    BT_SLOT_STATE,     /* the first of those that an optimizer declares */
    BT_SLOT_COUNT = BT_SLOT_STATE + BT_OPTIMIZER_STATES,
} bt_slot;

typedef struct {
    bt_graph_io io;
    size_t bucket;
    int64_t first; /* within the bucket */
} bt_parameter;

typedef enum {
    BT_RULE_OPTIMIZER,
    BT_RULE_ADAMW,   /* for the parameters that a matrix optimizer, such as Muon, does not take */
    BT_RULE_AVERAGE, /* a running statistic */
    BT_RULE_SIGN,    /* a routing bias, which moves by its sign_rate */
    BT_RULE_FROZEN
} bt_update_rule;

typedef struct {
    bool matrix, quantized;
    bool tensor_sharded, partial, tied, in_base, overwritten; /* as in bt_graph_io */
    bt_update_rule rule;
    const bt_spec_group *group; /* or NULL */
    bt_axis replicas;
    size_t parameter; /* the index of its first parameter */
    int64_t elements;
    int64_t starts[BT_SLOT_COUNT];
} bt_bucket;

typedef struct {
    bt_mesh mesh;
    bt_dtype compute_dtype, state_dtype;
    bt_optimizer optimizer; /* with no `update` where nothing is trained */
    bt_spec_groups groups;  /* borrowed */
    int64_t micro_batches;  /* of a step, on all data ranks */
    BT_ARRAY(bt_parameter) parameters;
    BT_ARRAY(bt_bucket) buckets;
    bool offloads;
    int64_t elements[BT_SLOT_COUNT], offloaded_elements[BT_SLOT_COUNT];
    bt_device *device;
    bt_tensor slots[BT_SLOT_COUNT], offloaded[BT_SLOT_COUNT];
    void *written_back; /* on a GPU, an event that follows the last update's copies to the host */
} bt_store;

/* To build a store, add the parameters of each compiled graph, then lay them out. That takes no
 * device memory. Until an optimizer is given, every parameter is frozen, and has one copy and
 * nothing else. */
bt_store bt_store_start(bt_mesh mesh, bt_precision precision);
void bt_store_train_with(bt_store *store, const bt_optimizer *optimizer,
                         const bt_spec_optimizer *settings);
bt_status bt_store_add(bt_store *store, const bt_graph *g, bt_error *err);
void bt_store_lay_out(bt_store *store);
void bt_store_release(bt_store *store);

size_t bt_slot_bytes(const bt_store *store, bt_slot slot); /* without what is offloaded */
size_t bt_slot_offloaded_bytes(const bt_store *store, bt_slot slot);
double bt_slot_bytes_per_weight(const bt_store *store, bt_slot slot); /* or per quantized word */
bt_status bt_store_allocate(bt_store *store, bt_device *device, bt_error *err);

/* Waits until the offloaded state is all on the host, which must precede any use of it there. */
bt_status bt_store_await_offloaded(const bt_store *store, bt_error *err);

/* The first group whose glob matches the parameter's name, or NULL. */
const bt_spec_group *bt_group_of_parameter(bt_spec_groups groups, const char *name);

/* NULL for a bucket that is frozen, or a running statistic. */
const bt_optimizer *bt_bucket_optimizer(const bt_store *store, const bt_bucket *bucket);

/* The slot whose numbers are the weights: the master, a frozen matrix's only copy, or the compute
 * copy of a split matrix. */
bt_slot bt_bucket_primary_slot(const bt_store *store, const bt_bucket *bucket);

bool bt_bucket_is_split(const bt_store *store, const bt_bucket *bucket);
bool bt_bucket_is_offloaded(const bt_store *store, const bt_bucket *bucket, bt_slot slot);
bool bt_bucket_has(const bt_store *store, const bt_bucket *bucket, bt_slot slot);
bool bt_bucket_is_sharded(const bt_store *store, const bt_bucket *bucket, bt_slot slot);

/* This rank's shard of the bucket, as a vector. Before allocation only its type is valid. */
bt_tensor bt_bucket_view(const bt_store *store, const bt_bucket *bucket, bt_slot slot);

/* Whether this rank has the first copy of a bucket that tensor or pipeline ranks replicate. Only
 * that copy counts in a norm, or is written to a checkpoint. */
bool bt_bucket_is_original(const bt_store *store, const bt_bucket *bucket);

/* The piece of the parameter whose master weights and optimizer state this rank holds, and a view
 * of it in a slot. ZeRO cuts a quantized matrix after packing, so its piece is all of the shard. */
bt_piece bt_parameter_piece(const bt_store *store, const bt_parameter *parameter);
bt_tensor bt_piece_view(const bt_store *store, const bt_parameter *parameter, bt_slot slot);

/* Sets the piece's weights, or in a slot from BT_SLOT_STATE on its state. It overwrites `numbers`.
 */
bt_status bt_piece_write(const bt_store *store, const bt_parameter *parameter, bt_slot slot,
                         float *numbers, bt_error *err);

/* Zeroes every slot, as allocation does. */
bt_status bt_store_clear(const bt_store *store, bt_error *err);

/* Gives every parameter its initialisation, but for quantized ones, which are always loaded. */
bt_status bt_store_initialise(const bt_store *store, uint64_t seed, bt_error *err);

/* Under ZeRO 1 and 2 the compute copy is whole, but an update writes only this rank's shard of it,
 * which is its own view. The next step's first micro-batch all-gathers the rest, as validation
 * does. Any other reader calls bt_store_gather() first, on every replica. */
bool bt_bucket_is_gathered(const bt_store *store, const bt_bucket *bucket, bt_slot slot);
bt_tensor bt_bucket_own_view(const bt_store *store, const bt_bucket *bucket, bt_slot slot);
bt_status bt_store_gather(const bt_store *store, const bt_groups *groups, bt_error *err);

/* Rebuilds the compute copy from the master weights, after those were written. Every replica calls
 * it. */
bt_status bt_store_refresh(const bt_store *store, const bt_groups *groups, bt_error *err);

/* Binds the executable's parameter and gradient inputs. */
bt_status bt_store_bind(const bt_store *store, bt_executable *executable, bt_error *err);

#endif
