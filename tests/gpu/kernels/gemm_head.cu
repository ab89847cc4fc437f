/* Checks the fused head and loss: it must be about as near to an fp32 run as the plain steps are.
 * Then times the two in turn. Each case prints a line of JSON, with the relative errors of the
 * losses and both gradients, and the minimum, median and maximum microseconds of each side.
 *
 *     gemm_head [edges]
 *
 * With `edges`, only the small cases run. */
#include <array>

#include "tests/gpu/kernels/gemm_tools.cuh"

namespace
{

struct Case {
    const char *name;
    int64_t rows, width, classes;
    float spread;    /* the std of the logits */
    float certainty; /* the logit added to each target */
    int workers;     /* a limit, which marks the case as one to check only */
};

constexpr Case CASES[] = {
    {"untrained", 500, 256, 1003, 0.5f, 0, 2}, {"trained", 251, 232, 2500, 3, 12, 2},
    {"nearly sure", 256, 256, 777, 1, 15, 2},  {"lost", 256, 256, 777, 40, 0, 2},
    {"gpt2", 5632, 768, 50257, 3, 12, 0},      {"llama", 4096, 2048, 128256, 3, 12, 0},
};

/* Every seventh row has no target. */
__global__ void aim_kernel(Case c, int32_t *targets, float *hidden, const float *head)
{
    int64_t row = blockIdx.x, target = bt_random_key(1, row) % c.classes;
    targets[row] = row % 7 == 3 ? -1 : target;
    for (int i = threadIdx.x; i < c.width; i += blockDim.x)
        hidden[row * c.width + i] +=
            head[target * c.width + i] * c.certainty / (c.spread * c.spread);
}

void *converted(Arena &arena, const void *x, bt_real from, bt_real to, int64_t count)
{
    bt_scale_args cast = {from, to, count, x, 1.0f, nullptr, nullptr, arena.random(to, count)};
    require(bt_cuda_scale(&cast, arena.launch));
    return cast.y;
}

float *floats(Arena &arena, int64_t count, float std = 1.0f)
{
    return static_cast<float *>(arena.random(BT_REAL_F32, count, std));
}

bt_head_loss_args make_inputs(const Case &c, Arena &arena)
{
    float *hidden = floats(arena, c.rows * c.width), *scale = floats(arena, 1, 1e-4f);
    float *head = floats(arena, c.classes * c.width, c.spread / sqrtf(c.width));
    int32_t *targets = reinterpret_cast<int32_t *>(floats(arena, c.rows));
    aim_kernel<<<c.rows, 32>>>(c, targets, hidden, head);
    return {BT_REAL_F32, false,   c.rows,  c.width, c.classes, hidden,  head,   targets,
            scale,       nullptr, nullptr, nullptr, nullptr,   nullptr, nullptr};
}

bt_head_loss_args in_type(bt_head_loss_args args, bt_real type, Arena &arena)
{
    args.hidden = converted(arena, args.hidden, args.type, type, args.rows * args.width);
    args.head = converted(arena, args.head, args.type, type, args.classes * args.width);
    args.type = type;
    return args;
}

struct Side {
    bt_head_loss_args args;
    bt_launch launch;
    bool fused;

    Side(const Case &c, const bt_head_loss_args &inputs, Arena &arena, bool fusing)
        : args(inputs), launch(*arena.launch), fused(fusing)
    {
        args.losses = floats(arena, c.rows);
        args.d_hidden = arena.random(args.type, c.rows * c.width);
        args.d_head = floats(arena, c.classes * c.width);
        launch.hopper = true;
        launch.workers = c.workers ? c.workers : launch.workers;
        launch.workspace =
            floats(arena, bt_head_loss_workspace(&args, BT_TARGET_CUDA) / sizeof(float));
        run();
    }

    void run() const
    {
        bt_head_steps steps = bt_head_steps_of(&args, &launch, BT_TARGET_CUDA);
        require(fused ? bt_cuda_head_loss(&args, &launch)
                      : bt_head_steps_run(&steps, bt_cuda_gemm, bt_cuda_cross_entropy));
    }
};

/* The norm of the difference, relative to that of `exact`. */
float error_of(const void *x, bt_real type, const void *exact, int64_t count, Arena arena)
{
    float *difference = floats(arena, count), *squares = floats(arena, 2), found[2];
    bt_scale_args subtract = {type, BT_REAL_F32, count, x, -1.0f, nullptr, exact, difference};
    bt_sum_args sums[] = {
        {count, true, difference, nullptr, nullptr, squares},
        {count, true, static_cast<const float *>(exact), nullptr, nullptr, squares + 1}};
    bt_launch launch = *arena.launch;
    launch.workspace = floats(arena, bt_sum_workspace(sums, BT_TARGET_CUDA));
    require(bt_cuda_scale(&subtract, &launch));
    for (const bt_sum_args &sum : sums)
        require(bt_cuda_sum(&sum, &launch));
    require(cudaMemcpy(found, squares, sizeof found, cudaMemcpyDeviceToHost));
    return sqrtf(found[0] / found[1]);
}

std::array<float, 3> report_errors(const char *name, const bt_head_loss_args &got,
                                   const bt_head_loss_args &exact, const Arena &arena)
{
    std::array<float, 3> errors = {
        error_of(got.losses, BT_REAL_F32, exact.losses, got.rows, arena),
        error_of(got.d_hidden, got.type, exact.d_hidden, got.rows * got.width, arena),
        error_of(got.d_head, BT_REAL_F32, exact.d_head, got.classes * got.width, arena)};
    printf(", \"%s_errors\": [%.1e, %.1e, %.1e]", name, errors[0], errors[1], errors[2]);
    return errors;
}

void time_in_turn(const Side &fused, const Side &plain)
{
    constexpr int ROUNDS = 5, REPEATS = 3;
    std::vector<double> fused_times, plain_times;
    for (int round = 0; round < ROUNDS; round++) {
        fused_times.push_back(1e6 * seconds_of(REPEATS, [&] { fused.run(); }));
        plain_times.push_back(1e6 * seconds_of(REPEATS, [&] { plain.run(); }));
    }
    print_range("fused", fused_times);
    print_range("plain", plain_times);
}

/* Its logits are noisy by about 4% of their spread. */
bool check_fp8(const Case &c, bt_head_loss_args inputs, const Side &exact, Arena arena)
{
    bt_quantize_args head = {
        inputs.type, c.classes,
        c.width,     inputs.head,
        nullptr,     reinterpret_cast<uint8_t *>(floats(arena, c.classes * c.width / 4)),
        nullptr,     floats(arena, 1)};
    require(bt_cuda_quantize(&head, arena.launch));
    inputs.head_plain = head.plain;
    inputs.head_scale = head.scale;
    Side narrow(c, inputs, arena, true);
    auto errors = report_errors("fp8", narrow.args, exact.args, arena);
    if (!c.workers)
        print_range("fp8", {1e6 * seconds_of(10, [&] { narrow.run(); })});
    return *std::max_element(errors.begin(), errors.end()) < 0.05f * c.spread;
}

bool run_case(const Case &c, bt_real type, Arena arena)
{
    bt_head_loss_args inputs = in_type(make_inputs(c, arena), type, arena);
    Side exact(c, in_type(inputs, BT_REAL_F32, arena), arena, false);
    inputs.tf32 = true;
    Side fused(c, inputs, arena, true), plain(c, inputs, arena, false);

    printf("{\"name\": \"%s\", \"type\": \"%s\"", c.name, type == BT_REAL_BF16 ? "bf16" : "tf32");
    auto ours = report_errors("fused", fused.args, exact.args, arena);
    auto theirs = report_errors("plain", plain.args, exact.args, arena);
    float rounding = type == BT_REAL_BF16 ? 0x1p-9f : 0x1p-12f;
    bool right = true;
    for (size_t i = 0; i < ours.size(); i++)
        right &= ours[i] <= 1.5f * theirs[i] + rounding;
    if (type == BT_REAL_BF16)
        right &= check_fp8(c, inputs, exact, arena);
    printf(", \"right\": %s", right ? "true" : "false");
    if (!c.workers)
        time_in_turn(fused, plain);
    printf("}\n");
    return right;
}

} // namespace

int main(int count, char **words)
{
    bool edges = wants_edges_only(count, words);
    bt_launch launch = open_device();
    Arena arena = open_arena(&launch, edges ? size_t{128} << 20 : size_t{24} << 30);
    int wrong = 0;
    for (bt_real type : {BT_REAL_BF16, BT_REAL_F32}) {
        for (const Case &c : CASES)
            wrong += (c.workers || !edges) && !run_case(c, type, arena);
    }
    bt_cuda_library_close(&launch);
    return wrong ? 1 : 0;
}
