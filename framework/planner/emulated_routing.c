#include "planner/emulated_routing.h"

#include <stdlib.h>

#include "ops/dispatch.h"
#include "ops/experts.h"
#include "ops/row_pool.h"
#include "planner/mock_transport.h"

/* Of so many tokens, the rows are those that choose one of the first `wanted` experts; with none
 * wanted, all. The emulated rank is the first of its group. */
typedef struct {
    int64_t rows, tokens, top_k, experts, own, wanted;
} request;

static double uniform(uint64_t *draws)
{
    return (double)(bt_random_key(0, (*draws)++) >> 11) * 0x1p-53;
}

/* Returns whether any choice is wanted. Taking the rank's own experts by their share and drawing
 * again only within a share keeps the load exact. */
static bool choose(const request *r, int32_t *choices, uint64_t *draws)
{
    bool is_wanted = r->wanted == 0;
    int64_t taken[2] = {0};
    for (int64_t i = 0; i < r->top_k; i++) {
        bool is_own = uniform(draws) < BT_BUSIEST_EXPERT_LOAD * (double)r->own / (double)r->experts;
        is_own = taken[true] == r->own                 ? false
                 : taken[false] == r->experts - r->own ? true
                                                       : is_own;
        taken[is_own]++;
        for (bool repeats = true; repeats;) {
            choices[i] = (int32_t)((is_own ? 0 : r->own) +
                                   (int64_t)(uniform(draws) *
                                             (double)(is_own ? r->own : r->experts - r->own)));
            repeats = false;
            for (int64_t earlier = 0; earlier < i; earlier++)
                repeats |= choices[earlier] == choices[i];
        }
        is_wanted |= choices[i] < r->wanted;
    }
    return is_wanted;
}

static bt_status make_up(const request *r, bt_device *device, bt_tensor *out, bt_error *err)
{
    const bt_type type = {BT_I32, BT_DIMS({r->rows * r->top_k, BT_ROLE_NONE})};
    int32_t *choices = malloc(bt_type_bytes(&type));
    if (!choices)
        return BT_OUT_OF_MEMORY(err);
    uint64_t draws = 0;
    int64_t rows = 0;
    for (int64_t token = 0; token < r->tokens && rows < r->rows; token++)
        rows += choose(r, choices + rows * r->top_k, &draws);
    memset(choices + rows * r->top_k, 0xff,
           (size_t)((r->rows - rows) * r->top_k) * sizeof *choices);
    bt_status status = bt_tensor_create(device, type, out, err);
    if (status == BT_OK)
        status = bt_tensor_write(out, choices, err);
    free(choices);
    return status;
}

/* A plan needs choices if it reads those that have arrived, at a node or at their experts. */
static bool request_of_plan(const bt_dispatch_group *g, int64_t rows, int64_t top_k, request *out)
{
    const int hops_made = (g->hop == BT_HOP_IN_NODE) + (g->rows == BT_ROWS_OF_ARRIVED_CHOICES);
    const int64_t own = g->rank_experts;
    *out = (request){rows, rows, top_k, own * g->ranks, own, own};
    if (hops_made == 1 && g->hop != BT_HOP_DIRECT) {
        out->tokens = rows / (g->ranks - g->node_ranks + 1) * g->ranks / g->node_ranks;
        out->wanted = own * g->node_ranks;
    }
    return hops_made > 0;
}

/* Returns the operand that holds the choices, or -1. */
static int request_of(const bt_call *call, request *out)
{
    const bt_node *node = call->node;
    const bt_mesh *mesh = &call->groups->mesh;
    const int64_t rows = bt_size(call, 'A'), top_k = bt_size(call, 'k');
    if (node->op == &bt_op_plan_dispatch) {
        const bt_dispatch_group group = bt_dispatch_group_of(node);
        return request_of_plan(&group, rows, top_k, out) ? 0 : -1;
    }
    if (mesh->expert <= 1 || (node->op != &bt_op_experts && node->op != &bt_op_experts_backward))
        return -1;
    const int64_t own = bt_size(call, 'e');
    *out = (request){rows,  (int64_t)((double)rows * bt_experts_density(node)),
                     top_k, own * mesh->expert,
                     own,   mesh->dispatch == BT_DISPATCH_ALL_GATHER ? 0 : own};
    return BT_EXPERTS_CHOICES;
}

/* The counts are on the host, and no stand-in writes them. */
static void make_up_counts(const bt_call *call)
{
    int32_t *received = (int32_t *)call->in[BT_POOL_ROWS_COUNTS] + bt_size(call, 'n');
    *received = (int32_t)BT_MIN(BT_BUSIEST_EXPERT_LOAD * (double)bt_pooled_mean_rows(call->node),
                                (double)bt_size(call, 's'));
}

bt_status bt_emulated_routing_apply(bt_emulated_routing *routing, bt_device *device, bt_call *call,
                                    bt_error *err)
{
    if (call->node->op == &bt_op_pool_rows)
        make_up_counts(call);
    request r;
    const int operand = request_of(call, &r);
    if (operand < 0)
        return BT_OK;
    struct bt_made_up_choices table = {.key = {r.rows, r.top_k, r.experts, r.wanted}};
    BT_EACH(known, routing->tables)
        if (memcmp(known->key, table.key, sizeof table.key) == 0)
            table = *known;
    if (!table.choices.data) {
        BT_TRY(err, make_up(&r, device, &table.choices, err));
        if (!BT_PUSH(routing->tables, table))
            return BT_OUT_OF_MEMORY(err);
    }
    call->in[operand] = table.choices.data;
    return BT_OK;
}

void bt_emulated_routing_release(bt_emulated_routing *routing)
{
    BT_EACH(table, routing->tables)
        bt_tensor_release(&table->choices);
    free(routing->tables.items);
}
