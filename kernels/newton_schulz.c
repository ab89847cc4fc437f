#include "kernels/newton_schulz.h"

#include "kernels/workspace.h"

bt_newton_schulz_buffers
bt_newton_schulz_buffers_in(void *workspace, const bt_newton_schulz_args *args, bt_target target)
{
    const int64_t side = bt_least(args->rows, args->columns);
    const int64_t unit =
        (int64_t)sizeof(uint16_t) * (target == BT_TARGET_CUDA ? args->members * args->matrices : 1);
    bt_workspace parts = {workspace, 0};
    bt_newton_schulz_buffers buffers;
    for (size_t i = 0; i < sizeof buffers.matrices / sizeof(void *); i++)
        buffers.matrices[i] = bt_workspace_take(&parts, unit * args->rows * args->columns);
    for (size_t i = 0; i < sizeof buffers.squares / sizeof(void *); i++)
        buffers.squares[i] = bt_workspace_take(&parts, unit * side * side);
    buffers.bytes = parts.taken;
    return buffers;
}

/* out = a b, plus the old `out` if it `adds`. */
static bt_gemm_args product(int64_t m, int64_t n, int64_t k, const void *a, bool a_k_major,
                            const void *b, bool b_k_major, bool adds, void *out)
{
    return (bt_gemm_args){BT_REAL_BF16,
                          BT_REAL_BF16,
                          .m = m,
                          .n = n,
                          .k = k,
                          .a = {a, a_k_major ? k : m, a_k_major},
                          .b = {b, b_k_major ? k : n, b_k_major},
                          .addend = adds ? out : NULL,
                          .out = out,
                          .out_stride = n};
}

enum { GEMMS = 3 };

/* The GEMMs of one iteration from x to `next`. */
static void list_gemms(const bt_newton_schulz_args *args, const bt_newton_schulz_buffers *buffers,
                       const void *x, void *next, bt_gemm_args gemms[GEMMS])
{
    const int64_t rows = args->rows, columns = args->columns, side = bt_least(rows, columns);
    const bool tall = rows > columns;
    void *gram = buffers->squares[0], *scaled = buffers->squares[1], *factor = buffers->squares[2];
    gemms[0] = product(side, side, tall ? rows : columns, x, !tall, x, !tall, false, gram);
    gemms[1] = product(side, side, side, scaled, true, gram, true, true, factor);
    gemms[2] = tall ? product(rows, columns, side, x, true, factor, true, true, next)
                    : product(rows, columns, side, factor, true, x, false, true, next);
}

size_t bt_newton_schulz_workspace(const bt_newton_schulz_args *args, bt_target target)
{
    const bt_newton_schulz_buffers buffers = bt_newton_schulz_buffers_in(NULL, args, target);
    bt_gemm_args gemms[GEMMS];
    list_gemms(args, &buffers, NULL, NULL, gemms);
    size_t most = 0;
    for (int i = 0; i < GEMMS; i++)
        if (bt_gemm_workspace(&gemms[i], target) > most)
            most = bt_gemm_workspace(&gemms[i], target);
    return buffers.bytes + most;
}

typedef struct {
    const bt_newton_schulz_args *args;
    bt_newton_schulz_buffers buffers;
    bt_launch launch;
    bt_fault (*gemm)(const bt_gemm_args *, const bt_launch *);
    bt_fault (*scale)(const bt_scale_args *, const bt_launch *);
    bt_fault fault; /* the first, after which nothing runs */
} iteration;

static void multiply(iteration *it, const bt_gemm_args *gemm)
{
    it->fault = it->fault ? it->fault : it->gemm(gemm, &it->launch);
}

static void times(iteration *it, const void *x, int64_t count, double factor, const float *scalar,
                  void *y)
{
    const bt_scale_args args = {BT_REAL_BF16,  BT_REAL_BF16, count, x,
                                (float)factor, scalar,       NULL,  y};
    it->fault = it->fault ? it->fault : it->scale(&args, &it->launch);
}

static void orthogonalise(iteration *it, const void *x, const float *inverse_norm, void *y)
{
    const int64_t elements = it->args->rows * it->args->columns;
    const int64_t side = bt_least(it->args->rows, it->args->columns);
    void *const *matrices = it->buffers.matrices, *const *squares = it->buffers.squares;
    times(it, x, elements, 1, inverse_norm, matrices[0]);
    for (int i = 0; i < BT_NEWTON_SCHULZ_ITERATIONS; i++) {
        bt_gemm_args gemms[GEMMS];
        list_gemms(it->args, &it->buffers, matrices[i % 2], matrices[1 - i % 2], gemms);
        multiply(it, &gemms[0]);
        times(it, squares[0], side * side, BT_NEWTON_SCHULZ_QUINTIC, NULL, squares[1]);
        times(it, squares[0], side * side, BT_NEWTON_SCHULZ_CUBIC, NULL, squares[2]);
        multiply(it, &gemms[1]);
        times(it, matrices[i % 2], elements, BT_NEWTON_SCHULZ_LINEAR, NULL, matrices[1 - i % 2]);
        multiply(it, &gemms[2]);
    }
    times(it, matrices[BT_NEWTON_SCHULZ_ITERATIONS % 2], elements, it->args->scale, NULL, y);
}

bt_fault bt_newton_schulz_by_gemms(const bt_newton_schulz_args *args, const bt_launch *launch,
                                   bt_target target,
                                   bt_fault (*gemm)(const bt_gemm_args *, const bt_launch *),
                                   bt_fault (*scale)(const bt_scale_args *, const bt_launch *))
{
    iteration it = {args,    bt_newton_schulz_buffers_in(launch->workspace, args, target),
                    *launch, gemm,
                    scale,   NULL};
    it.launch.workspace = (char *)launch->workspace + it.buffers.bytes;
    const int64_t elements = args->rows * args->columns;
    for (int member = 0; member < args->members; member++)
        for (int64_t i = 0; i < args->matrices; i++)
            orthogonalise(&it, (const uint16_t *)args->x[member] + i * elements,
                          args->inverse_norms[member] + i,
                          (uint16_t *)args->y[member] + i * elements);
    return it.fault;
}
