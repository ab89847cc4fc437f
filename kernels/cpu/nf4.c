/* Unpacks NF4. */
#include "kernels/cpu/functions.h"

bt_fault ISA(nf4_unpack)(const bt_nf4_unpack_args *args, const bt_launch *launch)
{
    static const float quantiles[BT_NF4_LEVELS] = BT_NF4_QUANTILES;
    const float *scales = (const float *)(args->packed + args->blocks * BT_NF4_BLOCK / 2);
#pragma omp parallel for num_threads(threads_for(launch, args->blocks *BT_NF4_BLOCK))
    for (int64_t block = 0; block < args->blocks; block++) {
        const uint8_t *codes = args->packed + block * BT_NF4_BLOCK / 2;
        const reals y = reals_at(args->y, args->type, block * BT_NF4_BLOCK);
        for (int first = 0; first < BT_NF4_BLOCK; first += LANES) {
            vector x;
            for (int lane = 0; lane < LANES; lane++)
                x[lane] = quantiles[codes[(first + lane) / 2] >> (lane % 2 ? 0 : 4) & 0xf];
            store(y, first, BT_NF4_BLOCK, x * scales[block]);
        }
    }
    return NULL;
}
