/* GEMM on Hopper: a persistent kernel with warp specialisation. A producer warp loads the operands
 * by TMA into a ring of stages, two consumer warpgroups multiply with wgmma, and three warps apply
 * the epilogue, except in most weight gradients. Two blocks form a cluster, and multicast their
 * loads of b. */
#include "kernels/cuda/gemm.cuh"
#include "kernels/cuda/sm90/gemm/finish.cuh"
#include "kernels/cuda/sm90/gemm/load.cuh"
#include "kernels/cuda/sm90/gemm/multiply.cuh"
#include "kernels/cuda/sm90/gemm/prepare.cuh"

namespace bt::sm90::gemm
{
namespace
{

BT_DEVICE void init_barriers(Shared &shared)
{
    for (int stage = 0; stage < STAGES; stage++) {
        shared.stage_full[stage].init(1);
        shared.stage_empty[stage].init(CLUSTER * CONSUMER_WARPS);
    }
    for (int group = 0; group < CONSUMERS; group++) {
        shared.piece_full[group].init(WARPGROUP);
        shared.piece_empty[group].init(EPILOGUE_THREADS);
    }
    fence_barrier_init();
}

template <typename V>
__global__ __launch_bounds__(THREADS, 1)
    __cluster_dims__(CLUSTER) void gemm_kernel(const __grid_constant__ Problem problem)
{
    extern __shared__ __align__(TILE_ALIGNMENT) unsigned char memory[];
    /* After a shuffle the compiler keeps the address, instead of reading a slow register anew. */
    Shared &shared = *static_cast<Shared *>(
        __cvta_shared_to_generic(__shfl_sync(ALL_LANES, shared_address(memory), 0)));
    const int group = warp_index() / GROUP_WARPS, warp = warp_index() % GROUP_WARPS;
    if (threadIdx.x == 0) {
        prefetch_map(&problem.a);
        prefetch_map(&problem.b);
        init_barriers(shared);
    }
    if (problem.groups.count)
        await_inputs();
    if (group == 1 && threadIdx.x % WARPGROUP < LOOKAHEAD)
        post_work<V>(problem, shared, threadIdx.x % WARPGROUP);
    cluster_sync();
    await_inputs();

    if (group == CONSUMERS) {
        shrink_registers<V::EPILOGUE_REGISTERS>();
        if (warp < EPILOGUE_THREADS / WARP) {
            if constexpr (!V::TMA_SUM)
                finish_tiles<V>(problem, shared);
        } else if (elect_one()) {
            load_operands<V>(problem, shared);
        }
    } else {
        grow_registers<V::CONSUMER_REGISTERS>();
        Consumer<V>{problem, shared, warp_index()}.run();
    }
}

constexpr int REDUCE_ROWS = 4;

/* The split-K reduction: adds up the slots of split tile blockIdx.y. */
__global__ void split_k_reduce_kernel(bt_gemm_args args, Schedule schedule, const Slot *slots)
{
    constexpr int N = WIDE<float>;
    Work tile = schedule.part_of(schedule.whole_tiles + blockIdx.y, 0, 0, NO_SLOT);
    int down = blockIdx.x * REDUCE_ROWS + threadIdx.y, across = threadIdx.x * N;
    int row = tile.row + down, column = tile.column + across;
    await_inputs();
    if (row >= args.m || column >= args.n)
        return;
    int64_t at = row * args.out_stride + column;
    Floats<N> addend = load_addend<float, N>(args.addend, at), total = {};
    schedule.each_slot(blockIdx.y,
                       [&](int slot) { total += load<float, N>(slots[slot].sums[down], across); });
    total += addend;
    store<float>(args.out, at, total);
    if (column == 0 && args.a_sums) {
        float sum = 0.0f;
        schedule.each_slot(blockIdx.y, [&](int slot) { sum += slots[slot].a_sums[down]; });
        args.a_sums[row] = sum + load_addend<float, 1>(args.a_sums_addend, row)[0];
    }
}

using Kernel = void (*)(Problem);

/* TMA adds in place, and writes whole vectors. A consumer that also sums `a` has no time for it. */
bool suits_tma_sum(const bt_gemm_args &args)
{
    return args.type == BT_REAL_BF16 && args.out_type == BT_REAL_F32 && !args.a_sums &&
           args.n % WIDE<float> == 0 && (!args.addend || args.addend == args.out);
}

template <typename V>
Kernel kernel_if_fit(const bt_gemm_args &args)
{
    bool fit = V::TMA_SUM == suits_tma_sum(args) &&
               bt_gemm_operand_bytes(&args) == sizeof(typename V::In) &&
               bt_real_bytes(args.out_type) == sizeof(typename V::Out) &&
               args.a.k_major == V::A_K_MAJOR &&
               (V::TF32X3 ? bt_gemm_is_3xtf32(&args)
                : V::TF32 ? args.tf32
                          : args.b.k_major == V::B_K_MAJOR) &&
               (V::ACTIVATES || args.epilogue != BT_EPILOGUE_ACTIVATE) &&
               (V::DIFFERENTIATES || args.epilogue != BT_EPILOGUE_GRADIENT);
    return fit ? gemm_kernel<V> : nullptr;
}

Kernel kernel_for(const bt_gemm_args &args)
{
    for (Kernel kernel : {kernel_if_fit<Variant<bf16, bf16, true, true>>(args),
                          kernel_if_fit<Variant<bf16, bf16, true, false>>(args),
                          kernel_if_fit<Variant<bf16, float, false, false>>(args),
                          kernel_if_fit<Variant<bf16, float, false, false, Kind::TMA_SUM>>(args),
                          kernel_if_fit<Variant<e4m3, bf16, true, true>>(args),
                          kernel_if_fit<Variant<e4m3, float, true, true>>(args),
                          kernel_if_fit<Variant<e4m3, float, true, true, Kind::TMA_SUM>>(args),
                          kernel_if_fit<Variant<float, float, true, true>>(args),
                          kernel_if_fit<Variant<float, float, false, true>>(args),
                          kernel_if_fit<Variant<float, float, true, true, Kind::TF32X3>>(args),
                          kernel_if_fit<Variant<float, float, false, true, Kind::TF32X3>>(args)}) {
        if (kernel)
            return kernel;
    }
    return nullptr;
}

bt_fault map_operand(CUtensorMap *map, const bt_gemm_args &args, const bt_gemm_operand &operand,
                     int64_t size)
{
    const int bytes = bt_gemm_operand_bytes(&args), block_k = ROW_BYTES / bytes;
    if (operand.k_major)
        return make_tensor_map(map, bytes, operand.data,
                               {{args.k, 1, block_k}, {size, operand.stride, BLOCK_ROWS}},
                               args.tf32);
    return make_tensor_map(map, bytes, operand.data,
                           {{size, 1, block_k}, {args.k, operand.stride, block_k}}, args.tf32);
}

/* `of_b` is the GEMM itself, unless b holds several groups. */
bt_fault map_inputs(Problem *problem, const bt_gemm_args &of_b, const bt_launch *launch)
{
    const bt_gemm_args &args = problem->args;
    int64_t copied_rows = bt_gemm_copy_rows(&of_b);
    bt_gemm_operand b = copied_rows ? prepare_b(of_b, launch) : args.b;
    BT_PASS_FAULT(map_operand(&problem->a, args, args.a, args.m));
    BT_PASS_FAULT(map_operand(&problem->b, of_b, b, copied_rows ? copied_rows : of_b.n));
    problem->main_blocks = args.rank > 0 ? blocks_in(args, args.k) : INT32_MAX;
    if (args.rank > 0) {
        bt_gemm_args low = args;
        low.k = args.rank;
        BT_PASS_FAULT(map_operand(&problem->low_a, low, args.low_a, args.m));
        BT_PASS_FAULT(map_operand(&problem->low_b, low, args.low_b, args.n));
    }
    if (!args.bias)
        return nullptr;
    return make_tensor_map(&problem->bias, sizeof(float), args.bias,
                           {{args.n, 1, TILE}, {1, bt_round_up(args.n, TILE), 1}});
}

bt_fault map_sums(Problem *problem)
{
    constexpr int BYTES = sizeof(float), COLUMNS = ROW_BYTES / BYTES;
    const bt_gemm_args &args = problem->args;
    const int64_t outputs = problem->groups.spans ? problem->groups.count : 1,
                  stride = args.out_stride;
    if (problem->schedule.split_tiles > 0)
        BT_PASS_FAULT(make_tensor_map(&problem->slot_sums, BYTES, problem->slots,
                                      {{TILE, 1, COLUMNS},
                                       {TILE, TILE, WARP_ROWS},
                                       {2 * problem->schedule.clusters, sizeof(Slot) / BYTES, 1}}));
    return make_tensor_map(
        &problem->out, BYTES, args.out,
        {{args.n, 1, COLUMNS}, {args.m, stride, WARP_ROWS}, {outputs, args.m * stride, 1}});
}

bt_fault start(Problem &problem, const bt_gemm_args &of_b, const bt_launch *launch)
{
    Kernel kernel = kernel_for(problem.args);
    BT_PASS_FAULT(map_inputs(&problem, of_b, launch));
    if (suits_tma_sum(problem.args))
        BT_PASS_FAULT(map_sums(&problem));
    BT_PASS_FAULT(allow_shared_bytes(kernel, sizeof(Shared)));
    launch_early(kernel, problem.schedule.clusters * CLUSTER, THREADS, sizeof(Shared), launch,
                 problem);
    return launch_fault();
}

/* A block of k that runs past one group's b meets the zeros past the end of a. */
bt_fault start_grouped(const bt_grouped_gemm_args &args, ExpertRows rows, const bt_launch *launch)
{
    const bt_gemm_args &matmul = args.matmul;
    int64_t cost;
    Problem problem = {};
    problem.args = matmul;
    problem.schedule = plan_schedule(matmul, false, launch->workers, &cost);
    problem.groups.count = args.groups;
    problem.amax = &scratch_of(launch)->amax;
    problem.expert_rows = rows;
    if (args.grouping != BT_GROUPS_DIVIDE_K) {
        Strips *strips = static_cast<Strips *>(launch->scratch);
        launch_early(cut_strips_kernel, 1, args.groups, 0, launch, args.offsets, strips);
        problem.groups.strips = strips;
        problem.groups.b_rows = args.grouping == BT_GROUPS_STACKED_N ? matmul.n : 0;
        problem.groups.b_depth = args.grouping == BT_GROUPS_STACKED_K ? matmul.k : 0;
    } else {
        Groups::Span *spans = static_cast<Groups::Span *>(launch->scratch);
        launch_early(order_groups_kernel, 1, args.groups, 0, launch, args.offsets, spans);
        problem.groups.spans = spans;
        problem.groups.out_elements = matmul.m * matmul.n;
    }
    return start(problem, bt_grouped_gemm_stacked(&args), launch);
}

bt_grouped_gemm_args with_gradient_epilogue(const bt_gate_gradient_args &step)
{
    bt_grouped_gemm_args args = step.d_hidden;
    args.matmul.epilogue = BT_EPILOGUE_GRADIENT;
    args.matmul.function = BT_ACTIVATE_SWIGLU;
    args.matmul.saved = step.pairs;
    args.matmul.out = step.d_pairs;
    return args;
}

/* Between the rows of r: only a plain store has a choice. */
int64_t result_stride(const bt_gemm_args &args)
{
    return args.epilogue == BT_EPILOGUE_STORE ? args.out_stride : args.n;
}

Problem problem_of(const bt_gemm_args &args, bool linear, const bt_launch *launch)
{
    int64_t cost;
    Problem problem = {};
    problem.args = args;
    problem.args.out_stride = result_stride(args);
    problem.args.may_save_slopes = saves_slopes(args);
    problem.schedule = plan_schedule(args, linear, launch->workers, &cost);
    problem.amax = &scratch_of(launch)->amax;
    problem.slots = static_cast<Slot *>(launch->scratch);
    return problem;
}

} // namespace
} // namespace bt::sm90::gemm

namespace bt
{

using namespace sm90::gemm;

bool hopper_gemm_fits(const bt_gemm_args &args)
{
    int64_t strides = (args.a.stride | args.b.stride | args.low_a.stride | args.low_b.stride) *
                          bt_gemm_operand_bytes(&args) |
                      result_stride(args) * bt_real_bytes(args.out_type);
    bool geglu = args.function == BT_ACTIVATE_GEGLU_TANH && args.out_type == BT_REAL_BF16;
    bool fusable = args.epilogue == BT_EPILOGUE_STORE || args.function == BT_ACTIVATE_GELU_TANH ||
                   args.function == BT_ACTIVATE_SWIGLU || geglu;
    return kernel_for(args) && fusable &&
           (args.m | args.n | args.k | result_stride(args)) < MAX_SIZE && strides % 16 == 0 &&
           aligned(args.a.data, args.b.data, args.bias, args.out, args.addend, args.activated,
                   args.saved, args.low_a.data, args.low_b.data);
}

bool hopper_gemm_pays(const bt_gemm_args &args, int workers)
{
    int64_t cost;
    Schedule schedule = plan_schedule(args, true, workers, &cost);
    double useful = double(args.m) * args.n / (TILE * schedule.columns) * schedule.blocks;
    /* The library has smaller tiles, but it pays for each pass that is not fused, and it does fp32
     * without the tensor cores. */
    bool ahead = args.epilogue != BT_EPILOGUE_STORE || args.a_sums || bt_gemm_is_3xtf32(&args);
    return useful >= (ahead ? 0.5 : 0.75) * cost * schedule.clusters;
}

bt_fault hopper_gemm(const bt_gemm_args &args, const bt_launch *launch, const float *shifts)
{
    Problem problem = problem_of(args, !shifts, launch);
    problem.shifts = shifts;
    BT_PASS_FAULT(start(problem, args, launch));
    if (problem.schedule.split_tiles > 0) {
        dim3 grid(TILE / REDUCE_ROWS, problem.schedule.split_tiles),
            block(problem.schedule.columns / WIDE<float>, REDUCE_ROWS);
        launch_early(split_k_reduce_kernel, grid, block, 0, launch, args, problem.schedule,
                     problem.slots);
    }
    return launch_fault();
}

bool hopper_gemm_quantize_fits(const bt_gemm_quantize_args &args)
{
    const bt_quantize_args &copies = args.copies;
    return hopper_gemm_fits(args.gemm) && saves_slopes(args.gemm) && copies.rows % 8 == 0 &&
           copies.columns % 16 == 0 && aligned(copies.plain, copies.transposed) &&
           copies.rows * bt_ceil_div(args.gemm.n, PIECE_COLUMNS<bf16>) <=
               int64_t{sizeof(Scratch::staging)};
}

bt_fault hopper_gemm_quantize(const bt_gemm_quantize_args &args, const bt_launch *launch)
{
    const BlockScales scales = {scratch_of(launch)->staging, int(args.copies.rows),
                                int(PIECE_COLUMNS<bf16> * args.copies.columns / args.gemm.n)};
    Problem problem = problem_of(args.gemm, false, launch);
    problem.quantized = {args.copies.plain, scales};
    BT_PASS_FAULT(start(problem, args.gemm, launch));
    return unify_scales(args.copies, scales, launch);
}

bool hopper_gemm_rope_fits(const bt_gemm_rope_args &args)
{
    const bt_rope_args &rope = args.rotation.rope;
    /* With fewer blocks of k, the epilogue would take longer than the GEMM and a separate kernel.
     */
    const int least_blocks = args.rotation.weights[0] ? 20 : 10;
    return blocks_in(args.gemm, args.gemm.k) >= least_blocks && rope.type == BT_REAL_BF16 &&
           (rope.width == 64 || rope.width == 128) && rope.rotary_width == rope.width &&
           !rope.interleaved && !rope.inverse && aligned(rope.y) && hopper_gemm_fits(args.gemm);
}

bt_fault hopper_gemm_rope(const bt_gemm_rope_args &args, const bt_launch *launch)
{
    const bt_qk_norm_rope_args &norm = args.rotation;
    const bt_rope_args &rope = norm.rope;
    Problem problem = problem_of(args.gemm, false, launch);
    problem.rotation = {rope.positions,
                        rope.y,
                        int(rope.width / 2),
                        int(rope.members),
                        int(rope.rotated),
                        rope.magnitude,
                        norm.epsilon,
                        norm.weight_offset,
                        {norm.weights[0], norm.weights[1]},
                        {}};
    memcpy(problem.rotation.frequencies, rope.frequencies, sizeof problem.rotation.frequencies);
    return start(problem, args.gemm, launch);
}

bool hopper_grouped_gemm_fits(const bt_grouped_gemm_args &args)
{
    /* TMA's stores would not stop at the end of a group's rows. */
    const bool overruns = args.grouping != BT_GROUPS_DIVIDE_K && suits_tma_sum(args.matmul);
    return !overruns && !bt_gemm_is_3xtf32(&args.matmul) && hopper_gemm_fits(args.matmul);
}

bt_fault hopper_grouped_gemm(const bt_grouped_gemm_args &args, const bt_launch *launch)
{
    return start_grouped(args, {}, launch);
}

bool hopper_gate_gradient_fits(const bt_gate_gradient_args &step)
{
    return step.args.type == BT_REAL_BF16 && aligned(step.hidden) &&
           hopper_gemm_fits(with_gradient_epilogue(step).matmul);
}

bt_fault hopper_gate_gradient(const bt_gate_gradient_args &step, const bt_launch *launch)
{
    const ExpertRows rows = {step.row_gates,
                             step.sorting.offsets,
                             step.sorting.bare_offsets,
                             step.pairs != step.d_pairs,
                             step.hidden,
                             step.partials,
                             int(bt_gate_gradient_partials(&step.args)),
                             step.maxima};
    return start_grouped(with_gradient_epilogue(step), rows, launch);
}

} // namespace bt
