/* Checks the attention kernels against a naive reference, and times them. Prints JSON lines.
 *
 *     attention check|time [bf16|tf32|fp32] [portable] [small] [variants] [brief]
 *
 * `small` keeps to the sizes that suit compute-sanitizer, and `variants` to the shapes with a
 * window, a soft cap, sinks, narrow values or their own number of keys. `brief` compares the
 * bits of 5 runs of a timed shape, not of 200. */
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "tests/gpu/kernels/attention_reference.cuh"

namespace
{

struct Shape {
    int batch, heads, group, sequence, width;
    bool causal = true, documents = false;
    float dropout = 0;
    float sharpness = 1; /* the std of the scores */
    int window = 0, value_width = 0, keys = 0, offset = 0;
    float soft_cap = 0;
    bool sinks = false; /* and a gradient of the logsumexp */

    bool is_variant() const
    {
        return window || value_width || keys || soft_cap > 0 || sinks;
    }
};

Shape windowed(Shape shape, int window)
{
    shape.window = window;
    return shape;
}

Shape capped(Shape shape)
{
    shape.soft_cap = 3;
    return shape;
}

Shape with_sinks(Shape shape)
{
    shape.sinks = true;
    return shape;
}

Shape with_values(Shape shape, int width)
{
    shape.value_width = width;
    return shape;
}

Shape among_keys(Shape shape, int keys, int offset)
{
    shape.keys = keys, shape.offset = offset;
    return shape;
}

struct Precision {
    const char *name;
    bt_real type;
    bool tf32;
    double tolerance;
};

const Precision PRECISIONS[] = {{"bf16", BT_REAL_BF16, false, 6e-3},
                                {"tf32", BT_REAL_F32, true, 2e-3},
                                {"fp32", BT_REAL_F32, false, 2e-6}};

const Shape TIMED[] = {{32, 12, 1, 1024, 64},
                       {8, 8, 4, 2048, 64},
                       {4, 8, 4, 4096, 128},
                       {4, 8, 4, 2048, 64},
                       {8, 8, 2, 2048, 128},
                       {8, 2, 6, 1024, 128},
                       {4, 16, 1, 4096, 128},
                       {2, 8, 4, 8192, 128},
                       {4, 32, 1, 4096, 96},
                       {4, 4, 2, 4096, 256},
                       {64, 6, 1, 256, 64, true, false, 0.2f},
                       {4, 8, 4, 2048, 64, true, true},
                       {4, 8, 4, 4096, 128, true, true},
                       windowed({1, 8, 4, 8192, 128}, 1024),
                       with_sinks(windowed({2, 8, 8, 4096, 64}, 128)),
                       capped({4, 4, 2, 4096, 256}),
                       capped({4, 16, 2, 2048, 128}),
                       with_values({4, 16, 1, 4096, 192}, 128)};

const Shape CHECKED[] = {
    {1, 1, 1, 128, 64, false},
    {1, 1, 1, 256, 64},
    {2, 2, 3, 333, 64},
    {2, 1, 2, 200, 64, false},
    {2, 2, 2, 300, 64, true, true, 0.25f},
    {1, 2, 2, 321, 128},
    {2, 1, 1, 130, 128, false, false, 0.1f},
    {1, 1, 2, 270, 128, true, true},
    {3, 2, 1, 11, 64},
    {2, 3, 2, 77, 17, true, true, 0.5f},
    {1, 2, 1, 150, 80},
    {2, 2, 2, 140, 32},
    {1, 2, 1, 390, 64, true, false, 0, 30},
    {1, 2, 2, 99, 256},
    {2, 1, 3, 333, 256, true, true},
    {1, 3, 1, 200, 192, false},
    {1, 2, 1, 390, 256, true, false, 0, 30},
    {2, 2, 2, 301, 96, true, true, 0.25f},
    {11, 4, 2, 700, 256},
    {3, 2, 6, 1100, 136, true, true},
    {1, 1, 1, 70, 201, false},
    {40, 8, 1, 640, 64},
    {5, 7, 4, 1100, 64, true, true},
    {9, 8, 2, 900, 128},
    {41, 8, 1, 2048, 128}, /* stored dS takes these two in waves */
    {13, 4, 6, 2050, 136},
    {1, 1, 6, 2101, 104},
    with_values({2, 2, 2, 2048, 128}, 64),
    windowed({2, 2, 3, 333, 64}, 100),
    windowed({1, 2, 1, 390, 64}, 2),
    windowed({2, 1, 2, 399, 128, true, true, 0.25f}, 64),
    windowed({1, 2, 2, 385, 256}, 65),
    windowed({1, 1, 2, 300, 96}, 129),
    windowed({1, 2, 1, 77, 17}, 9),
    windowed({30, 6, 2, 1100, 64}, 128),
    windowed({9, 8, 2, 1500, 128}, 700),
    windowed({9, 8, 1, 1300, 256, true, true}, 200),
    capped({2, 2, 2, 300, 64}),
    capped({1, 2, 1, 200, 128, false}),
    capped(windowed({2, 1, 3, 333, 256, true, true}, 90)),
    capped({1, 2, 2, 130, 24, true, false, 0.25f}),
    capped({9, 8, 2, 900, 128}),
    with_sinks({2, 2, 4, 200, 64}),
    with_sinks(windowed({3, 1, 8, 390, 64}, 128)),
    with_sinks({1, 2, 4, 130, 128, false}),
    with_sinks(capped({2, 2, 4, 150, 256})),
    with_values({2, 3, 1, 333, 192}, 128),
    with_values({1, 1, 4, 200, 192, true, true}, 128),
    with_values({2, 2, 2, 150, 48}, 32),
    with_values({1, 1, 4, 270, 128}, 64),
    with_values({1, 2, 1, 99, 21}, 13),
    with_values({1, 2, 1, 140, 256}, 136),
    with_values({11, 8, 1, 700, 192}, 128),
    among_keys({2, 2, 2, 128, 64}, 512, 256),
    among_keys({2, 1, 3, 150, 128, true, true, 0.25f}, 600, 333),
    among_keys(windowed({1, 2, 2, 200, 64}, 70), 900, 401),
    among_keys({1, 2, 1, 70, 64}, 390, 0),
    among_keys({2, 2, 1, 300, 64, false}, 45, 0),
    among_keys({1, 2, 2, 99, 256, false}, 301, 0),
    among_keys(with_sinks(windowed(with_values({2, 2, 4, 190, 192, true, true}, 128), 150)), 777,
               587),
    among_keys(windowed({1, 2, 2, 200, 128}, 70), 900, 401),
    among_keys(windowed({1, 2, 2, 200, 256}, 65), 900, 384),
    among_keys({1, 2, 1, 70, 256}, 390, 0),
    among_keys({12, 8, 2, 500, 128}, 2000, 1000)};

void require(bt_fault fault)
{
    if (fault) {
        fprintf(stderr, "attention: %s\n", fault);
        exit(1);
    }
}

void require(cudaError_t error)
{
    require(error == cudaSuccess ? nullptr : cudaGetErrorString(error));
}

__global__ void randomise(void *data, bt_real type, int64_t count, uint64_t key)
{
    const int64_t i = blockIdx.x * int64_t(blockDim.x) + threadIdx.x;
    if (i >= count)
        return;
    const uint64_t bits = bt_random_key(key, i);
    const float x =
        sqrtf(-2 * logf(((bits >> 40) + 1) / 16777216.f)) * cospif((bits & 0xffffff) / 8388608.f);
    if (type == BT_REAL_F32)
        static_cast<float *>(data)[i] = x;
    else
        static_cast<__nv_bfloat16 *>(data)[i] = x;
}

__global__ void hash_into(const uint16_t *data, int64_t count, unsigned long long *hash)
{
    uint64_t sum = 0;
    for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
        sum += bt_random_key(data[i], i);
    atomicAdd(hash, sum);
}

/* Random operands, packed as a model packs them. */
class Problem
{
  public:
    Problem(const Shape &shape, const Precision &precision, bt_launch context) : launch(context)
    {
        bt_attention_args &a = args.forward;
        a.type = precision.type;
        a.tf32 = precision.tf32;
        a.batch = shape.batch;
        a.sequence = shape.sequence;
        a.heads = shape.heads;
        a.group = shape.group;
        a.width = shape.width;
        a.scale = shape.sharpness / sqrtf(shape.width);
        a.causal = shape.causal;
        a.window = shape.window;
        a.soft_cap = shape.soft_cap;
        a.value_width = shape.value_width;
        a.key_sequence = shape.keys;
        a.query_offset = shape.offset;
        require(bt_attention_resolve(&a));
        a.positions = shape.documents ? document_positions() : nullptr;
        a.dropout = {shape.dropout, 7, static_cast<uint64_t *>(random(4 * a.batch))};

        const int64_t rows = a.batch * a.sequence * a.heads * a.group;
        packed_count =
            rows * a.width + a.batch * a.key_sequence * a.heads * (a.width + a.value_width);
        out_count = rows * a.value_width;
        unpack(random(packed_count), a.q, a.k, a.v);
        unpack(random(packed_count), args.dq, args.dk, args.dv);
        a.out = random(out_count);
        args.d_out = random(out_count);
        a.logsumexp = allocate<float>(rows);
        if (shape.sinks) {
            a.sinks = random_floats(a.heads * a.group);
            args.d_logsumexp = random_floats(rows);
            args.d_sinks_addend = random_floats(a.heads * a.group);
            args.d_sinks = allocate<float>(a.heads * a.group);
        }
        launch.workspace =
            allocate<char>(std::max(bt_attention_workspace(&a, BT_TARGET_CUDA),
                                    bt_attention_backward_workspace(&args, BT_TARGET_CUDA)));
    }

    ~Problem()
    {
        for (void *block : blocks)
            cudaFree(block);
    }

    void forward()
    {
        require(bt_cuda_attention(&args.forward, &launch));
    }

    void backward()
    {
        require(bt_cuda_attention_backward(&args, &launch));
    }

    /* Runs both passes over poisoned outputs, and returns a hash of what they wrote. */
    uint64_t run()
    {
        const size_t bytes = bt_real_bytes(args.forward.type);
        require(cudaMemset(args.forward.out, 0xff, out_count * bytes));
        require(cudaMemset(args.dq.data, 0xff, packed_count * bytes));
        forward();
        backward();
        auto *hash = allocate<unsigned long long>(1);
        require(cudaMemset(hash, 0, sizeof *hash));
        hash_into<<<64, 256>>>(static_cast<uint16_t *>(args.forward.out), out_count * bytes / 2,
                               hash);
        hash_into<<<64, 256>>>(static_cast<uint16_t *>(args.dq.data), packed_count * bytes / 2,
                               hash);
        if (args.d_sinks)
            hash_into<<<1, 256>>>(reinterpret_cast<uint16_t *>(args.d_sinks),
                                  2 * args.forward.heads * args.forward.group, hash);
        uint64_t result;
        require(cudaMemcpy(&result, hash, sizeof result, cudaMemcpyDeviceToHost));
        return result;
    }

    /* Relative errors over up to `limit` KV heads, spread from the last to the first. */
    void measure_errors(int limit, double (&errors)[OUTPUTS])
    {
        const bt_attention_args &a = args.forward;
        const int64_t scores = a.group * a.sequence * a.key_sequence;
        Reference r{args,
                    0,
                    0,
                    allocate<double>(scores),
                    allocate<double>(scores),
                    allocate<double>(a.heads * a.group),
                    allocate<SquaredError>(OUTPUTS)};
        require(cudaMemset(r.d_sinks, 0, a.heads * a.group * sizeof(double)));
        require(cudaMemset(r.squared_errors, 0, OUTPUTS * sizeof(SquaredError)));
        const int heads = a.batch * a.heads, count = std::min(heads, limit);
        for (int i = 0; i < count; i++) {
            const int index = heads - 1 - i * (heads - 1) / std::max(count - 1, 1);
            r.sample = index / a.heads;
            r.head = index % a.heads;
            reference_scores<<<dim3(a.sequence, a.group), 32>>>(r);
            reference_queries<<<a.sequence, a.width>>>(r);
            reference_keys<<<a.key_sequence, a.width>>>(r);
        }
        if (a.sinks && count == heads)
            reference_sinks<<<1, a.heads * a.group>>>(r);
        SquaredError found[OUTPUTS];
        require(cudaMemcpy(found, r.squared_errors, sizeof found, cudaMemcpyDeviceToHost));
        for (int i = 0; i < OUTPUTS; i++)
            errors[i] = found[i].error == 0 ? 0 : sqrt(found[i].error / found[i].norm);
    }

  private:
    bt_attention_backward_args args = {};
    bt_launch launch;
    int64_t packed_count, out_count;
    std::vector<void *> blocks;

    template <typename T>
    T *allocate(size_t count)
    {
        require(cudaMalloc(&blocks.emplace_back(), count * sizeof(T)));
        require(cudaMemset(blocks.back(), 0xff, count * sizeof(T)));
        return static_cast<T *>(blocks.back());
    }

    void *random(int64_t count)
    {
        void *data = allocate<char>(count * bt_real_bytes(args.forward.type));
        randomise<<<bt_ceil_div(count, 256), 256>>>(data, args.forward.type, count, blocks.size());
        return data;
    }

    float *random_floats(int64_t count)
    {
        float *data = allocate<float>(count);
        randomise<<<bt_ceil_div(count, 256), 256>>>(data, BT_REAL_F32, count, blocks.size());
        return data;
    }

    /* With their own number of keys, q, k and v are three arrays, one after another. */
    void unpack(void *packed, bt_heads &q, bt_heads &k, bt_heads &v) const
    {
        const bt_attention_args &a = args.forward;
        const int64_t widths[] = {a.group * a.width, a.width, a.value_width};
        const bool apart = a.key_sequence != a.sequence;
        bt_heads *operands[] = {&q, &k, &v};
        char *data = static_cast<char *>(packed);
        for (int i = 0; i < 3; i++) {
            const int64_t stride = apart ? widths[i] : widths[0] + widths[1] + widths[2];
            const int64_t rows = a.batch * (i == 0 ? a.sequence : a.key_sequence) * a.heads;
            *operands[i] = {data, a.heads * stride, stride};
            data += (apart ? rows : 1) * widths[i] * bt_real_bytes(a.type);
        }
    }

    const int32_t *document_positions()
    {
        const int64_t sequence = args.forward.sequence;
        std::vector<int32_t> positions(args.forward.batch * sequence);
        for (size_t i = 0; i < positions.size(); i++)
            if (i % sequence > 0 && bt_random_key(1, i) % (sequence / 3) > 0)
                positions[i] = positions[i - 1] + 1;
            else if (i % sequence == 0)
                positions[i] = args.forward.query_offset / 3;
        int32_t *copy = allocate<int32_t>(positions.size());
        require(cudaMemcpy(copy, positions.data(), positions.size() * 4, cudaMemcpyHostToDevice));
        return copy;
    }
};

/* Prints the least, median and greatest TFLOP/s. As in Triton's do_bench, which times the peers,
 * the cache is flushed before each run. */
template <typename Run>
void print_rates(const char *name, double operations, Run run)
{
    constexpr size_t FLUSH_BYTES = 256 << 20;
    void *flush;
    cudaEvent_t start, stop;
    require(cudaMalloc(&flush, FLUSH_BYTES));
    require(cudaEventCreate(&start));
    require(cudaEventCreate(&stop));
    std::vector<double> rates(15);
    for (double &rate : rates) {
        float milliseconds;
        require(cudaMemsetAsync(flush, 0, FLUSH_BYTES));
        require(cudaEventRecord(start));
        run();
        require(cudaEventRecord(stop));
        require(cudaEventSynchronize(stop));
        require(cudaEventElapsedTime(&milliseconds, start, stop));
        rate = operations / milliseconds / 1e9;
    }
    std::sort(rates.begin(), rates.end());
    printf(", \"%s\": [%.0f, %.0f, %.0f]", name, rates.front(), rates[rates.size() / 2],
           rates.back());
    cudaEventDestroy(start);
    cudaEventDestroy(stop);
    cudaFree(flush);
}

bool examine(const Shape &s, const Precision &precision, const bt_launch &launch, bool timed,
             int runs)
{
    Problem problem(s, precision, launch);
    /* A race at full size may show in one run of many. */
    const uint64_t first = problem.run();
    bool repeats = true;
    for (int run = 0; run < runs; run++)
        repeats &= problem.run() == first;
    double errors[OUTPUTS];
    problem.measure_errors(timed ? 1 : 6, errors);
    const bool right = repeats && std::all_of(errors, errors + OUTPUTS, [&](double error) {
                           return error <= precision.tolerance * sqrt(s.sharpness);
                       });
    printf(
        "{\"precision\": \"%s\", \"hopper\": %d, \"shape\": [%d, %d, %d, %d, %d], \"causal\": %d, "
        "\"documents\": %d, \"dropout\": %g, \"window\": %d, \"soft_cap\": %g, \"sinks\": %d, "
        "\"value_width\": %d, \"keys\": %d, \"right\": %d, \"same_bits\": %d, "
        "\"errors\": \"out %.1e logsumexp %.1e dq %.1e dk %.1e dv %.1e d_sinks %.1e\"",
        precision.name, launch.hopper, s.batch, s.heads * s.group, s.heads, s.sequence, s.width,
        s.causal, s.documents, s.dropout, s.window, s.soft_cap, s.sinks, s.value_width, s.keys,
        right, repeats, errors[OUT], errors[LOGSUMEXP], errors[DQ], errors[DK], errors[DV],
        errors[D_SINKS]);
    if (timed) {
        printf(", \"hash\": \"%016lx\"", first);
        /* A document mask counts as the causal one. */
        const double seen = s.window ? s.window * (1 - 0.5 * s.window / s.sequence)
                                     : (s.causal ? 0.5 : 1) * s.sequence;
        const double operations = 2 * seen * s.batch * s.heads * s.group * s.sequence *
                                  (s.width + (s.value_width ? s.value_width : s.width));
        print_rates("forward", operations, [&] { problem.forward(); });
        print_rates("backward", 2.5 * operations, [&] { problem.backward(); });
    }
    puts("}");
    fflush(stdout);
    return right;
}

} // namespace

int main(int count, char **words)
{
    const auto given = [&](const char *word) {
        return std::any_of(words + 1, words + count, [&](char *x) { return !strcmp(x, word); });
    };
    cudaDeviceProp device;
    require(cudaGetDeviceProperties(&device, 0));
    bt_launch launch = {};
    launch.workers = device.multiProcessorCount;
    launch.hopper = device.major == 9 && !given("portable");

    const bool every_precision = !given("bf16") && !given("tf32") && !given("fp32");
    bool right = true;
    for (const Precision &precision : PRECISIONS) {
        if (!every_precision && !given(precision.name))
            continue;
        for (const Shape &shape : CHECKED)
            if (!given("time") && (!given("small") || shape.sequence < 400) &&
                (!given("variants") || shape.is_variant()))
                right &= examine(shape, precision, launch, false, 1);
        for (const Shape &shape : TIMED)
            if (given("time") && (precision.type == BT_REAL_BF16 || &shape == TIMED))
                right &= examine(shape, precision, launch, true, given("brief") ? 5 : 200);
    }
    return !right;
}
