/* A consumer warpgroup, which issues the wgmmas and adds the bias. A Sink gets each tile's sums:
 *     advance     between blocks of k, goes on with the tile before
 *     make_room   gets ready for the next, while its last wgmmas run
 *     take        takes the sums, while the tensor cores wait
 *     finish      ends the last tile */
#ifndef BT_KERNELS_CUDA_SM90_GEMM_MULTIPLY_CUH
#define BT_KERNELS_CUDA_SM90_GEMM_MULTIPLY_CUH

#include "kernels/cuda/sm90/gemm/a_sums.cuh"
#include "kernels/cuda/sm90/gemm/handover.cuh"
#include "kernels/cuda/sm90/gemm/tma_sum.cuh"

namespace bt::sm90::gemm
{

template <typename V>
using Sink = std::conditional_t<V::TMA_SUM, TmaSum<V>, Handover<V>>;

template <typename V>
struct Consumer {
    const Problem &problem;
    Shared &shared;
    const int warp;
    const uint32_t lane = threadIdx.x % WARP;
    Ring<STAGES> ring = {};
    Mma<V> mma = {};
    Sink<V> sink = {problem, shared, warp};

    BT_DEVICE void run()
    {
        const float scale = scale_of<V>(problem);
        int blocks = blocks_of(0);
        for (uint32_t index = 0; blocks > 0; index++) {
            const Work &work = shared.works[index % WORK_QUEUE];
            ASums<V> a_sums(problem, work);
            uint32_t last_stage = has_rows(work) ? multiply(blocks, a_sums) : pass_by(blocks);
            /* All that does not need the sums is done while the last wgmmas run. */
            a_sums.finish(problem, work);
            blocks = blocks_of(index + 1);
            sink.make_room(work);
            mma.finish();
            release(last_stage);
            if (problem.args.bias)
                add_bias(shared.bias[index % 2], scale);
            sink.take(mma.sums);
        }
        sink.finish();
    }

    /* The shuffle tells the compiler that the whole warp loops alike. */
    BT_DEVICE int blocks_of(uint32_t index) const
    {
        const Work &work = shared.works[index % WORK_QUEUE];
        return __shfl_sync(ALL_LANES, work.end - work.begin, 0);
    }

    /* Returns the stage that the last wgmmas are still reading. */
    BT_DEVICE uint32_t multiply(int blocks, ASums<V> &a_sums)
    {
        uint32_t previous = 0;
        for (int block = 0; block < blocks; block++, ring.advance()) {
            shared.stage_full[ring.stage].wait(ring.parity);
            const Stage &stage = shared.stages[ring.stage];
            mma.start(stage.a + warp / GROUP_WARPS * CONSUMER_ROWS * ROW_BYTES, stage, block > 0);
            wgmma_wait<1>();
            if (block > 0)
                release(previous);
            previous = ring.stage;
            a_sums.add(stage);
            sink.advance(block, blocks);
        }
        return previous;
    }

    /* An expert's last strip is half empty on average, and a GPU at its power limit turns the
     * energy that is saved there into speed. */
    BT_DEVICE bool has_rows(const Work &work) const
    {
        const int first = work.row + block_rank() * BLOCK_ROWS + warp / GROUP_WARPS * CONSUMER_ROWS;
        return !V::A_K_MAJOR || V::TF32 || __any_sync(ALL_LANES, first < work.rows_end);
    }

    BT_DEVICE uint32_t pass_by(int blocks)
    {
        uint32_t previous = 0;
        for (int block = 0; block < blocks; block++, ring.advance()) {
            shared.stage_full[ring.stage].wait(ring.parity);
            if (block > 0)
                release(previous);
            previous = ring.stage;
            sink.advance(block, blocks);
        }
        return previous;
    }

    /* Both blocks write into a stage, so both must hear that it is free. */
    BT_DEVICE void release(uint32_t stage)
    {
        __syncwarp();
        if (lane < CLUSTER)
            shared.stage_empty[stage].arrive_in(lane);
    }

    /* Without a bias, scaling is left to the epilogue. */
    BT_DEVICE void add_bias(const float *biases, float scale)
    {
        BT_UNROLL
        for (int pair = 0; pair < V::COLUMNS / 4; pair++) {
            float2 bias = reinterpret_cast<const float2 *>(biases)[pair / 2 * 4 + lane % 4];
            mma.sums[2 * pair] = fmaf(mma.sums[2 * pair], scale, bias.x);
            mma.sums[2 * pair + 1] = fmaf(mma.sums[2 * pair + 1], scale, bias.y);
        }
    }
};

} // namespace bt::sm90::gemm

#endif
