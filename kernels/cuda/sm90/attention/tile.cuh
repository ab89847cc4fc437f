/* Tokens of one head in shared memory, and the copies that bring them there. */
#ifndef BT_KERNELS_CUDA_SM90_ATTENTION_TILE_CUH
#define BT_KERNELS_CUDA_SM90_ATTENTION_TILE_CUH

#include "kernels/cuda/attention/problem.cuh"
#include "kernels/cuda/sm90/descriptor.cuh"
#include "kernels/cuda/sm90/tma.cuh"

namespace bt::sm90::attention
{

using namespace bt::attention;

constexpr int TOKENS = 64; /* of a tile: a warpgroup's resident ones, or a step */
constexpr int WARP_ROWS = 16;
constexpr int SLICE_BYTES = 32; /* what one instruction contracts */

template <typename T>
constexpr bool is_bf16 = std::is_same_v<T, bf16>;

/* Columns past the width and tokens outside the sequence read as zero, and are not written. An
 * operand is loaded a tile at a time, with fp32 rounded to tf32; a result is stored by each warp.
 */
enum class Use { OPERAND, RESULT };

inline bt_fault map_heads(CUtensorMap *map, const bt_attention_args &args,
                          const bt_attention_operand &x, int64_t members, Use use = Use::OPERAND)
{
    return make_tensor_map(
        map, bt_real_bytes(args.type), x.heads.data,
        {{x.width, 1, int(ROW_BYTES / bt_real_bytes(args.type))},
         {x.tokens, x.heads.token_stride, use == Use::OPERAND ? TOKENS : WARP_ROWS},
         {members, x.width, 1},
         {args.heads, x.heads.head_stride, 1},
         {args.batch, x.tokens * x.heads.token_stride, 1}},
        use == Use::OPERAND);
}

BT_DEVICE void store_heads(const CUtensorMap &map, const void *from, Head head, int column,
                           int token)
{
    asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group"
                 " [%0, {%2, %3, %4, %5, %6}], [%1];" ::"l"(&map),
                 "r"(shared_address(from)), "r"(column), "r"(token), "r"(head.member),
                 "r"(head.head), "r"(head.sample)
                 : "memory");
}

template <typename T, int WIDTH>
struct alignas(TILE_ALIGNMENT) Tile {
    static constexpr int PANELS = (WIDTH * sizeof(T) + ROW_BYTES - 1) / ROW_BYTES;
    char panels[PANELS][TOKENS * ROW_BYTES];

    /* The map's box may have fewer rows than a tile. They then go to `row`, a multiple of 8. */
    BT_DEVICE void load(const CUtensorMap &map, Head head, int first, Barrier &barrier, int row = 0)
    {
#pragma unroll
        for (int panel = 0; panel < PANELS; panel++)
            asm volatile(
                "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
                " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(
                    shared_address(panels[panel] + row * ROW_BYTES)),
                "l"(&map), "r"(shared_address(&barrier)), "r"(panel * int(ROW_BYTES / sizeof(T))),
                "r"(first), "r"(head.member), "r"(head.head), "r"(head.sample)
                : "memory");
    }

    /* Through a map for operands, whose box is a whole panel. */
    BT_DEVICE void store(const CUtensorMap &map, Head head, int first) const
    {
#pragma unroll
        for (int panel = 0; panel < PANELS; panel++)
            store_heads(map, panels[panel], head, panel * int(ROW_BYTES / sizeof(T)), first);
    }

    BT_DEVICE const void *piece(int panel, int row, int index) const
    {
        return panels[panel] + swizzled_offset(row, index);
    }

    /* The descriptors of the `index`-th slice along the rows, and of the `index`-th 16 rows. */
    BT_DEVICE uint64_t across(int index) const
    {
        return advance_descriptor(descriptor(),
                                  index / 4 * sizeof panels[0] + index % 4 * SLICE_BYTES);
    }

    BT_DEVICE uint64_t down(int index) const
    {
        return advance_descriptor(descriptor(), index * 16 * ROW_BYTES);
    }

  private:
    BT_DEVICE uint64_t descriptor() const
    {
        return advance_descriptor(tile_descriptor(0, sizeof panels[0]), shared_address(this));
    }
};

template <typename T>
BT_DEVICE void load_object(T &to, const void *from, Barrier &barrier)
{
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1], %2, [%3];" ::"r"(shared_address(&to)),
                 "l"(from), "n"(sizeof(T)), "r"(shared_address(&barrier))
                 : "memory");
}

} // namespace bt::sm90::attention

#endif
