/* Checks the kernels of the narrow formats against the CPU's: fp8 copies and GEMMs, and bf16
 * optimizer state. Then times the copies; `gemm llama-fp8` times the GEMMs.
 *
 *     narrow [edges] */
#include "tests/gpu/kernels/mirror.cuh"

namespace
{

constexpr bt_real F32 = BT_REAL_F32, BF16 = BT_REAL_BF16;

struct Quantized {
    int64_t rows, columns;
    Array x, plain, transposed, scale;

    Quantized(Mirror &m, bt_real type, int64_t height, int64_t width, float std)
        : rows(height), columns(width), x(m.add("x", type, rows * columns, EXACT, std)),
          plain(m.add_bytes("plain", x.count)), transposed(m.add_bytes("transposed", x.count)),
          scale(m.add("scale", F32, 1))
    {
    }

    void make(const Copy &c, bool with_plain, bool with_transposed) const
    {
        bt_quantize_args args = {x.type,
                                 rows,
                                 columns,
                                 c(x),
                                 nullptr,
                                 c(plain, with_plain),
                                 c(transposed, with_transposed),
                                 c(scale)};
        RUN(c, quantize, args);
    }
};

void check_quantize(Mirror &m, bt_real type, int64_t rows, int64_t columns)
{
    const Quantized q(m, type, rows, columns, 3e-5f);
    bt::with_real(type, [&](auto t) { /* an outlier makes many others subnormal */
                                      static_cast<decltype(t) *>(
                                          m.initial(q.x).address)[q.x.count - 1] = -0.1f;
    });
    m.check(title_of("quantize", {type, rows, columns}),
            [&](const Copy &c) { q.make(c, true, true); });
}

/* The CPU makes both copies at once, and the GPU one from the other. */
void check_transpose(Mirror &m, int64_t rows, int64_t columns)
{
    const Quantized q(m, BF16, rows, columns, 1.0f);
    m.check(title_of("transpose", {rows, columns}), [&](const Copy &c) {
        q.make(c, true, !c.on_gpu);
        const bt_transpose_fp8_args args = {rows, columns, c(q.plain), c(q.transposed)};
        require(c.on_gpu ? bt_cuda_transpose_fp8(&args, &c.launch) : nullptr);
    });
}

enum Kind { PLAIN, BIASED, RESIDUAL, WEIGHT_GRADIENT, GELU, SWIGLU, D_GELU, D_SWIGLU, RELU, KINDS };

void check_matmul(Mirror &m, int kind, int64_t rows, int64_t n, int64_t k)
{
    constexpr double TOLERANCE = 2e-2;
    const bool swiglu = kind == SWIGLU || kind == D_SWIGLU,
               gradient = kind == D_GELU || kind == D_SWIGLU;
    const int64_t stride = kind == D_SWIGLU ? 2 * n : n;
    const Quantized a(m, BF16, rows, k, 30.0f), b(m, BF16, k, n, 1 / (30 * sqrtf(k)));
    const Array out = m.add("out", kind == WEIGHT_GRADIENT ? F32 : BF16, rows * stride, TOLERANCE),
                activated = m.add("activated", BF16, rows * n, TOLERANCE),
                bias = m.add("bias", F32, n), maximum = m.add("maximum", F32, 1, TOLERANCE);
    m.check(title_of("GEMM", {kind, rows, n, k}), [&](const Copy &c) {
        a.make(c, true, false);
        b.make(c, false, true);
        bt_gemm_args args = {BF16,
                             out.type,
                             false,
                             rows,
                             n,
                             k,
                             {c(a.plain), k, true},
                             {c(b.transposed), k, true},
                             c(bias, kind == BIASED || kind == GELU),
                             c(out, kind == RESIDUAL || kind == WEIGHT_GRADIENT),
                             c(out),
                             stride,
                             kind < GELU ? BT_EPILOGUE_STORE
                             : gradient  ? BT_EPILOGUE_GRADIENT
                                         : BT_EPILOGUE_ACTIVATE,
                             swiglu         ? BT_ACTIVATE_SWIGLU
                             : kind == RELU ? BT_ACTIVATE_RELU
                                            : BT_ACTIVATE_GELU_TANH,
                             c(activated),
                             c(out, gradient),
                             nullptr,
                             nullptr,
                             c(a.scale),
                             c(b.scale),
                             c(maximum, kind >= GELU),
                             0,
                             {},
                             {},
                             0,
                             false};
        RUN(c, gemm, args);
    });
}

/* The back ends draw the same numbers, and these betas leave them nothing to round differently. */
void check_adamw(Mirror &m, int64_t count)
{
    const Array master = m.add("master", F32, count, 1e-6),
                gradient = m.add("gradient", F32, count, EXACT, 0.0f, 0.75f);
    const Array mean = m.add("mean", BF16, count),
                square = m.add("square", BF16, count, EXACT, 0.1f, 1.0f);
    const Array working = m.add("working", BF16, count, 1e-2),
                rates = m.add("rates", F32, 3, EXACT, 0.0f, 0.5f), step = m.add("step", F32, 2);
    m.check(title_of("adamw", {count}), [&](const Copy &c) {
        bt_adamw_args args = {count,    0.875,     0.96875,     1e-8f,   0.1f,      c(rates),
                              c(rates), c(master), c(gradient), c(mean), c(square), c(working),
                              nullptr,  BF16,      11,          12345,   c(step),   false};
        RUN(c, adamw, args);
    });
}

void time_quantize(int64_t rows, int64_t columns, Arena arena)
{
    constexpr int SETS = 4; /* so that the cache cannot serve a repeat */
    const int64_t count = rows * columns;
    bt::bf16 *x = Pointer{arena.random(BF16, SETS * count)};
    uint8_t *copies = Pointer{arena.random(BF16, SETS * count)};
    float *numbers = Pointer{arena.random(F32, 2, 0.0f)};
    for (bool known : {true, false}) {
        int turn = 0;
        printf("{\"name\": \"quantize %ld %ld\", \"maximum_known\": %s", rows, columns,
               known ? "true" : "false");
        print_timing("TB/s", (known ? 4.0 : 6.0) * count, 12, [&] {
            const int64_t at = turn++ % SETS * count;
            bt_quantize_args args = {BF16,
                                     rows,
                                     columns,
                                     x + at,
                                     known ? numbers : nullptr,
                                     copies + 2 * at,
                                     copies + 2 * at + count,
                                     numbers + 1};
            require(bt_cuda_quantize(&args, arena.launch));
        });
    }
}

} // namespace

int main(int count, char **words)
{
    const bool edges = wants_edges_only(count, words);
    bt_launch launch = open_device();
    Mirror mirror(launch);
    for (bt_real type : {BF16, F32}) {
        for (auto [rows, columns] : {int2{1, 1}, {131, 259}, {8, 136}, {1000, 520}, {129, 256}})
            check_quantize(mirror, type, rows, columns);
    }
    for (auto [rows, columns] : {int2{1, 1}, {131, 259}, {8, 136}, {1000, 520}})
        check_transpose(mirror, rows, columns);
    check_adamw(mirror, 9001);
    check_adamw(mirror, 4096);
    for (int kind = 0; kind < KINDS; kind++) {
        for (auto [rows, n, k] : {int3{1, 2, 1}, {77, 54, 45}, {131, 392, 16}, {600, 528, 400}})
            check_matmul(mirror, kind, rows, n, k);
    }
    check_matmul(mirror, WEIGHT_GRADIENT, 300, 272, 8192);
    const int status = mirror.report();
    if (edges)
        return status;
    launch.hopper = true;
    const Arena arena = open_arena(&launch, size_t{3} << 30);
    for (int64_t columns : {2048, 3072, 8192, 16384})
        time_quantize(8192, columns, arena);
    return status;
}
