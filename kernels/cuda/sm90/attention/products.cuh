/* A warpgroup's two products, resident rows with streamed ones and weights with streamed rows, and
 * the way out for their result. */
#ifndef BT_KERNELS_CUDA_SM90_ATTENTION_PRODUCTS_CUH
#define BT_KERNELS_CUDA_SM90_ATTENTION_PRODUCTS_CUH

#include "kernels/cuda/sm90/attention/registers.cuh"

namespace bt::sm90::attention
{

/* Resident rows that stay in their tile. Holding them in registers instead halves what a product
 * of 64 columns reads from shared memory. */
template <typename T, int WIDTH>
struct InPlace {
    const Tile<T, WIDTH> *tile;

    BT_DEVICE void load(const Tile<T, WIDTH> &rows)
    {
        tile = &rows;
    }

    BT_DEVICE uint64_t slice(int index) const
    {
        return tile->across(index);
    }
};

/* Starts scores = resident * streamed^T. */
template <typename Resident, typename T, int WIDTH>
BT_DEVICE void start_scores(Sums<TOKENS> &scores, const Resident &resident,
                            const Tile<T, WIDTH> &streamed)
{
    multiply<T, false, false>(scores, resident.slice(0), streamed.across(0));
#pragma unroll
    for (int i = 1; i < Fragments<T, WIDTH>::SLICES; i++)
        multiply<T, true, false>(scores, resident.slice(i), streamed.across(i));
}

/* Starts result += weights * streamed. */
template <int WIDTH>
BT_DEVICE void start_mix(Sums<WIDTH> &result, const Fragments<bf16, TOKENS> &weights,
                         const Tile<bf16, WIDTH> &streamed)
{
#pragma unroll
    for (int i = 0; i < weights.SLICES; i++)
        multiply<bf16, true, true>(result, weights.slice(i), streamed.down(i));
}

/* wgmma cannot contract tf32 down a tile, so this one is done on return, by mma.sync. The columns
 * of each panel come out in the order that 16-byte loads give, which Outbox undoes. */
template <int WIDTH>
BT_DEVICE void start_mix(Sums<WIDTH> &result, const Fragments<float, TOKENS> &weights,
                         const Tile<float, WIDTH> &streamed)
{
    const auto load = [&](int panel, int row) {
        return *static_cast<const Words<4> *>(__builtin_assume_aligned(
            streamed.piece(panel, thread_column() + row, threadIdx.x % WARP / QUAD), 16));
    };
#pragma unroll
    for (int i = 0; i < weights.SLICES; i++) {
#pragma unroll
        for (int panel = 0; panel < streamed.PANELS; panel++) {
            const Words<4> even = load(panel, 8 * i), odd = load(panel, 8 * i + 1);
#pragma unroll
            for (int n = 0; n < 4; n++)
                Tf32Math::multiply_add(result.value + 16 * panel + 4 * n, weights.slice(i),
                                       {even.word[n], odd.word[n]});
        }
    }
}

/* Room for a warp to turn a panel of its 16 rows into whole lines of memory. */
template <typename T>
struct alignas(TILE_ALIGNMENT) Outbox {
    static constexpr int PANEL = ROW_BYTES / sizeof(T);
    char bytes[16 * ROW_BYTES];

    /* Stores the warp's part of the 64 rows from `first` on, each times its factor. */
    template <int WIDTH>
    BT_DEVICE void send(Sums<WIDTH> &sums, const float (&factors)[2], const bt_attention_args &args,
                        const bt_heads &heads, Head head, int first)
    {
        const int lane = threadIdx.x % WARP, column = lane % 8 * (PANEL / 8);
        const int top = first + warp_row() + lane / 8;
        T *line = static_cast<T *>(heads.data) + head.offset(args, heads) +
                  top * heads.token_stride + column;
        sums.each([&](int i, int row, int) { sums[i] *= factors[row]; });
#pragma unroll
        for (int left = 0; left < WIDTH; left += PANEL) {
            __syncwarp();
            fill(sums.value + left / 2, lane);
            __syncwarp();
#pragma unroll
            for (int row = 0; row < 16; row += 4) {
                const float4 x = piece(row + lane / 8, lane % 8);
                if (top + row < int(args.sequence) && left + column < int(args.width))
                    *reinterpret_cast<float4 *>(line + row * heads.token_stride + left) = x;
            }
        }
    }

  private:
    BT_DEVICE float4 &piece(int row, int index)
    {
        return *reinterpret_cast<float4 *>(bytes + swizzled_offset(row, index));
    }

    BT_DEVICE void fill(const float *sums, int lane)
    {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if constexpr (is_bf16<T>) {
                const float *x = sums + 8 * i;
                asm volatile(
                    "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                        shared_address(&piece(lane % 16, 2 * i + lane / 16))),
                    "r"(pack_bf16(x[0], x[1])), "r"(pack_bf16(x[2], x[3])),
                    "r"(pack_bf16(x[4], x[5])), "r"(pack_bf16(x[6], x[7]))
                    : "memory");
            } else {
                piece(lane / QUAD + i / 2 * 8,
                      thread_column() + i % 2) = {sums[i], sums[i + 4], sums[i + 8], sums[i + 12]};
            }
        }
    }
};

} // namespace bt::sm90::attention

#endif
