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
    PULSES_PER_STALL = 10,
    PULSE_SECONDS_MAX = 5,
    START_SECONDS_MIN = 60, /* that ranks get to start, however short the stall */
    PULSES_PER_WINDOW = 24, /* over which ranks' waiting is compared */
    WINDOWS_TO_PERSIST = 2,
};

typedef struct {
    Bt__Pulse *pulse; /* or NULL */
    Bt__Ending *ending;
    double heard_at;
    double window_seconds, window_waiting_seconds; /* the pulse's, when the window began */
} rank_state;

struct bt_pulses {
    bt_attempt attempt;
    double stall_seconds, read_at, moved_at, window_began_at;
    int straggler, straggling_windows;
    int count;
    rank_state ranks[];
};

double bt_pulse_seconds(double stall_seconds)
{
    return BT_MIN(stall_seconds / PULSES_PER_STALL, PULSE_SECONDS_MAX);
}

bt_pulses *bt_pulses_create(bt_attempt attempt, int ranks, double stall_seconds)
{
    bt_pulses *pulses = calloc(1, sizeof *pulses + (size_t)ranks * sizeof(rank_state));
    double now = bt_clock_seconds();
    if (pulses)
        *pulses = (bt_pulses){attempt, stall_seconds, now, now, now, .count = ranks};
    return pulses;
}

void bt_pulses_destroy(bt_pulses *pulses)
{
    for (int rank = 0; pulses && rank < pulses->count; rank++) {
        bt_message_free(pulses->ranks[rank].pulse);
        bt_message_free(pulses->ranks[rank].ending);
    }
    free(pulses);
}

void bt_pulses_read(bt_pulses *pulses)
{
    pulses->read_at = bt_clock_seconds();
    for (int rank = 0; rank < pulses->count; rank++) {
        rank_state *state = &pulses->ranks[rank];
        if (!state->ending)
            state->ending =
                bt_record_read(bt_ending_path(pulses->attempt, rank).text, &bt__ending__descriptor);
        Bt__Pulse *pulse =
            bt_record_read(bt_pulse_path(pulses->attempt, rank).text, &bt__pulse__descriptor);
        if (!pulse)
            continue;
        if (!state->pulse || pulse->beats != state->pulse->beats)
            state->heard_at = pulses->read_at;
        if (!state->pulse || pulse->operations != state->pulse->operations ||
            pulse->device_operations != state->pulse->device_operations)
            pulses->moved_at = pulses->read_at;
        bt_message_free(state->pulse);
        state->pulse = pulse;
    }
}

int bt_pulses_count_on(const bt_pulses *pulses, const char *host)
{
    int count = 0;
    for (const rank_state *state = pulses->ranks; state < pulses->ranks + pulses->count; state++)
        count += state->pulse && (!host || strcmp(state->pulse->host, host) == 0);
    return count;
}

static bt_path name_of(const bt_pulses *pulses, int rank)
{
    const Bt__Pulse *pulse = pulses->ranks[rank].pulse;
    return bt_path_format("rank %d%s%s", rank, pulse ? " on " : "", pulse ? pulse->host : "");
}

static bt_verdict blame(const bt_pulses *pulses, int rank, const char *what)
{
    const Bt__Pulse *pulse = pulses->ranks[rank].pulse;
    const Bt__Ending *ending = pulses->ranks[rank].ending;
    const char *operation = pulse ? pulse->operation : "none";
    if (ending && *ending->operation)
        operation = ending->operation;
    return (bt_verdict){
        BT_EXIT_FAILED,
        .cause = bt_path_format("%s %s (last operation: %s)", name_of(pulses, rank).text, what,
                                operation),
        .host = bt_path_format("%s", pulse ? pulse->host : ""),
    };
}

static bt_verdict blame_hardware(const bt_pulses *pulses, int rank, const char *evidence)
{
    bt_verdict verdict = blame(pulses, rank, "");
    verdict.cause =
        bt_path_format("%s may have faulty hardware: %s", name_of(pulses, rank).text, evidence);
    return verdict;
}

/* A lost link follows from any other rank's death, whatever the nodes' clocks say. */
static bool ended_before(const Bt__Ending *a, const Bt__Ending *b)
{
    return a->has_lost_link != b->has_lost_link ? b->has_lost_link : a->at < b->at;
}

static int first_to_end(const bt_pulses *pulses)
{
    int first = -1;
    for (int rank = 0; rank < pulses->count; rank++) {
        const Bt__Ending *ending = pulses->ranks[rank].ending;
        if (ending && (first < 0 || ended_before(ending, pulses->ranks[first].ending)))
            first = rank;
    }
    return first;
}

static bt_path describe_death(const Bt__Ending *ending)
{
    int number = (int)ending->signal;
    if (*ending->failure)
        return bt_path_format("failed: %s", ending->failure);
    if (!number)
        return bt_path_format("ended with status %d", (int)ending->exit_status);
    return bt_path_format("died of signal %d, %s%s", number, strsignal(number),
                          number == SIGKILL ? ", perhaps for lack of memory" : "");
}

bool bt_pulses_find_ending(const bt_pulses *pulses, bt_verdict *verdict)
{
    int rank = first_to_end(pulses);
    if (rank < 0)
        return false;
    const Bt__Ending *ending = pulses->ranks[rank].ending;
    int status = (int)ending->exit_status;
    if (ending->has_culprit && ending->culprit >= 0 && ending->culprit < pulses->count)
        *verdict = blame_hardware(pulses, (int)ending->culprit, ending->failure);
    else if (ending->has_lost_link)
        *verdict = (bt_verdict){
            BT_EXIT_FAILED, .cause = bt_path_format("%s lost its link to another rank: %s",
                                                    name_of(pulses, rank).text, ending->failure)};
    else if (!ending->is_alone || ending->has_diverged ||
             (*ending->failure && status == BT_EXIT_BAD_INPUT))
        *verdict = (bt_verdict){status, .cause = bt_path_format("%s", ending->failure),
                                .has_diverged = ending->has_diverged};
    else
        *verdict = blame(pulses, rank, describe_death(ending).text);
    return true;
}

static bool is_silent(const bt_pulses *pulses, const rank_state *state)
{
    return !state->pulse || pulses->read_at - state->heard_at > pulses->stall_seconds / 2;
}

static bool is_waiting(const Bt__Pulse *pulse)
{
    return pulse->device_is_busy || strcmp(pulse->operation, BT_ACTIVITY_WAITING) == 0;
}

/* In a hang all ranks stand still. Most to blame is one that is silent, then one that is not
 * waiting for the others or for its GPU, then the one that has stood still the longest. */
static bool is_likelier_culprit(const bt_pulses *pulses, const rank_state *a, const rank_state *b)
{
    if (is_silent(pulses, a) || is_silent(pulses, b))
        return !is_silent(pulses, b);
    bool a_waits = is_waiting(a->pulse), b_waits = is_waiting(b->pulse);
    return a_waits != b_waits ? b_waits : a->pulse->idle_seconds > b->pulse->idle_seconds;
}

static bool is_in_collective(const Bt__Pulse *pulse)
{
    return *pulse->device_operation;
}

/* A GPU that is busy outside any collective waits for nobody. Among equals, the one behind. */
static bool is_further_behind(const Bt__Pulse *a, const Bt__Pulse *b)
{
    if (is_in_collective(a) != is_in_collective(b))
        return is_in_collective(b);
    return a->device_operations < b->device_operations;
}

/* The rank whose GPU holds up the others, or -1 if a host does. A host that waits for its GPU shows
 * only the last thing that it queued, so the hosts' own operations cannot tell. */
static int find_device_behind(const bt_pulses *pulses)
{
    int behind = -1;
    bool is_host_stuck = false;
    for (int rank = 0; rank < pulses->count; rank++) {
        const Bt__Pulse *pulse = pulses->ranks[rank].pulse;
        if (is_silent(pulses, &pulses->ranks[rank]))
            return -1;
        if (!pulse->device_is_busy)
            is_host_stuck |= !is_waiting(pulse);
        else if (behind < 0 || is_further_behind(pulse, pulses->ranks[behind].pulse))
            behind = rank;
    }
    return behind >= 0 && is_host_stuck && is_in_collective(pulses->ranks[behind].pulse) ? -1
                                                                                         : behind;
}

/* GPUs that have all entered one collective lack nothing but each other's data. */
static bt_verdict blame_device(const bt_pulses *pulses, int rank, const char *duration)
{
    const Bt__Pulse *pulse = pulses->ranks[rank].pulse;
    bt_verdict verdict = blame(pulses, rank, "");
    int together = 0, last = rank;
    for (int other = 0; other < pulses->count && is_in_collective(pulse); other++) {
        const Bt__Pulse *peer = pulses->ranks[other].pulse;
        if (peer->device_operations != pulse->device_operations ||
            strcmp(peer->device_operation, pulse->device_operation) != 0)
            continue;
        together++;
        last = other;
        if (strcmp(peer->host, pulse->host) != 0)
            verdict.host = (bt_path){""};
    }
    if (together > 1)
        verdict.cause = bt_path_format(
            "%s%d GPUs, from %s to %s, have waited in the same %s collective for %s, which points "
            "to a link between them",
            together == pulses->count ? "all " : "", together, name_of(pulses, rank).text,
            name_of(pulses, last).text, pulse->device_operation, duration);
    else if (is_in_collective(pulse))
        verdict.cause = bt_path_format(
            "the GPU of %s is furthest behind, and has hung in a %s collective for %s",
            name_of(pulses, rank).text, pulse->device_operation, duration);
    else
        verdict.cause = bt_path_format("the GPU of %s has hung in a kernel for %s",
                                       name_of(pulses, rank).text, duration);
    return verdict;
}

static bool is_training(const bt_pulses *pulses)
{
    return pulses->ranks[0].pulse && pulses->ranks[0].pulse->is_training;
}

bool bt_pulses_find_fault(const bt_pulses *pulses, bt_verdict *verdict)
{
    int ended = first_to_end(pulses);
    if (ended >= 0 && pulses->ranks[ended].ending->is_alone)
        return bt_pulses_find_ending(pulses, verdict);
    double still = pulses->read_at - pulses->moved_at;
    if (still < BT_MAX(pulses->stall_seconds, is_training(pulses) ? 0 : START_SECONDS_MIN))
        return false;
    if (bt_pulses_find_ending(pulses, verdict))
        return true;
    int culprit = find_device_behind(pulses);
    if (culprit >= 0) {
        *verdict = blame_device(pulses, culprit, bt_seconds_text(still).text);
        return true;
    }
    culprit = 0;
    for (int rank = 1; rank < pulses->count; rank++)
        if (is_likelier_culprit(pulses, &pulses->ranks[rank], &pulses->ranks[culprit]))
            culprit = rank;
    const rank_state *state = &pulses->ranks[culprit];
    const char *what = !state->pulse              ? "has not started in"
                       : is_silent(pulses, state) ? "has been silent for"
                                                  : "has hung for";
    *verdict =
        blame(pulses, culprit, bt_path_format("%s %s", what, bt_seconds_text(still).text).text);
    return true;
}

/* The share of the window that a rank spent waiting for others. It starts the next window. */
static double close_window(rank_state *state)
{
    if (!state->pulse || state->pulse->seconds <= state->window_seconds)
        return 0;
    double share = (state->pulse->waiting_seconds - state->window_waiting_seconds) /
                   (state->pulse->seconds - state->window_seconds);
    state->window_seconds = state->pulse->seconds;
    state->window_waiting_seconds = state->pulse->waiting_seconds;
    return share;
}

bool bt_pulses_find_straggler(bt_pulses *pulses, bt_path *sentence)
{
    double window = PULSES_PER_WINDOW * bt_pulse_seconds(pulses->stall_seconds);
    if (pulses->count < 2 || pulses->read_at < pulses->window_began_at + window)
        return false;
    pulses->window_began_at = pulses->read_at;
    bt_waits waits = BT_NO_WAITS;
    for (int rank = 0; rank < pulses->count; rank++)
        bt_waits_add(&waits, rank, close_window(&pulses->ranks[rank]));
    int busiest = waits.busiest;
    double margin = waits.second_least - waits.least;
    bool straggles = is_training(pulses) && margin >= BT_STRAGGLER_MARGIN;
    if (!straggles || busiest != pulses->straggler)
        pulses->straggling_windows = 0;
    pulses->straggler = busiest;
    if (!straggles || ++pulses->straggling_windows != WINDOWS_TO_PERSIST)
        return false;
    *sentence = bt_path_format("%s is slow: the others wait for it %.0f%% of the time",
                               name_of(pulses, busiest).text, 100 * margin);
    return true;
}
