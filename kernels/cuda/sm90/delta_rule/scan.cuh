/* The delta rule's scans over the chunks. A block has one value head, and each of its warpgroups
 * keeps half of the state's transpose in registers, in fp32. Everything else is transposed too, so
 * that each result is the left operand of the next matmul and never passes through memory. */
#ifndef BT_KERNELS_CUDA_SM90_DELTA_RULE_SCAN_CUH
#define BT_KERNELS_CUDA_SM90_DELTA_RULE_SCAN_CUH

#include "kernels/cuda/sm90/delta_rule/records.cuh"

namespace bt::sm90::delta_rule
{

enum class Scan { OUTPUT, STATES, GRADIENTS };

struct ScanStorage {
    static constexpr int STAGES = 2;

    struct Stage {
        Rows q, k, values; /* v, or d_out */
        Prepared prepared;
    } stages[STAGES];
    Scanned results;
    Barrier loaded[STAGES];
};

template <Scan SCAN>
class Scanner
{
    using Stage = ScanStorage::Stage;
    using StateOperand = Fragments<bf16, WIDTH>;
    static constexpr int STAGES = ScanStorage::STAGES;

  public:
    BT_DEVICE explicit Scanner(const Parameters &given)
        : parameters(given), line(blockIdx.x / int(given.args.forward.group)),
          head(given.head_of(line, blockIdx.x % int(given.args.forward.group)))
    {
    }

    BT_DEVICE void run()
    {
        for (int step = 0; step < STAGES && threadIdx.x == 0; step++) {
            storage.loaded[step].init(1);
            fence_barrier_init();
            load(step);
        }
        __syncthreads();
#pragma unroll 1
        for (int step = 0; step < parameters.chunks; step++) {
            const Stage &stage = storage.stages[step % STAGES];
            const StateOperand before = rounded(state);
            storage.loaded[step % STAGES].wait(step / STAGES % 2);
            const float kept = stage.prepared.gates.from_start[CHUNK - 1];
            state.scale(kept, kept);
            const SquareOperand values = SCAN == Scan::GRADIENTS ? step_backward(stage, before)
                                                                 : step_forward(stage, before);
            store(step, before, values);
        }
        wait_stores_read<0>();
    }

  private:
    const Parameters &parameters;
    ScanStorage &storage = shared_storage<ScanStorage>();
    const int line, half = warp_index() / (WARPGROUP / WARP);
    const Head head;
    Sums<WIDTH> state = {};

    BT_DEVICE int chunk_of(int step) const
    {
        return SCAN == Scan::GRADIENTS ? parameters.chunks - 1 - step : step;
    }

    BT_DEVICE void load(int step)
    {
        if (step >= parameters.chunks)
            return;
        Stage &stage = storage.stages[step % STAGES];
        Barrier &loaded = storage.loaded[step % STAGES];
        const int token = chunk_of(step) * CHUNK;
        loaded.arrive_expecting(sizeof stage - (SCAN == Scan::STATES) * sizeof stage.q);
        if constexpr (SCAN != Scan::STATES)
            stage.q.load(parameters.q, head.shared(), token, loaded);
        stage.k.load(parameters.k, head.shared(), token, loaded);
        stage.values.load(SCAN == Scan::GRADIENTS ? parameters.out : parameters.v, head, token,
                          loaded);
        load_object(stage.prepared,
                    parameters.prepared + parameters.record_of(line, chunk_of(step), head.member),
                    loaded);
    }

    /* U = T diag(beta) (V - diag(a) K S). Returns it, or the output. */
    BT_DEVICE SquareOperand step_forward(const Stage &stage, const StateOperand &before)
    {
        const Gates &gates = stage.prepared.gates;
        Sums<CHUNK> residual = {}, u = {};
        add_matmul_transposed(residual, before, stage.k);
        const SquareOperand v = load_panel<true>(stage.values.panels[half]);
        each_with(gates.key_from_start, [&](int i, int, int, float factor) {
            residual[i] = fmaf(-factor, residual[i], element_of(v, i));
        });
        scale_columns(residual, gates.beta);
        add_matmul(u, rounded(residual), stage.prepared.t_transposed);
        const SquareOperand values = rounded(u);
        scale_columns(u, gates.key_to_end);
        add_matmul(state, rounded(u), stage.k);
        if constexpr (SCAN == Scan::STATES)
            return values;
        Sums<CHUNK> out = {};
        add_matmul_transposed(out, before, stage.q);
        scale_columns(out, gates.query_from_start);
        add_matmul_transposed(out, values, stage.prepared.p);
        return rounded(out);
    }

    /* Here the state is the gradient of the next S. Returns the gradient of T's operand. */
    BT_DEVICE SquareOperand step_backward(const Stage &stage, const StateOperand &before)
    {
        const Gates &gates = stage.prepared.gates;
        const SquareOperand d_out = load_panel<true>(stage.values.panels[half]);
        Sums<CHUNK> d_u = {}, d_residual = {}, scaled;
        add_matmul_transposed(d_u, before, stage.k);
        scale_columns(d_u, gates.key_to_end);
        add_matmul(d_u, d_out, stage.prepared.p);
        add_matmul_transposed(d_residual, rounded(d_u), stage.prepared.t_transposed);
        const SquareOperand values = rounded(d_residual);
        each_with(gates.beta, [&](int i, int, int, float beta) { d_residual[i] *= -beta; });
        scale_columns(d_residual, gates.key_from_start);
        add_matmul(state, rounded(d_residual), stage.k);
        each_with(gates.query_from_start, [&](int i, int, int, float factor) {
            scaled[i] = factor * element_of(d_out, i);
        });
        add_matmul(state, rounded(scaled), stage.q);
        return values;
    }

    /* It also refills the step's stage. */
    BT_DEVICE void store(int step, const StateOperand &before, const SquareOperand &values)
    {
        Scanned &results = storage.results;
        wait_stores_read<0>();
        fence_async_shared();
        __syncthreads();
        if (threadIdx.x == 0)
            load(step + STAGES);
        __syncwarp();
        store_panel<true>(results.values.panels[half], values.slices);
        BT_UNROLL
        for (int i = 0; i < Rows::PANELS && SCAN != Scan::OUTPUT; i++)
            store_panel<false>(results.state_transposed[half].panels[i],
                               before.slices + i * values.SLICES);
        fence_async_shared();
        __syncthreads();
        if (threadIdx.x == 0) {
            if constexpr (SCAN == Scan::OUTPUT)
                results.values.store(parameters.out, head, chunk_of(step) * CHUNK);
            else
                store_object(parameters.scanned[SCAN == Scan::GRADIENTS] +
                                 parameters.record_of(line, chunk_of(step), head.member),
                             results);
            commit_stores();
        }
        __syncwarp();
    }
};

static __global__ void __launch_bounds__(HALVES *WARPGROUP, 1)
    output_kernel(const __grid_constant__ Parameters parameters)
{
    Scanner<Scan::OUTPUT>(parameters).run();
}

/* The backward pass's two scans do not depend on each other. */
static __global__ void __launch_bounds__(HALVES *WARPGROUP, 1)
    scans_kernel(const __grid_constant__ Parameters parameters)
{
    if (blockIdx.y == 0)
        Scanner<Scan::GRADIENTS>(parameters).run();
    else
        Scanner<Scan::STATES>(parameters).run();
}

} // namespace bt::sm90::delta_rule

#endif
