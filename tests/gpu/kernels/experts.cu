/* Checks the routing and expert kernels against the CPU's, then times the experts.
 *
 *     experts [edges | small] */
#include "kernels/experts.h"
#include "tests/gpu/kernels/mirror.cuh"

namespace
{

constexpr bt_real F32 = BT_REAL_F32, BF16 = BT_REAL_BF16;

enum Routing { UNNORMALIZED = 1, SIGMOID = 2, BIASED = 4, SCALED = 8 };

void check_route(Mirror &m, bt_real type, int64_t batch, int64_t sequence, int64_t experts,
                 int64_t top_k, int variant = 0, int64_t groups = 0, int64_t top_groups = 0)
{
    const int64_t tokens = batch * sequence;
    const Array logits = m.add("logits", type, tokens * experts, EXACT, 2.0f),
                d_logits = m.add("d_logits", type, tokens * experts, type == F32 ? 1e-5 : 1e-2);
    const Array gates = m.add("gates", F32, tokens * top_k, 1e-5),
                choices = m.add("choices", F32, tokens * top_k),
                d_gates = m.add("d_gates", F32, tokens * top_k);
    const Array load = m.add("load", F32, batch * experts),
                importance = m.add("importance", F32, batch * experts, 1e-5),
                d_importance = m.add("d_importance", F32, batch * experts);
    const Array bias = m.add("bias", F32, experts, EXACT, 0.1f);
    const bool unnormalized = variant & UNNORMALIZED, sigmoid = variant & SIGMOID;
    const float scale = variant & SCALED ? 2.5f : 0;
    m.check(title_of("route", {type, batch, sequence, experts, top_k, variant, groups}),
            [&](const Copy &c) {
                bt_route_args forward = {type,
                                         batch,
                                         sequence,
                                         experts,
                                         top_k,
                                         c(logits),
                                         c(gates),
                                         c(choices),
                                         c(load),
                                         c(importance),
                                         unnormalized,
                                         sigmoid,
                                         c(bias, variant & BIASED),
                                         groups,
                                         top_groups,
                                         scale};
                bt_route_backward_args backward = {
                    type,        batch,        sequence,
                    experts,     top_k,        c(logits),
                    c(choices),  c(d_gates),   c(d_importance, batch > 1),
                    c(d_logits), unnormalized, sigmoid,
                    scale};
                RUN(c, route, forward);
                RUN(c, route_backward, backward);
            });
}

struct Sizes {
    int64_t tokens, width, hidden, top_k, first, experts;
    int64_t chosen; /* the choices are among this many experts */
};

/* Lower experts are chosen more often. */
void choose(const Sizes &s, int32_t *choices)
{
    for (int64_t i = 0; i < s.tokens * s.top_k; i++) {
        uint64_t draw = bt_random_key(3, i / s.top_k);
        choices[i] = (std::min(draw % s.chosen, (draw >> 32) % s.chosen) + i % s.top_k) % s.chosen;
    }
}

/* `copies` has room for six bytes for each weight of `down`. */
void quantize_weights(const Copy &c, bt_experts_backward_args &args, uint8_t *copies, float *scales)
{
    bt_experts_args &f = args.forward;
    const int64_t count = f.experts * f.width * f.hidden;
    bt_quantize_args up = {f.type, 2 * count / f.width, f.width, f.up, nullptr,
                           copies, copies + 2 * count,  scales};
    bt_quantize_args down = {f.type,  count / f.hidden,   f.hidden,           f.down,
                             nullptr, copies + 4 * count, copies + 5 * count, scales + 1};
    RUN(c, quantize, up);
    RUN(c, quantize, down);
    f.up = up.plain, args.up_transposed = up.transposed, f.up_scale = up.scale;
    f.down = down.plain, args.down_transposed = down.transposed, f.down_scale = down.scale;
}

void check_experts(Mirror &m, bt_real type, bool tf32, const Sizes &s, bool saves,
                   bt_expert_activation activation = BT_EXPERT_SWIGLU, bool biased = false,
                   bool fp8 = false, bool splits = false)
{
    /* In fp8, a last bit of bf16 may change a code by an eighth. */
    const double tolerance = fp8 ? 6e-2 : type == BF16 ? 2e-2 : tf32 ? 3e-3 : 1e-5;
    const int64_t count = s.tokens * s.top_k, size = s.tokens * s.width;
    const int64_t weights = s.experts * s.width * s.hidden;
    const Array x = m.add("x", type, size), dy = m.add("dy", type, size),
                gates = m.add("gates", F32, count), choices = m.add("choices", F32, count);
    const Array up = m.add("up", type, 2 * weights, EXACT, 1 / sqrtf(s.width)),
                down = m.add("down", type, weights, EXACT, 1 / sqrtf(s.hidden)),
                saved = m.add("saved", type, 2 * count * s.hidden, UNCHECKED);
    const Array y = m.add("y", type, size, tolerance), dx = m.add("dx", type, size, tolerance),
                d_gates = m.add("d_gates", F32, count, tolerance),
                d_up = m.add("d_up", F32, 2 * weights, tolerance),
                d_down = m.add("d_down", F32, weights, tolerance);
    const Array up_bias = m.add("up_bias", F32, 2 * s.experts * s.hidden),
                down_bias = m.add("down_bias", F32, s.experts * s.width),
                d_up_bias = m.add("d_up_bias", F32, up_bias.count, tolerance),
                d_down_bias = m.add("d_down_bias", F32, down_bias.count, tolerance);
    const Array copies = m.add_bytes("copies", 6 * weights), scales = m.add("scales", F32, 2);
    const int64_t rows = count + (s.experts + 1) * 2 * BT_GROUP_UNIT;
    const Array d_pairs = m.add("d_pairs", type, splits ? rows * 2 * s.hidden : 1, UNCHECKED);
    /* Coarser rounding could carry a value across a clamp, where the slope jumps. */
    const float limit = type == F32 && !tf32 ? 1.3f : 20;
    choose(s, m.initial(choices));
    m.check(title_of("experts", {type, tf32, s.tokens, s.width, s.hidden, saves, activation, biased,
                                 fp8, splits}),
            [&](const Copy &c) {
                bt_experts_args forward = {type,
                                           tf32,
                                           s.tokens,
                                           s.width,
                                           s.hidden,
                                           s.top_k,
                                           s.first,
                                           s.experts,
                                           c(x),
                                           c(gates),
                                           c(choices),
                                           c(up),
                                           c(down),
                                           c(saved, saves),
                                           c(y, saves),
                                           c(y),
                                           activation,
                                           limit,
                                           c(up_bias, biased),
                                           c(down_bias, biased),
                                           nullptr,
                                           nullptr};
                bt_experts_backward_args backward = {forward,
                                                     c(dy),
                                                     c(dx),
                                                     c(d_gates),
                                                     c(d_up, !splits),
                                                     c(d_down),
                                                     c(d_up, saves),
                                                     c(d_down, !saves),
                                                     c(d_up_bias, biased),
                                                     c(d_down_bias, biased),
                                                     c(d_up_bias, saves),
                                                     c(d_down_bias, !saves),
                                                     nullptr,
                                                     nullptr,
                                                     c(d_pairs, splits)};
                if (fp8)
                    quantize_weights(c, backward, c(copies), c(scales));
                RUN(c, experts, backward.forward);
                RUN(c, experts_backward, backward);
                if (splits) {
                    backward.dy = nullptr, backward.d_up = c(d_up);
                    RUN(c, experts_backward, backward);
                }
            });
}

void time_experts(bt_real type, bool hopper, const Sizes &s, Arena arena)
{
    const int64_t count = s.tokens * s.top_k, size = s.tokens * s.width;
    const int64_t weights = s.experts * s.width * s.hidden;
    auto random = [&](bt_real of, int64_t length, float std = 1.0f) {
        return Pointer{arena.random(of, length, std)};
    };
    std::vector<int32_t> choices(count);
    choose(s, choices.data());
    const Pointer on_device = random(F32, count), d_up = random(F32, 2 * weights),
                  d_down = random(F32, weights);
    require(cudaMemcpy(on_device, choices.data(), count * sizeof(int32_t), cudaMemcpyHostToDevice));
    const bt_experts_args forward = {type,
                                     true,
                                     s.tokens,
                                     s.width,
                                     s.hidden,
                                     s.top_k,
                                     0,
                                     s.experts,
                                     random(type, size),
                                     random(F32, count),
                                     on_device,
                                     random(type, 2 * weights, 0.02f),
                                     random(type, weights, 0.02f),
                                     random(type, 2 * count * s.hidden),
                                     nullptr,
                                     random(type, size),
                                     BT_EXPERT_SWIGLU,
                                     0,
                                     nullptr,
                                     nullptr,
                                     nullptr,
                                     nullptr};
    const bt_experts_backward_args backward = {forward,
                                               random(type, size),
                                               random(type, size),
                                               random(F32, count),
                                               d_up,
                                               d_down,
                                               d_up,
                                               d_down,
                                               nullptr,
                                               nullptr,
                                               nullptr,
                                               nullptr,
                                               nullptr,
                                               nullptr,
                                               nullptr};
    bt_launch launch = *arena.launch;
    launch.hopper = hopper;
    launch.workspace = random(F32, bt_experts_backward_workspace(&backward, BT_TARGET_CUDA) / 4);

    for (int passes : {1, 2}) {
        printf("{\"name\": \"%s\", \"type\": \"%s\", \"hopper\": %s",
               title_of(passes == 1 ? "experts" : "experts_backward",
                        {s.tokens, s.width, s.hidden, s.top_k, s.experts})
                   .c_str(),
               type == BF16 ? "bf16" : "tf32", hopper ? "true" : "false");
        print_timing("TFLOP/s", 6.0 * passes * count * s.width * s.hidden, 3, [&] {
            require(passes == 1 ? bt_cuda_experts(&forward, &launch)
                                : bt_cuda_experts_backward(&backward, &launch));
        });
    }
}

constexpr Sizes EDGES[] = {
    {1, 1, 1, 1, 0, 1, 1},           {700, 37, 19, 2, 0, 5, 4},     {1100, 136, 200, 2, 0, 5, 4},
    {530, 264, 72, 3, 2, 3, 8},      {300, 64, 32, 8, 0, 256, 256}, {90, 16, 8, 2, 6, 2, 4},
    {200, 16, 8, 16, 0, 1024, 1024},
};
constexpr Sizes FP8_EDGES[] = {{700, 37, 19, 2, 0, 5, 4},
                               {1100, 144, 208, 2, 0, 5, 4},
                               {530, 272, 80, 3, 2, 3, 8},
                               {300, 16, 48, 8, 0, 100, 100},
                               {90, 16, 16, 2, 6, 2, 4}};
constexpr Sizes TIMED[] = {{16384, 1024, 3584, 2, 0, 8, 8}, {8192, 2048, 768, 8, 0, 64, 64}};

void check_edges(Mirror &mirror)
{
    for (bt_real type : {BF16, F32}) {
        check_route(mirror, type, 1, 1, 1, 1);
        check_route(mirror, type, 3, 301, 8, 2);
        check_route(mirror, type, 2, 17, 256, 8);
        check_route(mirror, type, 1, 99, 45, 7);
        check_route(mirror, type, 2, 70, 1024, 16);
        check_route(mirror, type, 2, 33, 512, 10, UNNORMALIZED);
        check_route(mirror, type, 2, 40, 256, 8, SIGMOID | BIASED | SCALED, 8, 4);
        check_route(mirror, type, 1, 40, 384, 8, SIGMOID | BIASED, 32, 3);
        for (int variant = 1; variant < 8; variant++)
            check_route(mirror, type, 1 + variant % 2, 50, 45, 4, variant | SCALED,
                        variant & BIASED ? 5 : 0, 2);
    }
    for (const Sizes &sizes : EDGES) {
        for (int i = 0; i < 6; i++)
            check_experts(mirror, i < 2 ? BF16 : F32, i / 2 == 1, sizes, i % 2);
    }
    for (const Sizes &sizes : FP8_EDGES) {
        check_experts(mirror, BF16, false, sizes, true, BT_EXPERT_SWIGLU, false, true);
        check_experts(mirror, BF16, false, sizes, false, BT_EXPERT_CLAMPED_SWIGLU, true, true);
    }
    for (int i = 0; i < 12; i++) {
        const auto activation = bt_expert_activation(i % 3);
        check_experts(mirror, i % 2 ? F32 : BF16, false, EDGES[i / 6 ? 3 : 1], i / 2 % 2,
                      activation, i % 6 != 5 && i != 2);
    }
    for (int i = 0; i < 8; i++)
        check_experts(mirror, BF16, false, FP8_EDGES[i % 2], i / 2 % 2, BT_EXPERT_SWIGLU, false,
                      i / 4, true);
}

/* Each kernel at a size that a sanitizer gets through: racecheck takes seconds for each run of the
 * grouped GEMMs. Aligned sizes take vectors and Hopper's grouped GEMM; odd ones take neither. */
void check_small(Mirror &mirror)
{
    constexpr Sizes ALIGNED = {70, 16, 8, 2, 0, 3, 4}, ODD = {40, 5, 3, 2, 1, 2, 4};
    for (bt_real type : {BF16, F32}) {
        check_route(mirror, type, 2, 40, 256, 8, SIGMOID | BIASED | SCALED, 8, 4);
        check_route(mirror, type, 2, 9, 512, 10, UNNORMALIZED);
        check_experts(mirror, type, type == F32, ALIGNED, type == BF16);
        check_experts(mirror, type, false, ODD, type == F32);
        check_experts(mirror, type, false, ALIGNED, type == F32, BT_EXPERT_CLAMPED_SWIGLU, true);
        check_experts(mirror, type, false, ODD, type == BF16, BT_EXPERT_GEGLU_TANH, true);
    }
    check_experts(mirror, BF16, false, ALIGNED, false);
    check_experts(mirror, BF16, false, {70, 16, 16, 2, 0, 3, 4}, true, BT_EXPERT_SWIGLU, false,
                  true);
    check_experts(mirror, BF16, false, ODD, false, BT_EXPERT_SWIGLU, true, true);
}

} // namespace

int main(int count, char **words)
{
    const bool small = count == 2 && strcmp(words[1], "small") == 0;
    const bool edges = small || wants_edges_only(count, words);
    bt_launch launch = open_device();
    Mirror mirror(launch);
    (small ? check_small : check_edges)(mirror);
    const int status = mirror.report();
    if (edges)
        return status;
    const Arena arena = open_arena(&launch, size_t{12} << 30);
    for (const Sizes &sizes : TIMED) {
        for (int i = 0; i < 4; i++)
            time_experts(i % 2 ? F32 : BF16, i < 2, sizes, arena);
    }
    return status;
}
