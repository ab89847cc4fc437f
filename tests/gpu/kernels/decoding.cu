/* Checks the kernels of decoding against the CPU's. Then times the skinny GEMMs, in bf16 and in
 * MXFP4, in turn with cuBLASLt in bf16; and the paged attention and the choice of a token.
 *
 *     decoding [edges | small]
 *
 * Each side is a CUDA graph that goes through 1 GiB of weights, so that the cache holds none when
 * their turn comes again. `mxfp4_apart` may not start before the GEMM ahead of it has ended. */
#include "kernels/cuda/gemm.cuh"
#include "tests/gpu/kernels/mirror.cuh"

namespace
{

constexpr bt_real F32 = BT_REAL_F32, BF16 = BT_REAL_BF16;

enum Kind { PLAIN, BIASED, RESIDUAL, GELU, SWIGLU, GEGLU, CLAMPED, SILU, KINDS };
constexpr bt_activate FUNCTIONS[] = {BT_ACTIVATE_GELU_TANH, BT_ACTIVATE_SWIGLU,
                                     BT_ACTIVATE_GEGLU_TANH, BT_ACTIVATE_CLAMPED_SWIGLU,
                                     BT_ACTIVATE_SILU};

bt_gemm_args matmul_of(bt_real type, int64_t m, int64_t n, int64_t k, const void *x,
                       const void *weights, void *out)
{
    bt_gemm_args args = {};
    args.type = args.out_type = type;
    args.m = m, args.n = args.out_stride = n, args.k = k;
    args.a = {x, k, true};
    args.b = {weights, k, true};
    args.out = out;
    return args;
}

void check_matmul(Mirror &m, bt_real type, bool mxfp4, int kind, int64_t rows, int64_t n, int64_t k)
{
    const double tolerance = type == BF16 ? 1.6e-2 : 1e-5;
    const Array x = m.add("x", type, rows * k), bias = m.add("bias", F32, n);
    const Array weights = m.add("weights", mxfp4 ? F32 : type, n * k, EXACT, 1 / sqrtf(k));
    const Array codes = m.add_bytes("codes", n * k / 2),
                exponents = m.add_bytes("scales", n * k / 32);
    const Array out = m.add("out", type, rows * n, tolerance),
                activated = m.add("activated", type, rows * n, tolerance);
    if (mxfp4)
        bt_mxfp4_pack(m.initial(weights), n * k / 32, m.initial(codes), m.initial(exponents));
    m.check(title_of("GEMM", {type, mxfp4, kind, rows, n, k}), [&](const Copy &c) {
        bt_skinny_gemm_args args = {
            matmul_of(type, rows, n, k, c(x), c(mxfp4 ? codes : weights), c(out)),
            c(exponents, mxfp4)};
        args.matmul.bias = c(bias, kind == BIASED || kind == GELU);
        args.matmul.addend = c(out, kind == RESIDUAL);
        args.matmul.epilogue = kind < GELU ? BT_EPILOGUE_STORE : BT_EPILOGUE_ACTIVATE;
        args.matmul.function = FUNCTIONS[std::max(kind - GELU, 0)];
        args.matmul.limit = 1.3f;
        args.matmul.activated = c(activated, kind >= GELU);
        RUN(c, skinny_gemm, args);
    });
}

/* An identity picks out each weight: every code in every place, at every exponent that keeps the
 * numbers normal and finite. Adding zeros leaves no sign on a zero. */
void check_unpacking(Mirror &m, int64_t k)
{
    constexpr int64_t N = 16 * 251;
    const Array x = m.add("x", BF16, k * k, EXACT, 0.0f), out = m.add("out", BF16, k * N);
    const Array codes = m.add_bytes("codes", N * k / 2),
                exponents = m.add_bytes("scales", N * k / 32);
    uint8_t *code = m.initial(codes), *exponent = m.initial(exponents);
    for (int64_t i = 0; i < k; i++)
        static_cast<bt::bf16 *>(m.initial(x))[i * k + i] = 1.0f;
    for (int64_t i = 0; i < N * k / 2; i++) {
        const int64_t row = i / (k / 2), offset = bt_random_key(1, i % (k / 2)) % 256;
        code[i] = (row + offset) % 16 | (row + offset / 16) % 16 << 4;
        exponent[i / 16] = 2 + (row / 16 + i / 16 % (k / 32)) % 251;
    }
    m.check(title_of("unpacking", {k}), [&](const Copy &c) {
        bt_skinny_gemm_args args = {matmul_of(BF16, k, N, k, c(x), c(codes), c(out)), c(exponents)};
        RUN(c, skinny_gemm, args);
    });
}

bt_paged_attention_args attention_of(bt_real type, int64_t tokens, int64_t heads, int64_t group,
                                     int64_t width, char *qkv)
{
    bt_paged_attention_args args = {};
    args.type = type, args.tokens = tokens, args.heads = heads, args.group = group;
    args.width = width, args.scale = 1 / sqrtf(width);
    args.q = args.k = args.v = {qkv, heads * (group + 2) * width, (group + 2) * width};
    args.k.data = qkv + group * width * bt_real_bytes(type);
    args.v.data = qkv + (group + 1) * width * bt_real_bytes(type);
    return args;
}

struct Variant {
    int64_t window = 0, value_width = 0;
    float soft_cap = 0;
    bool sinks = false;
};

/* Each sequence brings its last `fresh` tokens, and one more token pads the batch. */
void check_attention(Mirror &m, bt_real type, int64_t heads, int64_t group, int64_t width,
                     std::vector<int> lengths, int fresh, Variant v = {})
{
    constexpr int PAGES = 401;
    const int64_t tokens = lengths.size() * fresh + 1;
    const Array qkv = m.add("qkv", type, tokens * heads * (group + 2) * width, EXACT, 2.0f),
                cache = m.add("cache", type, PAGES * heads * BT_PAGE_TOKENS * 2 * width),
                out =
                    m.add("out", type, tokens * heads * group * width, type == BF16 ? 8e-3 : 1e-5);
    const Array sinks = m.add("sinks", F32, heads * group, EXACT, 2.0f, 6.0f);
    const Array positions = m.add("positions", F32, tokens, EXACT, 0.0f),
                starts = m.add("starts", F32, tokens), pages = m.add("pages", F32, PAGES);
    int32_t *position = m.initial(positions), *start = m.initial(starts), taken = 0;
    for (int i = 0; i < PAGES; i++)
        static_cast<int32_t *>(m.initial(pages))[i] = i * 37 % PAGES;
    for (int length : lengths) {
        for (int i = 0; i < fresh; i++)
            *position++ = length - fresh + i, *start++ = taken;
        taken += bt_ceil_div(length, BT_PAGE_TOKENS);
    }
    *start = -1;
    m.check(title_of("attention", {type, heads, group, width, tokens, v.window, v.value_width}),
            [&](const Copy &c) {
                bt_paged_attention_args args =
                    attention_of(type, tokens, heads, group, width, c(qkv));
                args.positions = c(positions), args.starts = c(starts), args.pages = c(pages);
                args.cache = c(cache), args.out = c(out);
                args.window = v.window, args.value_width = v.value_width,
                args.soft_cap = v.soft_cap;
                args.sinks = c(sinks, v.sinks);
                RUN(c, paged_attention, args);
            });
}

void check_sample(Mirror &m, bt_real type, int64_t count, int64_t stride)
{
    constexpr int ROWS = 24;
    const Array logits = m.add("logits", type, ROWS * stride, EXACT, 3.0f),
                options = m.add_bytes("options", ROWS * sizeof(bt_sample_options)),
                choices =
                    m.add("choices", F32, ROWS * sizeof(bt_sample_result) / 4, UNCHECKED, 0.0f);
    const Array tokens = m.add("tokens", F32, choices.count / 2),
                scores = m.add("scores", F32, choices.count / 2, 1e-5);
    for (int row = 0; row < ROWS; row++)
        static_cast<bt_sample_options *>(m.initial(options))[row] = {
            uint64_t(row),
            row % 4 * 0.5f,
            row % 3 ? 1.0f : row / 24.0f,
            row % 5 ? 0 : 1 + row,
            row % 7 ? -1 : int(count - 1),
            int(std::min<int64_t>(row % 21, count)),
            row % 2};
    m.check(title_of("sample", {type, count, stride}), [&](const Copy &c) {
        bt_sample_args args = {type, ROWS, count, stride, c(logits), c(options), c(choices)};
        RUN(c, sample, args);
        for (int i = 0; i < 2; i++)
            require(cudaMemcpy2D(c(i ? scores : tokens), 4, static_cast<int32_t *>(c(choices)) + i,
                                 8, 4, tokens.count, cudaMemcpyDefault));
    });
}

void check(Mirror &m)
{
    int kind = 0;
    for (auto [n, k] :
         {int2{2, 128}, {77, 384}, {530, 2176}, {2310, 640}, {6000, 128}, {9002, 256}})
        for (int64_t rows : {1, 7, 9, 16, 37})
            for (bool mxfp4 : {false, true}) {
                kind = (kind + 1 + mxfp4) % KINDS;
                check_matmul(m, BF16, mxfp4, n % 2 && kind >= SWIGLU ? GELU : kind, rows, n, k);
            }
    for (kind = 0; kind < KINDS; kind++) {
        check_matmul(m, BF16, false, kind, 3, 98, 72);
        check_matmul(m, BF16, true, kind, 3, 98, 96);
        check_matmul(m, BF16, true, kind, 13, 300, 4096);
        check_matmul(m, BF16, true, kind, 3 * kind + 4, 2200 + 2 * kind, 4224);
        check_matmul(m, F32, true, kind, 5, 98, 128);
    }
    check_unpacking(m, 128);
    check_unpacking(m, 96);
    for (bt_real type : {BF16, F32}) {
        check_attention(m, type, 1, 1, 1, {1}, 1);
        check_attention(m, type, 2, 4, 64, {5000}, 1);
        check_attention(m, type, 3, 7, 128, {1, 16, 17, 129, 700}, 1);
        check_attention(m, type, 2, 3, 20, {90, 300}, 90);
        check_attention(m, type, 2, 4, 64, {700, 3001, 777}, 700);
        check_attention(m, type, 3, 2, 128, {333, 1000, 64, 65}, 64);
        check_attention(m, type, 1, 3, 80, std::vector<int>(70, 19), 2);
        check_attention(m, type, 1, 2, 200, {3, 515}, 3);
        check_attention(m, type, 2, 4, 64, {5000, 90}, 1, {1000, 0, 0, true});
        check_attention(m, type, 2, 5, 192, {1, 700}, 1, {0, 128, 5});
        check_attention(m, type, 2, 3, 21, {90, 300}, 90, {7, 13, 5, true});
        check_attention(m, type, 2, 4, 64, {700, 3001, 777}, 700, {128, 0, 0, true});
        check_attention(m, type, 3, 2, 128, {333, 1000, 64, 65}, 64, {3, 0, 5});
        check_attention(m, type, 2, 2, 48, {333, 200}, 130, {0, 32});
        check_attention(m, type, 2, 1, 192, {333, 1000}, 200, {0, 128});
        check_attention(m, type, 2, 2, 256, {700, 1501, 333}, 333, {200, 0, 5});
        check_sample(m, type, 1, 1);
        check_sample(m, type, 1003, 1003);
        check_sample(m, type, 50257, 50304);
    }
}

/* Each kernel at a size that a sanitizer gets through. */
void check_small(Mirror &m)
{
    for (bool mxfp4 : {false, true}) {
        check_matmul(m, BF16, mxfp4, RESIDUAL, 1, 77, 384);
        check_matmul(m, BF16, mxfp4, SWIGLU, 7, 330, 640);
        check_matmul(m, BF16, mxfp4, GELU, 13, 100, 4096);
    }
    check_attention(m, BF16, 2, 4, 64, {1200}, 1);
    check_attention(m, BF16, 1, 7, 128, {1, 17, 129}, 1);
    check_attention(m, BF16, 1, 2, 64, {70, 150}, 70);
    check_attention(m, BF16, 1, 2, 64, {70, 300, 1}, 1, {90, 32, 5, true});
    check_attention(m, BF16, 1, 2, 192, {70, 300}, 70, {90, 128, 5, true});
    check_attention(m, F32, 2, 3, 20, {9, 70}, 9);
    check_sample(m, BF16, 5003, 5056);
}

/* The microseconds of one of `turns` calls, replayed from a graph. */
struct Replay {
    cudaGraphExec_t executable;
    int turns;

    template <typename Work>
    Replay(bt_launch launch, bool hopper, int count, Work work) : turns(count)
    {
        cudaStream_t stream;
        cudaGraph_t graph;
        require(cudaStreamCreate(&stream));
        launch.stream = stream, launch.hopper = hopper;
        require(work(0, &launch));
        require(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
        for (int turn = 0; turn < turns; turn++)
            require(work(turn, &launch));
        require(cudaStreamEndCapture(stream, &graph));
        require(cudaGraphInstantiate(&executable, graph));
    }

    double microseconds() const
    {
        return 1e6 / turns * seconds_of(3, [&] { require(cudaGraphLaunch(executable, nullptr)); });
    }
};

/* Ends a line of JSON with the minimum, median and maximum microseconds of each side. */
void time_in_turn(std::vector<std::pair<const char *, Replay>> sides)
{
    std::vector<std::vector<double>> times(sides.size());
    for (int round = 0; round < 5; round++)
        for (size_t i = 0; i < sides.size(); i++)
            times[i].push_back(sides[i].second.microseconds());
    for (size_t i = 0; i < sides.size(); i++) {
        std::sort(times[i].begin(), times[i].end());
        printf(", \"%s\": [%.1f, %.1f, %.1f]", sides[i].first, times[i][0], times[i][2],
               times[i][4]);
    }
    printf("}\n");
    fflush(stdout);
}

void time_matmul(const char *name, int64_t m, int64_t n, int64_t k, Arena arena)
{
    const int64_t size = n * k, sets = bt_ceil_div(1 << 29, size), packed_sets = 4 * sets;
    bt::bf16 *weights = Pointer{arena.random(BF16, sets * size, 0.02f)};
    uint8_t *codes = Pointer{arena.random(BF16, packed_sets * size / 4)};
    uint8_t *exponents = Pointer{arena.random(BF16, packed_sets * size / 64)};
    require(cudaMemset(exponents, 120, packed_sets * size / 32));
    void *x = arena.random(BF16, m * k), *out = arena.random(BF16, m * n);
    const auto library = [&](int turn, const bt_launch *launch) {
        return bt::library_gemm(matmul_of(BF16, m, n, k, x, weights + turn * size, out), launch);
    };
    const auto wide = [&](int turn, const bt_launch *launch) {
        bt_skinny_gemm_args args = {matmul_of(BF16, m, n, k, x, weights + turn * size, out),
                                    nullptr};
        return bt_cuda_skinny_gemm(&args, launch);
    };
    const auto narrow = [&](int turn, const bt_launch *launch) {
        bt_skinny_gemm_args args = {matmul_of(BF16, m, n, k, x, codes + turn * size / 2, out),
                                    exponents + turn * size / 32};
        return bt_cuda_skinny_gemm(&args, launch);
    };
    printf("{\"name\": \"%s\", \"mnk\": [%ld, %ld, %ld]", name, m, n, k);
    time_in_turn({{"cublaslt", {*arena.launch, false, int(sets), library}},
                  {"bf16", {*arena.launch, true, int(sets), wide}},
                  {"mxfp4", {*arena.launch, true, int(packed_sets), narrow}},
                  {"mxfp4_apart", {*arena.launch, false, int(packed_sets), narrow}}});
}

/* Llama 1B's heads, over the caches of its 16 layers. */
void time_attention(int64_t streams, int64_t length, Arena arena)
{
    constexpr int64_t HEADS = 8, GROUP = 4, WIDTH = 64, LAYERS = 16;
    const int64_t pages = length / BT_PAGE_TOKENS, size = streams * length * HEADS * 2 * WIDTH;
    std::vector<int32_t> numbers(streams, length - 1);
    for (int64_t i = 0; i < streams + streams * pages; i++)
        numbers.push_back(i < streams ? i * pages : i - streams);
    int32_t *on_device = Pointer{arena.random(F32, numbers.size())};
    require(cudaMemcpy(on_device, numbers.data(), 4 * numbers.size(), cudaMemcpyHostToDevice));
    bt::bf16 *caches = Pointer{arena.random(BF16, LAYERS * size)};
    bt_paged_attention_args args =
        attention_of(BF16, streams, HEADS, GROUP, WIDTH,
                     Pointer{arena.random(BF16, streams * HEADS * (GROUP + 2) * WIDTH)});
    args.positions = on_device, args.starts = on_device + streams;
    args.pages = on_device + 2 * streams;
    args.out = arena.random(BF16, streams * HEADS * GROUP * WIDTH);
    const auto work = [&](int layer, const bt_launch *launch) {
        args.cache = caches + layer * size;
        return bt_cuda_paged_attention(&args, launch);
    };
    printf("{\"name\": \"attention\", \"streams\": %ld, \"length\": %ld, \"bytes\": %ld", streams,
           length, 2 * size);
    time_in_turn({{"ours", {*arena.launch, true, LAYERS, work}}});
}

void time_sample(const char *name, bt_sample_options how, Arena arena)
{
    constexpr int64_t COUNT = 128256;
    bt_sample_options *options = Pointer{arena.random(F32, sizeof how)};
    require(cudaMemcpy(options, &how, sizeof how, cudaMemcpyHostToDevice));
    const bt_sample_args args = {BF16,
                                 1,
                                 COUNT,
                                 COUNT,
                                 arena.random(BF16, COUNT, 3.0f),
                                 options,
                                 Pointer{arena.random(F32, sizeof(bt_sample_result))}};
    const auto work = [&](int, const bt_launch *launch) { return bt_cuda_sample(&args, launch); };
    printf("{\"name\": \"%s\"", name);
    time_in_turn({{"ours", {*arena.launch, true, 4, work}}});
}

} // namespace

int main(int count, char **words)
{
    const bool small = count == 2 && strcmp(words[1], "small") == 0;
    const bool edges = small || wants_edges_only(count, words);
    bt_launch launch = open_device();
    Mirror mirror(launch);
    (small ? check_small : check)(mirror);
    const int status = mirror.report();
    if (edges)
        return status;
    const Arena arena = open_arena(&launch, size_t{6} << 30);
    for (int64_t rows : {1, 4, 8, 16}) {
        time_matmul("8b gate or up", rows, 14336, 4096, arena);
        time_matmul("8b gate and up", rows, 28672, 4096, arena);
        time_matmul("8b down", rows, 4096, 14336, arena);
    }
    for (auto [n, k] :
         {int2{3072, 2048}, {2048, 2048}, {16384, 2048}, {2048, 8192}, {128256, 2048}})
        time_matmul("1b", 1, n, k, arena);
    for (auto [streams, length] : {int2{1, 128}, {1, 512}, {1, 8192}, {64, 256}, {64, 2048}})
        time_attention(streams, length, arena);
    time_sample("greedy", {1, 0, 1, 0, -1, 0, 0}, arena);
    time_sample("temperature", {1, 1, 1, 0, -1, 0, 0}, arena);
    time_sample("top_p", {1, 1, 0.9f, 0, -1, 0, 0}, arena);
    return status;
}
