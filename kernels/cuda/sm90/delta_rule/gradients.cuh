/* The delta rule's last backward kernel. A block takes one chunk of one line, value head by value
 * head. Its first warpgroup sums the gradient of the normalised q, and its second that of k. */
#ifndef BT_KERNELS_CUDA_SM90_DELTA_RULE_GRADIENTS_CUH
#define BT_KERNELS_CUDA_SM90_DELTA_RULE_GRADIENTS_CUH

#include "kernels/cuda/sm90/delta_rule/records.cuh"

namespace bt::sm90::delta_rule
{

struct GradientStorage {
    static constexpr int WARPS = 2 * WARPGROUP / WARP;

    /* The parts of a value head's gate gradients. Those of decays are by their logarithms. */
    struct GateTerms {
        float d_beta[2][CHUNK];
        float d_sums[2][CHUNK];        /* of the summed decay, at a pair's later token */
        float d_earlier[WARPS][CHUNK]; /* and to be taken from that at its earlier one */
        float d_to_end[CHUNK];
        float d_kept[WARPS / 2]; /* of what is left of the chunk's first state at its end */
    };

    Rows operands[2], v, d_out;
    Scanned forward, backward;
    /* Of even and odd value heads, so that the next is loaded while the gates are finished. */
    Gates gates[2];
    GateTerms terms[2];
    Barrier loaded, consumed;
};

class Differentiator
{
    using GateTerms = GradientStorage::GateTerms;
    static constexpr int N = WIDE<bf16>;

  public:
    BT_DEVICE explicit Differentiator(const Parameters &given)
        : parameters(given), line(blockIdx.x / given.chunks), chunk(blockIdx.x % given.chunks)
    {
    }

    BT_DEVICE void run()
    {
        const int group = parameters.args.forward.group;
        if (threadIdx.x == LOADER) {
            storage.loaded.init(1);
            storage.consumed.init(2 * WARPGROUP);
            fence_barrier_init();
            load(0);
        }
        __syncthreads();
#pragma unroll 1
        for (int member = 0; member < group; member++) {
            const Gates &gates = storage.gates[member % 2];
            GateTerms &terms = storage.terms[member % 2];
            storage.loaded.wait(member % 2);
            differentiate(member, gates, terms);
            fence_async_shared();
            storage.consumed.arrive();
            storage.consumed.wait(member % 2);
            if (threadIdx.x == LOADER && member + 1 < group)
                load(member + 1);
            __syncwarp();
            if (warp == 0)
                write_gate_gradients(member, gates, terms);
            __syncwarp();
        }
        const Gates &gates = storage.gates[(group - 1) % 2];
        add_pair_terms(gates);
        write_unnormalised(gates);
    }

  private:
    static constexpr int LOADER = WARPGROUP;

    const Parameters &parameters;
    GradientStorage &storage = shared_storage<GradientStorage>();
    const int line, chunk, warp = warp_index(), lane = threadIdx.x % WARP;
    const int side = warp / (WARPGROUP / WARP);
    Sums<WIDTH> gradient = {};
    Sums<CHUNK> d_pairs = {}; /* of Q K^T, or of K K^T */

    BT_DEVICE void load(int member)
    {
        const Head head = parameters.head_of(line, member);
        const int record = parameters.record_of(line, chunk, member), token = chunk * CHUNK;
        Barrier &loaded = storage.loaded;
        loaded.arrive_expecting((member == 0 ? 4 : 2) * sizeof(Rows) + 2 * sizeof(Scanned) +
                                sizeof(Gates));
        if (member == 0) {
            storage.operands[0].load(parameters.q, head, token, loaded);
            storage.operands[1].load(parameters.k, head, token, loaded);
        }
        storage.v.load(parameters.v, head, token, loaded);
        storage.d_out.load(parameters.out, head, token, loaded);
        load_object(storage.forward, parameters.scanned[0] + record, loaded);
        load_object(storage.backward, parameters.scanned[1] + record, loaded);
        load_object(storage.gates[member % 2], &parameters.prepared[record].gates, loaded);
    }

    /* Something that each of the thread's two rows has. */
    using OfRows = Floats<2>;

    static BT_DEVICE OfRows of_rows(const float (&of_tokens)[CHUNK])
    {
        return {of_tokens[thread_row(0)], of_tokens[thread_row(1)]};
    }

    /* The dot products of x's rows with those of this side's q or k. */
    BT_DEVICE OfRows dots_with_operand(Sums<WIDTH> &x) const
    {
        Fragments<bf16, WIDTH> own;
        own.load(storage.operands[side]);
        OfRows dots = {};
        x.each([&](int i, int row, int) { dots[row] = fmaf(x[i], element_of(own, i), dots[row]); });
        return {warp_sum<QUAD>(dots[0]), warp_sum<QUAD>(dots[1])};
    }

    /* Adds diag(factors) values state^T to the gradient. Returns the dot products of the unscaled
     * term with the normalised q or k. */
    BT_DEVICE OfRows add_state_term(const Rows &values, const Scanned &scanned, OfRows factors,
                                    const Gates &gates)
    {
        Sums<WIDTH> term = {};
        BT_UNROLL
        for (int half = 0; half < HALVES; half++)
            add_matmul(term, load_panel<false>(values.panels[half]),
                       scanned.state_transposed[half]);
        term.each(
            [&](int i, int row, int) { gradient[i] = fmaf(factors[row], term[i], gradient[i]); });
        const OfRows dots = dots_with_operand(term), normalisers = of_rows(gates.normalisers[side]);
        return {dots[0] * normalisers[0], dots[1] * normalisers[1]};
    }

    /* The two sides do alike: q reads the state and the chunk's values to make the output, and k
     * reads them to make the correction, which is weighted by -beta. */
    BT_DEVICE void differentiate(int member, const Gates &gates, GateTerms &terms)
    {
        const Rows &d_read = side ? storage.backward.values : storage.d_out;
        const OfRows beta = of_rows(gates.beta), from_start = of_rows(gates.from_start);
        const OfRows weights = {side ? -beta[0] : 1, side ? -beta[1] : 1};
        const OfRows of_state =
            add_state_term(d_read, storage.forward,
                           {weights[0] * from_start[0], weights[1] * from_start[1]}, gates);
        const OfRows of_pairs = add_to_pairs(d_read, weights, gates, terms);
        BT_UNROLL
        for (int row = 0; row < 2 && lane % QUAD == 0; row++) {
            const float d_weight = fmaf(from_start[row], of_state[row], of_pairs[row]);
            terms.d_sums[side][thread_row(row)] = weights[row] * d_weight;
            if (side)
                terms.d_beta[1][thread_row(row)] = -d_weight;
        }
        __syncwarp();
        if (side) {
            const OfRows to_end = of_rows(gates.to_end);
            const OfRows dots =
                add_state_term(storage.forward.values, storage.backward, to_end, gates);
            BT_UNROLL
            for (int row = 0; row < 2 && lane % QUAD == 0; row++)
                terms.d_to_end[thread_row(row)] = to_end[row] * dots[row];
        } else {
            write_value_gradients(member, gates, terms);
            sum_kept(terms);
        }
    }

    /* Returns the rows' sums of the decays' gradients, before the weights. */
    BT_DEVICE OfRows add_to_pairs(const Rows &d_read, OfRows weights, const Gates &gates,
                                  GateTerms &terms)
    {
        Sums<CHUNK> d = dot_products(d_read, storage.forward.values);
        Sums<CHUNK> pairs = dot_products(storage.operands[side], storage.operands[1]);
        decay(d, gates, side);
        const OfRows normalisers = of_rows(gates.normalisers[side]);
        OfRows sums = {};
        each_with(gates.normalisers[1], [&](int i, int row, int column, float normaliser) {
            d_pairs[i] = fmaf(weights[row], d[i], d_pairs[i]);
            d[i] *= column < thread_row(row) ? pairs[i] * normalisers[row] * normaliser : 0.0f;
            sums[row] += d[i];
        });
        d.each([&](int i, int row, int column) {
            if (row > 0)
                return;
            float sum = fmaf(weights[0], d[i], weights[1] * d[i + 2]);
            BT_UNROLL
            for (int distance = QUAD; distance < WARP; distance *= 2)
                sum += __shfl_xor_sync(ALL_LANES, sum, distance);
            if (lane < QUAD)
                terms.d_earlier[warp][thread_column() + column] = sum;
        });
        return {warp_sum<QUAD>(sums[0]), warp_sum<QUAD>(sums[1])};
    }

    BT_DEVICE void write_value_gradients(int member, const Gates &gates, GateTerms &terms) const
    {
        constexpr int VECTORS = WIDTH / N;
        const bt_delta_rule_args &args = parameters.args.forward;
        const bt_heads &dv = parameters.args.dv;
        const Head head = parameters.head_of(line, member);
        const int vector = threadIdx.x % VECTORS;
        const int64_t corner = (head.sample * args.sequence + chunk * CHUNK) * dv.token_stride +
                               head.head * dv.head_stride + member * args.value_width + vector * N;
#pragma unroll 4
        for (int row = threadIdx.x / VECTORS; row < CHUNK; row += WARPGROUP / VECTORS) {
            auto d =
                bt::load<bf16, N>(storage.backward.values.piece(vector / 8, row, vector % 8), 0);
            const auto v = bt::load<bf16, N>(storage.v.piece(vector / 8, row, vector % 8), 0);
            float dot = 0;
            BT_UNROLL
            for (int i = 0; i < N; i++) {
                dot = fmaf(d[i], v[i], dot);
                d[i] *= gates.beta[row];
            }
            dot = warp_sum<VECTORS>(dot);
            if (vector == 0)
                terms.d_beta[0][row] = dot;
            if (chunk * CHUNK + row < args.sequence && vector * N < args.value_width)
                store<bf16>(dv.data, corner + row * dv.token_stride, d);
        }
    }

    BT_DEVICE void sum_kept(GateTerms &terms) const
    {
        Floats<N> sums = {};
#pragma unroll 4
        for (int at = threadIdx.x * N; at < WIDTH * WIDTH; at += WARPGROUP * N) {
            const auto state = bt::load<bf16, N>(storage.forward.state_transposed, at);
            const auto d_next = bt::load<bf16, N>(storage.backward.state_transposed, at);
            BT_UNROLL
            for (int i = 0; i < N; i++)
                sums[i] = fmaf(state[i], d_next[i], sums[i]);
        }
        const float sum = warp_sum(sums.sum());
        if (lane == 0)
            terms.d_kept[warp] = sum;
    }

    /* A token's decay is in the sums of its document's later tokens, in what earlier tokens leave
     * at the chunk's end, and in what the first state leaves there. A lane has two tokens. */
    BT_DEVICE void write_gate_gradients(int member, const Gates &gates, GateTerms &terms) const
    {
        for (int own = lane; own < CHUNK; own += WARP) {
            float d_sum = terms.d_sums[0][own] + terms.d_sums[1][own];
            for (const auto &of_warp : terms.d_earlier)
                d_sum -= of_warp[own];
            terms.d_sums[0][own] = d_sum;
        }
        __syncwarp();
        float kept = 0;
        for (float part : terms.d_kept)
            kept += part * gates.from_start[CHUNK - 1];
        const int documents[] = {gates.document[lane], gates.document[WARP + lane]};
        float totals[] = {kept, kept};
#pragma unroll 16
        for (int i = 0; i < CHUNK; i++) {
            const float earlier = terms.d_to_end[i], later = terms.d_sums[0][i];
            BT_UNROLL
            for (int half = 0; half < 2; half++)
                totals[half] += gates.document[i] != documents[half] ? 0
                                : i < half * WARP + lane             ? earlier
                                                                     : later;
        }
        BT_UNROLL
        for (int half = 0; half < 2; half++) {
            const int own = half * WARP + lane, token = chunk * CHUNK + own;
            if (token >= parameters.args.forward.sequence)
                continue;
            const int64_t at = parameters.gate_index(parameters.head_of(line, member), token);
            parameters.args.d_log_decay[at] = documents[half] == own ? 0 : totals[half];
            parameters.args.d_beta[at] = terms.d_beta[0][own] + terms.d_beta[1][own];
        }
    }

    /* k is the right factor on both sides, so it also gets their transposes, through v's tile. */
    BT_DEVICE void add_pair_terms(const Gates &gates)
    {
        Sums<CHUNK> by_rows = d_pairs;
        const OfRows normalisers = of_rows(gates.normalisers[side]);
        by_rows.scale(normalisers[0], normalisers[1]);
        store_panel<false>(storage.v.panels[side], rounded(by_rows).slices);
        scale_columns(d_pairs, gates.normalisers[1]);
        add_matmul(gradient, rounded(d_pairs), storage.operands[1]);
        __syncthreads();
#pragma unroll 1
        for (int i = 0; i < 2 * side; i++)
            add_matmul(gradient, load_panel<true>(storage.v.panels[i]), storage.operands[i]);
    }

    BT_DEVICE void write_unnormalised(const Gates &gates)
    {
        const OfRows normalisers = of_rows(gates.normalisers[side]);
        OfRows along = dots_with_operand(gradient);
        BT_UNROLL
        for (int row = 0; row < 2; row++)
            along[row] *= normalisers[row] * normalisers[row] *
                          (side ? 1 : int(parameters.args.forward.width));
        Fragments<bf16, WIDTH> own;
        own.load(storage.operands[side]);
        gradient.each([&](int i, int row, int) {
            gradient[i] = fmaf(-along[row], element_of(own, i), gradient[i]) * normalisers[row];
        });
        using Staging = EpilogueStaging<bf16, Rows::PANELS>;
        static_assert(GradientStorage::WARPS * sizeof(Staging) <= sizeof(Scanned));
        reinterpret_cast<Staging *>(&storage.forward)[warp].send(
            gradient, side ? parameters.dk : parameters.dq, parameters.head_of(line, 0),
            chunk * CHUNK);
        wait_stores_read<0>();
    }
};

static __global__ void __launch_bounds__(2 * WARPGROUP, 1)
    gradients_kernel(const __grid_constant__ Parameters parameters)
{
    Differentiator(parameters).run();
}

} // namespace bt::sm90::delta_rule

#endif
