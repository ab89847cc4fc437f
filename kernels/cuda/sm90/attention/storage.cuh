/* The sizes of a pass, and what its warps share. */
#ifndef BT_KERNELS_CUDA_SM90_ATTENTION_STORAGE_CUH
#define BT_KERNELS_CUDA_SM90_ATTENTION_STORAGE_CUH

#include "kernels/cuda/sm90/attention/epilogue_staging.cuh"
#include "kernels/cuda/sm90/attention/matmuls.cuh"

namespace bt::sm90::attention
{

/* How a warpgroup orders the scoring of a step and the mixing of the one before. */
enum class Order {
    OVERLAPPED, /* weighs the scores while the mix runs: best for two warpgroups */
    TOGETHER,   /* waits for both, and leaves the overlap to the other warpgroups */
    IN_TURNS,   /* the second scoring reuses the mix's registers; the warpgroups ping-pong */
};

/* EXTRAS are as in bt_attention_has_extras(). GROUPS of warps work; they keep their resident rows
 * HELD in registers, or in place. There are SLOTS for resident tokens, and STAGES for streamed
 * ones. */
template <typename T_, int WIDTH_, bool EXTRAS_, int GROUPS_, bool HELD_, int SLOTS_, int STAGES_,
          Order ORDER_>
struct Shape {
    using T = T_;
    static constexpr int WIDTH = WIDTH_, GROUPS = GROUPS_, SLOTS = SLOTS_, STAGES = STAGES_;
    static constexpr bool EXTRAS = EXTRAS_, HELD = HELD_;
    static constexpr Order ORDER = ORDER_;
    static constexpr int ROWS = GROUPS * TOKENS, WORKERS = GROUPS * WARPGROUP;

    using Rows = Tile<T, WIDTH>;
    using Resident = std::conditional_t<HELD, Fragments<T, WIDTH>, InPlace<T, WIDTH>>;
    using Weights = Fragments<T, TOKENS>;
};

struct Item {
    Head head;
    int index; /* of a query head in [batch, heads, group]; with resident keys, of the split */
    int first; /* the first resident token */
    int start, steps; /* the first streamed token; no steps means no more items */

    /* The shuffles tell the compiler that the loops are the same across the warp. */
    BT_DEVICE Item uniform() const
    {
        const auto same = [](int x) { return __shfl_sync(ALL_LANES, x, 0); };
        return {head, index, same(first), same(start), same(steps)};
    }
};

/* The steps of an item in which a warpgroup has work. */
struct Span {
    int begin, end;
};

/* The barriers of a ring of buffers. */
template <int COUNT>
struct Channel {
    Barrier full[COUNT], empty[COUNT];

    BT_DEVICE void init(int writers, int readers)
    {
        for (int i = 0; i < COUNT; i++) {
            full[i].init(writers);
            empty[i].init(readers);
        }
    }

    BT_DEVICE Barrier &claim(Ring<COUNT> place)
    {
        empty[place.stage].wait(place.parity ^ 1);
        return full[place.stage];
    }

    BT_DEVICE void await(Ring<COUNT> place)
    {
        full[place.stage].wait(place.parity);
    }

    BT_DEVICE bool ready(Ring<COUNT> place)
    {
        uint32_t ended;
        asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;"
                     " selp.u32 %0, 1, 0, p; }"
                     : "=r"(ended)
                     : "r"(shared_address(&full[place.stage])), "r"(place.parity)
                     : "memory");
        return ended;
    }

    /* Every reading thread calls this. */
    BT_DEVICE void release(Ring<COUNT> place)
    {
        empty[place.stage].arrive();
    }
};

template <typename Pass>
struct Storage {
    typename Pass::Slot slots[Pass::SLOTS];
    typename Pass::Stage stages[Pass::STAGES];
    typename Pass::Results stagings[Pass::WORKERS / WARP];
    typename Pass::SlotStats slot_stats[Pass::SLOTS];
    typename Pass::StageStats stage_stats[Pass::STAGES];
    Item items[Pass::SLOTS];
    Channel<Pass::SLOTS> resident;
    Channel<Pass::STAGES> streamed;
};

} // namespace bt::sm90::attention

#endif
