/* The producer: one thread, which fills the stages by TMA. */
#ifndef BT_KERNELS_CUDA_SM90_GEMM_LOAD_CUH
#define BT_KERNELS_CUDA_SM90_GEMM_LOAD_CUH

#include "kernels/cuda/sm90/gemm/problem.cuh"

namespace bt::sm90::gemm
{

/* Calls copy(destination, x, y) for each box of a panel. */
template <typename V, bool K_MAJOR, typename Copy>
BT_DEVICE void each_box(unsigned char *panel, int first, int depth, Copy copy)
{
    if constexpr (K_MAJOR) {
        copy(panel, depth, first);
    } else {
        BT_UNROLL
        for (int i = 0; i < BLOCK_ROWS; i += V::BLOCK_K)
            copy(panel + i * ROW_BYTES, first + i, depth);
    }
}

/* Each block fetches its own rows of a, and half of b for the whole cluster. */
template <typename V>
BT_DEVICE void load_operands(const Problem &problem, Shared &shared)
{
    const int offset = block_rank() * BLOCK_ROWS;
    Ring<STAGES> ring;
    for (uint32_t index = 0; Work work = shared.works[index % WORK_QUEUE]; index++) {
        const int b_row =
            work.column * (TILE / V::COLUMNS) + offset + work.group * problem.groups.b_rows;
        const int b_depth = work.group * problem.groups.b_depth;
        for (int block = work.begin; block < work.end; block++, ring.advance()) {
            Stage &stage = shared.stages[ring.stage];
            Barrier *full = &shared.stage_full[ring.stage];
            shared.stage_empty[ring.stage].wait(ring.parity ^ 1);
            bool with_bias = problem.args.bias && block + 1 == work.end;
            full->arrive_expecting(sizeof(Stage) + (with_bias ? sizeof shared.bias[0] : 0));
            const bool low = block >= problem.main_blocks;
            const int depth = (block - (low ? problem.main_blocks : 0)) * V::BLOCK_K;
            const CUtensorMap *a = low ? &problem.low_a : &problem.a;
            const CUtensorMap *b = low ? &problem.low_b : &problem.b;
            each_box<V, V::A_K_MAJOR>(stage.a, work.row + offset, depth,
                                      [&](void *to, int x, int y) { load_box(to, a, full, x, y); });
            each_box<V, V::B_K_MAJOR>(stage.b[block_rank()], b_row, b_depth + depth,
                                      [&](void *to, int x, int y) {
                                          multicast_box(to, b, full, (1 << CLUSTER) - 1, x, y);
                                      });
            if (with_bias)
                load_box(shared.bias[index % 2], &problem.bias, full, work.column, 0);
            if (block == work.begin)
                post_work<V>(problem, shared, index + LOOKAHEAD);
        }
    }
    /* The block must outlive the other one's last arrivals. */
    for (int i = 0; i < STAGES; i++, ring.advance())
        shared.stage_empty[ring.stage].wait(ring.parity ^ 1);
}

} // namespace bt::sm90::gemm

#endif
