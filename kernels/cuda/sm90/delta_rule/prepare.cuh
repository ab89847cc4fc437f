/* The delta rule's first kernel: a warpgroup finds the gates, P and T of one record. */
#ifndef BT_KERNELS_CUDA_SM90_DELTA_RULE_PREPARE_CUH
#define BT_KERNELS_CUDA_SM90_DELTA_RULE_PREPARE_CUH

#include "kernels/cuda/sm90/delta_rule/records.cuh"

namespace bt::sm90::delta_rule
{

struct PrepareStorage {
    /* Once q and k are multiplied, the matrix that T inverts takes their place. */
    union {
        Rows operands[2];
        float lower_transposed[CHUNK][CHUNK + 4];
    };
    Prepared prepared;
    float own_log_decay[CHUNK];
    int begins[CHUNK];
    Barrier loaded;
};

/* A stronger decay leaves nothing either, and would cost the sums their digits. */
constexpr float LEAST_LOG_DECAY = -40;

BT_DEVICE void read_gates(const Parameters &parameters, Head head, int token,
                          PrepareStorage &storage)
{
    const bt_delta_rule_args &args = parameters.args.forward;
    const bool inside = token < args.sequence;
    const float log_decay = inside ? args.log_decay[parameters.gate_index(head, token)] : 0;
    storage.prepared.gates.beta[threadIdx.x] =
        inside ? args.beta[parameters.gate_index(head, token)] : 0;
    storage.begins[threadIdx.x] =
        inside && args.positions && args.positions[head.sample * args.sequence + token] == 0;
    storage.own_log_decay[threadIdx.x] =
        (log_decay < LEAST_LOG_DECAY ? LEAST_LOG_DECAY : log_decay) * LOG2_E;
}

BT_DEVICE void sum_decays(PrepareStorage &storage)
{
    Gates &gates = storage.prepared.gates;
    const int own = threadIdx.x;
    float sum = 0, whole = 0;
    int document = -1, last_document = -1;
#pragma unroll 16
    for (int i = 0; i < CHUNK; i++) {
        whole += storage.own_log_decay[i];
        last_document = storage.begins[i] ? i : last_document;
        sum = i == own ? whole : sum;
        document = i == own ? last_document : document;
    }
    gates.log_decay[own] = sum;
    gates.document[own] = document;
    gates.from_start[own] = document < 0 ? fast_exp2(sum) : 0;
    gates.to_end[own] = own >= last_document ? fast_exp2(whole - sum) : 0;
}

BT_DEVICE float inverse_norm(const Rows &tile, int row)
{
    Floats<WIDE<bf16>> squares = {};
    BT_UNROLL
    for (int i = 0; i < WIDTH / WIDE<bf16>; i++) {
        const auto x = load<bf16, WIDE<bf16>>(tile.piece(i / 8, row, i % 8), 0);
        BT_UNROLL
        for (int j = 0; j < WIDE<bf16>; j++)
            squares[j] = fmaf(x[j], x[j], squares[j]);
    }
    return rsqrtf(squares.sum() + BT_DELTA_RULE_EPSILON);
}

/* Forward substitution in fp32, with a thread for each column of T. */
BT_DEVICE void invert(PrepareStorage &storage)
{
    Floats<CHUNK> column;
    BT_UNROLL
    for (int i = 0; i < CHUNK; i++)
        column[i] = threadIdx.x == i;
    BT_UNROLL
    for (int p = 0; p < CHUNK; p++) {
        BT_UNROLL
        for (int first = (p + 1) / 4 * 4; first < CHUNK; first += 4) {
            const Floats<4> factors = load<float, 4>(storage.lower_transposed[p], first);
            BT_UNROLL
            for (int i = first; i < first + 4; i++)
                column[i] = i > p ? fmaf(-factors[i - first], column[p], column[i]) : column[i];
        }
    }
    const Packed<bf16, CHUNK> row = pack<bf16>(column);
    BT_UNROLL
    for (int i = 0; i < CHUNK / WIDE<bf16>; i++)
        *reinterpret_cast<uint4 *>(storage.prepared.t_transposed.panels[0] +
                                   swizzled_offset(threadIdx.x, i)) =
            reinterpret_cast<const uint4 *>(&row)[i];
}

static __global__ void __launch_bounds__(WARPGROUP, 4)
    prepare_kernel(const __grid_constant__ Parameters parameters)
{
    auto &storage = shared_storage<PrepareStorage>();
    Gates &gates = storage.prepared.gates;
    const int group = parameters.args.forward.group, chunk = blockIdx.x / group % parameters.chunks;
    const Head head =
        parameters.head_of(blockIdx.x / group / parameters.chunks, blockIdx.x % group);
    const int token = threadIdx.x % CHUNK, side = threadIdx.x / CHUNK;
    if (threadIdx.x == WARPGROUP - 1) {
        storage.loaded.init(1);
        fence_barrier_init();
        storage.loaded.arrive_expecting(sizeof storage.operands);
        storage.operands[0].load(parameters.q, head.shared(), chunk * CHUNK, storage.loaded);
        storage.operands[1].load(parameters.k, head.shared(), chunk * CHUNK, storage.loaded);
    }
    if (side == 0)
        read_gates(parameters, head, chunk * CHUNK + token, storage);
    __syncthreads();
    if (side == 0)
        sum_decays(storage);
    storage.loaded.wait(0);
    gates.normalisers[side][token] = inverse_norm(storage.operands[side], token) *
                                     (side == 0 ? rsqrtf(parameters.args.forward.width) : 1.0f);
    Sums<CHUNK> p = dot_products(storage.operands[0], storage.operands[1]);
    Sums<CHUNK> lower = dot_products(storage.operands[1], storage.operands[1]);
    __syncthreads();

    decay(p, gates, false);
    scale_columns(p, gates.normalisers[1]);
    p.scale(gates.normalisers[0][thread_row(0)], gates.normalisers[0][thread_row(1)]);
    store_panel<false>(storage.prepared.p.panels[0], rounded(p).slices);
    decay(lower, gates, true);
    lower.scale(gates.beta[thread_row(0)] * gates.normalisers[1][thread_row(0)],
                gates.beta[thread_row(1)] * gates.normalisers[1][thread_row(1)]);
    each_with(gates.normalisers[1], [&](int i, int row, int column, float factor) {
        storage.lower_transposed[column][thread_row(row)] = lower[i] * factor;
    });
    __syncthreads();
    if (side == 0) {
        invert(storage);
    } else {
        gates.query_from_start[token] = gates.normalisers[0][token] * gates.from_start[token];
        gates.key_from_start[token] = gates.normalisers[1][token] * gates.from_start[token];
        gates.key_to_end[token] = gates.normalisers[1][token] * gates.to_end[token];
    }
    fence_async_shared();
    __syncthreads();
    if (threadIdx.x == 0) {
        store_object(parameters.prepared + blockIdx.x, storage.prepared);
        commit_stores();
        wait_stores_read<0>();
    }
}

} // namespace bt::sm90::delta_rule

#endif
