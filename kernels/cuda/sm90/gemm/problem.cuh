/* What the warps of the GEMM kernel share: its arguments, and its shared memory. */
#ifndef BT_KERNELS_CUDA_SM90_GEMM_PROBLEM_CUH
#define BT_KERNELS_CUDA_SM90_GEMM_PROBLEM_CUH

#include <cuda_fp8.h>

#include "kernels/cuda/block_scales.cuh"
#include "kernels/cuda/gemm.cuh"
#include "kernels/cuda/sm90/descriptor.cuh"
#include "kernels/cuda/sm90/gemm/groups.cuh"
#include "kernels/cuda/sm90/tma.cuh"
#include "kernels/cuda/vector.cuh"

namespace bt::sm90::gemm
{

using e4m3 = __nv_fp8_e4m3;

enum class Kind {
    GENERAL,
    TF32X3,  /* fp32's accuracy from three tf32 products */
    TMA_SUM, /* a weight gradient with no a_sums: see tma_sum.cuh */
};

/* One instance of the kernel. */
template <typename In_, typename Out_, bool A_K_MAJOR_, bool B_K_MAJOR_, Kind KIND = Kind::GENERAL>
struct Variant {
    using In = In_;
    using Out = Out_;
    static constexpr bool A_K_MAJOR = A_K_MAJOR_, B_K_MAJOR = B_K_MAJOR_;
    static constexpr bool TF32 = std::is_same_v<In, float>, FP8 = sizeof(In) == 1;
    static constexpr bool TF32X3 = KIND == Kind::TF32X3, TMA_SUM = KIND == Kind::TMA_SUM;
    static constexpr int COLUMNS = tile_columns(TF32X3);
    static constexpr bool MAY_SPLIT = std::is_same_v<Out, float>;
    /* Only the layouts that meet these epilogues in training carry their code. */
    static constexpr bool FUSES = FP8 ? std::is_same_v<Out, bf16> : A_K_MAJOR;
    static constexpr bool ACTIVATES = FUSES && B_K_MAJOR;
    static constexpr bool DIFFERENTIATES = FUSES && (TF32 || FP8 || !B_K_MAJOR);
    static constexpr bool GATES = DIFFERENTIATES && !TF32; /* the gradient of MoE gates */
    static constexpr bool SUMS_A = !FP8 && !TMA_SUM && (!A_K_MAJOR || DIFFERENTIATES);
    static constexpr int BLOCK_K = ROW_BYTES / sizeof(In);
    /* Two consumers and the third warpgroup share 504 registers a lane. */
    static constexpr int CONSUMER_REGISTERS = TMA_SUM          ? 232
                                              : !A_K_MAJOR     ? 208
                                              : TF32X3         ? 200
                                              : FUSES && !TF32 ? 184
                                                               : 192;
    static constexpr int EPILOGUE_REGISTERS = 504 - 2 * CONSUMER_REGISTERS;
};

/* One split-K partial sum of a tile. */
struct Slot {
    float sums[TILE][TILE];
    float a_sums[TILE];
};

/* What the epilogue needs for the gradient of the experts' gates: see bt_gate_gradient_args. */
struct ExpertRows {
    const float *gates; /* NULL in any other GEMM */
    const int32_t *offsets, *bare_offsets;
    bool saved_is_bare; /* its rows have no padding between the experts */
    void *hidden;
    float *partials;
    int partials_stride;
    float *maxima;
};

/* What the epilogue needs for RoPE over whole heads: see bt_gemm_rope_args. */
struct Rotation {
    static constexpr int MAX_PAIRS = 64;

    const int32_t *positions; /* NULL in any other GEMM */
    void *out;
    int pairs, members, rotated;
    float magnitude, epsilon, weight_offset;
    const float *weights[2];
    float frequencies[MAX_PAIRS];
};

/* Where an fp8 GEMM's gated epilogue writes its output in fp8, in place of bf16. */
struct BlockCodes {
    uint8_t *codes; /* NULL in any other GEMM */
    BlockScales scales;
};

struct Problem {
    CUtensorMap a, b, bias, low_a, low_b;
    CUtensorMap out, slot_sums; /* for tma_sum.cuh */
    int main_blocks;            /* of k; the later ones are the low-rank term's */
    bt_gemm_args args;
    Schedule schedule;
    Groups groups;
    ExpertRows expert_rows;
    Rotation rotation;
    BlockCodes quantized;
    const float *shifts;
    Slot *slots;
    AmaxReduction *amax;
};

constexpr int STAGES = 4;
constexpr int CONSUMERS = 2, CONSUMER_ROWS = BLOCK_ROWS / CONSUMERS;
constexpr int GROUP_WARPS = WARPGROUP / WARP, CONSUMER_WARPS = CONSUMERS * GROUP_WARPS;
constexpr int WARP_ROWS = CONSUMER_ROWS / GROUP_WARPS;
/* A thread of a block of 512 would start with too few registers for one wgmma. So the producer and
 * the epilogue warps share the third warpgroup. */
constexpr int THREADS = (CONSUMERS + 1) * WARPGROUP, EPILOGUE_THREADS = WARPGROUP - WARP;

/* 128 rows of a, or of b, over one block of k. When k runs down the tile's rows it is a series of
 * square boxes. */
constexpr int PANEL_BYTES = BLOCK_ROWS * ROW_BYTES;

struct Stage {
    unsigned char a[PANEL_BYTES], b[CLUSTER][PANEL_BYTES];
};

/* A consumer hands its results to the epilogue in pieces of this many 16-byte vectors a row. */
constexpr int PIECE_VECTORS = 16;

template <typename Out>
constexpr int PIECE_COLUMNS = PIECE_VECTORS *WIDE<Out>;

template <typename V>
constexpr int PIECES = V::COLUMNS / PIECE_COLUMNS<typename V::Out>;

struct Piece {
    uint4 vectors[CONSUMER_ROWS][PIECE_VECTORS];

    /* In bytes. Permuted, so that the rows written at once do not meet in a bank. */
    template <typename Out>
    BT_DEVICE static uint32_t offset(uint32_t row, uint32_t vector)
    {
        return (row * PIECE_VECTORS + (vector ^ row * uint32_t{sizeof(Out) / 2} % 8)) * 16;
    }

    /* The place of vector v + `further`, from the offset of a v below 2, for an even `further`. */
    BT_DEVICE unsigned char *at(uint32_t offset, uint32_t further = 0)
    {
        return reinterpret_cast<unsigned char *>(vectors) + (offset ^ further % 8 * 16) +
               further / 8 * 128;
    }
};

/* Only the producer follows the schedule: its divisions would hold the tensor cores up. */
constexpr int WORK_QUEUE = 16, LOOKAHEAD = 2;

/* A bias is fetched with its work's last block. With this many blocks to a work, the consumers
 * have by then finished with the bias two before. */
constexpr int LEAST_BLOCKS = STAGES / 2 + 1;

/* With TMA_SUM, each consumer warp has its share of the pieces' room. */
constexpr int STAGING_BYTES = sizeof(Piece) / GROUP_WARPS;

struct Shared {
    Stage stages[STAGES];
    union {
        Piece pieces[CONSUMERS];
        unsigned char stagings[CONSUMER_WARPS][STAGING_BYTES];
    };
    float bias[2][TILE];    /* of even and odd works */
    Work works[WORK_QUEUE]; /* written by the producer, LOOKAHEAD before it starts them */
    Barrier stage_full[STAGES], stage_empty[STAGES];
    Barrier piece_full[CONSUMERS], piece_empty[CONSUMERS];
};

/* The element of a panel at `row` and `k`, when k runs down. */
template <typename V>
BT_DEVICE const typename V::In *element_at(const unsigned char *panel, uint32_t row, uint32_t k)
{
    constexpr int N = WIDE<typename V::In>;
    panel += row / V::BLOCK_K * V::BLOCK_K * ROW_BYTES + swizzled_offset(k, row % V::BLOCK_K / N);
    return reinterpret_cast<const typename V::In *>(panel) + row % N;
}

template <typename V>
BT_DEVICE void post_work(const Problem &problem, Shared &shared, uint32_t index)
{
    const int cluster = blockIdx.x / CLUSTER;
    shared.works[index % WORK_QUEUE] =
        problem.groups.count ? problem.groups.work<V::BLOCK_K>(problem.schedule, cluster, index)
                             : problem.schedule.work<V::MAY_SPLIT>(cluster, index);
}

inline int blocks_in(const bt_gemm_args &args, int64_t depth)
{
    return bt_ceil_div(depth * bt_gemm_operand_bytes(&args), ROW_BYTES);
}

/* A power of two, so it may be applied before or after rounding. */
template <typename V>
BT_DEVICE float scale_of(const Problem &problem)
{
    return V::FP8 ? *problem.args.a_scale * *problem.args.b_scale : 1.0f;
}

/* This block's place in its cluster. */
BT_DEVICE int block_rank()
{
    return blockIdx.x % CLUSTER;
}

} // namespace bt::sm90::gemm

#endif
