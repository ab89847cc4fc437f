/* How the epilogue's warps pass a tile through an epilogue. */
#ifndef BT_KERNELS_CUDA_SM90_GEMM_DRAIN_CUH
#define BT_KERNELS_CUDA_SM90_GEMM_DRAIN_CUH

#include "kernels/cuda/sm90/gemm/epilogue.cuh"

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
    uint32_t apart = PIECE_COLUMNS<T> / 2; /* the halves of a vector; a power of two */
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

    /* Within a piece. */
    template <bool HALVES>
    BT_DEVICE uint32_t thread_column() const
    {
        const uint32_t half = thread_vector * WIDE<T> / 2;
        return half + (HALVES ? half & -apart : half);
    }

    template <bool HALVES>
    BT_DEVICE Place place(Round round, int step) const
    {
        int first = round.turn % CONSUMERS * CONSUMER_ROWS, row = first + round.top + thread_row;
        int column = round.turn / CONSUMERS * PIECE_COLUMNS<T> + thread_column<HALVES>();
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
        const uint32_t column = thread_column<HALVES>();
        const uint32_t offset =
            Piece::offset<T>(thread_row + step % 4 * ROW_STEP, column / WIDE<T>) +
            column % WIDE<T> * sizeof(T);
        const unsigned char *from =
            shared.pieces[round.turn % CONSUMERS].at(0) +
            (round.top + step / 4 * 4 * ROW_STEP) * PIECE_COLUMNS<T> * sizeof(T);
        if constexpr (HALVES) {
            const HalfVector<T> halves[] = {
                load_packed<T, WIDE<T> / 2>(from + offset, 0),
                load_packed<T, WIDE<T> / 2>(from + (offset ^ apart * uint32_t{sizeof(T)}), 0)};
            return {halves[0].words[0], halves[0].words[1], halves[1].words[0], halves[1].words[1]};
        } else {
            return load_packed<T, WIDE<T>>(from + offset, 0);
        }
    }

    BT_DEVICE Vector<T> scaled(Vector<T> r) const
    {
        if constexpr (V::FP8) {
            BT_UNROLL
            for (auto &word : r.words) {
                if constexpr (std::is_same_v<T, bf16>)
                    word = multiply_bf16(word, pack_bf16(scale, scale));
                else
                    word *= scale;
            }
        }
        return r;
    }

    BT_DEVICE void await(Round round) const
    {
        shared.piece_full[round.turn % CONSUMERS].wait(round.turn / CONSUMERS % 2);
    }

    /* For heavy inputs and little arithmetic: the registers hold a whole piece's inputs, and each
     * batch of them is requested anew, for the next piece, as soon as it has been used. */
    template <typename Epilogue>
    BT_DEVICE void roll_through(Epilogue epilogue) const
    {
        constexpr int BATCH = V::FP8 ? 2 : 4;
        constexpr bool HALVES = TAKES_HALVES<Epilogue>;
        decltype(epilogue.fetch({})) inputs[STEPS];
        auto fetch = [&](uint32_t turn, int from, int to) {
            BT_UNROLL
            for (int step = from; step < to && exists(step); step++)
                inputs[step] = epilogue.fetch(place<HALVES>({turn, 0}, step));
        };
        fetch(0, 0, STEPS);

#pragma unroll 1
        for (uint32_t turn = 0; turn < TURNS; turn++) {
            const Round round = {turn, 0};
            await(round);
            BT_UNROLL
            for (int first = 0; first < STEPS; first += BATCH) {
                Vector<T> results[BATCH];
                BT_UNROLL
                for (int step = first; step < first + BATCH && exists(step); step++)
                    results[step - first] = result<HALVES>(round, step);
                if (first + BATCH == STEPS)
                    shared.piece_empty[turn % CONSUMERS].arrive();
                BT_UNROLL
                for (int step = first; step < first + BATCH && exists(step); step++)
                    epilogue.finish(place<HALVES>(round, step), scaled(results[step - first]),
                                    inputs[step]);
                fetch(turn + 1, first, first + BATCH);
            }
        }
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
                await(round);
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

} // namespace bt::sm90::gemm

#endif
