/* Prefill: the training kernel's forward pass, with its keys and values read from the paged KV
 * cache. An item is a tile of one chunk's queries, and its tokens count by position. The chunks are
 * found on the device, since a step is replayed from a CUDA graph. */
#include "kernels/cuda/attention/hopper.cuh"
#include "kernels/cuda/gemm.cuh"
#include "kernels/cuda/sm90/attention/forward.cuh"

namespace bt::sm90::attention
{
namespace
{

struct Chunk {
    int first, end; /* positions */
    int shift;      /* from a position to its token's index in the step */
    int start;      /* of its sequence's pages */
};

struct Chunks {
    int count;
    Chunk chunks[PREFILL_TOKENS_MAX / 2];
};
static_assert(sizeof(Chunks) <= sizeof(Scratch::staging));

constexpr int FINDERS = 1024;

/* Their order changes which block takes an item, and no result. */
__global__ void __launch_bounds__(FINDERS)
    find_chunks(const __grid_constant__ bt_paged_attention_args args, Chunks *found)
{
    __shared__ uint32_t continues[PREFILL_TOKENS_MAX / WARP + 1];
    __shared__ int count;
    const int tokens = args.tokens;
    if (threadIdx.x == 0)
        count = 0;
    for (int token = threadIdx.x; token / WARP <= tokens / WARP; token += FINDERS) {
        const uint32_t bits = __ballot_sync(ALL_LANES, bt_continues_chunk(&args, token));
        if (token % WARP == 0)
            continues[token / WARP] = bits;
    }
    __syncthreads();
    const auto from = [&](int token) { return continues[token / WARP] >> token % WARP; };
    for (int token = threadIdx.x; token < tokens; token += FINDERS) {
        if ((from(token) & 1) || !(from(token + 1) & 1))
            continue;
        int end = token + 1;
        while (from(end) & 1)
            end += ~from(end) ? __ffs(~from(end)) - 1 : WARP;
        const int first = args.positions[token];
        found->chunks[atomicAdd(&count, 1)] = {first, first + end - token, token - first,
                                               args.starts[token]};
    }
    __syncthreads();
    if (threadIdx.x == 0)
        found->count = count;
}

/* `k` and `v` describe the KV cache, with a page for a sample. */
struct PrefillParameters : ForwardParameters {
    const Chunks *chunks;
    const int32_t *pages;
};

/* An item's `sample` is the index of its chunk. */
template <typename S>
class PrefillPass : public ForwardPass<S>
{
    using Base = ForwardPass<S>;

  public:
    using Parameters = PrefillParameters;
    using Results = Nothing;

    static BT_DEVICE Span span(const Parameters &parameters, const Item &item, int first)
    {
        return {Base::steps_before_window(parameters.args, item, first),
                min((first - item.start + 2 * TOKENS - 1) / TOKENS, item.steps)};
    }

    static BT_DEVICE void load_slot(const Parameters &parameters, const Item &item,
                                    typename Base::Slot &slot, Barrier &full)
    {
        const int token = item.first + parameters.chunks->chunks[item.head.sample].shift;
        for (int part = 0; part < S::GROUPS; part++)
            slot.queries[part].load(parameters.q, {0, item.head.head, item.head.member},
                                    token + part * TOKENS, full);
    }

    /* Past the sequence's last page, page -1 reads as zeros. */
    static BT_DEVICE void load_stage(const Parameters &parameters, Head head, int key,
                                     typename Base::Stage &stage, Nothing &, Barrier &full)
    {
        constexpr int PAGES = TOKENS / BT_PAGE_TOKENS;
        const Chunk &chunk = parameters.chunks->chunks[head.sample];
        const int32_t *own = parameters.pages + __ldg(&chunk.start) + key / BT_PAGE_TOKENS;
        const int left = __ldg(&chunk.end) - key;
        int pages[PAGES];
#pragma unroll
        for (int i = 0; i < PAGES; i++)
            pages[i] = i * BT_PAGE_TOKENS < left ? __ldg(own + i) : -1;
        full.arrive_expecting(sizeof stage);
#pragma unroll
        for (int i = 0; i < PAGES; i++) {
            stage.keys.load(parameters.k, {pages[i], head.head, 0}, 0, full, i * BT_PAGE_TOKENS);
            stage.values.load(parameters.v, {pages[i], head.head, 0}, 0, full, i * BT_PAGE_TOKENS);
        }
    }

    BT_DEVICE PrefillPass(const Parameters &parameters, const Item &item, int part,
                          const typename Base::Slot &slot, const Nothing &stats)
        : Base(parameters, item, part, slot, stats), chunks(parameters.chunks->chunks)
    {
    }

    BT_DEVICE void weigh(const Nothing &stats, bool first_step)
    {
        const bt_attention_args &args = QueryPass<S>::args;
        if (S::EXTRAS && args.soft_cap > 0) {
            const SoftCap<bf16> cap(args);
            const float unscaled_height = __fdividef(1, cap.factor);
            auto &dots = Base::scores;
            dots.pin();
            dots.each([&](int i, int, int) { dots[i] = unscaled_height * cap.tanh_of(dots[i]); });
        }
        Base::weigh(stats, first_step);
    }

    /* Rows past the chunk's end are other sequences', so no whole tile may be stored. */
    BT_DEVICE void finish(Nothing &)
    {
        const bt_attention_args &args = QueryPass<S>::args;
        const Head head = QueryPass<S>::head;
        const Chunk &chunk = chunks[head.sample];
        const bt_heads out = bt_like_out(&args, args.out).heads;
        const float2 factors = Base::normalise();
#pragma unroll
        for (int row = 0; row < 2; row++) {
            const float factor = row == 0 ? factors.x : factors.y;
            const int position = QueryPass<S>::first + thread_row(row);
            bf16 *to = static_cast<bf16 *>(out.data) + (position + chunk.shift) * out.token_stride +
                       head.head * out.head_stride + head.member * args.value_width +
                       thread_column();
            const int columns = position < chunk.end ? args.value_width : 0;
#pragma unroll
            for (int column = 0; column < S::WIDTH; column += 8) {
                const float *x = Base::out.value + column / 2 + 2 * row;
                if (column < columns)
                    *reinterpret_cast<uint32_t *>(to + column) =
                        pack_bf16(x[0] * factor, x[1] * factor);
            }
        }
    }

  private:
    const Chunk *chunks;
};

} // namespace

/* A chunk's last tiles are its longest, and go first. Every other wave is assigned backward, so
 * that a block with a long item gets a short one next. */
template <typename S>
struct TileScheduler<PrefillPass<S>> {
    template <typename Take>
    static BT_DEVICE void each_item(const PrefillParameters &parameters, Take take)
    {
        const int group = parameters.args.group, heads = int(parameters.args.heads) * group;
        int wave = 0, item = blockIdx.x;
        for (int index = 0, before = 0; index < parameters.chunks->count; index++) {
            const Chunk chunk = parameters.chunks->chunks[index];
            const int tiles = (chunk.end - chunk.first + S::ROWS - 1) / S::ROWS;
            while (item < before + tiles * heads) {
                const int head = (item - before) % heads;
                const int first = chunk.first + (tiles - 1 - (item - before) / heads) * S::ROWS;
                const int window = S::EXTRAS ? parameters.args.window : 0;
                const int start = bt_window_start(window, first + 1) / TOKENS * TOKENS;
                const int steps = (min(first + S::ROWS, chunk.end) - start + TOKENS - 1) / TOKENS;
                take(Item{{index, head / group, head % group}, head, first, start, steps});
                wave++;
                item = wave * gridDim.x + (wave % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
            }
            before += tiles * heads;
        }
    }

    static int64_t most_blocks(const PrefillParameters &)
    {
        return INT32_MAX;
    }
};

static bt_fault map_cache(CUtensorMap *map, const bt_paged_attention_args &paged, int64_t column,
                          int64_t width)
{
    const int64_t entry = paged.width + paged.value_width, head_stride = BT_PAGE_TOKENS * entry;
    return make_tensor_map(map, sizeof(bf16), static_cast<bf16 *>(paged.cache) + column,
                           {{width, 1, ROW_BYTES / sizeof(bf16)},
                            {BT_PAGE_TOKENS, entry, BT_PAGE_TOKENS},
                            {1, entry, 1},
                            {paged.heads, head_stride, 1},
                            {INT32_MAX / BT_PAGE_TOKENS, paged.heads * head_stride, 1}});
}

bt_fault prefill(const bt_paged_attention_args &paged, const bt_launch *launch)
{
    Chunks *chunks = reinterpret_cast<Chunks *>(scratch_of(launch)->staging);
    find_chunks<<<1, FINDERS, 0, stream_of(launch)>>>(paged, chunks);

    PrefillParameters parameters = {{}, chunks, paged.pages};
    bt_attention_args &args = parameters.args;
    args.type = paged.type;
    args.batch = 1;
    args.sequence = paged.tokens;
    args.heads = paged.heads;
    args.group = paged.group;
    args.width = paged.width;
    args.scale = paged.scale;
    args.causal = true;
    args.out = paged.out;
    args.value_width = paged.value_width;
    args.window = paged.window;
    args.soft_cap = paged.soft_cap;
    args.sinks = paged.sinks;
    BT_PASS_FAULT(map_heads(&parameters.q, args, bt_like_q(&args, paged.q), args.group));
    args.sequence = args.key_sequence = INT32_MAX; /* from here on they bound positions */
    BT_PASS_FAULT(map_cache(&parameters.k, paged, 0, paged.width));
    BT_PASS_FAULT(map_cache(&parameters.v, paged, paged.width, paged.value_width));

    const auto run = [&](auto shape) {
        return launch_pass<PrefillPass<decltype(shape)>>(parameters, launch);
    };
    if (args.width > 128)
        return run(Shape<bf16, 256, true, 2, false, 1, 2, Order::TOGETHER>{});
    if (args.window || args.soft_cap > 0 || args.sinks)
        return args.width <= 64 ? run(Shape<bf16, 64, true, 3, false, 3, 6, Order::TOGETHER>{})
                                : run(Shape<bf16, 128, true, 2, false, 1, 4, Order::TOGETHER>{});
    return args.width <= 64 ? run(Shape<bf16, 64, false, 4, false, 3, 6, Order::TOGETHER>{})
                            : run(Shape<bf16, 128, false, 3, false, 1, 4, Order::TOGETHER>{});
}

} // namespace bt::sm90::attention
