/* The ranks of a layout orthogonalise each of Muon's matrices once between them. */
#include <stdio.h>

#include "planner/estimate.h"
#include "planner/machine.h"
#include "tests/unit/scratch.h"
#include "train/plan.h"

typedef struct {
    double all, busiest;
} work;

static work update_flops(const char *parallel, int ranks)
{
    char text[512];
    snprintf(
        text, sizeof text,
        "model: {arch: moe, layers: 6, width: 32, heads: 4, kv_heads: 2, hidden: 49, vocab: 67,\n"
        "        experts: 4, top_k: 2, context: 16}\n"
        "data: {train: tokens.npy}\n"
        "train: {steps: 1, batch: 16, micro_batch: 1, recompute: none, device: cpu}\n"
        "optimizer: {name: muon}\nresources: {ranks: %d}\nparallel: {%s}\n",
        ranks, parallel);
    bt_spec *spec;
    scratch_write_text("job.yaml", text);
    assert_ok(bt_spec_load_without_data("job.yaml", NULL, 0, &spec, &test_error));
    assert_ok(bt_machine_choose(spec, &(bt_machine){0}, &test_error));
    work flops = {0};
    for (int rank = 0; rank < ranks; rank++) {
        bt_plan plan;
        double own = 0;
        assert_ok(bt_plan_estimate(spec, bt_mesh_of(spec, ranks, rank), &plan, &test_error));
        BT_EACH(node, plan.update->graph->nodes)
            own += node->op->flops ? node->op->flops(node) : 0;
        flops = (work){flops.all + own, BT_MAX(flops.busiest, own)};
        bt_plan_release(&plan);
    }
    bt_machine machine;
    assert_ok(bt_machine_choose(spec, &machine, &test_error));
    assert_ok(bt_check_layout(spec, &machine, bt_mesh_of(spec, ranks, 0), &test_error));
    bt_spec_destroy(spec);
    return flops;
}

static void no_matrix_is_orthogonalised_twice(void **state)
{
    (void)state;
    static const struct {
        const char *parallel;
        int ranks, turns; /* of the busiest rank, for the six layers' matrices */
    } layouts[] = {
        {"zero: 0", 3, 2},
        {"zero: 1", 4, 2},
        {"zero: 3", 8, 1},
        {"tensor: 2", 2, 3},
        {"tensor: 2, zero: 2", 6, 1},
        {"shard: 2, zero: 3, tensor: 2", 8, 1},
        {"expert: 2, context: 2, zero: 1", 4, 2},
        {"pipeline: 2", 4, 2},
    };
    const work alone = update_flops("zero: 0", 1);
    assert_true(alone.all > 0);
    for (size_t i = 0; i < BT_COUNT(layouts); i++) {
        const work divided = update_flops(layouts[i].parallel, layouts[i].ranks);
        if (divided.all != alone.all || divided.busiest > alone.all * layouts[i].turns / 6)
            fail_msg("%s: %g FLOPs, %g of them on one rank, against %g", layouts[i].parallel,
                     divided.all, divided.busiest, alone.all);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {SCRATCH_TEST(no_matrix_is_orthogonalised_twice)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
