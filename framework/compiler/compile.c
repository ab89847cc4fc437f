#include "compiler/compile.h"

#include <stdlib.h>

#include "base/files.h"
#include "compiler/passes.h"
#include "graph/inspect.h"
#include "parallel/passes.h"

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

static void spread_experts(bt_graph *g, const bt_compile_options *options)
{
    if (options->mesh && options->mesh->expert > 1)
        bt_spread_experts(g, options->mesh);
}

static void overlap(bt_graph *g, const bt_compile_options *options)
{
    if (options->mesh && bt_mesh_size(options->mesh, BT_AXIS_REPLICAS) > 1)
        bt_overlap(g, options->mesh);
}

static void share_storage(bt_graph *g, const bt_compile_options *options)
{
    if (options->mesh && options->mesh->zero >= 2)
        bt_share_storage(g, options->mesh);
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
    if (options->fuse)
        bt_fuse(g);
}

/* Validation and sampling stay in bf16, as an exported model would. */
static void use_fp8(bt_graph *g, const bt_compile_options *options)
{
    bool learns = false;
    BT_EACH(port, g->ports)
        learns |= port->kind == BT_PORT_GRADIENT;
    if (g->precision == BT_PRECISION_FP8 && learns)
        bt_use_fp8(g, options->recompute == BT_RECOMPUTE_NONE && !is_pipelined(options) &&
                          (!options->mesh || options->mesh->zero < 3));
}

static const struct {
    const char *name;
    void (*run)(bt_graph *g, const bt_compile_options *options);
} passes[] = {
    {"traced", keep},
    {"pruned", prune},
    {"cut", cut},
    {"sharded", shard},
    {"experts", spread_experts},
    {"recomputed", recompute},
    {"zero", share_storage},
    {"fused", fuse},
    {"fp8", use_fp8},
    {"overlapped", overlap},
};

static void dump(bt_graph *g, const bt_compile_options *options, size_t pass)
{
    const char *folder = getenv("BT_DUMP_GRAPHS");
    if (!folder)
        return;
    bt_path path =
        bt_path_format("%s/rank%d-%s%d-%zu-%s.txt", folder, options->mesh ? options->mesh->rank : 0,
                       options->name, options->chunk, pass, passes[pass].name);
    FILE *file = fopen(path.text, "we");
    if (!file) {
        bt_graph_fail(g, "cannot write %s (%m): set BT_DUMP_GRAPHS to a folder", path.text);
        return;
    }
    bt_graph_print(g, file);
    fclose(file);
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
        bt_graph_verify(g);
    }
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
