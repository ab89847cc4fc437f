#include "passes/compile.h"

#include <stdlib.h>

#include "base/files.h"
#include "graph/inspect.h"
#include "ops/head_chunks.h"
#include "runtime/kernel_cache.h"

typedef struct {
    bt_compile_options options;
    bool trains;
    bt_token_chunks tokens;
    double budget; /* the bytes that may be held ahead of time, to overlap communication */
} compilation;

static bool trains(const bt_graph *g)
{
    BT_EACH(io, g->ios)
        if (io->kind == BT_IO_GRADIENT)
            return true;
    return false;
}

static bool is_parallel(const compilation *c)
{
    return c->options.mesh && bt_mesh_ranks(c->options.mesh) > 1;
}

static void keep(bt_graph *g, compilation *c)
{
    (void)g, (void)c;
}

static void prune(bt_graph *g, compilation *c)
{
    (void)c;
    bt_prune(g);
}

static bool is_pipelined(const compilation *c)
{
    return c->options.mesh && bt_mesh_chunks(c->options.mesh) > 1;
}

/* Few tokens hide little, so the budget grows with them, as the activations do. */
static void cut(bt_graph *g, compilation *c)
{
    enum { LEAST_BUDGET = 16 << 20, BUDGET_PER_TOKEN = 64 << 10 };
    if (!is_parallel(c))
        return;
    const bt_mesh *mesh = c->options.mesh;
    const double tokens = (double)bt_shape_elements(&bt_type_of(g, g->labels)->shape) /
                          bt_mesh_size(mesh, BT_AXIS_REPLICAS);
    c->budget = BT_MAX(LEAST_BUDGET, BUDGET_PER_TOKEN * tokens);
    c->tokens = bt_choose_token_chunks(g, mesh);
    if (is_pipelined(c))
        bt_cut_chunk(g, c->options.cut, c->options.chunk);
}

static void shard(bt_graph *g, compilation *c)
{
    if (is_parallel(c))
        bt_shard(g, c->options.mesh, c->tokens.sequence_blocks);
    if (is_parallel(c) && c->options.mesh->ulysses && !bt_graph_failed(g))
        bt_gather_keys(g, c->options.mesh);
}

static void shard_experts(bt_graph *g, compilation *c)
{
    if (c->options.mesh && c->options.mesh->expert > 1)
        bt_shard_experts(g, c->options.mesh, c->options.recompute != BT_RECOMPUTE_NONE);
}

/* Packing comes first, so that ZeRO 3 shards and gathers the packed words. */
static void shard_storage(bt_graph *g, compilation *c)
{
    bt_use_nf4(g);
    if (c->options.mesh && c->options.mesh->zero >= 2)
        bt_shard_storage(g, c->options.mesh);
}

static void recompute(bt_graph *g, compilation *c)
{
    bt_recompute_forward(g, c->options.recompute);
    if (c->options.savings.recomputed_share > 0)
        bt_recompute_share(g, c->options.mesh, c->options.savings.recomputed_share);
}

static void double_batch(bt_graph *g, compilation *c)
{
    if (c->options.is_half_batch)
        bt_double_batch(g);
}

static void fuse(bt_graph *g, compilation *c)
{
    if (!c->options.fuse)
        return;
    if (c->options.target == BT_TARGET_CUDA)
        bt_pad_unaligned(g);
    if (c->options.target == BT_TARGET_CUDA && g->precision == BT_PRECISION_BF16)
        bt_fuse_low_rank(g);
    bt_fuse(g, false);
}

static bool hoists(const compilation *c)
{
    return c->options.fuse && c->options.micro_batches > 1;
}

/* Validation and sampling stay in bf16, as an exported model would. */
static void use_fp8(bt_graph *g, compilation *c)
{
    if (g->precision != BT_PRECISION_FP8 || !c->trains)
        return;
    const bool saves = c->options.recompute == BT_RECOMPUTE_NONE && !is_pipelined(c) &&
                       (!c->options.mesh || c->options.mesh->zero < 3);
    bt_use_fp8(g, !saves      ? BT_FP8_REQUANTIZE
                  : hoists(c) ? BT_FP8_SAVE_PLAIN
                              : BT_FP8_SAVE_TRANSPOSED);
}

/* A block's recomputed activations would all have to be kept for its weight gradients. */
static bool defers_weight_gradients(const compilation *c)
{
    return c->options.mesh->zero_bubble && c->options.recompute != BT_RECOMPUTE_BLOCK;
}

static void chunk_tokens(bt_graph *g, compilation *c)
{
    if (c->tokens.chunks < 2)
        return;
    bool in_backward = defers_weight_gradients(c);
    BT_EACH(io, g->ios)
        in_backward |=
            io->kind == BT_IO_WEIGHT && io->contracted && io->frozen && !io->of_frozen_model;
    bt_chunk_tokens(g, c->tokens.chunks, in_backward);
}

static void keep_logits(bt_graph *g, compilation *c)
{
    if (c->options.fuse && c->options.recompute == BT_RECOMPUTE_NONE && !g->logit_rows)
        bt_keep_logits(g);
}

static void fuse_readers(bt_graph *g, compilation *c)
{
    if (c->options.fuse && c->trains)
        bt_fuse_readers(g);
}

static void schedule(bt_graph *g, compilation *c)
{
    const bt_mesh *mesh = c->options.mesh;
    /* Only in the update does a library's code order the reads and writes of stored tensors. */
    if (g->is_update)
        bt_insert_copies(g);
    if (is_pipelined(c) && defers_weight_gradients(c))
        bt_split_expert_gradients(g);
    if (hoists(c))
        bt_hoist_invariants(g);
    if (c->options.micro_batches > 0)
        bt_overwrite_gradients(g);
    if (!is_parallel(c))
        return;
    const bool has_replicas = bt_mesh_size(mesh, BT_AXIS_REPLICAS) > 1;
    if (c->options.fuse && mesh->bf16_reduce && mesh->zero >= 2)
        bt_round_gradients_in_gemms(g, mesh);
    if (g->logit_rows && c->options.chunk == bt_mesh_chunks(mesh) - 1)
        bt_finish_head_in_forward(g);
    if (has_replicas && !is_pipelined(c))
        bt_synchronise_replicas(g, mesh);
    if (is_pipelined(c) && c->trains)
        bt_split_segments(g, defers_weight_gradients(c), c->options.stash_margin);
    if (has_replicas)
        bt_form_buckets(g, mesh, c->budget);
    bt_schedule_streams(g, mesh, c->budget);
    if (is_pipelined(c) && c->trains)
        bt_verify_segments(g);
}

/* If the generated kernels are neither cached nor can be compiled, the graph stays unfused. */
static void generate(bt_graph *g, compilation *c)
{
    if (!c->options.generate)
        return;
    bt_node_list unfused = bt_graph_take_nodes(g);
    BT_EACH(node, unfused)
        if (!BT_PUSH(g->nodes, *node))
            bt_graph_fail_allocation(g);
    bt_recompute_in_regions(g);
    if (g->nodes.count > unfused.count)
        bt_prune(g);
    bt_find_regions(g, c->options.target);
    if (g->generated.count > 0 &&
        (c->options.is_trial || bt_kernels_are_obtainable(g, c->options.target))) {
        bt_prune(g);
        bt_fuse(g, true);
        bt_graph_recycle_nodes(g, unfused);
        return;
    }
    free(g->nodes.items);
    g->nodes = unfused;
    while (g->generated.count > 0)
        free(g->generated.items[--g->generated.count].source);
}

static const struct {
    const char *name;
    void (*run)(bt_graph *g, compilation *c);
} passes[] = {
    {"traced", keep},          {"pruned", prune},          {"cut", cut},
    {"sharded", shard},        {"experts", shard_experts}, {"recomputed", recompute},
    {"doubled", double_batch}, {"zero", shard_storage},    {"fused", fuse},
    {"fp8", use_fp8},          {"chunked", chunk_tokens},  {"kept", keep_logits},
    {"readers", fuse_readers}, {"generated", generate},    {"scheduled", schedule},
};

/* NULL unless dumps are asked for. */
static FILE *open_dump(bt_graph *g, const compilation *c, bt_path ending)
{
    const char *folder = getenv("BT_DUMP_GRAPHS");
    if (!folder || c->options.is_trial)
        return NULL;
    bt_path path =
        bt_path_format("%s/rank%d-%s%d-%s", folder, c->options.mesh ? c->options.mesh->rank : 0,
                       c->options.name, c->options.chunk, ending.text);
    FILE *file = bt_folder_create(folder, &(bt_error){0}) == BT_OK ? fopen(path.text, "we") : NULL;
    if (!file)
        bt_graph_fail(g, "cannot write %s (%m): choose another folder for the dumps", path.text);
    return file;
}

static void close_dump(bt_graph *g, FILE *file)
{
    bool failed = ferror(file);
    if (fclose(file) != 0 || failed)
        bt_graph_fail(g, "cannot write a dump (%m): choose another folder for the dumps");
}

static void dump(bt_graph *g, const compilation *c, size_t pass)
{
    FILE *file = open_dump(g, c, bt_path_format("%02zu-%s.txt", pass, passes[pass].name));
    if (file) {
        bt_graph_print(g, file);
        close_dump(g, file);
    }
}

static void dump_kernels(bt_graph *g, const compilation *c)
{
    for (size_t i = 0; i < g->generated.count; i++) {
        FILE *file = open_dump(g, c, bt_path_format("kernel%zu.mlir", i));
        if (file) {
            fputs(g->generated.items[i].source, file);
            close_dump(g, file);
        }
    }
}

bt_status bt_compile(bt_graph *g, const bt_compile_options *options, bt_program **out,
                     bt_error *err)
{
    *out = NULL;
    bt_program *program = calloc(1, sizeof *program);
    if (!program) {
        bt_graph_destroy(g);
        return BT_OUT_OF_MEMORY(err);
    }
    *program = (bt_program){.graph = g, .target = options->target};
    g->logit_rows = options->savings.logit_rows;
    compilation c = {*options, .trains = trains(g)};
    for (size_t i = 0; i < BT_COUNT(passes) && !bt_graph_failed(g); i++) {
        passes[i].run(g, &c);
        dump(g, &c, i);
        /* Verifying takes as long as a pass, so without dumps only the first and last graph are
         * verified. */
        if (i == 0 || i + 1 == BT_COUNT(passes) || getenv("BT_DUMP_GRAPHS"))
            bt_graph_verify(g);
    }
    bt_graph_recycle_nodes(g, (bt_node_list){0});
    dump_kernels(g, &c);
    bt_plan_memory(program);
    if (bt_graph_status(g, err) != BT_OK) {
        bt_program_destroy(program);
        return err->status;
    }
    *out = program;
    return BT_OK;
}
