/* The packing of tokens for other ranks' experts. */
#include "kernels/cpu/vector.h"

bt_fault ISA(plan_dispatch)(const bt_plan_dispatch_args *args, const bt_launch *launch)
{
    const int64_t count = args->tokens * args->top_k;
    const int32_t ranks = bt_hop_ranks(&args->group);
    int32_t *next = launch->workspace;
    memset(args->counts, 0, (size_t)ranks * sizeof *args->counts);
    for (int64_t i = 0; i < count; i++) {
        args->places[i] = bt_choice_destination(&args->group, args->choices + i - i % args->top_k,
                                                (int)(i % args->top_k));
        if (args->places[i] != BT_NOT_SENT)
            args->counts[args->places[i]]++;
    }
    for (int32_t rank = 0; rank < ranks; rank++)
        next[rank] = rank ? next[rank - 1] + args->counts[rank - 1] : 0;
    for (int64_t i = 0; i < count; i++)
        if (args->places[i] != BT_NOT_SENT)
            args->places[i] = next[args->places[i]]++;
    return NULL;
}

bt_fault ISA(scatter_rows)(const bt_scatter_rows_args *args, const bt_launch *launch)
{
    const int64_t bytes = args->row_bytes;
#pragma omp parallel for num_threads(threads_for(launch, args->tokens *bytes))
    for (int64_t i = 0; i < args->tokens * args->top_k; i++)
        if (args->places[i] != BT_NOT_SENT)
            memcpy((char *)args->rows + args->places[i] * bytes,
                   (const char *)args->x + i / args->top_k * bytes, (size_t)bytes);
    return NULL;
}

bt_fault ISA(combine_rows)(const bt_combine_rows_args *args, const bt_launch *launch)
{
    const int64_t width = args->width;
#pragma omp parallel for num_threads(threads_for(launch, args->tokens *width))
    for (int64_t token = 0; token < args->tokens; token++) {
        const int32_t *places = args->places + token * args->top_k;
        const reals addend = reals_at(args->addend, args->type, token * width);
        for (int64_t i = 0; i < width; i += LANES) {
            vector sum = splat(0);
            for (int64_t choice = 0; choice < args->top_k; choice++)
                if (places[choice] != BT_NOT_SENT)
                    sum += load(reals_at(args->rows, args->type, places[choice] * width), i, width);
            store(reals_at(args->y, args->type, token * width), i, width,
                  plus(sum, addend, i, width));
        }
    }
    return NULL;
}
