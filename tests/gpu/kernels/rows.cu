/* Checks the kernels that work row by row against the CPU's: activations, norms, RoPE, QK norm,
 * log-probabilities, sums and strided copies. */
#include "tests/gpu/kernels/mirror.cuh"

namespace
{

constexpr bt_real F32 = BT_REAL_F32, BF16 = BT_REAL_BF16;

double tolerance_of(bt_real type)
{
    return type == BF16 ? 1e-2 : 1e-5;
}

void check_activation(Mirror &m, bt_real type, bt_activate function, int64_t count)
{
    const int64_t inputs = count * bt_inputs_per_output(function);
    const Array x = m.add("x", type, inputs, EXACT, 2.0f), dy = m.add("dy", type, count);
    const Array y = m.add("y", type, count, tolerance_of(type)),
                dx = m.add("dx", type, inputs, tolerance_of(type));
    m.check(title_of("activation", {type, function, count}), [&](const Copy &c) {
        bt_activation_args forward = {type, function, count, c(x), c(y), 1.5f};
        bt_activation_backward_args backward = {type, function, count, c(dy), c(x), c(dx), 1.5f};
        RUN(c, activation, forward);
        RUN(c, activation_backward, backward);
    });
}

/* LayerNorm, with its bias, also takes a residual gradient and overwrites dy. */
void check_norm(Mirror &m, bt_real type, int64_t rows, int64_t width, float offset, bool centred)
{
    const Array x = m.add("x", type, rows * width), weight = m.add("weight", F32, width),
                bias = m.add("bias", F32, width), dy = m.add("dy", type, x.count);
    const Array y = m.add("y", type, x.count, tolerance_of(type)),
                sum = m.add("sum", type, x.count, tolerance_of(type)),
                dx = m.add("dx", type, x.count, tolerance_of(type)),
                moments = m.add("moments", F32, 2 * rows, 1e-5),
                d_weight = m.add("d_weight", F32, width, 1e-5),
                d_bias = m.add("d_bias", F32, width, 1e-5);
    m.check(title_of("norm", {type, rows, width, centred}), [&](const Copy &c) {
        bt_norm_args forward = {type,      centred,          rows, width,      1e-5f,  c(x),
                                c(weight), c(bias, centred), c(y), c(moments), offset, nullptr};
        bt_norm_backward_args backward = {
            type,      centred,    rows,   width,       c(centred ? dx : dy), c(x),
            c(weight), c(moments), c(dx),  c(d_weight), c(d_bias, centred),   c(dy, centred),
            nullptr,   nullptr,    offset, nullptr};
        RUN(c, norm, forward);
        forward.addend = forward.y = c(sum);
        RUN(c, norm, forward);
        RUN(c, norm_backward, backward);
    });
}

/* Rows are copied in the widest units that their sizes allow. */
void check_copy(Mirror &m, size_t row_bytes, size_t from_stride, size_t to_stride)
{
    constexpr size_t ROWS = 1000;
    const Array from = m.add_bytes("from", ROWS * from_stride),
                to = m.add_bytes("to", ROWS * to_stride);
    m.check(title_of("copy", {int64_t(row_bytes)}), [&](const Copy &c) {
        bt_copy_args args = {ROWS, row_bytes, c(from), from_stride, c(to), to_stride};
        RUN(c, copy, args);
    });
}

/* [5, 7, width] as [7, 3, 5, width]. */
void check_broadcast(Mirror &m, bt_real type, int64_t width)
{
    const Array x = m.add("x", type, 5 * 7 * width), y = m.add("y", type, 3 * x.count);
    m.check(title_of("broadcast", {type, width}), [&](const Copy &c) {
        const bt_element element = bt_element_of_real(type);
        bt_map_args args = {BT_FUNCTION_COPY,
                            false,
                            4,
                            {7, 3, 5, width},
                            {{c(x), element, {width, 0, 7 * width, 1}}},
                            0,
                            element,
                            c(y)};
        RUN(c, map, args);
    });
}

/* With so many results, a thread sums a vector of them if `inner` allows. */
void check_sum(Mirror &m, bt_real type, int64_t length, int64_t inner)
{
    const int64_t outer = (1 << 17) / inner + 3;
    const Array x = m.add("x", type, outer * length * inner),
                y = m.add("y", F32, outer * inner, 1e-6);
    m.check(title_of("sum", {type, length, inner}), [&](const Copy &c) {
        bt_reduce_args args = {
            BT_REDUCE_SUM, bt_element_of_real(type), BT_ELEMENT_F32, outer, length, inner, c(x),
            c(y)};
        RUN(c, reduce, args);
    });
}

struct Rope {
    int64_t tokens, width, rotary_width, rotary_start;
    bool interleaved;
    float magnitude, weight_offset;
};

/* The longer ones have too many pairs for a thread each, and so take vectors. */
constexpr Rope ROPES[] = {
    {600, 64, 0, 0, false, 0, 0},       {300, 256, 0, 0, false, 0, 1},
    {600, 64, 0, 0, false, 1.3f, 0},    {300, 256, 64, 0, false, 0, 1},
    {300, 192, 64, 128, true, 0.8f, 0}, {500, 96, 32, 16, false, 0, 0},
    {600, 64, 0, 0, true, 0, 0},        {3, 80, 20, 0, false, 0, 1},
    {70, 54, 18, 7, true, 1.2f, 0},     {600, 192, 64, 128, true, 0, 0},
    {1100, 96, 32, 16, false, 0, 0},
};

void check_rope(Mirror &m, bt_real type, const Rope &r)
{
    constexpr int64_t HEADS = 2, MEMBERS = 4;
    const int64_t count = r.tokens * HEADS * MEMBERS * r.width;
    const double tolerance = tolerance_of(type);
    const Array x = m.add("x", type, count), positions = m.add("positions", F32, r.tokens),
                query_weight = m.add("query_weight", F32, r.width),
                key_weight = m.add("key_weight", F32, r.width);
    const Array y = m.add("y", type, count, tolerance),
                inverted = m.add("inverted", type, count, tolerance),
                normed = m.add("normed", type, count, tolerance),
                dx = m.add("dx", type, count, tolerance),
                d_query = m.add("d_query", F32, r.width, 1e-5),
                d_key = m.add("d_key", F32, r.width, 1e-5);
    for (int i = 0; i < r.tokens; i++)
        static_cast<int32_t *>(m.initial(positions))[i] = i * 7;
    m.check(title_of("rope", {type, r.tokens, r.width, r.rotary_width, r.interleaved}),
            [&](const Copy &c) {
                bt_rope_args rope = {type,           r.tokens,      HEADS,      MEMBERS,
                                     MEMBERS - 1,    r.width,       false,      {},
                                     c(positions),   c(x),          c(y),       r.rotary_width,
                                     r.rotary_start, r.interleaved, r.magnitude};
                for (int i = 0; i < r.width / 2; i++)
                    rope.frequencies[i] = powf(0.9f, i);
                RUN(c, rope, rope);
                bt_rope_args in_place = rope;
                in_place.x = in_place.y = c(inverted);
                in_place.inverse = true;
                RUN(c, rope, in_place);

                rope.y = c(normed);
                bt_qk_norm_rope_backward_args backward = {
                    {rope, 1e-6f, {c(query_weight), c(key_weight)}, r.weight_offset},
                    c(dx),
                    c(dx),
                    {c(d_query), c(d_key)},
                    {}};
                RUN(c, qk_norm_rope, backward.forward);
                RUN(c, qk_norm_rope_backward, backward);
            });
}

/* A GPU may overwrite a row's padding, so only rows without any are differentiated. */
void check_log_probs(Mirror &m, bt_real type, int64_t classes, int64_t stride, float cap)
{
    constexpr int64_t ROWS = 37, FIRST = 40;
    const Array logits = m.add("logits", type, ROWS * stride, tolerance_of(type), 3.0f),
                targets = m.add("targets", F32, ROWS),
                d_logsumexp = m.add("d_logsumexp", F32, ROWS),
                d_chosen = m.add("d_chosen", F32, ROWS);
    const Array logsumexp = m.add("logsumexp", F32, ROWS, 1e-6),
                chosen = m.add("chosen", F32, ROWS, 1e-6),
                uncapped = m.add("uncapped", F32, ROWS, 1e-6);
    for (int i = 0; i < ROWS; i++)
        static_cast<int32_t *>(m.initial(targets))[i] = i * classes / 30 - 1;
    m.check(title_of("log_probs", {type, classes, stride, cap > 0}), [&](const Copy &c) {
        bt_logsumexp_args plain = {type, ROWS, classes, stride, c(logits), c(uncapped)};
        bt_log_probs_backward_args args = {{type, ROWS, classes, stride, FIRST, cap, c(logits),
                                            c(targets), c(logsumexp), c(chosen), nullptr},
                                           c(d_logsumexp),
                                           c(d_chosen),
                                           c(logits)};
        RUN(c, logsumexp, plain);
        RUN(c, log_probs, args.forward);
        if (classes == stride)
            RUN(c, log_probs_backward, args);
    });
}

} // namespace

int main()
{
    Mirror mirror(open_device());
    for (bt_real type : {BF16, F32}) {
        for (int function = 0; function <= BT_ACTIVATE_SILU; function++)
            for (int64_t count : {4096, 1031})
                check_activation(mirror, type, bt_activate(function), count);
        check_norm(mirror, type, 300, 1152, 1, false);
        check_norm(mirror, type, 7, 9001, 1, false);
        check_norm(mirror, type, 50, 768, 0, true);
        check_norm(mirror, type, 9, 9000, 0, true);
        check_norm(mirror, type, 450, 4104, 0, true); /* a team has several rows */
        check_norm(mirror, type, 777, 128, 0, false); /* and these, part of a warp */
        check_norm(mirror, type, 301, 7, 0, true);
        for (int64_t width : {64, 12, 5})
            check_broadcast(mirror, type, width);
        for (auto [length, inner] : {int2{19, 64}, {1, 8}, {8, 24}, {3, 12}})
            check_sum(mirror, type, length, inner);
        for (const Rope &rope : ROPES)
            check_rope(mirror, type, rope);
        for (float cap : {0, 4})
            for (auto [classes, stride] : {int2{9000, 9000}, {531, 531}, {5003, 5056}})
                check_log_probs(mirror, type, classes, stride, cap);
    }
    for (size_t unit : {16, 4, 2, 1})
        check_copy(mirror, 3 * unit, 5 * unit, 4 * unit);
    return mirror.report();
}
