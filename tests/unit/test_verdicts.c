/* Whom the supervisor blames, from heartbeats as GPU ranks write them. Ranks 0 and 1 are on n1, and
 * ranks 2 and 3 on n2. */
#include <unistd.h>

#include "base/activity.h"
#include "coordinator/supervisor/heartbeats.h"
#include "tests/unit/scratch.h"

enum { RANKS = 4 };

static const bt_attempt attempt = {".", 1};
static const double stall_seconds = 0.002;

typedef struct {
    int64_t progress;
    const char *collective; /* "" in a kernel, and NULL for an idle GPU */
    const char *host_operation;
} rank_view;

static void beat(const rank_view views[RANKS], int64_t beats)
{
    assert_ok(bt_folder_create(bt_attempt_folder(attempt).text, &test_error));
    for (int rank = 0; rank < RANKS; rank++) {
        const rank_view *view = &views[rank];
        bt_heartbeat heartbeat = BT__PULSE__INIT;
        heartbeat.host = rank < 2 ? "n1" : "n2";
        heartbeat.beats = beats;
        heartbeat.is_training = true;
        heartbeat.operation = view->host_operation ? (char *)view->host_operation : "replay";
        heartbeat.idle_seconds = RANKS - rank; /* by the hosts alone, rank 0 would be blamed */
        heartbeat.device_operations = view->progress;
        heartbeat.device_is_busy = view->collective != NULL;
        heartbeat.device_operation = view->collective ? (char *)view->collective : "";
        assert_ok(bt_record_write(bt_heartbeat_path(attempt, rank).text, &heartbeat.base,
                                  BT_RECORD_VOLATILE, &test_error));
    }
}

/* The verdict on two heartbeats that are further apart than the stall limit. */
static bool judge(const rank_view before[RANKS], const rank_view after[RANKS], bt_verdict *verdict)
{
    bt_heartbeats *heartbeats = bt_heartbeats_create(attempt, RANKS, stall_seconds);
    beat(before, 1);
    bt_heartbeats_read(heartbeats);
    usleep((useconds_t)(2e6 * stall_seconds));
    beat(after, 2);
    bt_heartbeats_read(heartbeats);
    bool has_fault = bt_heartbeats_find_fault(heartbeats, verdict);
    bt_heartbeats_destroy(heartbeats);
    return has_fault;
}

static void assert_verdict(const rank_view views[RANKS], const char *words, const char *host)
{
    bt_verdict verdict;
    assert_true(judge(views, views, &verdict));
    assert_contains(verdict.cause.text, words);
    assert_string_equal(verdict.host.text, host);
}

#define VIEWS(...) ((const rank_view[RANKS]){__VA_ARGS__})
#define IN(progress, collective)                                                                   \
    {                                                                                              \
        progress, collective, NULL                                                                 \
    }

static void a_gpu_that_the_others_wait_for_is_named(void **state)
{
    (void)state;
    assert_verdict(VIEWS(IN(9, "data"), IN(9, "data"), IN(9, "data"), IN(8, "")),
                   "the GPU of rank 3 on n2 has hung in a kernel", "n2");
    assert_verdict(VIEWS(IN(3, "pipeline"), IN(3, "pipeline"), IN(8, ""), IN(9, "tensor")),
                   "the GPU of rank 2 on n2 has hung in a kernel", "n2");
    assert_verdict(
        VIEWS(IN(9, "data"), IN(7, "tensor"), IN(9, "data"), {10, NULL, BT_ACTIVITY_WAITING}),
        "the GPU of rank 1 on n1 is furthest behind", "n1");
}

static void gpus_in_one_collective_point_to_a_link(void **state)
{
    (void)state;
    assert_verdict(VIEWS(IN(9, "data"), IN(9, "data"), IN(9, "data"), IN(9, "data")),
                   "all 4 GPUs, from rank 0 on n1 to rank 3 on n2, have waited in the same data",
                   "");
    assert_verdict(VIEWS(IN(9, "data"), IN(9, "data"), IN(7, "tensor"), IN(7, "tensor")),
                   "2 GPUs, from rank 2 on n2 to rank 3 on n2, have waited in the same tensor",
                   "n2");
}

static void a_host_that_starves_its_gpu_is_no_fault_of_a_gpu(void **state)
{
    (void)state;
    assert_verdict(
        VIEWS(IN(9, "data"), IN(9, "data"), {8, NULL, BT_ACTIVITY_READING}, IN(9, "data")),
        "rank 2 on n2 has hung for", "n2");
}

static void a_gpu_that_moves_while_its_host_waits_is_no_hang(void **state)
{
    (void)state;
    assert_false(judge(VIEWS(IN(1, ""), IN(1, ""), IN(1, ""), IN(1, "")),
                       VIEWS(IN(1, ""), IN(2, ""), IN(1, ""), IN(1, "")), &(bt_verdict){0}));
}

static void end(int rank, double at, bool has_lost_link)
{
    bt_exit_record exit_record = BT__ENDING__INIT;
    exit_record.exit_status = BT_EXIT_FAILED;
    exit_record.is_alone = true;
    exit_record.at = at;
    exit_record.has_lost_link = has_lost_link;
    exit_record.failure = has_lost_link ? "remote process exited" : "ECC error";
    assert_ok(bt_record_write(bt_exit_record_path(attempt, rank).text, &exit_record.base,
                              BT_RECORD_EXCLUSIVE, &test_error));
}

static void a_lost_link_is_not_counted_against_the_rank_that_reports_it(void **state)
{
    (void)state;
    const rank_view *views = VIEWS(IN(9, "data"), IN(9, "data"), IN(9, "data"), IN(9, "data"));
    beat(views, 0);
    end(0, 100, true);
    assert_verdict(views, "rank 0 on n1 lost its link to another rank: remote process exited", "");
    end(3, 101, false);
    assert_verdict(views, "rank 3 on n2 failed: ECC error", "n2");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(a_gpu_that_the_others_wait_for_is_named),
        SCRATCH_TEST(gpus_in_one_collective_point_to_a_link),
        SCRATCH_TEST(a_host_that_starves_its_gpu_is_no_fault_of_a_gpu),
        SCRATCH_TEST(a_gpu_that_moves_while_its_host_waits_is_no_hang),
        SCRATCH_TEST(a_lost_link_is_not_counted_against_the_rank_that_reports_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
