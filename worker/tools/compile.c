/* bt compile: fills the kernel cache ahead of time, for nodes that have no LLVM. */
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/output.h"
#include "base/printable.h"
#include "planner/estimate.h"
#include "runtime/kernel_cache.h"
#include "state/hardware.h"
#include "worker/commands.h"

typedef struct {
    const char *spec_path, *dump;
    bt_words overrides;
    bool json;
    bt_spec *spec;
    bt_plan plan;
    size_t kernels; /* of the rank that has the most */
} command;

/* The nodes' processors are not known here, so a CPU job gets every kind. */
static bt_status build(const bt_program *program, size_t *kernels, bt_error *err)
{
    if (!program)
        return BT_OK;
    *kernels += program->graph->generated.count;
    for (const char *const *flavour = bt_kernel_flavours(program->target); *flavour; flavour++)
        BT_TRY(err, bt_kernels_build(program->graph, *flavour, err));
    return BT_OK;
}

static bt_status compile_rank(command *c, bt_mesh mesh, bt_error *err)
{
    size_t kernels = 0;
    bt_plan_release(&c->plan);
    BT_TRY(err, bt_plan_create(c->spec, mesh, true, &c->plan, err));
    for (bt_purpose purpose = 0; purpose < BT_PURPOSE_COUNT; purpose++)
        for (int virtual_stage = 0; virtual_stage < mesh.interleave; virtual_stage++)
            BT_TRY(err, build(c->plan.work[purpose].chunks[virtual_stage], &kernels, err));
    BT_TRY(err, build(c->plan.update, &kernels, err));
    c->kernels = BT_MAX(c->kernels, kernels);
    return BT_OK;
}

static bt_status parse(command *c, char **arguments, bool *helped, bt_error *err)
{
    const bt_flag flags[] = {
        {"SPEC", NULL, "the job spec", .text = &c->spec_path},
        {"--set", "KEY=VALUE", "overrides a key of the spec", .words = &c->overrides},
        {"--dump", "FOLDER", "writes each graph after every pass, and the MLIR", .text = &c->dump},
        {"--json", NULL, "prints the result as JSON", .present = &c->json},
        {0},
    };
    const bt_usage_text usage = {
        "bt compile", "Makes a job's kernels ahead of time, with no GPU, data or weights at hand.",
        "bt compile job.yaml --set resources.gpu_type=h100 --dump graphs", flags};
    return bt_flags_parse(&usage, arguments, helped, err);
}

static bt_status compile(command *c, char **arguments, bt_error *err)
{
    bool helped;
    double started = bt_clock_seconds();
    BT_TRY(err, parse(c, arguments, &helped, err));
    if (helped)
        return BT_OK;
    BT_TRY(err, bt_spec_load_without_data(c->spec_path, c->overrides.items, c->overrides.count,
                                          &c->spec, err));
    if (!c->dump && !bt_compiler_runs())
        return BT_FAIL(err, BT_FAILED,
                       "bt-compile does not run here: install MLIR 19, and build again");
    bt_estimate estimate;
    BT_TRY(err, bt_estimate_job(c->spec, &estimate, err));
    if (c->dump) {
        bt_path folder;
        BT_TRY(err, bt_output_resolve(c->dump, &folder, err));
        setenv("BT_DUMP_GRAPHS", folder.text, true);
    }
    /* Replicas run the same kernels, unless they divide an optimizer's matrices among them. */
    for (bt_mesh mesh = estimate.mesh; mesh.rank < bt_mesh_ranks(&mesh); mesh.rank++)
        if (bt_mesh_index(&mesh, BT_AXIS_REPLICAS) == 0 || c->plan.store.optimizer.of_matrices)
            BT_TRY(err, compile_rank(c, mesh, err));

    double seconds = bt_clock_seconds() - started;
    if (c->json)
        return bt_print_json(json_pack("{s:I, s:s, s:f}", "kernels", (json_int_t)c->kernels,
                                       "cache", bt_kernel_folder().text, "seconds", seconds),
                             err);
    printf("A rank's %zu generated kernels are in %s, after %.2f s.\n", c->kernels,
           bt_printable(bt_kernel_folder().text).text, seconds);
    return BT_OK;
}

int bt_compile_command(char **arguments)
{
    command c = {0};
    bt_error err = {0};
    bt_status status = compile(&c, arguments, &err);
    bt_plan_release(&c.plan);
    bt_spec_destroy(c.spec);
    free(c.overrides.items);
    return status == BT_OK ? BT_EXIT_DONE : bt_error_report(&err);
}
