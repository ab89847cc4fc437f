/* An op's constant descriptor, and a node: one use of an op. Passes read descriptors and never ask
 * which op they have; only rewriting patterns name ops. */
#ifndef BT_GRAPH_OP_H
#define BT_GRAPH_OP_H

#include <stdbool.h>

#include "blutrain/graph.h"
#include "graph/formula.h"

enum {
    BT_MAX_OPERANDS = 12,
    BT_MAX_OUTPUTS = 6,
    BT_INPUT_SLOTS = BT_MAX_OPERANDS + BT_MAX_OUTPUTS,
    BT_MAX_ATTRIBUTES = 10,
    BT_MAX_LETTERS = BT_INPUT_SLOTS + 1,
    BT_NO_BLOCK = -1,
};

/* After its operands, a node's inputs have a slot for a value to be added to each output. */
#define BT_RESIDUAL(output) (BT_MAX_OPERANDS + (output))
#define BT_BIT(index) (1u << (index))

typedef union {
    int64_t integer;
    double real;
    bt_dim dim;
} bt_attribute;

typedef enum { BT_PHASE_FORWARD, BT_PHASE_BACKWARD, BT_PHASE_RECOMPUTE } bt_phase;

/* A pipeline runs a program a segment at a time, with other micro-batches in between. Any other
 * program is all BT_SEGMENT_FORWARD. Only a zero-bubble schedule has the last. */
typedef enum {
    BT_SEGMENT_FORWARD,
    BT_SEGMENT_BACKWARD,
    BT_SEGMENT_WEIGHT_GRADIENT,
    BT_SEGMENT_COUNT
} bt_segment_id;

/* Bits for the micro-batches in which a node runs that does not run in all. Such a node works in
 * place, or its outputs last the whole step. */
enum { BT_FIRST_MICRO_BATCH = 1, BT_LAST_MICRO_BATCH = 2 };

/* When and where a node runs. */
typedef struct {
    uint8_t segment, only_in;
    uint8_t overwrites; /* a bit for each output whose residual the first micro-batch ignores */
    uint8_t stream;     /* a bt_stream_id */
    uint8_t overlaps;   /* a bit for each stream to whose collectives it leaves SMs */
    bool with_next;     /* a collective that is launched together with the next node */
    int32_t awaited_at; /* off the compute stream: the node in front of which it is waited for */
} bt_schedule;

/* Packed, since a deep model's passes are bound by the size of their nodes. */
typedef struct {
    char letter;
    int64_t elements : 56;
} bt_extent;

/* The shard of one of a node's dims that a rank works on. */
typedef struct {
    char letter;
    int position;         /* of the dim within the letter's run */
    int64_t inner;        /* elements in the run's later dims */
    int64_t whole, first; /* the dim's size, and where the shard starts */
    int axis, parts;      /* a mesh axis that shards it, and its size */
} bt_split;

typedef struct bt_op bt_op;
typedef struct bt_call bt_call;
struct bt_mesh;

/* The graph inputs that all `decode` hooks share, as in bt_paged_attention_args and
 * kernels/recurrent_state.h. */
typedef struct {
    bt_value positions, starts, pages, slots;
    int64_t page_count, slot_count; /* of each KV cache, and of each recurrent state */
    int states; /* how many states, such as KV caches, the hooks have declared */
} bt_decode_inputs;

/* A node's own `signature` and `unsplit`, where a builder or pass overrides its op's. */
typedef struct {
    char signature[BT_INPUT_SLOTS * (BT_MAX_RANK + 8)], unsplit[BT_MAX_LETTERS + 1];
} bt_form;

typedef struct {
    const bt_op *op;
    bt_value in[BT_INPUT_SLOTS], out[BT_MAX_OUTPUTS];
    bt_attribute attributes[BT_MAX_ATTRIBUTES];
    struct bt_origin {
        int scope, block;
        int blocks_begun; /* assigns a node outside any block to a pipeline stage */
        bt_phase phase;
        bool in_frozen_model;
        bool outside_recomputation; /* even of its whole block */
    } origin;
    bt_schedule schedule;
    bt_form form;
    /* What the signature left open, filled in when the node joins a graph. */
    bt_extent extents[BT_MAX_LETTERS];
    bt_dtype shared_dtype;
} bt_node;

struct bt_op {
    const char *name;

    /* Such as "Ad, d:f32, d:f32? -> Ad, A2:f32": the operands, then the outputs. A lower-case
     * letter is one dim, a capital any run of dims, and a digit a dim of that size. Tensors with
     * no dtype share a real one. `?` marks an operand that may be BT_NONE, or an output that is
     * computed only if it is used. A letter that only an output has takes its dims from that
     * output, which a pass has made. This one line gives the checks, the types and the ways to
     * split the work: an output that lacks a split dim is a partial sum. NULL if each node has its
     * own. */
    const char *signature;

    /* Such as "epsilon:real causal:integer". "K:rank" gives the number of dims in the run K, and
     * "g:dim" the dim g, where the operands leave them open. */
    const char *attributes;

    unsigned accumulates;            /* outputs that can take a fused residual at no cost */
    unsigned auxiliary;              /* outputs that serve the backward pass, with no gradient */
    unsigned reuses[BT_MAX_OUTPUTS]; /* for each output, the operands that it may overwrite */
    bool (*may_reuse)(const bt_node *node, int output, int operand); /* a finer test of that */
    unsigned in_place; /* outputs that must overwrite the operand of the same index */
    bool views;        /* the output is a view of the first operand, so the two may share memory */
    bool communicates; /* its `run` calls a transport, so all ranks must run these in one order */
    unsigned on_host;  /* outputs in the host's memory; a collective's `run` waits for them */
    bool cheap;     /* cheaper to recompute than to save, for selective activation checkpointing */
    bool any_dtype; /* the shared dtype need not be real */

    const char *unsplit; /* letters whose dims cannot be sharded */
    bool gathers_keys;   /* attention, whose t and s the context ranks may shard all the same */
    bool linear;         /* partial sums in give a partial sum out */
    unsigned
        proportional;  /* operands of which any one may be a partial sum, and then the output is */
    unsigned additive; /* operands that are only added, such as a bias: one shard adds them */
    unsigned ignores[BT_MAX_OUTPUTS]; /* for each output, the operands that it does not depend on */

    unsigned combined; /* outputs that `partition` reduces, which would otherwise be partial sums */

    /* Tells the node which shard it has, where indices matter. False if the op cannot be sharded
     * so. */
    bool (*take_shard)(bt_node *node, const bt_split *split);

    /* Appends nodes, collectives among them, in the place of a node that has been sharded. */
    void (*partition)(bt_graph *g, const struct bt_mesh *mesh, bt_node node);

    /* Turns a node that mixes tokens into one that decodes, and declares the state that it keeps
     * between steps, such as a KV cache. A model that mixes tokens without one cannot decode. */
    void (*decode)(bt_graph *g, bt_node *node, bt_decode_inputs *inputs);

    /* The backward rule: adds nodes that turn the outputs' gradients into the operands'. The
     * forward values that it reads are the saved activations. It may leave any of `d_in`
     * BT_NONE. */
    void (*gradient)(bt_graph *g, const bt_node *node, const bt_value *d_out, bt_value *d_in);

    /* For an element-wise op or a reduction: its result as a scalar expression of its operands, so
     * that it can be fused into a generated kernel. */
    bt_step_id (*formula)(bt_formula *f, const bt_node *node, const bt_step_id *in);

    bt_fault (*run)(const bt_call *call);
    /* A collective's local work around its `run`, so that a bucket's runs can be launched as one.
     * Each may be NULL. */
    bt_fault (*before)(const bt_call *call), (*after)(const bt_call *call);
    size_t (*workspace)(const bt_call *call); /* NULL for none */
    double (*flops)(const bt_node *node);     /* NULL for a memory-bound op */
};

const char *bt_node_signature(const bt_node *node);
bool bt_node_may_split(const bt_node *node, char letter);

/* The number of elements in the dims that a letter of the signature stands for. */
int64_t bt_node_extent(const bt_node *node, char letter);
double bt_node_volume(const bt_node *node, const char *letters); /* the product of several */

#endif
