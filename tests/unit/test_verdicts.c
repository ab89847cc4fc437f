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
        Bt__Pulse pulse = BT__PULSE__INIT;
        pulse.host = rank < 2 ? "n1" : "n2";
        pulse.beats = beats;
        pulse.is_training = true;
        pulse.operation = view->host_operation ? (char *)view->host_operation : "replay";
        pulse.idle_seconds = RANKS - rank; /* by the hosts alone, rank 0 would be blamed */
        pulse.device_operations = view->progress;
        pulse.device_is_busy = view->collective != NULL;
        pulse.device_operation = view->collective ? (char *)view->collective : "";
        assert_ok(bt_record_write(bt_pulse_path(attempt, rank).text, &pulse.base,
                                  BT_RECORD_FLEETING, &test_error));
    }
}

/* The verdict on two heartbeats that are further apart than the stall limit. */
static bool judge(const rank_view before[RANKS], const rank_view after[RANKS], bt_verdict *verdict)
{
    bt_pulses *pulses = bt_pulses_create(attempt, RANKS, stall_seconds);
    beat(before, 1);
    bt_pulses_read(pulses);
    usleep((useconds_t)(2e6 * stall_seconds));
    beat(after, 2);
    bt_pulses_read(pulses);
    bool has_fault = bt_pulses_find_fault(pulses, verdict);
    bt_pulses_destroy(pulses);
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
    Bt__Ending ending = BT__ENDING__INIT;
    ending.exit_status = BT_EXIT_FAILED;
    ending.is_alone = true;
    ending.at = at;
    ending.has_lost_link = has_lost_link;
    ending.failure = has_lost_link ? "remote process exited" : "ECC error";
    assert_ok(bt_record_write(bt_ending_path(attempt, rank).text, &ending.base, BT_RECORD_FIRST,
                              &test_error));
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
