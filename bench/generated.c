/* Generated kernels in bf16 on a GPU, against a copy of as many bytes. Prints JSON lines of GB/s,
 * counting only the tensors that any kernel must read or write. "ptx" just generates them. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "blutrain/nn.h"
#include "graph/autodiff.h"
#include "passes/compile.h"
#include "runtime/executable.h"
#include "runtime/kernel_cache.h"

enum { RUNS = 21, NODES_MAX = 64, FORWARD = 0, BACKWARD, COPY, TIMED };

typedef struct {
    const char *name;
    bt_value (*build)(bt_graph *g, bt_value x, bt_shape row);
    int64_t rows, width;
    int forward_tensors; /* the backward pass reads two and writes one */
} layer;

static bt_error err;

static void check(bt_status status)
{
    if (status != BT_OK)
        exit(bt_error_report(&err));
}

static bt_value bias_gelu_residual(bt_graph *g, bt_value x, bt_shape row)
{
    bt_value residual = bt_input(g, "residual", BT_BF16, bt_shape_of(g, x));
    x = bt_add(g, x, bt_coefficients(g, "bias", row, 0));
    return bt_add(g, bt_nonlinearity(g, x, BT_GELU_TANH), residual);
}

static bt_value rms_norm(bt_graph *g, bt_value x, bt_shape row)
{
    x = bt_cast(g, x, BT_F32);
    bt_value scale = bt_rsqrt(g, bt_plus(g, bt_mean(g, bt_power(g, x, 2), -1, true), 1e-5));
    return bt_multiply(g, bt_multiply(g, x, scale), bt_coefficients(g, "gain", row, 1));
}

static const layer layers[] = {
    {"bias + GELU + residual", bias_gelu_residual, 32768, 3072, 3},
    {"RMS norm", rms_norm, 65536, 768, 2},
    {"RMS norm", rms_norm, 16384, 4096, 2},
};

/* What is in the scope stands for the layer before, and is not timed, but for its copy of x. */
static bt_program *compile(const layer *l)
{
    bt_graph *g;
    const bt_dim width = {l->width, BT_ROLE_EMBED};
    check(bt_graph_create(BT_PRECISION_BF16, &g, &err));
    bt_scope_begin(g, "before");
    bt_value x = bt_weight(g, "x", BT_DIMS({l->rows * l->width, BT_ROLE_NONE}), 1);
    x = bt_reshape(g, x, BT_DIMS({l->rows, BT_ROLE_BATCH}, width));
    bt_scope_end(g);
    bt_value y = bt_cast(g, l->build(g, x, BT_DIMS(width)), BT_BF16);
    bt_output(g, "y", y);
    bt_differentiate(g, y, bt_input(g, "dy", BT_BF16, bt_shape_of(g, y)));
    bt_program *program;
    bt_compile_options options = {"layer", BT_TARGET_CUDA, .fuse = true, .generate = true};
    check(bt_compile(g, &options, &program, &err));
    return program;
}

static bt_executable *load(const bt_program *program, bt_device *device)
{
    void *arenas[BT_ARENA_COUNT] = {NULL};
    bt_executable *executable;
    check(bt_device_allocate(device, program->arena_bytes[BT_ARENA_SCRATCH], arenas, &err));
    check(bt_executable_create(program, device, NULL, arenas, &executable, &err));
    BT_EACH(io, program->graph->ios) {
        bt_tensor tensor;
        check(bt_tensor_create(device, *bt_graph_io_type(program->graph, io), &tensor, &err));
        check(bt_tensor_fill(&tensor, 0, 1, io->in, 0, &err));
        check(bt_executable_bind(executable, io->name.text, io->kind, &tensor, &err));
    }
    return executable;
}

static int compare(const void *a, const void *b)
{
    return (*(const double *)a < *(const double *)b) - (*(const double *)a > *(const double *)b);
}

static void print_rates(const char *key, double *seconds, double bytes)
{
    qsort(seconds, RUNS, sizeof *seconds, compare);
    printf(", \"%s\": [%.0f, %.0f, %.0f]", key, bytes / seconds[0] / 1e9,
           bytes / seconds[RUNS / 2] / 1e9, bytes / seconds[RUNS - 1] / 1e9);
}

static void measure(const layer *l, const bt_program *program)
{
    const bt_backend *backend;
    bt_device *device;
    check(bt_backend_find(BT_TARGET_CUDA, &backend, &(int){0}, &err));
    check(bt_device_open(backend, 0, 0, &device, &err));
    bt_executable *executable = load(program, device);
    double seconds[TIMED][RUNS] = {{0}}, of_nodes[NODES_MAX];
    check(bt_executable_run(executable, BT_SEGMENT_FORWARD, &err));
    for (int run = 0; run < RUNS; run++) {
        /* Queued ahead, so that no time counts the wait for its launch. */
        check(bt_executable_run(executable, BT_SEGMENT_FORWARD, &err));
        check(bt_executable_time(executable, BT_SEGMENT_FORWARD, of_nodes, &err));
        BT_EACH(node, program->graph->nodes) {
            bool forward = node->origin.phase == BT_PHASE_FORWARD;
            if (forward || !node->origin.scope)
                seconds[node->origin.scope ? COPY : !forward][run] +=
                    of_nodes[node - program->graph->nodes.items];
        }
    }
    double bytes = 2.0 * (double)(l->rows * l->width);
    printf("{\"name\": \"%s, %lld x %lld\", \"kernels\": %zu", l->name, (long long)l->rows,
           (long long)l->width, program->graph->generated.count);
    print_rates("forward", seconds[FORWARD], l->forward_tensors * bytes);
    print_rates("backward", seconds[BACKWARD], 3 * bytes);
    print_rates("copy", seconds[COPY], 2 * bytes);
    puts("}");
    bt_executable_destroy(executable);
    bt_device_close(device);
}

int main(int argc, char **argv)
{
    for (const layer *l = layers; l < layers + BT_COUNT(layers); l++) {
        bt_program *program = compile(l);
        if (argc > 1 && strcmp(argv[1], "ptx") == 0)
            check(bt_kernels_build(program->graph, "ptx", &err));
        else
            measure(l, program);
        bt_program_destroy(program);
    }
    return 0;
}
