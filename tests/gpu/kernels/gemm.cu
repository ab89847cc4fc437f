/* Checks our Hopper GEMM against cuBLASLt with separate epilogues, and times the two in turn.
 *
 *     gemm GROUP...
 *
 * The groups are `edges` (small awkward sizes, checked only), `table` (bare GEMMs), and `gpt2`
 * and `llama` (the calls of a training step). All are in bf16; the first three also come as
 * `edges-tf32`, `table-fp32` and so on, and the last as `llama-fp8`. Bare fp32 GEMMs print
 * their relative errors against float64. Each GEMM prints a line of JSON, with the
 * minimum, median and maximum TFLOP/s of each side. */
#include "kernels/cuda/gemm.cuh"
#include "tests/gpu/kernels/gemm_cases.cuh"
#include "tests/gpu/kernels/gemm_tools.cuh"

using namespace bt;

namespace
{

struct Output {
    const char *name;
    bt_real type;
    int64_t rows, width;
    void *data;
};

/* A spare row after each output, and the padding of its rows, must stay as they were. */
void *add_output(std::vector<Output> &outputs, Arena &arena, Output output)
{
    output.rows++;
    output.data = arena.random(output.type, output.rows * output.width);
    outputs.push_back(output);
    return output.data;
}

bt_gemm_operand make_operand(Arena &arena, const Case &c, int64_t size, bool k_major, float std)
{
    int64_t stride = bt_round_up(k_major ? c.k : size, c.workers ? 8 : 64);
    return {arena.random(c.type(), stride * (k_major ? size : c.k), std), stride, k_major};
}

void quantize(bt_gemm_operand *operand, const float **scale, int64_t size, int64_t k, Arena &arena)
{
    auto *copy = static_cast<uint8_t *>(arena.random(BT_REAL_BF16, size * k / 2));
    bt_quantize_args args = {
        BT_REAL_BF16, size, k,       operand->data,
        nullptr,      copy, nullptr, static_cast<float *>(arena.random(BT_REAL_F32, 1))};
    require(bt_cuda_quantize(&args, arena.launch));
    *operand = {copy, k, true};
    *scale = args.scale;
}

bt_gemm_args make_inputs(const Case &c, Arena &arena)
{
    bt_gemm_args args = {};
    args.type = c.type();
    args.out_type = c.layout == DW ? BT_REAL_F32 : c.type();
    args.tf32 = c.precision == TF32;
    args.m = c.m;
    args.n = c.n;
    args.k = c.k;
    args.a = make_operand(arena, c, c.m, c.layout != DW, 1.0f);
    args.b = make_operand(arena, c, c.n, c.layout == FORWARD, 1.0f / sqrtf(c.k));
    if (c.precision == FP8) {
        quantize(&args.a, &args.a_scale, c.m, c.k, arena);
        quantize(&args.b, &args.b_scale, c.n, c.k, arena);
        args.maximum =
            c.extras & ACTIVATION ? static_cast<float *>(arena.random(BT_REAL_F32, 1)) : nullptr;
    }
    args.bias = c.extras & BIAS ? static_cast<float *>(arena.random(BT_REAL_F32, c.n)) : nullptr;
    args.function = c.function;
    args.out_stride = bt_round_up(c.n, c.workers ? 8 : 64);
    if (c.extras & ACTIVATION) {
        args.epilogue = c.layout == FORWARD ? BT_EPILOGUE_ACTIVATE : BT_EPILOGUE_GRADIENT;
        args.out_stride = c.layout == DX && bt_is_gated(c.function) ? 2 * c.n : c.n;
    }
    if (args.epilogue == BT_EPILOGUE_GRADIENT)
        args.saved = arena.random(c.type(), c.m * args.out_stride);
    if (c.extras & RESIDUAL)
        args.addend = arena.random(args.out_type, c.m * args.out_stride);
    return args;
}

/* One side of the comparison. Both start from the same numbers. */
struct Side {
    bt_gemm_args args;
    bt_launch launch;
    std::vector<Output> outputs;

    Side(const Case &c, const bt_gemm_args &inputs, Arena &arena, bool hopper)
        : args(inputs), launch(*arena.launch)
    {
        launch.hopper = hopper;
        launch.workers = hopper && c.workers ? std::min(c.workers, launch.workers) : launch.workers;
        arena.key = 100;
        args.out =
            add_output(outputs, arena, {"out", args.out_type, c.m, args.out_stride, nullptr});
        if (args.epilogue == BT_EPILOGUE_ACTIVATE) {
            int64_t width = c.n / bt_inputs_per_output(c.function);
            args.activated =
                add_output(outputs, arena, {"activated", c.type(), c.m, width, nullptr});
        }
        if (c.extras & A_SUMS)
            args.a_sums = static_cast<float *>(
                add_output(outputs, arena, {"a_sums", BT_REAL_F32, 1, c.m, nullptr}));
        if (c.extras & IN_PLACE) {
            (args.saved ? args.saved : args.addend) = args.out;
            args.a_sums_addend = args.a_sums;
        }
        if (size_t bytes = bt_gemm_workspace(&args, BT_TARGET_CUDA))
            launch.workspace = arena.random(BT_REAL_F32, bytes / sizeof(float));
    }

    void run() const
    {
        if (launch.hopper)
            require(hopper_gemm_fits(args) ? hopper_gemm(args, &launch) : "a case does not fit");
        else
            require(bt_cuda_gemm(&args, &launch));
    }
};

struct Mismatches {
    unsigned long long count, first;
};

template <typename T>
__global__ void compare(const T *ours, const T *theirs, int64_t count, float tolerance,
                        Mismatches *found)
{
    for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count;
         i += gridDim.x * blockDim.x) {
        float expected = theirs[i];
        if (!(fabsf(float(ours[i]) - expected) <= tolerance * (1.0f + fabsf(expected)))) {
            atomicAdd(&found->count, 1);
            atomicMin(&found->first, i);
        }
    }
}

/* The two sides round the bias, and what goes into an activation, at different points. */
float tolerance_of(const Case &c, const Output &output)
{
    if (output.type == BT_REAL_BF16)
        return c.extras & ACTIVATION ? 0.12f : 0.03f;
    if (c.precision == FP8)
        return 0.03f;
    if (c.precision == BF16)
        return 2e-3f;
    float scale = c.precision == TF32 ? 1.0f : 4e-3f;
    return output.name == std::string("a_sums") ? 2e-3f * scale * sqrtf(c.k) : 0.01f * scale;
}

bool agree(const Case &c, const Output &ours, const Output &theirs, Arena &arena)
{
    Mismatches found = {0, ~0ull},
               *on_device = static_cast<Mismatches *>(arena.random(BT_REAL_F32, 4));
    require(cudaMemcpy(on_device, &found, sizeof found, cudaMemcpyHostToDevice));
    with_real(ours.type, [&](auto t) {
        using T = decltype(t);
        compare<<<512, 512>>>(static_cast<T *>(ours.data), static_cast<T *>(theirs.data),
                              ours.rows * ours.width, tolerance_of(c, ours), on_device);
    });
    require(cudaMemcpy(&found, on_device, sizeof found, cudaMemcpyDeviceToHost));
    if (found.count)
        fprintf(stderr, "%s: %llu elements of %s differ, from row %llu, column %llu\n", c.name,
                found.count, ours.name, found.first / ours.width, found.first % ours.width);
    return found.count == 0;
}

/* Adds the squares of one sampled element's error, and of its exact value. */
__global__ void sample_error(bt_gemm_args args, double *squares)
{
    uint64_t sample = blockIdx.x * blockDim.x + threadIdx.x;
    int64_t i = bt_random_key(1, sample) % args.m, j = bt_random_key(2, sample) % args.n;
    auto element = [](const bt_gemm_operand &x, int64_t row, int64_t p) -> double {
        return static_cast<const float *>(
            x.data)[x.k_major ? row * x.stride + p : p * x.stride + row];
    };
    double exact = 0;
    for (int64_t p = 0; p < args.k; p++)
        exact += element(args.a, i, p) * element(args.b, j, p);
    double error = static_cast<float *>(args.out)[i * args.out_stride + j] - exact;
    atomicAdd(&squares[0], error * error);
    atomicAdd(&squares[1], exact * exact);
}

void print_error(const char *name, const Side &side, Arena &arena)
{
    double found[2], *squares = static_cast<double *>(arena.random(BT_REAL_F32, 4, 0.0f));
    sample_error<<<64, 32>>>(side.args, squares);
    require(cudaMemcpy(found, squares, sizeof found, cudaMemcpyDeviceToHost));
    printf(", \"%s_error\": %.1e", name, sqrt(found[0] / found[1]));
}

void time_in_turn(const Case &c, const Side &ours, const Side &theirs)
{
    constexpr int ROUNDS = 5;
    constexpr double FLOPS_PER_ROUND = 4e12, SLOWDOWNS[] = {1, 2, 10, 0.5};
    double flops = 2.0 * c.m * c.n * c.k;
    int repeats = ceil(FLOPS_PER_ROUND / (flops * SLOWDOWNS[c.precision]));
    auto teraflops = [&](const Side &side) {
        return 1e-12 * flops / seconds_of(repeats, [&] { side.run(); });
    };
    std::vector<double> our_rates, their_rates;
    for (int round = 0; round < ROUNDS; round++) {
        our_rates.push_back(teraflops(ours));
        their_rates.push_back(teraflops(theirs));
    }
    print_range("ours", our_rates);
    print_range("cublaslt", their_rates);
}

bool run_case(const Case &c, Arena arena)
{
    bt_gemm_args inputs = make_inputs(c, arena);
    Side ours(c, inputs, arena, true), theirs(c, inputs, arena, false);
    ours.run();
    theirs.run();
    bool right = true;
    for (size_t i = 0; i < ours.outputs.size(); i++)
        right &= agree(c, ours.outputs[i], theirs.outputs[i], arena);
    printf("{\"name\": \"%s\", \"type\": \"%s\", \"layout\": \"%s\", \"mnk\": [%ld, %ld, %ld], "
           "\"right\": %s",
           c.name, PRECISION_NAMES[c.precision], LAYOUT_NAMES[c.layout], c.m, c.n, c.k,
           right ? "true" : "false");
    if (c.precision == FP32 && !c.extras) {
        print_error("our", ours, arena);
        print_error("cublaslt", theirs, arena);
    }
    if (!c.workers)
        time_in_turn(c, ours, theirs);
    printf("}\n");
    fflush(stdout);
    return right;
}

} // namespace

int main(int count, char **words)
{
    std::vector<Case> cases;
    for (int i = 1; i < count; i++) {
        if (!add_group(cases, words[i]))
            require("the groups are edges, table, gpt2 and llama");
    }
    require(cases.empty() ? "usage: gemm GROUP..." : nullptr);

    bt_launch launch = open_device();
    bool timed = std::any_of(cases.begin(), cases.end(), [](const Case &c) { return !c.workers; });
    size_t bytes = timed ? size_t{24} << 30 : size_t{128} << 20;
    Arena arena = open_arena(&launch, bytes);
    int wrong = 0;
    for (const Case &c : cases)
        wrong += !run_case(c, arena);
    bt_cuda_library_close(&launch);
    return wrong ? 1 : 0;
}
