/* It has the tiles, stages and clusters of gemm_kernel.cu. One symmetric 2,048 x 2,048 result is 36
 * tiles for 66 clusters, so symmetry saves time only in a batch. */
#include "kernels/cuda/sm90/batched_gemm.cuh"

#include "kernels/cuda/sm90/gemm/load.cuh"
#include "kernels/cuda/sm90/gemm/multiply.cuh"
#include "kernels/workspace.h"

namespace bt::sm90
{
namespace
{

using gemm::BLOCK_ROWS, gemm::CLUSTER, gemm::CONSUMER_ROWS, gemm::CONSUMERS, gemm::STAGES,
    gemm::TILE;

/* fp16 lies in shared memory as bf16 does. */
using Halves = gemm::Variant<bf16, bf16, true, true>;
constexpr int BOX = Halves::BLOCK_K, GROUP_WARPS = WARPGROUP / WARP;

struct Batch {
    CUtensorMap a, b, out[BatchedGemm::MAX_OUTPUTS];
    BatchedGemm args;
    int tiles_down, tiles_across, tiles; /* of one matrix */
};

struct Memory {
    gemm::Stage stages[STAGES];
    unsigned char boxes[CONSUMERS][2][BOX * ROW_BYTES]; /* of results: as they are, and mirrored */
    Barrier full[STAGES], empty[STAGES];
};

struct Tile {
    int matrix, row, column;
};

/* The shorter side varies fastest, so that the clusters share the long operand's panels. */
BT_DEVICE Tile tile_at(const Batch &batch, int index)
{
    int down = 0, across = index % batch.tiles;
    if (batch.args.is_symmetric) {
        while (across > down)
            across -= ++down;
    } else if (batch.tiles_across <= batch.tiles_down) {
        down = across / batch.tiles_across, across %= batch.tiles_across;
    } else {
        down = across % batch.tiles_down, across /= batch.tiles_down;
    }
    return {index / batch.tiles, down * TILE, across * TILE};
}

template <typename Visit>
BT_DEVICE void each_tile(const Batch &batch, Visit visit)
{
    for (int index = blockIdx.x / CLUSTER; index < batch.args.count * batch.tiles;
         index += gridDim.x / CLUSTER)
        visit(tile_at(batch, index));
}

template <bool A_K_MAJOR, bool B_K_MAJOR>
BT_DEVICE void produce(const Batch &batch, Memory &memory)
{
    const int rank = gemm::block_rank(), offset = rank * BLOCK_ROWS;
    Ring<STAGES> ring;
    each_tile(batch, [&](Tile tile) {
        for (int depth = 0; depth < batch.args.k; depth += BOX, ring.advance()) {
            gemm::Stage &stage = memory.stages[ring.stage];
            Barrier *full = &memory.full[ring.stage];
            memory.empty[ring.stage].wait(ring.parity ^ 1);
            full->arrive_expecting(sizeof stage);
            gemm::each_box<Halves, A_K_MAJOR>(
                stage.a, tile.row + offset, depth,
                [&](void *to, int x, int y) { load_box(to, &batch.a, full, x, y, tile.matrix); });
            gemm::each_box<Halves, B_K_MAJOR>(
                stage.b[rank], tile.column + offset, depth, [&](void *to, int x, int y) {
                    multicast_box(to, &batch.b, full, (1 << CLUSTER) - 1, x, y, tile.matrix);
                });
        }
    });
    /* The block must outlive the other one's last arrivals. */
    for (int i = 0; i < STAGES; i++, ring.advance())
        memory.empty[ring.stage].wait(ring.parity ^ 1);
}

template <bool A_K_MAJOR, bool B_K_MAJOR>
BT_DEVICE void add_product(gemm::Sums &sums, uint64_t a, uint64_t b)
{
    asm volatile("{ .reg .pred add; setp.eq.b32 add, 0, 0;\n"
                 "wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16 " BT_SUM_NAMES
                 ", %128, %129, add, 1, 1, %130, %131; }"
                 : BT_SUMS_64(0), BT_SUMS_64(64)
                 : "l"(a), "l"(b), "n"(int{!A_K_MAJOR}), "n"(int{!B_K_MAJOR}));
}

/* Four 8 x 8 matrices. Each lane gives the place of one of their rows, as stored. */
template <bool TRANSPOSED>
BT_DEVICE void store_fragments(void *row, const uint32_t (&words)[4])
{
    if constexpr (TRANSPOSED)
        asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                         shared_address(row)),
                     "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                     : "memory");
    else
        gemm::store_matrices(row, words);
}

/* The sums start as the terms that are added, over alpha. `top` is the warpgroup's first row. */
BT_DEVICE void start_sums(const BatchedGemm &args, Tile tile, int top, gemm::Sums &sums)
{
    BT_UNROLL
    for (float &sum : sums)
        sum = 0.0f;
    if (!args.addend)
        return;
    const float beta = args.beta / args.alpha, diagonal = args.diagonal / args.alpha;
    const int upper = top + gemm::own_row<Halves>(0), left = tile.column + threadIdx.x % 4 * 2;
    const half *addend = static_cast<const half *>(args.addend) +
                         (int64_t{tile.matrix} * args.m + upper) * args.n + left;
    BT_UNROLL
    for (int pair = 0; pair < TILE / 4; pair++) {
        const int down = pair % 2 * 8, across = pair / 2 * 8;
        half2 stored = {};
        if (upper + down < args.m && left + across < args.n)
            stored = *reinterpret_cast<const half2 *>(addend + down * args.n + across);
        const float2 x = __half22float2(stored);
        sums[2 * pair] = fmaf(beta, x.x, upper - left == across - down ? diagonal : 0.0f);
        sums[2 * pair + 1] = fmaf(beta, x.y, upper - left == across - down + 1 ? diagonal : 0.0f);
    }
}

BT_DEVICE void store_sums(const Batch &batch, Memory &memory, int group, Tile tile, int top,
                          const gemm::Sums &sums)
{
    const BatchedGemm &args = batch.args;
    const int lane = threadIdx.x % WARP, warp = threadIdx.x % WARPGROUP / WARP;
    const int share = args.count / args.outputs;
    const CUtensorMap *map = &batch.out[tile.matrix / share];
    const bool mirrors = args.is_symmetric && tile.row != tile.column;
    const bool stores = threadIdx.x % WARPGROUP == 0;
    unsigned char *box = memory.boxes[group][0], *mirrored = memory.boxes[group][1];
    BT_UNROLL
    for (int left = 0; left < TILE; left += BOX) {
        if (stores)
            wait_stores_read<0>();
        named_sync(1 + group, WARPGROUP);
        BT_UNROLL
        for (int piece = 0; piece < BOX / 8; piece += 2) {
            uint32_t words[4];
            BT_UNROLL
            for (int i = 0; i < 4; i++) {
                const int at = left / 2 + piece * 4 + 2 * i;
                const float low = sums[at] * args.alpha, high = sums[at + 1] * args.alpha;
                words[i] = args.stores_bf16 ? pack_bf16(low, high) : pack_f16(low, high);
            }
            store_fragments<false>(box + swizzled_offset(warp * 16 + lane % 16, piece + lane / 16),
                                   words);
            if (mirrors)
                store_fragments<true>(mirrored + swizzled_offset((piece + lane / 16) * 8 + lane % 8,
                                                                 warp * 2 + lane / 8 % 2),
                                      words);
        }
        fence_async_shared();
        named_sync(1 + group, WARPGROUP);
        if (stores) {
            store_box(map, box, tile.column + left, top, tile.matrix % share);
            if (mirrors)
                store_box(map, mirrored, top, tile.column + left, tile.matrix % share);
            commit_stores();
        }
    }
}

template <bool A_K_MAJOR, bool B_K_MAJOR>
BT_DEVICE void consume(const Batch &batch, Memory &memory, int group)
{
    Ring<STAGES> ring;
    /* Both blocks write into a stage, so both must hear that it is free. */
    const auto release = [&](uint32_t stage) {
        __syncwarp();
        if (threadIdx.x % WARP < CLUSTER)
            memory.empty[stage].arrive_in(threadIdx.x % WARP);
    };
    each_tile(batch, [&](Tile tile) {
        const int top = tile.row + gemm::block_rank() * BLOCK_ROWS + group * CONSUMER_ROWS;
        gemm::Sums sums;
        start_sums(batch.args, tile, top, sums);
        pin_registers(sums);
        uint32_t previous = 0;
        int depth = 0;
        do {
            memory.full[ring.stage].wait(ring.parity);
            const gemm::Stage &stage = memory.stages[ring.stage];
            const unsigned char *a = stage.a + group * CONSUMER_ROWS * ROW_BYTES;
            wgmma_fence();
            BT_UNROLL
            for (int step = 0; step < gemm::STEPS; step++)
                add_product<A_K_MAJOR, B_K_MAJOR>(sums, gemm::operand<Halves, A_K_MAJOR>(a, step),
                                                  gemm::operand<Halves, B_K_MAJOR>(stage.b, step));
            wgmma_commit();
            wgmma_wait<1>();
            if (depth > 0)
                release(previous);
            previous = ring.stage;
            ring.advance();
        } while ((depth += BOX) < batch.args.k);
        wgmma_wait<0>();
        pin_registers(sums);
        release(previous);
        store_sums(batch, memory, group, tile, top, sums);
    });
    wait_stores_written<0>();
}

template <bool A_K_MAJOR, bool B_K_MAJOR>
__global__ __launch_bounds__(gemm::THREADS, 1)
    __cluster_dims__(CLUSTER) void batched_gemm_kernel(const __grid_constant__ Batch batch)
{
    extern __shared__ __align__(TILE_ALIGNMENT) unsigned char shared[];
    Memory &memory = *reinterpret_cast<Memory *>(shared);
    const int group = warp_index() / GROUP_WARPS;
    if (threadIdx.x == 0) {
        prefetch_map(&batch.a);
        prefetch_map(&batch.b);
        for (int stage = 0; stage < STAGES; stage++) {
            memory.full[stage].init(1);
            memory.empty[stage].init(CLUSTER * CONSUMERS * GROUP_WARPS);
        }
        fence_barrier_init();
    }
    cluster_sync();
    await_inputs();
    if (group == CONSUMERS) {
        shrink_registers<40>();
        if (warp_index() % GROUP_WARPS == 0 && elect_one())
            produce<A_K_MAJOR, B_K_MAJOR>(batch, memory);
    } else {
        grow_registers<232>();
        consume<A_K_MAJOR, B_K_MAJOR>(batch, memory, group);
    }
}

bt_fault map_stack(CUtensorMap *map, const void *data, int64_t count, int64_t rows, int64_t columns,
                   int box_rows)
{
    return make_tensor_map(
        map, sizeof(half), data,
        {{columns, 1, BOX}, {rows, columns, box_rows}, {count, rows * columns, 1}});
}

bt_fault map_operand(CUtensorMap *map, const BatchedGemm &args, const void *data, bool k_major,
                     int size)
{
    return k_major ? map_stack(map, data, args.count, size, args.k, BLOCK_ROWS)
                   : map_stack(map, data, args.count, args.k, size, BOX);
}

} // namespace

bt_fault batched_gemm(const BatchedGemm &args, const bt_launch *launch)
{
    Batch batch = {};
    batch.args = args;
    batch.tiles_down = bt_ceil_div(args.m, TILE);
    batch.tiles_across = bt_ceil_div(args.n, TILE);
    batch.tiles = args.is_symmetric ? batch.tiles_down * (batch.tiles_down + 1) / 2
                                    : batch.tiles_down * batch.tiles_across;
    BT_PASS_FAULT(map_operand(&batch.a, args, args.a, args.a_k_major, args.m));
    BT_PASS_FAULT(map_operand(&batch.b, args, args.b, args.b_k_major, args.n));
    for (int i = 0; i < args.outputs; i++)
        BT_PASS_FAULT(
            map_stack(&batch.out[i], args.out[i], args.count / args.outputs, args.m, args.n, BOX));
    const auto kernel = args.b_k_major   ? batched_gemm_kernel<true, true>
                        : args.a_k_major ? batched_gemm_kernel<true, false>
                                         : batched_gemm_kernel<false, false>;
    const int clusters = bt_least(launch->workers / CLUSTER, args.count * batch.tiles);
    BT_PASS_FAULT(allow_shared_bytes(kernel, sizeof(Memory)));
    launch_early(kernel, clusters * CLUSTER, gemm::THREADS, sizeof(Memory), launch, batch);
    return launch_fault();
}

} // namespace bt::sm90
