#include "train/replay.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/log.h"

/* Past this many fingerprints the older half is dropped: a fault there is still found, but not its
 * rank. */
enum { TRAIL_STEPS_MAX = 1 << 21 };

enum { RANKS_LISTED_MAX = 16, PROGRESS_SECONDS = 30 };

bt_status bt_replay_init(bt_replay *replay, bt_job *job,
                         const volatile sig_atomic_t *stop_requested, bt_error *err)
{
    size_t ranks = (size_t)job->world->size;
    *replay = (bt_replay){
        .job = job,
        .stop_requested = stop_requested,
        .position = job->trainer->position,
        .trail_start = job->trainer->position.step + 1,
        .all_checksums = calloc(ranks, sizeof(bt_checksums)),
        .suspects = calloc(ranks, sizeof(bool)),
        .evidence = calloc(ranks, sizeof(bool)),
    };
    bool allocated = replay->all_checksums && replay->suspects && replay->evidence &&
                     BT_RESERVE(replay->trail, 2);
    return bt_world_agree(job->world, allocated ? BT_OK : BT_OUT_OF_MEMORY(err), err);
}

void bt_replay_release(bt_replay *replay)
{
    free(replay->trail.items);
    free(replay->all_checksums);
    free(replay->suspects);
    free(replay->evidence);
    *replay = (bt_replay){0};
}

static bt_step_fingerprint fingerprint_of(const bt_outcome *outcome)
{
    return (bt_step_fingerprint){outcome->fingerprint, bt_float_bits((float)outcome->grad_norm)};
}

static void forget(bt_replay *replay, size_t steps)
{
    replay->trail.count -= steps;
    replay->trail_start += (int64_t)steps;
    memmove(replay->trail.items, replay->trail.items + steps,
            replay->trail.count * sizeof *replay->trail.items);
}

void bt_replay_record(bt_replay *replay, const bt_outcome *outcome)
{
    /* A step is taken again after its batch was skipped. */
    replay->trail.count = (size_t)(replay->job->trainer->position.step - replay->trail_start);
    if (replay->trail.count == TRAIL_STEPS_MAX ||
        !BT_RESERVE(replay->trail, replay->trail.count + 1))
        forget(replay, replay->trail.count / 2);
    replay->trail.items[replay->trail.count++] = fingerprint_of(outcome);
}

void bt_replay_start_from(bt_replay *replay, const char *checkpoint, bt_position position)
{
    replay->checkpoint = bt_path_format("%s", checkpoint);
    replay->position = position;
    if (position.step >= replay->trail_start)
        forget(replay, (size_t)(position.step + 1 - replay->trail_start));
}

bt_status bt_replay_rewind(bt_replay *replay, bt_error *err)
{
    const char *checkpoint = *replay->checkpoint.text ? replay->checkpoint.text : NULL;
    BT_TRY(err, bt_job_restore(replay->job, checkpoint, err));
    replay->job->trainer->position = replay->position;
    return BT_OK;
}

/* Fills `evidence` with each rank's answer, and counts those that say yes. */
static int poll_ranks(bt_replay *replay, bool own)
{
    const bt_world *world = replay->job->world;
    bt_world_gather(world, &own, replay->evidence, sizeof own);
    int count = 0;
    for (int rank = 0; rank < world->size; rank++)
        count += replay->evidence[rank];
    return count;
}

bool bt_replay_replicas_agree(bt_replay *replay, const bt_checksums *checksums)
{
    const bt_world *world = replay->job->world;
    bt_world_gather(world, checksums, replay->all_checksums, sizeof *checksums);
    return !poll_ranks(replay,
                       bt_checksums_are_outvoted(checksums, replay->all_checksums, world->size));
}

/* Keeps the suspects that the evidence points at too, unless that would leave none. */
static void narrow_suspects(bt_replay *replay)
{
    int ranks = replay->job->world->size, left = 0;
    for (int rank = 0; rank < ranks; rank++)
        left += replay->suspects[rank] && replay->evidence[rank];
    for (int rank = 0; left && rank < ranks; rank++)
        replay->suspects[rank] &= replay->evidence[rank];
}

/* Ranks of one model replica exchange activations, so a fault in one shows in the others' results
 * too. */
static int model_replica_of(bt_mesh mesh, int rank)
{
    mesh.rank = rank;
    int context = mesh.sizes[BT_AXIS_CONTEXT], expert = BT_MAX(mesh.expert, 1), span = context;
    while (span % expert)
        span += context;
    return bt_mesh_index(&mesh, BT_AXIS_REPLICAS) / span;
}

static bool step_differs(bt_replay *replay, const bt_outcome *outcome)
{
    const bt_trainer *trainer = replay->job->trainer;
    int64_t index = trainer->position.step - replay->trail_start;
    bt_step_fingerprint now = fingerprint_of(outcome);
    bt_step_fingerprint before = index >= 0 ? replay->trail.items[index] : now;
    if (!poll_ranks(replay, now.own != before.own || now.common != before.common))
        return false;
    poll_ranks(replay, now.own != before.own);
    const bt_mesh mesh = trainer->groups.mesh;
    bool is_near = false;
    for (int rank = 0; rank < trainer->world->size; rank++)
        is_near |= replay->evidence[rank] &&
                   model_replica_of(mesh, rank) == model_replica_of(mesh, mesh.rank);
    poll_ranks(replay, is_near);
    narrow_suspects(replay);
    return true;
}

static bt_status compare_state(bt_replay *replay, const bt_incident *incident, bool *differs,
                               bt_error *err)
{
    const bt_trainer *trainer = replay->job->trainer;
    if (!incident->has_checksums || incident->checksums_step != trainer->position.step)
        return BT_OK;
    bt_checksums now;
    BT_TRY(err, bt_world_agree(trainer->world, bt_trainer_checksums(trainer, &now, err), err));
    *differs = poll_ranks(replay, bt_checksums_differ(&now, &incident->checksums, false)) ||
               poll_ranks(replay, bt_checksums_differ(&now, &incident->checksums, true));
    narrow_suspects(replay);
    return BT_OK;
}

static bt_status replay_step(bt_replay *replay, const bt_incident *incident, bool *differs,
                             bt_error *err)
{
    const bt_job *job = replay->job;
    const bt_hook *hook = &incident->before_last_step;
    bool is_last = job->trainer->position.step + 1 == incident->step;
    if (is_last && hook->call)
        BT_TRY(err, hook->call(hook->context, err));
    bt_outcome outcome;
    BT_TRY(err, bt_trainer_step(job->trainer, job->dataset, &outcome, err));
    if ((*differs = step_differs(replay, &outcome)))
        return BT_OK;
    BT_TRY(err, compare_state(replay, incident, differs, err));
    if (*differs || !is_last || incident->kind != BT_INCIDENT_VALIDATION)
        return BT_OK;
    BT_TRY(err,
           bt_trainer_validate(job->trainer, job->dataset, job->spec->eval.batches, &outcome, err));
    *differs = isfinite(outcome.loss);
    return BT_OK;
}

static bt_status replay_steps(bt_replay *replay, const bt_incident *incident,
                              bt_replay_verdict *verdict, bt_error *err)
{
    const bt_position *position = &replay->job->trainer->position;
    bt_log(BT_LOG_WARNING, "%s: replaying from step %" PRId64 " to find the cause",
           bt_incident_text(incident).text, replay->position.step);
    BT_TRY(err, bt_replay_rewind(replay, err));
    bool differs = false;
    BT_TRY(err, compare_state(replay, incident, &differs, err));
    for (double shown = bt_clock_seconds(); !differs && position->step < incident->step;) {
        if (poll_ranks(replay, *replay->stop_requested)) {
            verdict->result = BT_REPLAY_INTERRUPTED;
            return BT_OK;
        }
        BT_TRY(err, replay_step(replay, incident, &differs, err));
        if (bt_clock_seconds() - shown >= PROGRESS_SECONDS) {
            bt_log(BT_LOG_INFO, "replayed step %" PRId64 " of %" PRId64, position->step,
                   incident->step);
            shown = bt_clock_seconds();
        }
    }
    verdict->result = differs ? BT_REPLAY_DIFFERED : BT_REPLAY_REPEATED;
    verdict->differing_step = position->step;
    return BT_OK;
}

static void name_suspects(const bt_replay *replay, bt_replay_verdict *verdict)
{
    bt_path list = {""};
    int count = 0;
    for (int rank = 0; rank < replay->job->world->size; rank++) {
        if (!replay->suspects[rank])
            continue;
        verdict->culprit = count ? -1 : rank;
        if (count++ < RANKS_LISTED_MAX)
            list = bt_path_format("%s%s%d", list.text, *list.text ? ", " : "", rank);
    }
    snprintf(verdict->ranks, sizeof verdict->ranks, "%s %.130s%s",
             count > 1 ? "one of ranks" : "rank", list.text,
             count > RANKS_LISTED_MAX ? " and more" : "");
}

bt_status bt_replay_judge(bt_replay *replay, const bt_incident *incident,
                          bt_replay_verdict *verdict, bt_error *err)
{
    *verdict = (bt_replay_verdict){.result = BT_REPLAY_DIFFERED};
    for (int rank = 0; rank < replay->job->world->size; rank++)
        replay->suspects[rank] = true;
    if (incident->has_checksums && !bt_replay_replicas_agree(replay, &incident->checksums))
        narrow_suspects(replay);
    name_suspects(replay, verdict);
    verdict->by_majority = incident->kind == BT_INCIDENT_REPLICAS && verdict->culprit >= 0;
    if (verdict->by_majority)
        return BT_OK;
    if (replay_steps(replay, incident, verdict, err) != BT_OK)
        return bt_error_prefix(err, "%s, and the replay failed", bt_incident_text(incident).text);
    name_suspects(replay, verdict);
    return BT_OK;
}

bt_path bt_incident_text(const bt_incident *incident)
{
    static const char *const texts[] = {
        [BT_INCIDENT_LOSS] = "the loss is not finite at",
        [BT_INCIDENT_GRADIENT] = "the gradient is not finite at",
        [BT_INCIDENT_VALIDATION] = "the validation loss is not finite at",
        [BT_INCIDENT_STATE] = "a weight or its optimizer state is not finite after",
        [BT_INCIDENT_REPLICAS] =
            "the replicas' checksums of weights and optimizer state differ after",
    };
    return bt_path_format("%s step %" PRId64, texts[incident->kind], incident->step);
}
