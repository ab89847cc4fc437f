/* The warps that finish one tile while the next is multiplied. They see the results as rows
 * of 16-byte vectors, so each epilogue is a pointwise kernel: `fetch` reads what it needs from
 * memory, and `finish` combines that with r and writes. */
#ifndef BT_KERNELS_CUDA_SM90_GEMM_EPILOGUE_CUH
#define BT_KERNELS_CUDA_SM90_GEMM_EPILOGUE_CUH

#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/sm90/gemm/problem.cuh"

namespace bt::sm90::gemm
{

template <typename T>
using Vector = Packed<T, WIDE<T>>;

template <typename T>
struct Store {
    static constexpr bool FETCHES = false;
    T *out;

    BT_DEVICE void finish(int64_t at, Vector<T> r) const
    {
        *reinterpret_cast<Vector<T> *>(out + at) = r;
    }
};

template <typename T>
struct Add {
    static constexpr bool FETCHES = true;
    const bt_gemm_args &args;

    BT_DEVICE Vector<T> fetch(int64_t at) const
    {
        return load_packed<T, WIDE<T>>(args.addend, at);
    }

    BT_DEVICE void finish(int64_t at, Vector<T> r, Vector<T> addend) const
    {
        auto total = r.unpack();
        total += addend.unpack();
        store<T>(args.out, at, total);
    }
};

/* For the piece in which the rows end within a vector. */
template <typename T>
struct Ragged {
    static constexpr bool FETCHES = false;
    const bt_gemm_args &args;
    int remaining;

    BT_DEVICE void finish(int64_t at, Vector<T> r) const
    {
        auto values = r.unpack();
        BT_UNROLL
        for (int i = 0; i < WIDE<T>; i++) {
            if (i < remaining)
                store<T, 1>(args.out, at + i,
                            {values[i] + load_addend<T, 1>(args.addend, at + i)[0]});
        }
    }
};

template <typename T, bt_activate FUNCTION>
struct Activate {
    static constexpr bool FETCHES = false;
    const bt_gemm_args &args;

    BT_DEVICE void finish(int64_t at, Vector<T> r) const
    {
        Store<T>{static_cast<T *>(args.out)}.finish(at, r);
        if constexpr (FUNCTION == BT_ACTIVATE_SWIGLU)
            store<T>(args.activated, at >> 1, swiglu<T>(r.unpack()));
        else
            store<T>(args.activated, at, activate<T>(FUNCTION, r.unpack()));
    }
};

template <typename T, bt_activate FUNCTION>
struct Gradient {
    static constexpr bool FETCHES = true;
    static constexpr int SPREAD = FUNCTION == BT_ACTIVATE_SWIGLU ? 2 : 1;
    using Saved = Packed<T, SPREAD * WIDE<T>>;
    const bt_gemm_args &args;

    BT_DEVICE Saved fetch(int64_t at) const
    {
        return load_packed<T, SPREAD * WIDE<T>>(args.saved, SPREAD * at);
    }

    BT_DEVICE void finish(int64_t at, Vector<T> r, Saved saved) const
    {
        if constexpr (FUNCTION == BT_ACTIVATE_SWIGLU)
            store<T>(args.out, 2 * at, swiglu_gradient<T>(saved.unpack(), r.unpack()));
        else
            store<T>(args.out, at, gradient<T>(FUNCTION, saved.unpack(), r.unpack()));
    }
};

constexpr int ROW_STEP = FINISHERS / PIECE_VECTORS;

BT_DEVICE int finisher_row()
{
    return threadIdx.x / PIECE_VECTORS - MULTIPLIERS * WARPGROUP / PIECE_VECTORS;
}

/* One thread's vectors in one piece: a column of them, in every ROW_STEP-th row. */
template <typename T>
struct Drain {
    static constexpr int STEPS = (MULTIPLIER_ROWS + ROW_STEP - 1) / ROW_STEP;

    Shared &shared;
    int group;
    uint32_t parity;
    int64_t first, step; /* in elements of r */
    int rows;            /* of the piece that lie within the product, in this column */

    BT_DEVICE Vector<T> result(int i) const
    {
        return load_packed<T, WIDE<T>>(
            shared.pieces[group].template at<T>(finisher_row() + i * ROW_STEP,
                                                threadIdx.x % PIECE_VECTORS),
            0);
    }

    /* In a whole piece, only the last step needs a test. */
    BT_DEVICE static bool exists(int i)
    {
        return i + 1 < STEPS || (i < STEPS && finisher_row() + i * ROW_STEP < MULTIPLIER_ROWS);
    }

    template <typename Epilogue>
    BT_DEVICE void through(Epilogue epilogue) const
    {
        if (!__all_sync(ALL_LANES, rows == MULTIPLIER_ROWS))
            through_edge(epilogue);
        else if constexpr (Epilogue::FETCHES)
            through_fetching(epilogue);
        else
            through_registers(epilogue);
    }

    template <typename Epilogue>
    BT_DEVICE void through_edge(Epilogue epilogue) const
    {
        shared.piece_full[group].wait(parity);
#pragma unroll 1
        for (int i = 0; finisher_row() + i * ROW_STEP < rows; i++) {
            if constexpr (Epilogue::FETCHES)
                epilogue.finish(first + i * step, result(i), epilogue.fetch(first + i * step));
            else
                epilogue.finish(first + i * step, result(i));
        }
        shared.piece_empty[group].arrive();
    }

    /* With no inputs to hold, registers take the whole piece and free its place at once. */
    template <typename Epilogue>
    BT_DEVICE void through_registers(Epilogue epilogue) const
    {
        Vector<T> results[STEPS];
        shared.piece_full[group].wait(parity);
        BT_UNROLL
        for (int i = 0; i < STEPS; i++)
            results[i] = exists(i) ? result(i) : Vector<T>{};
        shared.piece_empty[group].arrive();
        BT_UNROLL
        for (int i = 0; i < STEPS; i++) {
            if (exists(i))
                epilogue.finish(first + i * step, results[i]);
        }
    }

    /* The inputs are requested before the results have come, as many as registers allow. */
    template <typename Epilogue>
    BT_DEVICE void through_fetching(Epilogue epilogue) const
    {
        using Input = decltype(epilogue.fetch(0));
        constexpr int BATCH = sizeof(Input) > 16 ? (STEPS + 1) / 2 : STEPS;
        BT_UNROLL
        for (int top = 0; top < STEPS; top += BATCH) {
            Input inputs[BATCH];
            BT_UNROLL
            for (int i = top; i < top + BATCH; i++)
                inputs[i - top] = exists(i) ? epilogue.fetch(first + i * step) : Input{};
            if (top == 0)
                shared.piece_full[group].wait(parity);
            BT_UNROLL
            for (int i = top; i < top + BATCH; i++) {
                if (exists(i))
                    epilogue.finish(first + i * step, result(i), inputs[i - top]);
            }
        }
        shared.piece_empty[group].arrive();
    }

    template <template <typename, bt_activate> class Epilogue>
    BT_DEVICE void through_function(const bt_gemm_args &args) const
    {
        if (args.function == BT_ACTIVATE_SWIGLU)
            through(Epilogue<T, BT_ACTIVATE_SWIGLU>{args});
        else
            through(Epilogue<T, BT_ACTIVATE_GELU_TANH>{args});
    }
};

template <typename V>
BT_DEVICE void finish_piece(const Problem &problem, Shared &shared, const Work &work, int piece,
                            int group)
{
    using T = typename V::Out;
    const bt_gemm_args &args = problem.args;
    int down = block_rank() * BLOCK_ROWS + group * MULTIPLIER_ROWS;
    int across = piece * PIECE_COLUMNS<T> + threadIdx.x % PIECE_VECTORS * WIDE<T>;
    int top = work.row + down, column = work.column + across, n = args.n;
    Drain<T> drain = {shared,
                      group,
                      piece % 2u,
                      (top + finisher_row()) * args.out_stride + column,
                      ROW_STEP * args.out_stride,
                      column < n ? min(int(args.m) - top, MULTIPLIER_ROWS) : 0};
    T *out = static_cast<T *>(args.out);
    if constexpr (V::MAY_SPLIT) {
        if (work.slot != NO_SLOT) {
            drain.first = (down + finisher_row()) * TILE + across;
            drain.step = ROW_STEP * TILE;
            return drain.through(Store<T>{problem.slots[work.slot].sums[0]});
        }
    }
    if constexpr (V::ACTIVATES) {
        if (args.epilogue == BT_EPILOGUE_ACTIVATE)
            return drain.template through_function<Activate>(args);
    }
    if constexpr (V::DIFFERENTIATES) {
        if (args.epilogue == BT_EPILOGUE_GRADIENT)
            return drain.template through_function<Gradient>(args);
    }
    if (n % WIDE<T> && work.column + (piece + 1) * PIECE_COLUMNS < T >> n)
        drain.through_edge(Ragged<T>{args, n - column});
    else if (args.addend)
        drain.through(Add<T>{args});
    else
        drain.through(Store<T>{out});
}

template <typename V>
BT_DEVICE void finish_tiles(const Problem &problem, Shared &shared)
{
    for (int index = 0; Work work = work_at<V>(problem, index); index++) {
#pragma unroll 1
        for (int i = 0; i < PIECES<typename V::Out> * MULTIPLIERS; i++)
            finish_piece<V>(problem, shared, work, i / MULTIPLIERS, i % MULTIPLIERS);
    }
}

} // namespace bt::sm90::gemm

#endif
