#include "passes/compile.h"

#include <stdlib.h>

#include "base/files.h"
#include "graph/inspect.h"
#include "passes/parallel.h"
#include "passes/passes.h"
#include "runtime/kernel_cache.h"

static void keep(bt_graph *g, const bt_compile_options *options)
{
    (void)g, (void)options;
}

static void prune(bt_graph *g, const bt_compile_options *options)
{
    (void)options;
    bt_prune(g);
}

static bool is_pipelined(const bt_compile_options *options)
{
    return options->mesh && bt_mesh_chunks(options->mesh) > 1;
}

static void cut(bt_graph *g, const bt_compile_options *options)
{
    if (is_pipelined(options))
        bt_cut_chunk(g, options->chunk, bt_mesh_chunks(options->mesh));
}

static void shard(bt_graph *g, const bt_compile_options *options)
{
    if (options->mesh && bt_mesh_ranks(options->mesh) > 1)
        bt_shard(g, options->mesh);
}

static void shard_experts(bt_graph *g, const bt_compile_options *options)
{
    if (options->mesh && options->mesh->expert > 1)
        bt_shard_experts(g, options->mesh);
}

static void overlap(bt_graph *g, const bt_compile_options *options)
{
    if (options->mesh && bt_mesh_size(options->mesh, BT_AXIS_REPLICAS) > 1)
        bt_overlap(g, options->mesh);
}

/* Packing comes first, so that ZeRO 3 shards and gathers the packed words. */
static void shard_storage(bt_graph *g, const bt_compile_options *options)
{
    bt_use_nf4(g);
    if (options->mesh && options->mesh->zero >= 2)
        bt_shard_storage(g, options->mesh);
}

static void recompute(bt_graph *g, const bt_compile_options *options)
{
    if (options->recompute != BT_RECOMPUTE_NONE) {
        bt_recompute_forward(g, options->recompute);
        bt_prune(g);
    }
}

static void fuse(bt_graph *g, const bt_compile_options *options)
{
    if (!options->fuse)
        return;
    if (options->target == BT_TARGET_CUDA && g->precision == BT_PRECISION_BF16)
        bt_fuse_low_rank(g);
    bt_fuse(g, false);
}

/* Validation and sampling stay in bf16, as an exported model would. */
static void use_fp8(bt_graph *g, const bt_compile_options *options)
{
    bool trains = false;
    BT_EACH(io, g->ios)
        trains |= io->kind == BT_IO_GRADIENT;
    if (g->precision == BT_PRECISION_FP8 && trains)
        bt_use_fp8(g, options->recompute == BT_RECOMPUTE_NONE && !is_pipelined(options) &&
                          (!options->mesh || options->mesh->zero < 3));
}

/* If the generated kernels are neither cached nor can be compiled, the graph stays unfused. */
static void generate(bt_graph *g, const bt_compile_options *options)
{
    if (!options->generate)
        return;
    bt_node_list unfused = bt_graph_take_nodes(g);
    BT_EACH(node, unfused)
        if (!BT_PUSH(g->nodes, *node))
            bt_graph_fail_allocation(g);
    bt_recompute_in_regions(g);
    if (g->nodes.count > unfused.count)
        bt_prune(g);
    bt_find_regions(g, options->target);
    if (g->generated.count > 0 && bt_kernels_are_obtainable(g, options->target)) {
        bt_prune(g);
        bt_fuse(g, true);
        free(unfused.items);
        return;
    }
    free(g->nodes.items);
    g->nodes = unfused;
    while (g->generated.count > 0)
        free(g->generated.items[--g->generated.count].source);
}

static const struct {
    const char *name;
    void (*run)(bt_graph *g, const bt_compile_options *options);
} passes[] = {
    {"traced", keep},
    {"pruned", prune},
    {"cut", cut},
    {"sharded", shard},
    {"experts", shard_experts},
    {"recomputed", recompute},
    {"zero", shard_storage},
    {"fused", fuse},
    {"fp8", use_fp8},
    {"generated", generate},
    {"overlapped", overlap},
};

/* NULL unless dumps are asked for. */
static FILE *open_dump(bt_graph *g, const bt_compile_options *options, bt_path ending)
{
    const char *folder = getenv("BT_DUMP_GRAPHS");
    if (!folder)
        return NULL;
    bt_path path =
        bt_path_format("%s/rank%d-%s%d-%s", folder, options->mesh ? options->mesh->rank : 0,
                       options->name, options->chunk, ending.text);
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

static void dump(bt_graph *g, const bt_compile_options *options, size_t pass)
{
    FILE *file = open_dump(g, options, bt_path_format("%02zu-%s.txt", pass, passes[pass].name));
    if (file) {
        bt_graph_print(g, file);
        close_dump(g, file);
    }
}

static void dump_kernels(bt_graph *g, const bt_compile_options *options)
{
    for (size_t i = 0; i < g->generated.count; i++) {
        FILE *file = open_dump(g, options, bt_path_format("kernel%zu.mlir", i));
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
    for (size_t i = 0; i < BT_COUNT(passes) && !bt_graph_failed(g); i++) {
        passes[i].run(g, options);
        dump(g, options, i);
        /* Verifying takes as long as a pass, so without dumps only the first and last graph are
         * verified. */
        if (i == 0 || i + 1 == BT_COUNT(passes) || getenv("BT_DUMP_GRAPHS"))
            bt_graph_verify(g);
    }
    dump_kernels(g, options);
    while (
        program->pause < g->nodes.count &&
        (!is_pipelined(options) || g->nodes.items[program->pause].origin.phase == BT_PHASE_FORWARD))
        program->pause++;
    bt_plan_memory(program);
    if (bt_graph_status(g, err) != BT_OK) {
        bt_program_destroy(program);
        return err->status;
    }
    *out = program;
    return BT_OK;
}
