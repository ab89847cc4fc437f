/* The epilogue of a weight gradient, whose fp32 tile is too large to hand over quickly. Each
 * consumer warp passes its rows through its own staging buffer, a box at a time, and TMA stores
 * them or adds them to what is there. The cache does the addition, once for each element, so there
 * is no order that could vary. The first boxes leave while the tensor cores wait. The others stay
 * in registers, and leave between the next tile's wgmmas. */
#ifndef BT_KERNELS_CUDA_SM90_GEMM_TMA_SUM_CUH
#define BT_KERNELS_CUDA_SM90_GEMM_TMA_SUM_CUH

#include "kernels/cuda/sm90/gemm/mma.cuh"

namespace bt::sm90::gemm
{

template <typename V>
struct TmaSum {
    static constexpr int BOX_COLUMNS = ROW_BYTES / sizeof(float), BOXES = TILE / BOX_COLUMNS;
    static constexpr int BOX_BYTES = WARP_ROWS * ROW_BYTES, BUFFERS = STAGING_BYTES / BOX_BYTES;
    static constexpr int HELD = 5;
    using Box = Floats<BOX_BYTES / sizeof(float) / WARP>;

    const Problem &problem;
    Shared &shared;
    const int warp;
    const float scale = problem.args.bias ? 1.0f : scale_of<V>(problem);
    const uint32_t lane = threadIdx.x % WARP;
    /* Lanes of odd rows write the two halves of a box in the other order, which avoids bank
     * conflicts. */
    const bool odd = lane & 4;
    const uint32_t first_place = swizzled_offset(lane / 4, lane % 4 / 2 + 4 * odd) + lane % 2 * 8;
    int3 corner = {};
    bool to_slot = false;
    int sent = HELD;
    Box held[HELD] = {};

    /* The held boxes are spread over the first three quarters of the tile. */
    BT_DEVICE void advance(int block, int blocks)
    {
        if (sent < HELD && 4 * HELD * (block + 1) >= 3 * (sent + 1) * blocks)
            send_next();
    }

    /* The shuffles put the corner in uniform registers, where TMA takes it from. */
    BT_DEVICE void make_room(const Work &work)
    {
        send_rest();
        const auto same = [](int x) { return __shfl_sync(ALL_LANES, x, 0); };
        const int slot = same(work.slot), down = block_rank() * BLOCK_ROWS + warp * WARP_ROWS;
        to_slot = slot != NO_SLOT;
        corner = {same(to_slot ? 0 : work.column), same(to_slot ? down : work.row + down),
                  same(to_slot ? slot : work.group)};
    }

    BT_DEVICE void take(const Sums &sums)
    {
        BT_UNROLL
        for (int box = 0; box < BUFFERS; box++)
            send(box_of(sums, box), box);
        BT_UNROLL
        for (int i = 0; i < HELD; i++) {
            held[i] = box_of(sums, BOXES - HELD + i);
            pin_registers(held[i].items);
        }
        BT_UNROLL
        for (int box = BUFFERS; box < BOXES - HELD; box++)
            send(box_of(sums, box), box);
        sent = 0;
    }

    BT_DEVICE void finish()
    {
        send_rest();
        wait_stores_read<0>();
    }

  private:
    BT_DEVICE Box box_of(const Sums &sums, int index) const
    {
        Box box;
        BT_UNROLL
        for (int i = 0; i < 16; i++)
            box[i] = odd ? sums[16 * index + (i ^ 8)] : sums[16 * index + i];
        return box;
    }

    BT_DEVICE void send_next()
    {
        BT_UNROLL
        for (int i = 0; i < HELD; i++)
            if (i == sent)
                send(held[i], BOXES - HELD + i);
        sent++;
    }

    BT_DEVICE void send_rest()
    {
#pragma unroll 1
        while (sent < HELD)
            send_next();
    }

    BT_DEVICE void send(const Box &box, int index)
    {
        unsigned char *buffer = shared.stagings[warp] + index % BUFFERS * BOX_BYTES;
        wait_stores_read<BUFFERS - 1>();
        __syncwarp();
        BT_UNROLL
        for (int pair = 0; pair < 8; pair++)
            *reinterpret_cast<float2 *>(buffer + pair % 2 * TILE_ALIGNMENT +
                                        (first_place ^ pair / 2 * 32)) = {
                box[2 * pair] * scale, box[2 * pair + 1] * scale};
        fence_async_shared();
        __syncwarp();
        if (elect_one()) {
            const int x = corner.x + index * BOX_COLUMNS;
            if (problem.args.addend && !to_slot)
                add_box(&problem.out, buffer, x, corner.y, corner.z);
            else
                store_box(to_slot ? &problem.slot_sums : &problem.out, buffer, x, corner.y,
                          corner.z);
            commit_stores();
        }
    }
};

} // namespace bt::sm90::gemm

#endif
