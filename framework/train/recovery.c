#include "train/recovery.h"

#include <inttypes.h>

#include "base/log.h"

typedef struct {
    bt_checkpointer *checkpointer;
    bool owes_checkpoint; /* one of the step before the incident was discarded */
} context;

/* Finishes the save under way, but discards one of the step just before the incident: it may hold
 * the very fault that the replay is to find. */
static bt_status settle_saving(context *c, bt_incident *incident, bt_error *err)
{
    if ((c->owes_checkpoint = c->checkpointer->saving_step == incident->step - 1))
        bt_checkpointer_discard(c->checkpointer);
    bt_incident earlier;
    BT_TRY(err, bt_checkpointer_finish(c->checkpointer, &earlier, err));
    if (earlier.kind)
        *incident = earlier;
    return BT_OK;
}

/* The step about to be replayed corrupts the state. Saving the state first spares a second
 * replay. */
static bt_status save_state_before_step(void *argument, bt_error *err)
{
    const context *c = argument;
    bt_checkpointer *checkpointer = c->checkpointer;
    if (checkpointer->replay->position.step == checkpointer->job->trainer->position.step)
        return BT_OK;
    bt_incident unsound;
    BT_TRY(err, bt_checkpointer_begin(checkpointer, err));
    return c->owes_checkpoint ? bt_checkpointer_finish(checkpointer, &unsound, err)
                              : bt_checkpointer_finish_restore_point(checkpointer, &unsound, err);
}

static bt_status list_skip(bt_job *job, bt_position before, bt_error *err)
{
    if (!job->skipped)
        job->skipped = json_array();
    json_t *entry =
        json_pack("{s:I, s:I, s:I}", "step", (json_int_t)before.step + 1, "first_sample",
                  (json_int_t)before.samples, "samples", (json_int_t)job->spec->train.batch);
    return json_array_append_new(job->skipped, entry) == 0 ? BT_OK : BT_OUT_OF_MEMORY(err);
}

static bt_status skip_batch(bt_replay *replay, const bt_incident *incident, bt_error *err)
{
    bt_job *job = replay->job;
    bt_position *position = &replay->position;
    int64_t batch = job->spec->train.batch;
    BT_TRY(err, bt_world_agree(job->world, list_skip(job, *position, err), err));
    bt_log(BT_LOG_WARNING,
           "%s, and the replay gave the same bits, which is divergence: skipping the batch of "
           "samples %" PRId64 " to %" PRId64,
           bt_incident_text(incident).text, position->samples, position->samples + batch - 1);
    position->samples += batch;
    position->tokens += batch * bt_tokens_per_sample(job->spec);
    return bt_replay_rewind(replay, err);
}

static bt_path what_is_kept(const bt_checkpointer *c)
{
    return c->saved_step == BT_NEVER
               ? bt_path_format("Nothing was saved")
               : bt_path_format("The checkpoint of step %" PRId64 " is kept", c->saved_step);
}

static bt_status blame_divergence(const bt_checkpointer *c, const bt_incident *incident, int skips,
                                  bt_error *err)
{
    bt_path remedy = {""};
    if (skips)
        remedy = bt_path_format("; skipping %d batches in a row did not help", skips);
    else if (c->job->spec->recovery.on_divergence == BT_SPEC_DIVERGENCE_FAIL)
        remedy = bt_path_format(", or set recovery.on_divergence to skip");
    bool is_spoilt = c->saved_step == incident->step - 1 && incident->kind == BT_INCIDENT_LOSS;
    return BT_FAIL(err, BT_FAILED,
                   "%s, and a replay gave the same bits, so the cause is divergence and not the "
                   "hardware. %s%s: lower optimizer.lr, or raise optimizer.warmup%s",
                   bt_incident_text(incident).text, what_is_kept(c).text,
                   is_spoilt
                       ? ", though no step from it has stayed finite (remove it to go back to "
                         "the one before)"
                       : "",
                   remedy.text);
}

static bt_status blame_hardware(const bt_checkpointer *c, const bt_incident *incident,
                                const bt_replay_verdict *verdict, bt_error *err)
{
    bt_path evidence =
        verdict->by_majority ? bt_path_format("most replicas agree")
        : verdict->result == BT_REPLAY_REPEATED
            ? bt_path_format("they did so again in a replay")
            : bt_path_format("a replay gave other bits at step %" PRId64, verdict->differing_step);
    return BT_FAIL(err, BT_FAILED,
                   "%s, and %s, so the cause is a hardware fault on %s. %s: run the spec again to "
                   "go on, and have that node checked",
                   bt_incident_text(incident).text, evidence.text, verdict->ranks,
                   what_is_kept(c).text);
}

bt_status bt_recover(bt_checkpointer *checkpointer, bt_incident incident, int skips,
                     bt_recovery *recovery, bt_error *err)
{
    bt_job *job = checkpointer->job;
    bt_replay *replay = checkpointer->replay;
    context c = {checkpointer, false};
    *recovery = (bt_recovery){.culprit = -1};
    BT_TRY(err,
           bt_world_agree(job->world, bt_dataset_check_unchanged(job->dataset, true, err), err));
    if (checkpointer->saving_step != BT_NEVER)
        BT_TRY(err, settle_saving(&c, &incident, err));
    bool may_skip = job->spec->recovery.on_divergence == BT_SPEC_DIVERGENCE_SKIP &&
                    incident.kind <= BT_INCIDENT_VALIDATION && skips < BT_SKIPS_IN_A_ROW_MAX;
    if (may_skip)
        incident.before_last_step = (bt_hook){save_state_before_step, &c};

    bt_replay_verdict verdict;
    BT_TRY(err, bt_replay_judge(replay, &incident, &verdict, err));
    if ((recovery->interrupted = verdict.result == BT_REPLAY_INTERRUPTED))
        return BT_OK;
    if (verdict.result == BT_REPLAY_DIFFERED || incident.kind == BT_INCIDENT_REPLICAS) {
        recovery->culprit = verdict.culprit;
        return bt_world_agree(job->world, blame_hardware(checkpointer, &incident, &verdict, err),
                              err);
    }
    if (may_skip && replay->position.step == incident.step - 1)
        return skip_batch(replay, &incident, err);
    recovery->diverged = true;
    return bt_world_agree(job->world, blame_divergence(checkpointer, &incident, skips, err), err);
}
