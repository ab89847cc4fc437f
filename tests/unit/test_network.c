/* The planner's times of collectives, against published measurements of NCCL. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "planner/network.h"
#include "tests/unit/scratch.h"

/* `bytes` is the whole buffer, as nccl-tests counts it. */
static double modelled_seconds(bt_message_kind kind, int ranks, double bytes)
{
    bt_machine machine = *bt_gpu_named("h100");
    machine.network_rate = 50e9;
    const bt_mesh mesh = {.sizes = {1, 1, ranks, 1}, .interleave = 1};
    const bt_network network = bt_network_of(&machine, &mesh, 8);
    const double sent = (kind == BT_ALL_REDUCE ? 2 : 1) * bytes * (ranks - 1) / ranks;
    return bt_collective_seconds(&network, kind, BT_AXIS_REPLICAS, sent);
}

static double error_factor(double modelled, double measured)
{
    return fmax(modelled / measured, measured / modelled);
}

/* The bus bandwidths of two nodes of 8 H100s in aws-samples/awsome-distributed-training. */
static void an_all_reduce_across_nodes_uses_every_nic(void **state)
{
    (void)state;
    static const double mib[] = {1, 16, 256}, gb_per_second[] = {16, 106, 343};
    for (size_t i = 0; i < BT_COUNT(mib); i++) {
        const double bytes = mib[i] * 0x1p20;
        const double measured = 2 * bytes * 15 / 16 / (gb_per_second[i] * 1e9);
        const double modelled = modelled_seconds(BT_ALL_REDUCE, 16, bytes);
        print_message("%g MiB: %.2f of the measured time\n", mib[i], modelled / measured);
        assert_true(error_factor(modelled, measured) < 1.4);
    }
}

static void a_group_with_one_rank_on_each_node_has_one_nic(void **state)
{
    (void)state;
    const bt_machine machine = {.link_rate = 450e9, .network_rate = 50e9};
    const bt_mesh mesh = {.sizes = {8, 1, 4, 1}, .interleave = 1};
    const bt_network network = bt_network_of(&machine, &mesh, 8);
    assert_true(bt_collective_seconds(&network, BT_ALL_GATHER, BT_AXIS_REPLICAS, 50e9) > 1);
    assert_true(bt_collective_seconds(&network, BT_ALL_GATHER, BT_AXIS_TENSOR, 50e9) < 0.2);
}

static const bt_collective_table site_tables[] = {
    {4, 1, 3, {1024, 1 << 20, 1 << 28}, {{30, 200, 40000}, [BT_TIMED_ALL_GATHER] = {9, 90, 15000}}},
    {2, 2, 2, {1024, 1 << 28}, {{70, 100000}}},
    {8, 2, 2, {1024, 1 << 28}, {{300, 90000}}},
};

static bt_network measured_network(int tensor, int data)
{
    bt_machine machine = {.within_node = {site_tables, BT_COUNT(site_tables)},
                          .across_nodes = {site_tables, BT_COUNT(site_tables)}};
    bt_network_take_rates(&machine);
    return bt_network_of(&machine, &(bt_mesh){.sizes = {tensor, 1, data, 1}, .interleave = 1}, 4);
}

static void assert_microseconds(double seconds, double expected)
{
    assert_true(fabs(1e6 * seconds / expected - 1) < 1e-9);
}

static void a_measured_group_takes_its_tables_times(void **state)
{
    (void)state;
    bt_network n = measured_network(4, 2);
    assert_microseconds(bt_collective_seconds(&n, BT_ALL_REDUCE, BT_AXIS_TENSOR, 1.5 * 0x1p20),
                        200);
    assert_microseconds(bt_collective_seconds(&n, BT_ALL_GATHER, BT_AXIS_TENSOR, 0.75 * 1024), 9);
    assert_microseconds(bt_collective_seconds(&n, BT_ALL_REDUCE, BT_AXIS_REPLICAS, 0x1p28), 100000);
    const double between = bt_collective_seconds(&n, BT_ALL_REDUCE, BT_AXIS_TENSOR, 1.5 * 0x1p24);
    assert_true(between > 2000e-6 && between < 3200e-6); /* 2,500 us at the last size's rate */
    n = measured_network(1, 8);
    assert_microseconds(bt_collective_seconds(&n, BT_ALL_REDUCE, BT_AXIS_REPLICAS, 1792), 300);
    n = measured_network(1, 64);
    assert_true(bt_collective_seconds(&n, BT_ALL_REDUCE, BT_AXIS_REPLICAS, 1792) > 300e-6);
}

static void no_measured_collective_beats_the_lower_bound(void **state)
{
    (void)state;
    for (int tensor = 1; tensor <= 4; tensor *= 2) {
        const bt_network n = measured_network(tensor, 8);
        for (bt_axis axis = 0; axis < BT_AXIS_COUNT; axis++)
            for (bt_message_kind kind = 0; kind <= BT_SEND && n.groups[axis].ranks > 1; kind++)
                for (int power = 0; power < 36; power++)
                    assert_true(bt_collective_seconds(&n, kind, axis, ldexp(1, power)) >=
                                bt_bandwidth_seconds(&n, axis, ldexp(1, power)));
    }
}

static bt_message_kind kind_named(const char *name)
{
    return !strcmp(name, "all_reduce")       ? BT_ALL_REDUCE
           : !strcmp(name, "reduce_scatter") ? BT_REDUCE_SCATTER
           : !strcmp(name, "all_gather")     ? BT_ALL_GATHER
                                             : BT_ALL_TO_ALL;
}

/* The rows of ai-dynamo/aiconfigurator's tables: gpu, collective, gpus, bytes, microseconds. */
static void collectives_within_a_node_follow_the_published_table(void **state)
{
    (void)state;
    const char *data = getenv("BT_TEST_DATA");
    FILE *table = data ? fopen(bt_path_format("%s/nccl/times.csv", data).text, "re") : NULL;
    if (!table) {
        skip();
        return;
    }
    int rows = 0, close = 0;
    for (char line[128], *rest; fgets(line, sizeof line, table);) {
        const char *gpu = strtok_r(line, ",", &rest), *collective = strtok_r(NULL, ",", &rest);
        if (strcmp(gpu, "h100") != 0)
            continue;
        const int ranks = (int)strtol(rest, &rest, 10);
        const double bytes = strtod(rest + 1, &rest), measured = strtod(rest + 1, NULL) / 1e6;
        const double factor =
            error_factor(modelled_seconds(kind_named(collective), ranks, bytes), measured);
        rows++;
        close += factor < 1.3;
        const bool is_small_all_to_all = kind_named(collective) == BT_ALL_TO_ALL && bytes < 0x1p20;
        assert_true(factor < (is_small_all_to_all ? 3.3 : 1.7));
    }
    fclose(table);
    print_message("%d of %d within a factor of 1.3\n", close, rows);
    assert_true(rows > 100 && close >= 0.8 * rows);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_all_reduce_across_nodes_uses_every_nic),
        cmocka_unit_test(a_group_with_one_rank_on_each_node_has_one_nic),
        cmocka_unit_test(a_measured_group_takes_its_tables_times),
        cmocka_unit_test(no_measured_collective_beats_the_lower_bound),
        cmocka_unit_test(collectives_within_a_node_follow_the_published_table),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
