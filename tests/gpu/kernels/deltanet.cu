/* Checks Gated DeltaNet's kernels against the CPU's, then times them at the sizes of Qwen3.5 and
 * Qwen3-Next.
 *
 *     deltanet [edges | small] */
#include "tests/gpu/kernels/mirror.cuh"

namespace
{

constexpr bt_real F32 = BT_REAL_F32, BF16 = BT_REAL_BF16;

struct Sizes {
    int64_t batch, sequence, heads, group, width, value_width;

    int64_t tokens() const
    {
        return batch * sequence;
    }

    int64_t gates() const
    {
        return tokens() * heads * group;
    }

    int64_t channels() const
    {
        return heads * (2 * width + group * value_width);
    }
};

void unpack(const Sizes &s, bt_real type, char *packed, bt_heads &q, bt_heads &k, bt_heads &v)
{
    const int64_t keys = s.heads * s.width * bt_real_bytes(type);
    q = {packed, s.channels(), s.width};
    k = {packed + keys, s.channels(), s.width};
    v = {packed + 2 * keys, s.channels(), s.group * s.value_width};
}

bt_delta_rule_backward_args delta_rule_of(const Sizes &s, bt_real type, char *qkv, char *d_qkv)
{
    bt_delta_rule_backward_args args = {};
    bt_delta_rule_args &a = args.forward;
    a.type = type, a.batch = s.batch, a.sequence = s.sequence, a.heads = s.heads, a.group = s.group;
    a.width = s.width, a.value_width = s.value_width;
    unpack(s, type, qkv, a.q, a.k, a.v);
    unpack(s, type, d_qkv, args.dq, args.dk, args.dv);
    return args;
}

/* In decoding, the tokens are runs of 1, 2, 3 and so on, of which every fourth only pads. */
struct Tokens {
    Array positions, slots;
    int runs = 0;

    Tokens(Mirror &m, const Sizes &s)
        : positions(m.add("positions", F32, s.tokens())), slots(m.add("slots", F32, s.tokens()))
    {
        int32_t *position = m.initial(positions), *slot = m.initial(slots);
        for (int i = 0, left = 0; i < s.tokens(); i++, left--) {
            left = left ? left : ++runs;
            slot[i] = runs % 4 ? runs - 1 : -1;
            position[i] =
                i % s.sequence == 0 || bt_random_key(1, i) % 150 == 0 ? 0 : position[i - 1] + 1;
        }
    }
};

void check_delta_rule(Mirror &m, bt_real type, const Sizes &s, bool documents)
{
    const double tolerance = type == BF16 ? 1e-2 : 1e-5;
    const Tokens tokens(m, s);
    const Array qkv = m.add("qkv", type, s.tokens() * s.channels()),
                log_decay = m.add("log_decay", F32, s.gates(), EXACT, 0.002f, -0.015f),
                beta = m.add("beta", F32, s.gates(), EXACT, 0.1f, 0.5f),
                d_out = m.add("d_out", type, s.gates() * s.value_width);
    const Array out = m.add("out", type, d_out.count, tolerance),
                stepped = m.add("stepped", type, d_out.count, tolerance),
                d_qkv = m.add("d_qkv", type, qkv.count, tolerance),
                d_log_decay = m.add("d_log_decay", F32, s.gates(), tolerance),
                d_beta = m.add("d_beta", F32, s.gates(), tolerance),
                states = m.add("states", F32,
                               tokens.runs * s.heads * s.group * s.width * s.value_width, 1e-5);
    m.check(title_of("delta_rule", {type, s.sequence, s.width, s.value_width}), [&](const Copy &c) {
        bt_delta_rule_backward_args args = delta_rule_of(s, type, c(qkv), c(d_qkv));
        bt_delta_rule_args &a = args.forward;
        a.positions = c(tokens.positions, documents);
        a.log_decay = c(log_decay), a.beta = c(beta), a.out = c(out);
        args.d_out = c(d_out), args.d_log_decay = c(d_log_decay), args.d_beta = c(d_beta);
        RUN(c, delta_rule, a);
        RUN(c, delta_rule_backward, args);
        a.batch = 1, a.sequence = s.tokens(), a.positions = c(tokens.positions), a.out = c(stepped);
        bt_delta_rule_step_args step = {a, c(tokens.slots), c(states)};
        RUN(c, delta_rule_step, step);
    });
}

void check_conv(Mirror &m, bt_real type, const Sizes &s, int64_t taps, bool documents)
{
    const double tolerance = type == BF16 ? 1e-2 : 1e-5;
    const Tokens tokens(m, s);
    const Array x = m.add("x", type, s.tokens() * s.channels()), dy = m.add("dy", type, x.count),
                weight = m.add("weight", F32, s.channels() * taps);
    const Array y = m.add("y", type, x.count, tolerance),
                dx = m.add("dx", type, x.count, tolerance),
                stepped = m.add("stepped", type, x.count, tolerance),
                d_weight = m.add("d_weight", F32, weight.count, 1e-5),
                states = m.add("states", type, tokens.runs * taps * s.channels());
    m.check(title_of("causal_conv", {type, s.sequence, s.channels(), taps}), [&](const Copy &c) {
        bt_causal_conv_backward_args args = {{type, s.batch, s.sequence, s.channels(), taps,
                                              c(tokens.positions, documents), c(x), c(weight),
                                              c(y)},
                                             c(dy),
                                             c(dx),
                                             c(d_weight),
                                             c(d_weight, documents)};
        bt_causal_conv_step_args step = {{type, 1, s.tokens(), s.channels(), taps,
                                          c(tokens.positions), c(x), c(weight), c(stepped)},
                                         c(tokens.slots),
                                         c(states)};
        RUN(c, causal_conv, args.forward);
        RUN(c, causal_conv_backward, args);
        RUN(c, causal_conv_step, step);
    });
}

void time_layer(const Sizes &s, Arena arena)
{
    const auto random = [&](bt_real type, int64_t count, float std = 1.0f) {
        return Pointer{arena.random(type, count, std)};
    };
    const int64_t count = s.tokens() * s.channels();
    const Pointer qkv = random(BF16, count), d_qkv = random(BF16, count);
    bt_delta_rule_backward_args args = delta_rule_of(s, BF16, qkv, d_qkv);
    args.forward.log_decay = random(F32, s.gates(), 0.0f),
    args.forward.beta = random(F32, s.gates(), 0.1f);
    args.forward.out = random(BF16, s.gates() * s.value_width);
    args.d_out = random(BF16, s.gates() * s.value_width);
    args.d_log_decay = random(F32, s.gates()), args.d_beta = random(F32, s.gates());
    const bt_causal_conv_backward_args conv = {{BF16, s.batch, s.sequence, s.channels(), 4, nullptr,
                                                random(BF16, count), random(F32, 4 * s.channels()),
                                                qkv},
                                               d_qkv,
                                               random(BF16, count),
                                               random(F32, 4 * s.channels()),
                                               nullptr};
    bt_launch launch = *arena.launch;
    launch.hopper = true;
    launch.workspace =
        random(F32, std::max(bt_delta_rule_workspace(&args.forward, BT_TARGET_CUDA),
                             bt_delta_rule_backward_workspace(&args, BT_TARGET_CUDA)) /
                        4);
    /* The roofline is that of memory: each input read and each output written once, as fast as a
     * large copy. */
    const double packed = 2.0 * count, others = s.gates() * (2.0 * s.value_width + 8);
    const double copy_seconds = seconds_of(10, [&] {
        require(cudaMemcpyAsync(conv.dx, conv.forward.x, 2 * count, cudaMemcpyDeviceToDevice));
    });
    const auto time = [&](const char *name, double bytes, auto kernel, const auto &arguments) {
        printf("{\"name\": \"%s\", \"tokens\": %ld, \"roofline_microseconds\": %.1f",
               title_of(name, {s.batch, s.sequence, s.heads * s.group}).c_str(), s.tokens(),
               1e6 * copy_seconds * bytes / (2 * packed));
        print_timing("million tokens/s", 1e6 * s.tokens(), 3,
                     [&] { require(kernel(&arguments, &launch)); });
    };
    time("causal_conv", 2 * packed, bt_cuda_causal_conv, conv.forward);
    time("delta_rule", packed + others, bt_cuda_delta_rule, args.forward);
    time("delta_rule_backward", 2 * packed + others + 8 * s.gates(), bt_cuda_delta_rule_backward,
         args);
    time("causal_conv_backward", 3 * packed, bt_cuda_causal_conv_backward, conv);
}

constexpr Sizes EDGES[] = {{1, 1, 1, 1, 2, 1},       {2, 200, 2, 2, 16, 8},
                           {1, 333, 2, 2, 128, 128}, {2, 70, 1, 3, 200, 45},
                           {7, 260, 12, 1, 24, 32},  {2, 450, 2, 3, 128, 128},
                           {2, 130, 2, 2, 72, 120}};

} // namespace

int main(int count, char **words)
{
    const bool small = count == 2 && strcmp(words[1], "small") == 0;
    const bool edges = small || wants_edges_only(count, words);
    bt_launch launch = open_device();
    Mirror mirror(launch);
    for (bt_real type : {BF16, F32}) {
        /* A sanitizer gets through this one, which reuses every buffer of the Hopper kernels. */
        check_delta_rule(mirror, type, {1, 140, 1, 3, 64, 64}, true);
        for (const Sizes &sizes : EDGES)
            if (!small)
                check_delta_rule(mirror, type, sizes, sizes.batch > 1);
        check_conv(mirror, type, EDGES[0], 1, true);
        check_conv(mirror, type, EDGES[1], 4, true);
        check_conv(mirror, type, {2, 129, 3, 1, 4, 4}, 4, false);
        check_conv(mirror, type, EDGES[3], BT_MAX_CONV_TAPS, false);
    }
    const int status = mirror.report();
    if (edges)
        return status;
    const Arena arena = open_arena(&launch, size_t{4} << 30);
    for (const Sizes &sizes : {Sizes{2, 4096, 16, 3, 128, 128}, {1, 8192, 16, 2, 128, 128}})
        time_layer(sizes, arena);
    return status;
}
