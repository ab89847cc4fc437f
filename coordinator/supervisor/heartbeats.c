/* Times are this process's own, or differences on one rank's clock: nodes' clocks may disagree. */
#include "coordinator/supervisor/heartbeats.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "base/activity.h"
#include "base/array.h"
#include "base/clock.h"
#include "base/units.h"

enum {
    HEARTBEATS_PER_STALL = 10,
    HEARTBEAT_SECONDS_MAX = 5,
    START_SECONDS_MIN = 60,     /* that ranks get to start, however short recovery.stall is */
    HEARTBEATS_PER_WINDOW = 24, /* over which ranks' waiting is compared */
    WINDOWS_TO_PERSIST = 2,
};

typedef struct {
    bt_heartbeat *heartbeat; /* or NULL */
    bt_exit_record *exit_record;
    double heard_at;
    double window_seconds, window_waiting_seconds; /* the heartbeat's, when the window began */
} rank_state;

struct bt_heartbeats {
    bt_attempt attempt;
    double stall_seconds, read_at, moved_at, window_began_at;
    int straggler, straggling_windows;
    int count;
    rank_state ranks[];
};

double bt_heartbeat_seconds(double stall_seconds)
{
    return BT_MIN(stall_seconds / HEARTBEATS_PER_STALL, HEARTBEAT_SECONDS_MAX);
}

bt_heartbeats *bt_heartbeats_create(bt_attempt attempt, int ranks, double stall_seconds)
{
    bt_heartbeats *heartbeats = calloc(1, sizeof *heartbeats + (size_t)ranks * sizeof(rank_state));
    double now = bt_clock_seconds();
    if (heartbeats)
        *heartbeats = (bt_heartbeats){attempt, stall_seconds, now, now, now, .count = ranks};
    return heartbeats;
}

void bt_heartbeats_destroy(bt_heartbeats *heartbeats)
{
    for (int rank = 0; heartbeats && rank < heartbeats->count; rank++) {
        bt_message_free(heartbeats->ranks[rank].heartbeat);
        bt_message_free(heartbeats->ranks[rank].exit_record);
    }
    free(heartbeats);
}

void bt_heartbeats_read(bt_heartbeats *heartbeats)
{
    heartbeats->read_at = bt_clock_seconds();
    for (int rank = 0; rank < heartbeats->count; rank++) {
        rank_state *state = &heartbeats->ranks[rank];
        if (!state->exit_record)
            state->exit_record = bt_record_read(bt_exit_record_path(heartbeats->attempt, rank).text,
                                                &bt__ending__descriptor);
        bt_heartbeat *heartbeat = bt_record_read(bt_heartbeat_path(heartbeats->attempt, rank).text,
                                                 &bt__pulse__descriptor);
        if (!heartbeat)
            continue;
        if (!state->heartbeat || heartbeat->beats != state->heartbeat->beats)
            state->heard_at = heartbeats->read_at;
        if (!state->heartbeat || heartbeat->operations != state->heartbeat->operations ||
            heartbeat->device_operations != state->heartbeat->device_operations)
            heartbeats->moved_at = heartbeats->read_at;
        bt_message_free(state->heartbeat);
        state->heartbeat = heartbeat;
    }
}

int bt_heartbeats_count_on(const bt_heartbeats *heartbeats, const char *host)
{
    int count = 0;
    for (const rank_state *state = heartbeats->ranks; state < heartbeats->ranks + heartbeats->count;
         state++)
        count += state->heartbeat && (!host || strcmp(state->heartbeat->host, host) == 0);
    return count;
}

static bt_path name_of(const bt_heartbeats *heartbeats, int rank)
{
    const bt_heartbeat *heartbeat = heartbeats->ranks[rank].heartbeat;
    return bt_path_format("rank %d%s%s", rank, heartbeat ? " on " : "",
                          heartbeat ? heartbeat->host : "");
}

static bt_verdict blame(const bt_heartbeats *heartbeats, int rank, const char *what)
{
    const bt_heartbeat *heartbeat = heartbeats->ranks[rank].heartbeat;
    const bt_exit_record *exit_record = heartbeats->ranks[rank].exit_record;
    const char *operation = heartbeat ? heartbeat->operation : "none";
    if (exit_record && *exit_record->operation)
        operation = exit_record->operation;
    return (bt_verdict){
        BT_EXIT_FAILED,
        .cause = bt_path_format("%s %s (last operation: %s)", name_of(heartbeats, rank).text, what,
                                operation),
        .host = bt_path_format("%s", heartbeat ? heartbeat->host : ""),
    };
}

static bt_verdict blame_hardware(const bt_heartbeats *heartbeats, int rank, const char *evidence)
{
    bt_verdict verdict = blame(heartbeats, rank, "");
    verdict.cause =
        bt_path_format("%s may have faulty hardware: %s", name_of(heartbeats, rank).text, evidence);
    return verdict;
}

/* A lost link follows from any other rank's death, whatever the nodes' clocks say. */
static bool ended_before(const bt_exit_record *a, const bt_exit_record *b)
{
    return a->has_lost_link != b->has_lost_link ? b->has_lost_link : a->at < b->at;
}

static int first_to_end(const bt_heartbeats *heartbeats)
{
    int first = -1;
    for (int rank = 0; rank < heartbeats->count; rank++) {
        const bt_exit_record *exit_record = heartbeats->ranks[rank].exit_record;
        if (exit_record &&
            (first < 0 || ended_before(exit_record, heartbeats->ranks[first].exit_record)))
            first = rank;
    }
    return first;
}

static bt_path describe_death(const bt_exit_record *exit_record)
{
    int number = (int)exit_record->signal;
    if (*exit_record->failure)
        return bt_path_format("failed: %s", exit_record->failure);
    if (!number)
        return bt_path_format("ended with status %d", (int)exit_record->exit_status);
    return bt_path_format("died of signal %d, %s%s", number, strsignal(number),
                          number == SIGKILL ? ", perhaps for lack of memory" : "");
}

bool bt_heartbeats_find_exit(const bt_heartbeats *heartbeats, bt_verdict *verdict)
{
    int rank = first_to_end(heartbeats);
    if (rank < 0)
        return false;
    const bt_exit_record *exit_record = heartbeats->ranks[rank].exit_record;
    int status = (int)exit_record->exit_status;
    if (exit_record->has_culprit && exit_record->culprit >= 0 &&
        exit_record->culprit < heartbeats->count)
        *verdict = blame_hardware(heartbeats, (int)exit_record->culprit, exit_record->failure);
    else if (exit_record->has_lost_link)
        *verdict = (bt_verdict){BT_EXIT_FAILED,
                                .cause = bt_path_format("%s lost its link to another rank: %s",
                                                        name_of(heartbeats, rank).text,
                                                        exit_record->failure)};
    else if (!exit_record->is_alone || exit_record->has_diverged ||
             (*exit_record->failure && status == BT_EXIT_BAD_INPUT))
        *verdict = (bt_verdict){status, .cause = bt_path_format("%s", exit_record->failure),
                                .has_diverged = exit_record->has_diverged};
    else
        *verdict = blame(heartbeats, rank, describe_death(exit_record).text);
    return true;
}

static bool is_silent(const bt_heartbeats *heartbeats, const rank_state *state)
{
    return !state->heartbeat ||
           heartbeats->read_at - state->heard_at > heartbeats->stall_seconds / 2;
}

static bool is_waiting(const bt_heartbeat *heartbeat)
{
    return heartbeat->device_is_busy || strcmp(heartbeat->operation, BT_ACTIVITY_WAITING) == 0;
}

/* In a hang no rank makes progress. The likeliest cause is a rank without heartbeats, then one that
 * is not waiting for the others or for its GPU, then the one that has been idle the longest. */
static bool is_likelier_culprit(const bt_heartbeats *heartbeats, const rank_state *a,
                                const rank_state *b)
{
    if (is_silent(heartbeats, a) || is_silent(heartbeats, b))
        return !is_silent(heartbeats, b);
    bool a_waits = is_waiting(a->heartbeat), b_waits = is_waiting(b->heartbeat);
    return a_waits != b_waits ? b_waits : a->heartbeat->idle_seconds > b->heartbeat->idle_seconds;
}

static bool is_in_collective(const bt_heartbeat *heartbeat)
{
    return *heartbeat->device_operation;
}

/* A GPU that is busy outside any collective waits for no other, so it ranks first. Ties go to the
 * one with fewer finished operations. */
static bool is_further_behind(const bt_heartbeat *a, const bt_heartbeat *b)
{
    if (is_in_collective(a) != is_in_collective(b))
        return is_in_collective(b);
    return a->device_operations < b->device_operations;
}

/* The rank whose GPU holds up the others, or -1 if a host does. A host that waits for its GPU shows
 * only the last thing that it queued, so the hosts' own operations cannot tell. */
static int find_device_behind(const bt_heartbeats *heartbeats)
{
    int behind = -1;
    bool is_host_stuck = false;
    for (int rank = 0; rank < heartbeats->count; rank++) {
        const bt_heartbeat *heartbeat = heartbeats->ranks[rank].heartbeat;
        if (is_silent(heartbeats, &heartbeats->ranks[rank]))
            return -1;
        if (!heartbeat->device_is_busy)
            is_host_stuck |= !is_waiting(heartbeat);
        else if (behind < 0 || is_further_behind(heartbeat, heartbeats->ranks[behind].heartbeat))
            behind = rank;
    }
    return behind >= 0 && is_host_stuck && is_in_collective(heartbeats->ranks[behind].heartbeat)
               ? -1
               : behind;
}

/* GPUs that have all entered the same collective wait only for each other's data, which points to a
 * link. */
static bt_verdict blame_device(const bt_heartbeats *heartbeats, int rank, const char *duration)
{
    const bt_heartbeat *heartbeat = heartbeats->ranks[rank].heartbeat;
    bt_verdict verdict = blame(heartbeats, rank, "");
    int together = 0, last = rank;
    for (int other = 0; other < heartbeats->count && is_in_collective(heartbeat); other++) {
        const bt_heartbeat *peer = heartbeats->ranks[other].heartbeat;
        if (peer->device_operations != heartbeat->device_operations ||
            strcmp(peer->device_operation, heartbeat->device_operation) != 0)
            continue;
        together++;
        last = other;
        if (strcmp(peer->host, heartbeat->host) != 0)
            verdict.host = (bt_path){""};
    }
    if (together > 1)
        verdict.cause = bt_path_format(
            "%s%d GPUs, from %s to %s, have waited in the same %s collective for %s, which points "
            "to a link between them",
            together == heartbeats->count ? "all " : "", together, name_of(heartbeats, rank).text,
            name_of(heartbeats, last).text, heartbeat->device_operation, duration);
    else if (is_in_collective(heartbeat))
        verdict.cause = bt_path_format(
            "the GPU of %s is furthest behind, and has hung in a %s collective for %s",
            name_of(heartbeats, rank).text, heartbeat->device_operation, duration);
    else
        verdict.cause = bt_path_format("the GPU of %s has hung in a kernel for %s",
                                       name_of(heartbeats, rank).text, duration);
    return verdict;
}

static bool is_training(const bt_heartbeats *heartbeats)
{
    return heartbeats->ranks[0].heartbeat && heartbeats->ranks[0].heartbeat->is_training;
}

bool bt_heartbeats_find_fault(const bt_heartbeats *heartbeats, bt_verdict *verdict)
{
    int ended = first_to_end(heartbeats);
    if (ended >= 0 && heartbeats->ranks[ended].exit_record->is_alone)
        return bt_heartbeats_find_exit(heartbeats, verdict);
    double still = heartbeats->read_at - heartbeats->moved_at;
    if (still < BT_MAX(heartbeats->stall_seconds, is_training(heartbeats) ? 0 : START_SECONDS_MIN))
        return false;
    if (bt_heartbeats_find_exit(heartbeats, verdict))
        return true;
    int culprit = find_device_behind(heartbeats);
    if (culprit >= 0) {
        *verdict = blame_device(heartbeats, culprit, bt_seconds_text(still).text);
        return true;
    }
    culprit = 0;
    for (int rank = 1; rank < heartbeats->count; rank++)
        if (is_likelier_culprit(heartbeats, &heartbeats->ranks[rank], &heartbeats->ranks[culprit]))
            culprit = rank;
    const rank_state *state = &heartbeats->ranks[culprit];
    const char *what = !state->heartbeat              ? "has not started in"
                       : is_silent(heartbeats, state) ? "has been silent for"
                                                      : "has hung for";
    *verdict =
        blame(heartbeats, culprit, bt_path_format("%s %s", what, bt_seconds_text(still).text).text);
    return true;
}

/* The share of the window that a rank spent waiting for others. It starts the next window. */
static double close_window(rank_state *state)
{
    if (!state->heartbeat || state->heartbeat->seconds <= state->window_seconds)
        return 0;
    double share = (state->heartbeat->waiting_seconds - state->window_waiting_seconds) /
                   (state->heartbeat->seconds - state->window_seconds);
    state->window_seconds = state->heartbeat->seconds;
    state->window_waiting_seconds = state->heartbeat->waiting_seconds;
    return share;
}

bool bt_heartbeats_find_straggler(bt_heartbeats *heartbeats, bt_path *sentence)
{
    double window = HEARTBEATS_PER_WINDOW * bt_heartbeat_seconds(heartbeats->stall_seconds);
    if (heartbeats->count < 2 || heartbeats->read_at < heartbeats->window_began_at + window)
        return false;
    heartbeats->window_began_at = heartbeats->read_at;
    bt_waits waits = BT_NO_WAITS;
    for (int rank = 0; rank < heartbeats->count; rank++)
        bt_waits_add(&waits, rank, close_window(&heartbeats->ranks[rank]));
    int slowest = waits.slowest;
    double margin = waits.second_least - waits.least;
    bool straggles = is_training(heartbeats) && margin >= BT_STRAGGLER_MARGIN;
    if (!straggles || slowest != heartbeats->straggler)
        heartbeats->straggling_windows = 0;
    heartbeats->straggler = slowest;
    if (!straggles || ++heartbeats->straggling_windows != WINDOWS_TO_PERSIST)
        return false;
    *sentence = bt_path_format("%s is slow: the others wait for it %.0f%% of the time",
                               name_of(heartbeats, slowest).text, 100 * margin);
    return true;
}
