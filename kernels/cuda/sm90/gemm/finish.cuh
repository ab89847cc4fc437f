/* The warps that apply the epilogue to one tile while the next is multiplied. */
#ifndef BT_KERNELS_CUDA_SM90_GEMM_FINISH_CUH
#define BT_KERNELS_CUDA_SM90_GEMM_FINISH_CUH

#include "kernels/cuda/sm90/gemm/epilogue.cuh"
#include "kernels/cuda/sm90/gemm/problem.cuh"

namespace bt::sm90::gemm
{

/* Takes a block's tile from the consumers, a piece from each in turn. Of a piece, a thread has
 * one vector in every ROW_STEP-th row. The steps past the piece's end are skipped. */
template <typename V>
struct Drain {
    using T = typename V::Out;
    static constexpr int ROW_STEP = EPILOGUE_THREADS / PIECE_VECTORS, STEPS = 12;
    static constexpr int TURNS = PIECES<V> * CONSUMERS;

    Shared &shared;
    uint32_t stride;
    int rows, columns; /* from the tile's corner to the GEMM's edges */
    float scale;
    const uint32_t thread_row = (threadIdx.x - CONSUMERS * WARPGROUP) / PIECE_VECTORS;
    const uint32_t thread_vector = threadIdx.x % PIECE_VECTORS;

    /* A round is some steps of one turn, from a multiple of four on. */
    struct Round {
        uint32_t turn, top;
    };

    BT_DEVICE static constexpr bool exists(int step)
    {
        return step * ROW_STEP < CONSUMER_ROWS;
    }

    template <int LENGTH>
    BT_DEVICE static Round round_at(uint32_t index)
    {
        return {index / (STEPS / LENGTH), index % (STEPS / LENGTH) * LENGTH * ROW_STEP};
    }

    template <bool HALVES>
    BT_DEVICE Place place(Round round, int step) const
    {
        int first = round.turn % CONSUMERS * CONSUMER_ROWS, row = first + round.top + thread_row;
        int column =
            round.turn / CONSUMERS * PIECE_COLUMNS<T> + thread_vector * WIDE<T> / (1 + HALVES);
        int rows_left =
            column < columns && round.turn < TURNS ? min(rows, first + CONSUMER_ROWS) - row : 0;
        return {row * stride + column + step * ROW_STEP * stride, row + step * ROW_STEP,
                columns - column, step * ROW_STEP < rows_left};
    }

    /* A piece's permutation repeats every four steps. */
    template <bool HALVES>
    BT_DEVICE Vector<T> result(Round round, int step) const
    {
        uint32_t row = round.top + step * ROW_STEP;
        if (row + ROW_STEP > CONSUMER_ROWS && row + thread_row >= CONSUMER_ROWS)
            return {};
        const unsigned char *from =
            shared.pieces[round.turn % CONSUMERS].at(
                Piece::offset<T>(thread_row + step % 4 * ROW_STEP, thread_vector / (1 + HALVES))) +
            (round.top + step / 4 * 4 * ROW_STEP) * PIECE_COLUMNS<T> * sizeof(T);
        if constexpr (HALVES) {
            const HalfVector<T> halves[] = {
                load_packed<T, WIDE<T> / 2>(from + thread_vector % 2 * 8, 0),
                load_packed<T, WIDE<T> / 2>(from + thread_vector % 2 * 8, PIECE_COLUMNS<T> / 2)};
            return {halves[0].words[0], halves[0].words[1], halves[1].words[0], halves[1].words[1]};
        } else {
            return load_packed<T, WIDE<T>>(from, 0);
        }
    }

    BT_DEVICE Vector<T> scaled(Vector<T> r) const
    {
        if constexpr (V::FP8) {
            BT_UNROLL
            for (auto &word : r.words) {
                if constexpr (std::is_same_v<T, bf16>)
                    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(word) : "r"(pack_bf16(scale, scale)));
                else
                    word *= scale;
            }
        }
        return r;
    }

    /* The next round's inputs are requested in the first half of this one, so a round is as long as
     * the registers allow. With light inputs they hold a whole piece, which frees its place at
     * once. */
    template <typename Epilogue>
    BT_DEVICE void through(Epilogue epilogue) const
    {
        using Input = decltype(epilogue.fetch({}));
        constexpr bool LIGHT = sizeof(Input) < 16, HALVES = TAKES_HALVES<Epilogue>;
        constexpr bool ROOMY = sizeof(Input) == 16 && V::EPILOGUE_REGISTERS >= 120;
        constexpr int LENGTH = LIGHT || ROOMY ? STEPS : 4, BATCH = LIGHT ? STEPS : ROOMY ? 3 : 4;
        Input inputs[LENGTH], next[LENGTH];
        auto fetch = [&](uint32_t index, int from, int to) {
            BT_UNROLL
            for (int step = from; step < min(to, LENGTH) && exists(step); step++)
                next[step] = epilogue.fetch(place<HALVES>(round_at<LENGTH>(index), step));
        };
        fetch(0, 0, LENGTH);

#pragma unroll 1
        for (uint32_t index = 0; index < TURNS * STEPS / LENGTH; index++) {
            const Round round = round_at<LENGTH>(index);
            const uint32_t group = round.turn % CONSUMERS;
            BT_UNROLL
            for (int step = 0; step < LENGTH && exists(step); step++)
                inputs[step] = next[step];
            if (round.top == 0)
                shared.piece_full[group].wait(round.turn / CONSUMERS % 2);
            BT_UNROLL
            for (int first = 0; first < LENGTH; first += BATCH) {
                fetch(index + 1, 2 * first, 2 * (first + BATCH));
                Vector<T> results[BATCH];
                BT_UNROLL
                for (int step = first; step < first + BATCH && exists(step); step++)
                    results[step - first] = result<HALVES>(round, step);
                if (round.top + (first + BATCH) * ROW_STEP == STEPS * ROW_STEP)
                    shared.piece_empty[group].arrive();
                BT_UNROLL
                for (int step = first; step < first + BATCH && exists(step); step++)
                    epilogue.finish(place<HALVES>(round, step), scaled(results[step - first]),
                                    inputs[step]);
            }
        }
    }
};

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

template <typename V>
BT_DEVICE void finish_tile(const Problem &problem, Shared &shared, const Work &work, float scale,
                           AmaxTracker<typename V::Out, V::FP8> &amax)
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
    for (uint32_t index = 0; Work work = shared.works[index % WORK_QUEUE]; index++)
        finish_tile<V>(problem, shared, work, scale, amax);
    if (V::FP8 && problem.args.maximum) {
        uint32_t greatest = amax.magnitude.of_warp();
        if (threadIdx.x % WARP == 0)
            contribute_amax(problem.amax, gridDim.x * (EPILOGUE_THREADS / WARP), greatest,
                            problem.args.maximum);
    }
}

} // namespace bt::sm90::gemm

#endif
