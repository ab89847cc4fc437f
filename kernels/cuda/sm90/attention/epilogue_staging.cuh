/* Epilogue staging: a warp's 16 rows of a result pass through shared memory to a TMA store. */
#ifndef BT_KERNELS_CUDA_SM90_ATTENTION_EPILOGUE_STAGING_CUH
#define BT_KERNELS_CUDA_SM90_ATTENTION_EPILOGUE_STAGING_CUH

#include "kernels/cuda/sm90/attention/registers.cuh"

namespace bt::sm90::attention
{

/* A panel of the rows, as TMA stores it. */
template <typename T>
struct alignas(TILE_ALIGNMENT) StagedPanel {
    static constexpr int COLUMNS = ROW_BYTES / sizeof(T);
    char bytes[WARP_ROWS * ROW_BYTES];

    /* The head has `columns` from this panel's first on. */
    BT_DEVICE void send(const float *sums, const CUtensorMap &map, Head head, int column,
                        int columns, int token)
    {
        fill(sums, threadIdx.x % WARP, columns);
        fence_async_shared();
        __syncwarp();
        if (elect_one()) {
            store_heads(map, bytes, head, column, token);
            commit_stores();
        }
        __syncwarp();
    }

  private:
    BT_DEVICE float4 &piece(int row, int index)
    {
        return *reinterpret_cast<float4 *>(bytes + swizzled_offset(row, index));
    }

    BT_DEVICE void fill(const float *sums, int lane, int columns)
    {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if constexpr (is_bf16<T>) {
                if (16 * i >= columns)
                    break;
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

/* BUFFERS panels on their way out, used in rotation. */
template <typename T, int BUFFERS>
struct EpilogueStaging {
    StagedPanel<T> buffers[BUFFERS];

    /* Stores the warp's part of the tile at `first`. RESULT counts the item's results. */
    template <int RESULT = 0, int WIDTH>
    BT_DEVICE void send(Sums<WIDTH> &sums, const CUtensorMap &map, Head head, int first)
    {
        constexpr int COLUMNS = StagedPanel<T>::COLUMNS, PANELS = (WIDTH + COLUMNS - 1) / COLUMNS;
#pragma unroll
        for (int panel = 0; panel < PANELS; panel++) {
            wait_stores_read<BUFFERS - 1>();
            __syncwarp();
            buffers[(RESULT * PANELS + panel) % BUFFERS].send(
                sums.value + panel * COLUMNS / 2, map, head, panel * COLUMNS,
                WIDTH - panel * COLUMNS, first + warp_row());
        }
    }
};

} // namespace bt::sm90::attention

#endif
