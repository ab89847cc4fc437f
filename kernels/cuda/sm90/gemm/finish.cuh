/* The warps that apply the epilogue to one tile while the next is multiplied. */
#ifndef BT_KERNELS_CUDA_SM90_GEMM_FINISH_CUH
#define BT_KERNELS_CUDA_SM90_GEMM_FINISH_CUH

#include "kernels/cuda/sm90/gemm/epilogue.cuh"
#include "kernels/cuda/sm90/gemm/problem.cuh"

namespace bt::sm90::gemm
{

/* Takes a block's tile from the multipliers, a piece from each in turn. Of a piece, a thread has
 * one vector in every ROW_STEP-th row. The steps past the piece's end are skipped. */
template <typename T>
struct Drain {
    static constexpr int ROW_STEP = FINISHERS / PIECE_VECTORS, STEPS = 12;
    static constexpr int TURNS = PIECES<T> * MULTIPLIERS;

    Shared &shared;
    uint32_t stride;
    int rows, columns; /* from the tile's corner to the product's edges */
    const uint32_t own_row = (threadIdx.x - MULTIPLIERS * WARPGROUP) / PIECE_VECTORS;
    const uint32_t own_vector = threadIdx.x % PIECE_VECTORS;

    BT_DEVICE static constexpr bool exists(int step)
    {
        return step * ROW_STEP < MULTIPLIER_ROWS;
    }

    BT_DEVICE Place place(uint32_t turn, int step) const
    {
        int top = turn % MULTIPLIERS * MULTIPLIER_ROWS, row = top + own_row;
        int column = turn / MULTIPLIERS * PIECE_COLUMNS<T> + own_vector * WIDE<T>;
        int rows_left =
            column < columns && turn < TURNS ? min(rows, top + MULTIPLIER_ROWS) - row : 0;
        return {row * stride + column + step * ROW_STEP * stride, row + step * ROW_STEP,
                columns - column, step * ROW_STEP < rows_left};
    }

    /* The permutation repeats every four steps. */
    BT_DEVICE Vector<T> result(Piece &piece, int step) const
    {
        if ((step + 1) * ROW_STEP > MULTIPLIER_ROWS && own_row + step * ROW_STEP >= MULTIPLIER_ROWS)
            return {};
        uint32_t offset = Piece::offset<T>(own_row + step % 4 * ROW_STEP, own_vector);
        return load_packed<T, WIDE<T>>(piece.at(offset),
                                       step / 4 * 4 * ROW_STEP * PIECE_COLUMNS<T>);
    }

    /* Inputs are requested AHEAD steps before their use, as far as registers allow. Without them
     * a whole piece fits the registers, which frees its place at once. */
    template <typename Epilogue>
    BT_DEVICE void through(Epilogue epilogue) const
    {
        using Input = decltype(epilogue.fetch({}));
        constexpr int AHEAD = sizeof(Input) > 16 ? STEPS / 2 : STEPS;
        constexpr int BATCH = sizeof(Input) < 16 ? STEPS : 3;
        Input inputs[AHEAD];
        auto fetch = [&](uint32_t turn, int step) {
            if (exists(step % STEPS))
                inputs[step % AHEAD] = epilogue.fetch(place(turn + step / STEPS, step % STEPS));
        };
        BT_UNROLL
        for (int step = 0; step < AHEAD; step++)
            fetch(0, step);

#pragma unroll 1
        for (uint32_t turn = 0; turn < TURNS; turn++) {
            const uint32_t group = turn % MULTIPLIERS;
            shared.piece_full[group].wait(turn / MULTIPLIERS % 2);
            BT_UNROLL
            for (int first = 0; first < STEPS; first += BATCH) {
                Vector<T> results[BATCH];
                BT_UNROLL
                for (int step = first; step < first + BATCH && exists(step); step++)
                    results[step - first] = result(shared.pieces[group], step);
                if (first + BATCH == STEPS)
                    shared.piece_empty[group].arrive();
                BT_UNROLL
                for (int step = first; step < first + BATCH && exists(step); step++)
                    epilogue.finish(place(turn, step), results[step - first], inputs[step % AHEAD]);
                BT_UNROLL
                for (int step = first; step < first + BATCH; step++)
                    fetch(turn, step + AHEAD);
            }
        }
    }
};

/* array + offset. Left to itself, the compiler would add the offset anew to every place. */
template <typename T>
BT_DEVICE T *from(const void *array, int64_t offset)
{
    T *corner = static_cast<T *>(const_cast<void *>(array)) + offset;
    asm("" : "+l"(corner));
    __builtin_assume(__isGlobal(corner));
    return corner;
}

template <typename V>
BT_DEVICE void finish_tile(const Problem &problem, Shared &shared, const Work &work)
{
    using T = typename V::Out;
    const bt_gemm_args &args = problem.args;
    const int down = block_rank() * BLOCK_ROWS, top = work.row + down;
    const int64_t corner = top * args.out_stride + work.column;
    const bool swiglu = args.function == BT_ACTIVATE_SWIGLU;
    T *out = from<T>(args.out, corner);
    Drain<T> drain = {shared, uint32_t(args.out_stride), int(args.m) - top,
                      int(args.n) - work.column};

    if constexpr (V::MAY_SPLIT) {
        if (work.slot != NO_SLOT) {
            drain.stride = TILE;
            return drain.through(Store<T>{{}, from<T>(problem.slots[work.slot].sums, down * TILE)});
        }
    }
    if (V::ACTIVATES && problem.shifts)
        return drain.through(Exponentiate<T>{out, from<float>(problem.shifts, top)});
    if (V::ACTIVATES && args.epilogue == BT_EPILOGUE_ACTIVATE)
        return swiglu ? drain.through(Swiglu<T>{{}, out, from<T>(args.activated, corner / 2)})
                      : drain.through(Gelu<T>{{}, out, from<T>(args.activated, corner)});
    if (V::DIFFERENTIATES && args.epilogue == BT_EPILOGUE_GRADIENT)
        return swiglu ? drain.through(SwigluGradient<T>{from<T>(out, corner),
                                                        from<T>(args.saved, 2 * corner)})
                      : drain.through(GeluGradient<T>{out, from<T>(args.saved, corner)});
    if (drain.columns < TILE && drain.columns % WIDE<T>)
        return drain.through(
            Ragged<T>{{}, out, args.addend ? from<T>(args.addend, corner) : nullptr});
    if constexpr (std::is_same_v<T, float>) {
        if (args.addend == args.out)
            return drain.through(Accumulate{{}, out});
    }
    if (args.addend)
        return drain.through(Add<T>{out, from<T>(args.addend, corner)});
    drain.through(Store<T>{{}, out});
}

template <typename V>
BT_DEVICE void finish_tiles(const Problem &problem, Shared &shared)
{
    for (uint32_t index = 0; Work work = shared.works[index % AGENDA]; index++)
        finish_tile<V>(problem, shared, work);
}

} // namespace bt::sm90::gemm

#endif
