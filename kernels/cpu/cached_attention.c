/* Attention over a key/value cache, for decoding. */
#include "kernels/cpu/functions.h"
#include "kernels/cpu/tile.h"

static reals head_at(const bt_cached_attention_args *args, bt_heads heads, int64_t token,
                     int64_t head)
{
    return reals_at(heads.data, args->type, token * heads.token_stride + head * heads.head_stride);
}

static reals entry_at(const bt_cached_attention_args *args, int64_t token, int64_t head,
                      int64_t position)
{
    const int64_t line = token / args->sequence * args->heads + head;
    return reals_at(args->cache, args->type, (line * args->capacity + position) * 2 * args->width);
}

static void append(const bt_cached_attention_args *args, int64_t token, int64_t head)
{
    const size_t bytes = args->width * bt_real_bytes(args->type);
    const reals entry = entry_at(args, token, head, args->positions[token]);
    memcpy(entry.data, head_at(args, args->k, token, head).data, bytes);
    memcpy(entry.data + bytes, head_at(args, args->v, token, head).data, bytes);
}

/* `row` counts [batch, sequence, heads, group]. The softmax advances by a vector of entries. */
static void attend(const bt_cached_attention_args *args, int64_t row)
{
    const int64_t width = args->width, head = row / args->group % args->heads;
    const int64_t token = row / args->group / args->heads, end = args->positions[token] + 1L;
    const reals query = skip(head_at(args, args->q, token, head), row % args->group * width);
    vector mixed[BT_MAX_HEAD_WIDTH / LANES] = {0}, largest = splat(-INFINITY), sums = {0};
    for (int64_t first = 0; first < end; first += LANES) {
        const int64_t count = lesser(LANES, end - first);
        const reals entries = entry_at(args, token, head, first);
        vector scores = splat(-INFINITY);
        for (int64_t j = 0; j < count; j++)
            scores[j] = args->scale * ISA(dot)(query, skip(entries, 2 * j * width), width);
        const vector previous = largest;
        largest = splat(maximum_of_lanes(maximum(scores, largest)));
        const vector shrink = exponential(previous - largest);
        const vector weights = exponential(scores - largest);
        sums = sums * shrink + weights;
        for (int64_t i = 0; i < width; i += LANES) {
            vector sum = mixed[i / LANES] * shrink;
            for (int64_t j = 0; j < count; j++)
                sum += weights[j] * load(skip(entries, (2 * j + 1) * width), i, width);
            mixed[i / LANES] = sum;
        }
    }
    for (int64_t i = 0; i < width; i += LANES)
        store(reals_at(args->out, args->type, row * width), i, width,
              mixed[i / LANES] / sum_of_lanes(sums));
}

bt_fault ISA(cached_attention)(const bt_cached_attention_args *args, const bt_launch *launch)
{
    if (args->width > BT_MAX_HEAD_WIDTH)
        return "attention heads are at most 256 wide";
    const int64_t entries = args->batch * args->sequence * args->heads;
#pragma omp parallel num_threads(launch->workers)
    {
#pragma omp for
        for (int64_t entry = 0; entry < entries; entry++)
            append(args, entry / args->heads, entry % args->heads);
#pragma omp for schedule(dynamic) nowait
        for (int64_t row = 0; row < entries * args->group; row++)
            attend(args, row);
    }
    return NULL;
}
