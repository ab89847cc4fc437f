/* Attention over the paged KV cache. */
#include "kernels/cpu/functions.h"
#include "kernels/cpu/tile.h"

_Static_assert(BT_PAGE_TOKENS % LANES == 0, "a vector of entries lies in one page");

static reals head_at(const bt_paged_attention_args *args, bt_heads heads, int64_t token,
                     int64_t head)
{
    return reals_at(heads.data, args->type, token * heads.token_stride + head * heads.head_stride);
}

static reals entry_at(const bt_paged_attention_args *args, int64_t token, int64_t head,
                      int64_t position)
{
    const int32_t *pages = args->pages + args->starts[token];
    return reals_at(args->cache, args->type, bt_paged_entry(args, pages, head, position));
}

static void append(const bt_paged_attention_args *args, int64_t token, int64_t head)
{
    if (args->starts[token] < 0)
        return;
    const size_t bytes = args->width * bt_real_bytes(args->type);
    const size_t value_bytes = args->value_width * bt_real_bytes(args->type);
    const reals entry = entry_at(args, token, head, args->positions[token]);
    memcpy(entry.data, head_at(args, args->k, token, head).data, bytes);
    memcpy(entry.data + bytes, head_at(args, args->v, token, head).data, value_bytes);
    memset(entry.data + bytes + value_bytes, 0,
           (bytes + value_bytes) * bt_entries_to_clear(args, token));
}

/* `row` counts [tokens, heads, group]. The online softmax advances by a vector of entries. */
static void attend(const bt_paged_attention_args *args, int64_t row)
{
    const int64_t width = args->width, value_width = args->value_width;
    const int64_t stride = width + value_width, head = row / args->group % args->heads;
    const int64_t token = row / args->group / args->heads;
    const int32_t end = args->starts[token] < 0 ? 0 : args->positions[token] + 1;
    const reals query = skip(head_at(args, args->q, token, head), row % args->group * width);
    vector mixed[BT_MAX_HEAD_DIM / LANES] = {0}, largest = splat(-INFINITY), sums = {0};
    for (int64_t first = bt_window_start((int32_t)args->window, end), count; first < end;
         first += count) {
        count = lesser(LANES - first % LANES, end - first);
        const reals entries = entry_at(args, token, head, first);
        vector scores = {0};
        for (int64_t j = 0; j < count; j++)
            scores[j] = args->scale * ISA(dot)(query, skip(entries, j * stride), width);
        scores =
            choose(lanes_before(0, count), soft_capped(scores, args->soft_cap), splat(-INFINITY));
        const vector previous = largest;
        largest = splat(maximum_of_lanes(maximum(scores, largest)));
        const vector shrink = exponential(previous - largest);
        const vector weights = exponential(scores - largest);
        sums = sums * shrink + weights;
        for (int64_t i = 0; i < value_width; i += LANES) {
            vector sum = mixed[i / LANES] * shrink;
            for (int64_t j = 0; j < count; j++)
                sum += weights[j] * load(skip(entries, j * stride + width), i, value_width);
            mixed[i / LANES] = sum;
        }
    }
    const float sink =
        args->sinks ? expf(args->sinks[row % (args->heads * args->group)] - largest[0]) : 0;
    const float total = end > 0 ? sum_of_lanes(sums) + sink : 1;
    const reals out = reals_at(args->out, args->type, row * value_width);
    for (int64_t i = 0; i < value_width; i += LANES)
        store(out, i, value_width, mixed[i / LANES] / total);
}

bt_fault ISA(paged_attention)(const bt_paged_attention_args *given, const bt_launch *launch)
{
    bt_paged_attention_args resolved = *given;
    const bt_paged_attention_args *args = &resolved;
    const bt_fault fault = bt_paged_attention_resolve(&resolved);
    if (fault)
        return fault;
    const int64_t entries = args->tokens * args->heads;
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
