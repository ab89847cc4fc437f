/* The warps that apply the epilogue to one tile while the next is multiplied. */
#ifndef BT_KERNELS_CUDA_SM90_GEMM_FINISH_CUH
#define BT_KERNELS_CUDA_SM90_GEMM_FINISH_CUH

#include "kernels/cuda/sm90/gemm/drain.cuh"
#include "kernels/cuda/sm90/gemm/slopes.cuh"

namespace bt::sm90::gemm
{

/* array + offset. Left to itself, the compiler would add the offset anew to every place. */
template <typename T>
BT_DEVICE T *advanced(const void *array, int64_t offset)
{
    T *corner = static_cast<T *>(const_cast<void *>(array)) + offset;
    asm("" : "+l"(corner));
    __builtin_assume(__isGlobal(corner));
    return corner;
}

template <typename V>
BT_DEVICE void finish_expert_tile(const Problem &problem, const Work &work, Drain<V> drain)
{
    using T = bf16;
    const ExpertRows &rows = problem.expert_rows;
    const int top = work.row + block_rank() * BLOCK_ROWS, within = top - rows.offsets[work.group];
    const int bare_top = rows.bare_offsets[work.group] + within;
    const int64_t width = problem.args.n, corner = top * width + work.column;
    const int64_t saved_corner = rows.saved_is_bare ? bare_top * width + work.column : corner;
    const T *saved = advanced<T>(problem.args.saved, 2 * saved_corner);
    AmaxTracker<T, V::FP8> of_pairs, of_hidden;
    const int filled = rows.bare_offsets[work.group + 1] - bare_top;
    drain.through(ExpertGradient<V::FP8>{
        {of_pairs, advanced<T>(problem.args.out, 2 * corner), saved},
        of_hidden,
        advanced<T>(rows.hidden, corner),
        advanced<float>(rows.gates, top),
        advanced<float>(rows.partials, int64_t{top} * rows.partials_stride + work.column / WIDE<T>),
        filled,
        rows.partials_stride,
        drain.columns});
    if constexpr (V::FP8) {
        raise_amax(rows.maxima, of_hidden.magnitude.of_warp());
        raise_amax(rows.maxima + 1, of_pairs.magnitude.of_warp());
    }
}

/* `corner` is the tile's in r, and writer_at(at) gives the writer of the output from an element on.
 */
template <typename V, typename MakeWriter>
BT_DEVICE void finish_with_slopes(const bt_gemm_args &args, int64_t corner, const Drain<V> &drain,
                                  MakeWriter writer_at)
{
    using Writer = decltype(writer_at(nullptr, 0));
    if (V::DIFFERENTIATES && args.epilogue == BT_EPILOGUE_GRADIENT) {
        const GradientFromSlopes<Writer> gradient = {writer_at(args.out, 2 * corner),
                                                     advanced<bf16>(args.saved, 2 * corner)};
        /* Beside an amax of bf16 results, a whole piece's slopes do not fit the registers. */
        if constexpr (std::is_same_v<Writer, Bf16Writer<true>>)
            return drain.through(gradient);
        else
            return drain.roll_through(gradient);
    }
    if constexpr (V::ACTIVATES) {
        const Writer writer = writer_at(args.activated, corner / 2);
        bf16 *slopes = advanced<bf16>(args.out, corner);
        if (args.function == BT_ACTIVATE_SWIGLU)
            drain.through(GatedWithSlopes<BT_ACTIVATE_SWIGLU, Writer>{{}, writer, slopes});
        else
            drain.through(GatedWithSlopes<BT_ACTIVATE_GEGLU_TANH, Writer>{{}, writer, slopes});
    }
}

template <typename V>
BT_DEVICE void finish_tile(const Problem &problem, Shared &shared, const Work &work, float scale,
                           AmaxTracker<typename V::Out, V::FP8> &amax, uint32_t &greatest)
{
    using T = typename V::Out;
    const bt_gemm_args &args = problem.args;
    const int down = block_rank() * BLOCK_ROWS, top = work.row + down;
    const int64_t corner =
        work.group * problem.groups.out_elements + top * args.out_stride + work.column;
    const bool swiglu = args.function == BT_ACTIVATE_SWIGLU;
    T *out = advanced<T>(args.out, corner);
    Drain<V> drain = {shared, uint32_t(args.out_stride), work.rows_end - top,
                      int(args.n) - work.column, scale};

    if constexpr (V::MAY_SPLIT) {
        if (work.slot != NO_SLOT) {
            drain.stride = TILE;
            return drain.through(
                Store<T>{{}, advanced<T>(problem.slots[work.slot].sums, down * TILE)});
        }
    }
    if constexpr (V::GATES) {
        if (problem.expert_rows.gates)
            return finish_expert_tile<V>(problem, work, drain);
    }
    if (V::ACTIVATES && !V::TF32X3 && problem.shifts)
        return drain.through(Exponentiate<T>{out, advanced<float>(problem.shifts, top)});
    if constexpr (std::is_same_v<T, bf16>) {
        constexpr bt_activate GEGLU = BT_ACTIVATE_GEGLU_TANH;
        if (const Rotation &rotation = problem.rotation; V::ACTIVATES && rotation.positions) {
            T *rotated = advanced<T>(rotation.out, corner);
            const int32_t *positions = advanced<int32_t>(rotation.positions, top);
            drain.apart = rotation.pairs;
            return rotation.weights[0]
                       ? drain.through(
                             Rope<true>{rotation, rotated, out, positions}.load_constants())
                       : drain.through(
                             Rope<false>{rotation, rotated, out, positions}.load_constants());
        }
        if (const BlockCodes &fp8 = problem.quantized; V::FP8 && fp8.codes)
            return finish_with_slopes(args, corner, drain, [&](void *, int64_t at) {
                const int first = work.column / PIECE_COLUMNS<T> * fp8.scales.rows + top;
                return Fp8Writer{greatest, advanced<uint8_t>(fp8.codes, at),
                                 advanced<uint8_t>(fp8.scales.exponents, first), fp8.scales.rows,
                                 drain.columns};
            });
        if (args.may_save_slopes)
            return finish_with_slopes(args, corner, drain, [&](void *array, int64_t at) {
                return Bf16Writer<V::FP8>{amax, advanced<T>(array, at)};
            });
        if (V::ACTIVATES && args.epilogue == BT_EPILOGUE_ACTIVATE && args.function == GEGLU)
            return drain.through(
                Gated<T, V::FP8, GEGLU>{{}, amax, out, advanced<T>(args.activated, corner / 2)});
        if (V::DIFFERENTIATES && args.epilogue == BT_EPILOGUE_GRADIENT && args.function == GEGLU)
            return drain.through(GatedGradient<T, V::FP8, GEGLU>{
                amax, advanced<T>(out, corner), advanced<T>(args.saved, 2 * corner)});
    }
    if (V::ACTIVATES && args.epilogue == BT_EPILOGUE_ACTIVATE)
        return swiglu ? drain.through(Gated<T, V::FP8, BT_ACTIVATE_SWIGLU>{
                            {}, amax, out, advanced<T>(args.activated, corner / 2)})
                      : drain.through(
                            Gelu<T, V::FP8>{{}, amax, out, advanced<T>(args.activated, corner)});
    if (V::DIFFERENTIATES && args.epilogue == BT_EPILOGUE_GRADIENT)
        return swiglu ? drain.through(GatedGradient<T, V::FP8, BT_ACTIVATE_SWIGLU>{
                            amax, advanced<T>(out, corner), advanced<T>(args.saved, 2 * corner)})
                      : drain.through(
                            GeluGradient<T, V::FP8>{amax, out, advanced<T>(args.saved, corner)});
    if (drain.columns < V::COLUMNS && drain.columns % WIDE<T>)
        return drain.through(
            Ragged<T>{{}, out, args.addend ? advanced<T>(args.addend, corner) : nullptr});
    if constexpr (std::is_same_v<T, float>) {
        if (args.addend == args.out)
            return drain.through(Accumulate{{}, out});
    }
    if (args.addend)
        return drain.through(Add<T>{out, advanced<T>(args.addend, corner)});
    drain.through(Store<T>{{}, out});
}

template <typename V>
BT_DEVICE void finish_tiles(const Problem &problem, Shared &shared)
{
    const float scale = problem.args.bias ? 1.0f : scale_of<V>(problem);
    AmaxTracker<typename V::Out, V::FP8> amax;
    uint32_t greatest = 0; /* the same, of an output that leaves in fp8 */
    for (uint32_t index = 0; Work work = shared.works[index % WORK_QUEUE]; index++)
        finish_tile<V>(problem, shared, work, scale, amax, greatest);
    if (V::FP8 && problem.args.maximum) {
        greatest = max(greatest, amax.magnitude.of_warp());
        if (threadIdx.x % WARP == 0)
            contribute_amax(problem.amax, gridDim.x * (EPILOGUE_THREADS / WARP), greatest,
                            problem.args.maximum);
    }
}

} // namespace bt::sm90::gemm

#endif
