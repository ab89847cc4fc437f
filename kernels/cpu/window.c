#include "kernels/cpu/vector.h"

static reals line_of(const bt_window_args *args, const void *array, int64_t line)
{
    return reals_at(array, args->type, line * args->channels);
}

typedef struct {
    vector value;
    integers tap; /* of the maximum */
    int count;
} pooled;

static pooled pool(const bt_window_args *args, bt_pixel place, int64_t channel)
{
    pooled p = {0};
    for (int32_t down = 0, tap = 0; down < args->down.taps; down++) {
        for (int32_t across = 0; across < args->across.taps; across++, tap++) {
            int64_t line = bt_window_source(args, place, down, across);
            p.count += line >= 0;
            if (line < 0 || !args->x)
                continue;
            vector x = load(line_of(args, args->x, line), channel, args->channels);
            /* NOLINTNEXTLINE(misc-redundant-expression): it finds NaN. */
            integers leads = (x > p.value) | (x != x) | -(p.count == 1);
            p.value = args->kind == BT_WINDOW_AVERAGE ? p.value + x : choose(leads, x, p.value);
            p.tap = (leads & tap) | (~leads & p.tap);
        }
    }
    if (args->kind == BT_WINDOW_AVERAGE && p.count)
        p.value /= (float)p.count;
    return p;
}

static void copy_patch(const bt_window_args *args, bt_pixel place, char *y)
{
    const size_t bytes = (size_t)args->channels * bt_real_bytes(args->type);
    for (int32_t down = 0; down < args->down.taps; down++) {
        for (int32_t across = 0; across < args->across.taps; across++, y += bytes) {
            int64_t line = bt_window_source(args, place, down, across);
            if (line < 0)
                memset(y, 0, bytes);
            else
                memcpy(y, line_of(args, args->x, line).data, bytes);
        }
    }
}

bt_fault ISA(window)(const bt_window_args *args, const bt_launch *launch)
{
    const int64_t lines = bt_window_lines_out(args), taps = bt_window_taps(args);
#pragma omp parallel for num_threads(threads_for(launch, lines * args->channels))
    for (int64_t line = 0; line < lines; line += taps) {
        const bt_pixel place = bt_pixel_at(line / taps, args->down.places, args->across.places);
        const reals y = line_of(args, args->y, line);
        if (args->kind == BT_WINDOW_PATCH)
            copy_patch(args, place, y.data);
        else
            for (int64_t i = 0; i < args->channels; i += LANES)
                store(y, i, args->channels, pool(args, place, i).value);
    }
    return NULL;
}

static vector share(const bt_window_backward_args *args, bt_pixel place, int32_t tap,
                    int64_t channel)
{
    const bt_window_args *forward = &args->forward;
    const int64_t from = bt_window_target(forward, place, tap);
    const vector dy = load(line_of(forward, args->dy, from), channel, forward->channels);
    if (forward->kind == BT_WINDOW_PATCH)
        return dy;
    const pooled p = pool(forward, place, channel);
    return forward->kind == BT_WINDOW_AVERAGE ? dy / (float)p.count : only(p.tap == tap, dy);
}

static vector gather_shares(const bt_window_backward_args *args, bt_pixel own, int64_t channel)
{
    const bt_window_args *forward = &args->forward;
    vector dx = splat(0);
    for (int32_t down = 0; down < forward->down.taps; down++) {
        bt_pixel place = {own.image, bt_sliding_place(forward->down, own.row, down), 0};
        for (int32_t across = 0; place.row >= 0 && across < forward->across.taps; across++) {
            place.column = bt_sliding_place(forward->across, own.column, across);
            if (place.column >= 0)
                dx += share(args, place, down * forward->across.taps + across, channel);
        }
    }
    return dx;
}

bt_fault ISA(window_backward)(const bt_window_backward_args *args, const bt_launch *launch)
{
    const bt_window_args *forward = &args->forward;
    const int64_t lines = bt_window_lines_in(forward), channels = forward->channels;
#pragma omp parallel for num_threads(threads_for(launch, lines *channels))
    for (int64_t line = 0; line < lines; line++) {
        const bt_pixel own = bt_pixel_at(line, forward->down.length, forward->across.length);
        for (int64_t i = 0; i < channels; i += LANES)
            store(line_of(forward, args->dx, line), i, channels, gather_shares(args, own, i));
    }
    return NULL;
}
