/* Skinny GEMMs with MXFP4 weights. */
#include "kernels/cpu/activation.h"

enum { STRIP = 64, VECTORS = BT_MXFP4_BLOCK / LANES };

/* A vector of a block's numbers, before their scale. */
INLINE vector numbers_of(const uint8_t *block, int index)
{
    uint32_t pair[2] = {0};
    memcpy(pair, block + index * LANES / 2, LANES / 2);
    const integers lanes = lane_numbers();
    const words own =
        (words)choose(lanes < 8, (vector)(pair[0] + (words){0}), (vector)(pair[1] + (words){0}));
    const words codes = own >> (words)(lanes % 8 * 4);
    const integers magnitudes = (integers)(codes & 7);
    const vector size = choose(magnitudes < 2, only(magnitudes == 1, splat(0.5f)),
                               (vector)((magnitudes + 252) << 22));
    return (vector)((words)size | (codes & 8) << 28);
}

INLINE void unpack_block(const bt_skinny_gemm_args *args, int64_t block, vector *weights)
{
    const uint8_t *codes = (const uint8_t *)args->matmul.b.data + block * BT_MXFP4_BLOCK_BYTES;
    const float scale = bt_mxfp4_scale(args->exponents[block]);
    for (int i = 0; i < VECTORS; i++)
        weights[i] = numbers_of(codes, i) * scale;
}

static float dot(const bt_skinny_gemm_args *args, reals x, int64_t column)
{
    const int64_t blocks = args->matmul.k / BT_MXFP4_BLOCK;
    vector sums[VECTORS] = {0}, weights[VECTORS];
    for (int64_t block = 0; block < blocks; block++) {
        unpack_block(args, column * blocks + block, weights);
        for (int i = 0; i < VECTORS; i++)
            sums[i] += weights[i] * load_whole(skip(x, block * BT_MXFP4_BLOCK + i * LANES));
    }
    for (int i = 1; i < VECTORS; i++)
        sums[0] += sums[i];
    return sum_of_lanes(sums[0]);
}

static void multiply_strip(const bt_skinny_gemm_args *args, int64_t row, int64_t first)
{
    const bt_gemm_args *p = &args->matmul;
    const int64_t count = lesser(STRIP, p->n - first), place = row * p->n + first;
    float sums[STRIP] = {0};
    for (int64_t j = 0; j < count; j++)
        sums[j] = dot(args, reals_at(p->a.data, p->type, row * p->k), first + j);
    const reals out = reals_at(p->out, p->type, place),
                bias = reals_at(p->bias, BT_REAL_F32, first);
    const reals addend = reals_at(p->addend, p->type, place);
    for (int64_t j = 0; j < count; j += LANES)
        store(out, j, count, plus(plus(get(sums + j), bias, j, count), addend, j, count));
    if (p->epilogue != BT_EPILOGUE_ACTIVATE)
        return;
    const int64_t inputs = bt_inputs_per_output(p->function);
    ISA(activate)
    (p->function, p->limit, out, reals_at(p->activated, p->type, place / inputs), count / inputs);
}

static bt_fault unpack_and_multiply(const bt_skinny_gemm_args *args, const bt_launch *launch)
{
    bt_gemm_args wide = args->matmul;
    wide.b.data = launch->workspace;
#pragma omp parallel for num_threads(threads_for(launch, wide.n *wide.k))
    for (int64_t block = 0; block < wide.n * wide.k / BT_MXFP4_BLOCK; block++) {
        vector weights[VECTORS];
        unpack_block(args, block, weights);
        for (int i = 0; i < VECTORS; i++)
            store_whole(reals_at(wide.b.data, wide.type, block * BT_MXFP4_BLOCK + i * LANES),
                        weights[i]);
    }
    return ISA(gemm)(&wide, launch);
}

bt_fault ISA(skinny_gemm)(const bt_skinny_gemm_args *args, const bt_launch *launch)
{
    const bt_gemm_args *p = &args->matmul;
    if (!args->exponents)
        return ISA(gemm)(p, launch);
    if (!bt_skinny_gemm_unpacks_in_registers(p, BT_TARGET_CPU))
        return unpack_and_multiply(args, launch);
#pragma omp parallel for num_threads(threads_for(launch, p->n * p->k))
    for (int64_t first = 0; first < p->n; first += STRIP)
        for (int64_t row = 0; row < p->m; row++)
            multiply_strip(args, row, first);
    return NULL;
}
