/* Checks the kernels that have RoPE, quantisation, saved slopes or a second GEMM fused in, against
 * the CPU's, which do the parts in turn.
 *
 *     fused [small] */
#include <cuda_fp8.h>

#include "tests/gpu/kernels/mirror.cuh"

namespace
{

constexpr bt_real F32 = BT_REAL_F32, BF16 = BT_REAL_BF16;
constexpr double TOLERANCE = 2e-2;

/* On this scale, neighbouring codes are about equally far apart, however large they are. */
__host__ __device__ float level_of(__nv_fp8_e4m3 code)
{
    return asinhf(float(code) / 4);
}

__global__ void find_levels(const __nv_fp8_e4m3 *codes, float *levels, int64_t count)
{
    if (const int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count)
        levels[i] = level_of(codes[i]);
}

/* The fp8 copies of a matrix. A code may differ by one or two, but not by a factor of two. */
struct Copies {
    int64_t rows, columns;
    Array codes[2], levels[2], scale;

    Copies(Mirror &m, int64_t height, int64_t width) : rows(height), columns(width)
    {
        for (int i = 0; i < 2; i++) {
            codes[i] = m.add("codes", BF16, bt_ceil_div(rows * columns, 2), UNCHECKED);
            levels[i] = m.add(i ? "transposed" : "plain", F32, rows * columns, 0.05);
        }
        scale = m.add("scale", F32, 1);
    }

    bt_quantize_args of(const Copy &c, const void *x, const float *maximum = nullptr) const
    {
        return {BF16, rows, columns, x, maximum, c(codes[0]), c(codes[1]), c(scale)};
    }

    void decode(const Copy &c) const
    {
        for (int i = 0; i < 2; i++) {
            const __nv_fp8_e4m3 *from = c(codes[i]);
            float *to = c(levels[i]);
            if (c.on_gpu)
                find_levels<<<bt_ceil_div(rows * columns, 256), 256>>>(from, to, rows * columns);
            else
                std::transform(from, from + rows * columns, to, level_of);
        }
    }
};

/* A forward GEMM's operands, whose products have unit variance. */
struct Operands {
    int64_t rows, n, k;
    Array a, b, bias, codes, scales;

    Operands(Mirror &m, int64_t height, int64_t width, int64_t depth)
        : rows(height), n(width), k(depth), a(m.add("a", BF16, rows * k)),
          b(m.add("b", BF16, n * k, EXACT, 1 / sqrtf(k))), bias(m.add("bias", F32, n)),
          codes(m.add_bytes("operands", (rows + n) * k)), scales(m.add("scales", F32, 2))
    {
    }

    bt_gemm_args gemm(const Copy &c, bool fp8, bool biased, void *out) const
    {
        bt_gemm_args args = {};
        args.type = args.out_type = BF16;
        args.m = rows, args.n = args.out_stride = n, args.k = k;
        args.a = {c(a), k, true};
        args.b = {c(b), k, true};
        args.bias = c(bias, biased);
        args.out = out;
        if (!fp8)
            return args;
        uint8_t *copies = c(codes);
        float *scale = c(scales);
        bt_quantize_args of_a = {BF16, rows, k, c(a), nullptr, copies, nullptr, scale},
                         of_b = {BF16, n, k, c(b), nullptr, copies + rows * k, nullptr, scale + 1};
        RUN(c, quantize, of_a);
        RUN(c, quantize, of_b);
        args.a.data = of_a.plain, args.a_scale = of_a.scale;
        args.b.data = of_b.plain, args.b_scale = of_b.scale;
        return args;
    }
};

/* A gated GEMM and its gradient, whose GEMM may be of another depth, and so take another path. In
 * between, a GPU may have saved slopes. */
void check_gated(Mirror &m, int4 sizes, bt_activate function, bool fp8, bool quantizes)
{
    const int64_t rows = sizes.x, width = sizes.y;
    const Operands up(m, rows, 2 * width, sizes.z), down(m, rows, width, sizes.w);
    const double tolerance = quantizes ? UNCHECKED : TOLERANCE;
    const Array pairs = m.add("pairs", BF16, 2 * rows * width, tolerance),
                activated = m.add("activated", BF16, rows * width, tolerance),
                maximum = m.add("maximum", F32, 1, TOLERANCE),
                d_maximum = m.add("d_maximum", F32, 1, TOLERANCE);
    const Copies copies(m, rows, width), d_copies(m, rows, 2 * width);
    m.check(title_of("gated", {rows, width, up.k, down.k, function, fp8, quantizes}),
            [&](const Copy &c) {
                const auto run = [&](bt_gemm_args gemm, const Copies &fp8_copies,
                                     const Array &output, const Array &amax) {
                    gemm.function = function;
                    gemm.maximum = c(amax, fp8);
                    gemm.may_save_slopes = true;
                    bt_gemm_quantize_args both = {gemm, fp8_copies.of(c, c(output), c(amax))};
                    if (!quantizes)
                        return RUN(c, gemm, gemm);
                    RUN(c, gemm_quantize, both);
                    fp8_copies.decode(c);
                };
                bt_gemm_args forward = up.gemm(c, fp8, up.k > 100, c(pairs)),
                             backward = down.gemm(c, fp8, false, c(pairs));
                forward.epilogue = BT_EPILOGUE_ACTIVATE;
                forward.activated = c(activated);
                backward.epilogue = BT_EPILOGUE_GRADIENT;
                backward.saved = backward.out;
                backward.out_stride *= 2;
                if (!fp8)
                    backward.b = {backward.b.data, width, false};
                run(forward, copies, activated, maximum);
                run(backward, d_copies, pairs, d_maximum);
            });
}

void check_norm_quantize(Mirror &m, int64_t rows, int64_t width, bool centred)
{
    const Array x = m.add("x", BF16, rows * width, EXACT, 3.0f, 1.0f),
                weight = m.add("weight", F32, width), bias = m.add("bias", F32, width),
                y = m.add("y", BF16, rows * width, UNCHECKED),
                moments = m.add("moments", F32, 2 * rows, 1e-5);
    const Array dy = m.add("dy", BF16, rows * width),
                dx = m.add("dx", BF16, rows * width, TOLERANCE),
                d_weight = m.add("d_weight", F32, width, 1e-4),
                maximum = m.add("maximum", F32, 1, 1e-2);
    const Copies copies(m, rows, width);
    m.check(title_of("norm_quantize", {rows, width, centred}), [&](const Copy &c) {
        const float offset = centred ? 0.0f : 1.0f;
        bt_norm_quantize_args forward = {{BF16, centred, rows, width, 1e-5f, c(x), c(weight),
                                          c(bias, centred), c(y), c(moments), offset, nullptr},
                                         copies.of(c, c(y))};
        bt_norm_backward_args backward = {
            BF16,  centred,     rows,    width,         c(dy),   c(x),    c(weight), c(moments),
            c(dx), c(d_weight), nullptr, c(x, centred), nullptr, nullptr, offset,    c(maximum)};
        RUN(c, norm_quantize, forward);
        RUN(c, norm_backward, backward);
        copies.decode(c);
    });
}

/* Packed heads, with positions that start anew as a packed document's do. */
struct Heads {
    int64_t tokens, heads, group, width;
    Array positions;

    Heads(Mirror &m, int4 sizes)
        : tokens(sizes.x), heads(sizes.y), group(sizes.z), width(sizes.w),
          positions(m.add("positions", F32, tokens))
    {
        for (int32_t i = 0, *position = m.initial(positions); i < tokens; i++)
            position[i] = i % 337 * 5;
    }

    int64_t columns() const
    {
        return heads * (group + 2) * width;
    }

    bt_rope_args rope(const Copy &c, const void *x, void *y, bool inverse) const
    {
        bt_rope_args args = {BF16,         tokens, heads, group + 2, group + 1, width, inverse, {},
                             c(positions), x,      y,     0,         0,         false, 1.25f};
        for (int i = 0; i < width / 2; i++)
            args.frequencies[i] = powf(10000, -2.0f * i / width);
        return args;
    }
};

void check_gemm_rope(Mirror &m, int4 sizes, int64_t k, bool norms, bool fp8)
{
    const Heads h(m, sizes);
    const Operands operands(m, h.tokens, h.columns(), k);
    const Array y = m.add("y", BF16, h.tokens * h.columns(), TOLERANCE),
                unnormed = m.add("unnormed", BF16, y.count, TOLERANCE),
                of_queries = m.add("query weight", F32, h.width, EXACT, 0.3f),
                of_keys = m.add("key weight", F32, h.width, EXACT, 0.3f);
    m.check(title_of("gemm_rope", {h.tokens, h.heads, h.group, h.width, k, norms, fp8}),
            [&](const Copy &c) {
                void *out = c(norms ? unnormed : y);
                bt_gemm_rope_args args = {operands.gemm(c, fp8, !norms, out),
                                          {h.rope(c, out, c(y), false),
                                           0.1f,
                                           {c(of_queries, norms), c(of_keys, norms)},
                                           1.0f}};
                RUN(c, gemm_rope, args);
            });
}

void check_attention_rope(Mirror &m, int4 sizes, int64_t batch, int64_t window = 0)
{
    const Heads h(m, sizes);
    const int64_t queries = h.tokens * h.heads * h.group;
    const Array qkv = m.add("qkv", BF16, h.tokens * h.columns()),
                d_qkv = m.add("d_qkv", BF16, qkv.count, TOLERANCE),
                out = m.add("out", BF16, queries * h.width, TOLERANCE),
                d_out = m.add("d_out", BF16, out.count),
                logsumexp = m.add("logsumexp", F32, queries, TOLERANCE);
    m.check(
        title_of("attention_rope_backward", {h.tokens, h.heads, h.group, h.width, batch, window}),
        [&](const Copy &c) {
            const auto member = [&](const Array &packed, int64_t index) {
                bt::bf16 *data = c(packed);
                return bt_heads{data + index * h.width, h.columns(), (h.group + 2) * h.width};
            };
            bt_attention_args forward = {BF16,
                                         false,
                                         batch,
                                         h.tokens / batch,
                                         h.heads,
                                         h.group,
                                         h.width,
                                         1 / sqrtf(h.width),
                                         true,
                                         nullptr,
                                         {},
                                         member(qkv, 0),
                                         member(qkv, h.group),
                                         member(qkv, h.group + 1),
                                         c(out),
                                         c(logsumexp),
                                         0,
                                         window,
                                         0,
                                         nullptr,
                                         0,
                                         0};
            bt_attention_rope_backward_args backward = {
                {forward, c(d_out), member(d_qkv, 0), member(d_qkv, h.group),
                 member(d_qkv, h.group + 1), nullptr, nullptr, nullptr},
                h.rope(c, c(d_qkv), c(d_qkv), true)};
            RUN(c, attention, forward);
            RUN(c, attention_rope_backward, backward);
        });
}

void check_gradients(Mirror &m, int64_t rows, int64_t outputs, int64_t rank, bool adds)
{
    const Array dy = m.add("dy", BF16, rows * outputs), x = m.add("x", BF16, rows * rank),
                weight = m.add("weight", BF16, outputs * rank),
                dx = m.add("dx", BF16, rows * rank, TOLERANCE),
                d_weight = m.add("d_weight", F32, outputs * rank, 1e-4);
    m.check(title_of("gradients", {rows, outputs, rank, adds}), [&](const Copy &c) {
        bt_gemm_gradients_args args = {};
        bt_gemm_args &w = args.of_weight, &i = args.of_input;
        w.type = i.type = i.out_type = BF16, w.out_type = F32;
        w.m = i.k = outputs, w.k = i.m = rows, w.n = i.n = w.out_stride = i.out_stride = rank;
        w.a = {c(dy), outputs, false}, w.b = {c(x), rank, false};
        i.a = {c(dy), outputs, true}, i.b = {c(weight), rank, false};
        w.addend = c(d_weight, adds), w.out = c(d_weight), i.out = c(dx);
        RUN(c, gemm_gradients, args);
    });
}

/* Each fused kernel once, at a size that a sanitizer gets through. */
void check_small(Mirror &m)
{
    for (bool second : {false, true}) {
        check_gated(m, {136, 144, second ? 2048 : 32, 32}, BT_ACTIVATE_SWIGLU, true, second);
        check_norm_quantize(m, 24, 136, second);
        check_gemm_rope(m, {131, 1, 1, second ? 128 : 64}, second ? 2560 : 1280, second, true);
    }
    check_attention_rope(m, {140, 1, 2, 64}, 2);
    check_gradients(m, 700, 584, 24, true);
}

void check_edges(Mirror &m)
{
    for (int form = 0; form < 3; form++) {
        for (int4 sizes : {int4{8, 16, 16, 16},
                           {77, 27, 45, 45},
                           {744, 720, 2064, 400},
                           {744, 720, 45, 144},
                           {744, 720, 144, 45}})
            check_gated(m, sizes, BT_ACTIVATE_SWIGLU, form > 0, form > 1);
        check_gated(m, {744, 240, 2064, 144}, BT_ACTIVATE_GEGLU_TANH, form > 0, form > 1);
    }
    for (bool second : {false, true}) {
        for (auto [rows, width] : {int2{1, 3}, {37, 264}, {8, 8}, {1000, 1536}, {40, 9000}})
            check_norm_quantize(m, rows, width, second);
        for (int4 sizes : {int4{750, 2, 4, 64}, {750, 3, 1, 64}, {1500, 2, 1, 128}, {70, 1, 2, 96}})
            for (bool fp8 : {false, true})
                check_gemm_rope(m, sizes, second && fp8 ? 2576 : 1296, second, fp8);
    }
    /* The last has more rows than one launch takes. */
    for (auto [rows, outputs, rank] :
         {int3{1, 8, 8}, {77, 515, 16}, {77, 520, 12}, {1030, 4104, 48}, {130000, 40, 64}})
        check_gradients(m, rows, outputs, rank, rows % 2);
    for (int width : {64, 80, 96, 128})
        check_attention_rope(m, {600, 2, 3, width}, 2);
    check_attention_rope(m, {600, 1, 2, 128}, 1, 100);
    check_attention_rope(m, {2100, 1, 2, 128}, 1);
}

} // namespace

int main(int count, char **words)
{
    const bool small = count == 2 && strcmp(words[1], "small") == 0;
    require(count == 1 || small ? nullptr : "the only argument is an optional `small`");
    Mirror mirror(open_device());
    check_small(mirror);
    if (!small)
        check_edges(mirror);
    return mirror.report();
}
