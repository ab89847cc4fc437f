/* Both gradients of a layer with few inputs, such as LoRA's B, in one pass over dy. Either GEMM
 * alone is bound by reading it.
 *
 * A block has a slab of dy's columns and a range of its rows. One warpgroup makes the slab's share
 * of dx, and two the range's share of the weight's gradient. A second kernel adds the shares. */
#include <algorithm>

#include "kernels/cuda/gemm.cuh"
#include "kernels/cuda/sm90/attention/storage.cuh"
#include "kernels/cuda/vector.cuh"

namespace bt::sm90
{
namespace
{

using attention::Channel, attention::Sums, attention::thread_column, attention::thread_row;

/* TMA pads the rank with zeros to a tile's width. */
constexpr int SIDE = attention::TOKENS;
using Tile = attention::Tile<bf16, SIDE>;
static_assert(SIDE == BT_GEMM_GRADIENTS_MAX_INPUTS);

constexpr int HALVES = 2, TILES = 4, SLAB = HALVES * TILES * SIDE, STAGES = 4, SLICES = SIDE / 16;
constexpr int CONSUMER_WARPS = (HALVES + 1) * WARPGROUP / WARP;

struct Problem {
    CUtensorMap dy, x, weight;
    int first_row, rows, outputs, rank;
    int slabs, ranges, range_rows;
    float *dx_shares;       /* [slabs, rows, rank] */
    float *d_weight_shares; /* [ranges, outputs, rank] */
    bf16 *dx;
    const float *addend;
    float *d_weight;
};

/* A stage is 64 rows of half a slab. */
struct Storage {
    Tile weight[HALVES][TILES];
    struct {
        Tile dy[TILES], x;
    } stages[STAGES];
    Channel<STAGES> ring;
    Barrier loaded;
};

struct Block {
    const Problem &problem;
    Storage &storage;
    const int column = blockIdx.x * SLAB, first = blockIdx.y * problem.range_rows;
    const int end = min(first + problem.range_rows, problem.rows);

    BT_DEVICE void load() const
    {
        storage.loaded.arrive_expecting(sizeof storage.weight);
        for (int i = 0; i < HALVES * TILES; i++)
            load_box(&storage.weight[i / TILES][i % TILES], &problem.weight, &storage.loaded, 0,
                     column + i * SIDE);
        Ring<STAGES> place;
        for (int row = problem.first_row + first; row < problem.first_row + end; row += SIDE) {
            for (int half = 0; half < HALVES; half++, place.advance()) {
                auto &stage = storage.stages[place.stage];
                Barrier &full = storage.ring.claim(place);
                full.arrive_expecting(sizeof stage);
                load_box(&stage.x, &problem.x, &full, 0, row);
                for (int i = 0; i < TILES; i++)
                    load_box(&stage.dy[i], &problem.dy, &full, column + (half * TILES + i) * SIDE,
                             row);
            }
        }
    }

    /* Writes the rows from `row` on of a matrix of [rows, rank]. */
    BT_DEVICE void write(Sums<SIDE> &sums, float *matrix, int row, int rows) const
    {
        sums.each([&](int i, int lower, int later) {
            const int own_row = row + thread_row(lower), own_column = thread_column() + later;
            if (i % 2 == 0 && own_row < rows && own_column < problem.rank)
                store<float, 2>(matrix, int64_t{own_row} * problem.rank + own_column,
                                {sums[i], sums[i + 1]});
        });
    }

    BT_DEVICE void multiply_dx() const
    {
        Ring<STAGES> place;
        storage.loaded.wait(0);
        for (int row = first; row < end; row += SIDE) {
            Sums<SIDE> sums = {};
            sums.pin();
#pragma unroll 1
            for (int half = 0; half < HALVES; half++, place.advance()) {
                storage.ring.await(place);
                wgmma_fence();
                BT_UNROLL
                for (int i = 0; i < TILES * SLICES; i++)
                    attention::multiply<bf16, true, true>(
                        sums, storage.stages[place.stage].dy[i / SLICES].across(i % SLICES),
                        storage.weight[half][i / SLICES].down(i % SLICES));
                wgmma_commit();
                wgmma_wait<0>();
                sums.pin();
                storage.ring.release(place);
            }
            write(sums, problem.dx_shares + int64_t{blockIdx.x} * problem.rows * problem.rank, row,
                  end);
        }
    }

    BT_DEVICE void multiply_d_weight(int half) const
    {
        Sums<SIDE> sums[TILES] = {};
        const auto pin = [&] {
            BT_UNROLL
            for (auto &each : sums)
                each.pin();
        };
        pin();
        Ring<STAGES> place = {uint32_t(half)};
        for (int row = first; row < end; row += SIDE, place.advance(), place.advance()) {
            const auto &stage = storage.stages[place.stage];
            storage.ring.await(place);
            wgmma_fence();
            BT_UNROLL
            for (int i = 0; i < TILES * SLICES; i++)
                attention::multiply_down(sums[i % TILES], stage.dy[i % TILES].down(i / TILES),
                                         stage.x.down(i / TILES));
            wgmma_commit();
            wgmma_wait<0>();
            pin();
            storage.ring.release(place);
        }
        float *share =
            problem.d_weight_shares + int64_t{blockIdx.y} * problem.outputs * problem.rank;
        BT_UNROLL
        for (int i = 0; i < TILES; i++)
            write(sums[i], share, column + (half * TILES + i) * SIDE, problem.outputs);
    }
};

__global__ void __launch_bounds__((HALVES + 2) * WARPGROUP, 1)
    shares_kernel(const __grid_constant__ Problem problem)
{
    extern __shared__ __align__(TILE_ALIGNMENT) char aligned_bytes[];
    auto &storage = *reinterpret_cast<Storage *>(aligned_bytes);
    if (threadIdx.x == 0) {
        storage.ring.init(1, 2 * WARPGROUP);
        storage.loaded.init(1);
        fence_barrier_init();
    }
    __syncthreads();
    await_inputs();
    const Block block = {problem, storage};
    const int warp = warp_index(), group = warp / (WARPGROUP / WARP);
    if (group < HALVES) {
        grow_registers<184>();
        block.multiply_d_weight(group);
    } else if (group == HALVES) {
        shrink_registers<96>();
        block.multiply_dx();
    } else {
        shrink_registers<40>();
        if (warp == CONSUMER_WARPS && elect_one())
            block.load();
    }
}

constexpr int N = WIDE<float>;

BT_DEVICE Floats<N> sum_of(const float *shares, int count, int64_t size, int64_t at)
{
    Floats<N> sum = {};
#pragma unroll 8
    for (int share = 0; share < count; share++)
        sum += load<float, N>(shares, share * size + at);
    return sum;
}

__global__ void add_shares_kernel(const __grid_constant__ Problem problem)
{
    const int64_t of_dx = int64_t{problem.rows} * problem.rank;
    const int64_t of_weight = int64_t{problem.outputs} * problem.rank;
    const int64_t at = flat_index() * N, later = at - of_dx;
    await_inputs();
    if (at < of_dx) {
        store<bf16>(problem.dx, int64_t{problem.first_row} * problem.rank + at,
                    sum_of(problem.dx_shares, problem.slabs, of_dx, at));
    } else if (later < of_weight) {
        Floats<N> sum = sum_of(problem.d_weight_shares, problem.ranges, of_weight, later);
        sum += load_addend<float, N>(problem.addend, later);
        store<float>(problem.d_weight, later, sum);
    }
}

/* Each kind of share has half of the scratch memory. */
constexpr int64_t SHARE_FLOATS = offsetof(Scratch, amax) / 2 / sizeof(float);

/* The most rows of one launch. */
int64_t rows_at_once(const bt_gemm_args &dx)
{
    return SHARE_FLOATS / (bt_ceil_div(dx.k, SLAB) * dx.n) / SIDE * SIDE;
}

bt_fault map_matrix(CUtensorMap *map, const void *data, int64_t rows, int64_t columns)
{
    return make_tensor_map(map, sizeof(bf16), data, {{columns, 1, SIDE}, {rows, columns, SIDE}});
}

} // namespace
} // namespace bt::sm90

namespace bt
{

using namespace sm90;

bool hopper_gemm_gradients_fit(const bt_gemm_gradients_args &args)
{
    const bt_gemm_args &dx = args.of_input, &d_weight = args.of_weight;
    return dx.type == BT_REAL_BF16 && dx.n <= SIDE && (dx.n | dx.k) % WIDE<bf16> == 0 &&
           dx.m < INT32_MAX / 2 && dx.k * dx.n <= SHARE_FLOATS &&
           aligned(dx.a.data, dx.b.data, dx.out, d_weight.b.data, d_weight.addend, d_weight.out);
}

bt_fault hopper_gemm_gradients(const bt_gemm_gradients_args &args, const bt_launch *launch)
{
    const bt_gemm_args &dx = args.of_input, &d_weight = args.of_weight;
    Problem problem = {};
    BT_PASS_FAULT(map_matrix(&problem.dy, dx.a.data, dx.m, dx.k));
    BT_PASS_FAULT(map_matrix(&problem.x, d_weight.b.data, dx.m, dx.n));
    BT_PASS_FAULT(map_matrix(&problem.weight, dx.b.data, dx.k, dx.n));
    BT_PASS_FAULT(allow_shared_bytes(shares_kernel, sizeof(Storage)));
    problem.outputs = dx.k;
    problem.rank = dx.n;
    problem.slabs = bt_ceil_div(dx.k, SLAB);
    problem.dx_shares = static_cast<float *>(launch->scratch);
    problem.d_weight_shares = problem.dx_shares + SHARE_FLOATS;
    problem.dx = static_cast<bf16 *>(dx.out);
    problem.addend = static_cast<const float *>(d_weight.addend);
    problem.d_weight = static_cast<float *>(d_weight.out);
    const int64_t ranges =
        std::clamp<int64_t>(launch->workers / problem.slabs, 1, SHARE_FLOATS / (dx.k * dx.n));
    const int64_t rows = bt_round_up(bt_ceil_div(dx.m, bt_ceil_div(dx.m, rows_at_once(dx))), SIDE);
    for (; problem.first_row < dx.m; problem.first_row += rows, problem.addend = problem.d_weight) {
        problem.rows = bt_least(rows, dx.m - problem.first_row);
        problem.range_rows = bt_round_up(bt_ceil_div(problem.rows, ranges), SIDE);
        problem.ranges = bt_ceil_div(problem.rows, problem.range_rows);
        launch_early(shares_kernel, dim3(problem.slabs, problem.ranges), (HALVES + 2) * WARPGROUP,
                     sizeof(Storage), launch, problem);
        launch_flat_early(add_shares_kernel, (problem.rows + dx.k) * dx.n / N, &problem, launch);
    }
    return launch_fault();
}

} // namespace bt
