#include "kernels/cpu/vector.h"

bt_fault ISA(embedding)(const bt_embedding_args *args, const bt_launch *launch)
{
    const int64_t width = args->width;
#pragma omp parallel for num_threads(threads_for(launch, args->count *width))
    for (int64_t row = 0; row < args->count; row++) {
        const int64_t found = bt_vocabulary_row(args->ids[row], args->first, args->entries);
        const reals entry = reals_at(args->weight, args->type, found * width);
        const int64_t held = found < args->entries ? width : 0;
        const reals addend = reals_at(args->addend, args->type, row * width);
        const reals y = reals_at(args->y, args->type, row * width);
        for (int64_t i = 0; i < width; i += LANES)
            store(y, i, width, plus(load(entry, i, held), addend, i, width));
    }
    return NULL;
}

static void start_from_addend(const bt_embedding_backward_args *args, const bt_launch *launch)
{
    const int64_t count = args->entries * args->width;
#pragma omp parallel for num_threads(threads_for(launch, count))
    for (int64_t i = 0; i < count; i += LANES)
        store(floats(args->d_weight), i, count, plus(splat(0), floats(args->addend), i, count));
}

/* Each entry belongs to one thread, which adds its rows in their order. */
bt_fault ISA(embedding_backward)(const bt_embedding_backward_args *args, const bt_launch *launch)
{
    if (args->addend != args->d_weight)
        start_from_addend(args, launch);
    const int64_t width = args->width;
    const int owners = threads_for(launch, args->count * width);
#pragma omp parallel for num_threads(owners)
    for (int owner = 0; owner < owners; owner++) {
        for (int64_t row = 0; row < args->count; row++) {
            const int64_t found = bt_vocabulary_row(args->ids[row], args->first, args->entries);
            if (found == args->entries || found % owners != owner)
                continue;
            const reals dy = reals_at(args->dy, args->type, row * width);
            const reals entry = floats(args->d_weight + found * width);
            for (int64_t i = 0; i < width; i += LANES)
                store(entry, i, width, load(entry, i, width) + load(dy, i, width));
        }
    }
    return NULL;
}
