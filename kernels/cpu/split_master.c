/* Splits fp32 master weights into their compute copy and remainder, and joins them again. */
#include "kernels/cpu/vector.h"

static words load_halves(const uint16_t *from)
{
    halves narrow;
    memcpy(&narrow, from, sizeof narrow);
    return __builtin_convertvector(narrow, words);
}

bt_fault ISA(join_master)(const bt_join_master_args *args, const bt_launch *launch)
{
#pragma omp parallel for num_threads(threads_for(launch, args->count))
    for (int64_t first = 0; first < args->count; first += BT_REMAINDER_BLOCK) {
        const bt_remainder *remainder = &args->remainder[first / BT_REMAINDER_BLOCK];
        for (int i = 0; i < BT_REMAINDER_BLOCK; i += LANES) {
            uint32_t flags = 0;
            memcpy(&flags, &remainder->rounded_up[i / 8], (LANES + 7) / 8);
            const words up = ((words){0} + (flags >> i % 8)) >> (words)lane_numbers() & 1;
            const words high = load_halves(args->compute_copy + first + i) - up;
            put(args->master + first + i, (vector)(high << 16 | load_halves(remainder->low + i)));
        }
    }
    return NULL;
}

bt_fault ISA(split_master)(const bt_split_master_args *args, const bt_launch *launch)
{
#pragma omp parallel for num_threads(threads_for(launch, args->count))
    for (int64_t first = 0; first < args->count; first += BT_REMAINDER_BLOCK) {
        bt_remainder *remainder = &args->remainder[first / BT_REMAINDER_BLOCK];
        uint16_t *compute_copy = args->compute_copy + first;
        uint8_t rounded_up[sizeof remainder->rounded_up] = {0};
        for (int i = 0; i < BT_REMAINDER_BLOCK; i += LANES) {
            const words bits = (words)get(args->master + first + i);
            const halves low = __builtin_convertvector(bits, halves);
            memcpy(remainder->low + i, &low, sizeof low);
            store_whole(reals_at(compute_copy, BT_REAL_BF16, i), (vector)bits);
            const integers up = (load_halves(compute_copy + i) != bits >> 16) &
                                ((integers){0} + 1) << lane_numbers();
            uint32_t flags = 0;
            for (int lane = 0; lane < LANES; lane++)
                flags |= (uint32_t)up[lane];
            for (int bit = 0; bit < LANES; bit += 8)
                rounded_up[(i + bit) / 8] |= (uint8_t)(flags >> bit << i % 8);
        }
        memcpy(remainder->rounded_up, rounded_up, sizeof rounded_up);
    }
    return NULL;
}

bt_fault ISA(step_split)(const bt_step_split_args *args, const bt_launch *launch)
{
    const bt_launch one_thread = {.workers = 1};
    const float lr = *args->lr, kept = 1 - lr * args->decay;
#pragma omp parallel for num_threads(threads_for(launch, args->count))
    for (int64_t first = 0; first < args->count; first += BT_REMAINDER_BLOCK) {
        const int64_t block = first / BT_REMAINDER_BLOCK;
        float master[BT_REMAINDER_BLOCK];
        bt_split_master_args split = {BT_REMAINDER_BLOCK, master,
                                      (uint16_t *)args->compute_copy + first,
                                      (bt_remainder *)args->remainder + block};
        ISA(join_master)(&split, &one_thread);
        for (int i = 0; i < BT_REMAINDER_BLOCK; i++)
            master[i] = fmaf(master[i], kept,
                             -(bt_load_real(args->direction, BT_ELEMENT_BF16, first + i) * lr));
        split.compute_copy = args->new_compute_copy + first;
        split.remainder = args->new_remainder + block;
        ISA(split_master)(&split, &one_thread);
    }
    return NULL;
}
