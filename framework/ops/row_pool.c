#include "ops/row_pool.h"

#include <math.h>
#include <string.h>

enum { MEAN_ROWS, POOL_WORDS, POOL_RANKS };
enum { IN_ROWS, POOL_IN_WORDS = BT_POOL_ROWS_COUNTS + 1, POOL_IN_ENTRY };
enum { OUT_WORDS, OUT_ENTRY, OUT_EVICTED };
enum { UNPOOL_IN_FLAG = IN_ROWS + 1, UNPOOL_IN_WORDS, UNPOOL_IN_ENTRY };

/* The signatures' "3:i64", on the host. */
typedef struct {
    int64_t offset, bytes;
    int64_t evicted; /* layers, up to this one */
} pool_entry;

static bt_fault copy_bytes(const bt_call *call, void *to, const void *from, int64_t bytes)
{
    const bt_copy_args args = {1, (size_t)bytes, from, .to = to};
    return bytes > 0 && to != from ? BT_LAUNCH(call, copy, &args) : NULL;
}

/* Of an operand that `exchange_counts` has made. */
static const int32_t *received_of(const bt_call *call, int operand)
{
    return (const int32_t *)call->in[operand] + bt_size(call, 'n');
}

static pool_entry next_entry(const bt_call *call)
{
    const pool_entry *given = call->in[POOL_IN_ENTRY], last = given ? *given : (pool_entry){0};
    const int32_t *received = received_of(call, BT_POOL_ROWS_COUNTS);
    const int64_t offset = last.offset + last.bytes;
    int64_t bytes = 0;
    for (int64_t rank = 0; rank < bt_size(call, 'n'); rank++)
        bytes += received[rank] * (int64_t)bt_exchange_row_bytes(call->node);
    if (last.evicted || offset + bytes > bt_size(call, 'p') * (int64_t)sizeof(int32_t))
        return (pool_entry){offset, 0, last.evicted + 1};
    return (pool_entry){offset, bytes, 0};
}

/* The fill kernel writes reals, so the number of evicted layers travels as the bits of an fp32. */
static bt_fault run_pool(const bt_call *call)
{
    const pool_entry entry = *(pool_entry *)call->out[OUT_ENTRY] = next_entry(call);
    char *pool = call->out[OUT_WORDS];
    bt_fault fault = copy_bytes(call, pool, call->in[POOL_IN_WORDS], entry.offset);
    if (fault || (fault = copy_bytes(call, pool + entry.offset, call->in[IN_ROWS], entry.bytes)))
        return fault;
    const bt_fill_args evicted = {BT_REAL_F32, bt_size(call, 'r'), .mean = (float)entry.evicted,
                                  .y = call->out[OUT_EVICTED]};
    return evicted.y ? BT_LAUNCH(call, fill, &evicted) : NULL;
}

const bt_op bt_op_pool_rows = {
    .name = "pool_rows",
    .signature = "sw, 2n:i32, p:i32?, 3:i64? -> p:i32, 3:i64, r:i32?",
    .attributes = "mean_rows:integer p:dim r:dim",
    .reuses = {[OUT_WORDS] = BT_BIT(POOL_IN_WORDS)},
    .on_host = BT_BIT(OUT_ENTRY),
    .any_dtype = true,
    .unsplit = "swnpr",
    .run = run_pool,
};

static bt_fault run_were_evicted(const bt_call *call)
{
    float most = 0, evicted;
    for (int64_t rank = 0; rank < bt_size(call, 'n'); rank++) {
        memcpy(&evicted, received_of(call, 0) + rank, sizeof evicted);
        most = fmaxf(most, evicted);
    }
    *(int32_t *)call->out[0] = (int64_t)most > call->node->attributes[0].integer;
    return NULL;
}

const bt_op bt_op_rows_were_evicted = {
    .name = "rows_were_evicted",
    .signature = "2n:i32 -> :i32",
    .attributes = "later_layers:integer",
    .on_host = BT_BIT(0),
    .unsplit = "n",
    .run = run_were_evicted,
};

static bt_fault run_unpool(const bt_call *call)
{
    const pool_entry *entry = call->in[UNPOOL_IN_ENTRY];
    if (*(const int32_t *)call->in[UNPOOL_IN_FLAG])
        return copy_bytes(call, call->out[0], call->in[IN_ROWS],
                          bt_size(call, 's') * (int64_t)bt_exchange_row_bytes(call->node));
    return copy_bytes(call, call->out[0], (const char *)call->in[UNPOOL_IN_WORDS] + entry->offset,
                      entry->bytes);
}

const bt_op bt_op_unpool_rows = {
    .name = "unpool_rows",
    .signature = "sw, :i32, p:i32, 3:i64 -> sw",
    .attributes = "mean_rows:integer",
    .reuses = {BT_BIT(IN_ROWS)},
    .any_dtype = true,
    .unsplit = "swp",
    .run = run_unpool,
};

static bt_attribute mean_rows(bt_dispatch_hop hop)
{
    return (bt_attribute){.integer = (int64_t)bt_hop_expected_rows(hop, 1).all};
}

int64_t bt_pooled_mean_rows(const bt_node *node)
{
    return node->attributes[MEAN_ROWS].integer;
}

bt_pooled_rows bt_pool_rows(bt_graph *g, bt_row_pool *pool, bt_dispatch_hop hop, bt_value rows,
                            bt_value counts)
{
    bt_node node = {&bt_op_pool_rows, .in = {rows, counts, pool->words, pool->entry}};
    node.attributes[MEAN_ROWS] = mean_rows(hop);
    node.attributes[POOL_WORDS].dim =
        (bt_dim){bt_ceil_div(pool->bytes, sizeof(int32_t)), BT_ROLE_NONE};
    node.attributes[POOL_RANKS].dim = (bt_dim){hop.group.ranks, BT_ROLE_NONE};
    node = bt_emit(g, node);
    pool->words = node.out[OUT_WORDS];
    pool->entry = node.out[OUT_ENTRY];
    if (++pool->saved == pool->layers)
        pool->evicted = node.out[OUT_EVICTED];
    else if (pool->words)
        g->nodes.items[g->nodes.count - 1].out[OUT_EVICTED] = BT_NONE;
    return (bt_pooled_rows){pool->entry, pool->saved - 1};
}

bt_value bt_rows_were_evicted(bt_graph *g, bt_row_pool *pool, bt_dispatch_hop hop,
                              bt_pooled_rows pooled)
{
    if (!pool->all_evicted)
        pool->all_evicted = bt_exchange_counts(g, hop, pool->evicted);
    return bt_emit(g, (bt_node){&bt_op_rows_were_evicted, .in = {pool->all_evicted},
                                .attributes = {{.integer = pool->layers - 1 - pooled.layer}}})
        .out[0];
}

bt_value bt_unpool_rows(bt_graph *g, const bt_row_pool *pool, bt_dispatch_hop hop,
                        bt_pooled_rows pooled, bt_value flag, bt_value arrived)
{
    return bt_emit(g,
                   (bt_node){&bt_op_unpool_rows, .in = {arrived, flag, pool->words, pooled.entry},
                             .attributes = {mean_rows(hop)}})
        .out[0];
}
