#include "train/checkpointer.h"

#include <inttypes.h>

#include "base/clock.h"
#include "base/log.h"
#include "io/checkpoint/manifest.h"
#include "train/job_binding.h"

static bt_status await_copy(void *saver, bt_error *err)
{
    return bt_saver_await_copy(saver, err);
}

static bt_status open_saver(bt_checkpointer *c, bt_error *err)
{
    const bt_job *job = c->job;
    bt_trainer *trainer = job->trainer;
    const bt_checkpoint_source source = {job->spec,
                                         &trainer->plan.store,
                                         &trainer->position,
                                         &trainer->checksums,
                                         job->world,
                                         job->tokenizer,
                                         bt_dataset_fingerprint(job->dataset),
                                         job->encoding};
    BT_TRY(err, bt_world_agree(job->world, bt_saver_create(source, &c->saver, err), err));
    trainer->before_update = (bt_hook){await_copy, c->saver};
    return BT_OK;
}

static void close_saver(bt_checkpointer *c)
{
    if (c->saver)
        c->job->trainer->before_update = (bt_hook){0};
    bt_saver_destroy(c->saver);
    c->saver = NULL;
}

bt_status bt_checkpointer_open(bt_checkpointer *c, bt_error *err)
{
    const bt_job *job = c->job;
    bool has_own = job->resuming && !job->branching;
    c->pruner.run_id = has_own ? job->start.run_id : c->folder->place.nonce;
    c->saved_step = has_own ? job->start.position.step : BT_NEVER;
    c->saving_step = BT_NEVER;
    c->begun_at = bt_clock_seconds();
    if (has_own && job->world->rank == 0)
        bt_job_binding_write(c->pruner.run_id);
    return open_saver(c, err);
}

void bt_checkpointer_close(bt_checkpointer *c)
{
    bt_pruner_release(&c->pruner);
    close_saver(c);
}

bt_status bt_checkpointer_enter_phase(bt_checkpointer *c, bt_error *err)
{
    close_saver(c);
    BT_TRY(err, bt_job_enter_phase(c->job, c->replay->checkpoint.text, err));
    return open_saver(c, err);
}

bt_status bt_checkpointer_await_pruning(bt_checkpointer *c, bt_error *err)
{
    return BT_ON_FIRST_RANK(c->job->world, err, bt_trash_await_empty(&c->pruner.trash, err));
}

/* The manifest's optional fields. */
static json_t *describe_run(const bt_checkpointer *c)
{
    const bt_job *job = c->job;
    bt_position position = job->trainer->position;
    json_t *fields = json_pack(
        "{s:s, s:I, s:I, s:o, s:o}", "run_id", bt_hex_of(c->pruner.run_id).text, "tokens",
        (json_int_t)position.tokens, "batch", (json_int_t)job->spec->train.batch, "mix",
        bt_mix_json(bt_dataset_mix(job->dataset), position.samples), "skipped", json_array());
    if ((job->skipped &&
         json_array_extend(json_object_get(fields, "skipped"), job->skipped) != 0) ||
        (job->frozen.records && json_object_set(fields, "frozen", job->frozen.records) != 0)) {
        json_decref(fields);
        return NULL;
    }
    return fields;
}

bt_status bt_checkpointer_begin(bt_checkpointer *c, bt_error *err)
{
    const bt_job *job = c->job;
    bt_status unchanged = bt_dataset_check_unchanged(job->dataset, true, err);
    BT_TRY(err, bt_world_agree(job->world, unchanged, err));
    BT_TRY(err, bt_checkpointer_await_pruning(c, err));
    BT_TRY(err, BT_ON_FIRST_RANK(job->world, err, bt_run_folder_prepare_save(c->folder, err)));
    bt_position position = job->trainer->position;
    /* A staging folder's name is never reused, since other hosts' NFS clients remember what it
     * held. */
    bt_path staging =
        bt_attempt_path(&c->folder->place, bt_path_format("staging-%" PRId64, ++c->begun).text);
    if (bt_saver_begin(c->saver, staging.text, describe_run(c), err) != BT_OK)
        return bt_error_prefix(err, "cannot save step %" PRId64, position.step);
    c->saving_step = position.step;
    c->saving_position = position;
    c->begun_at = bt_clock_seconds();
    return BT_OK;
}

static bt_status publish_if_sound(bt_checkpointer *c, const char *folder, bt_incident *incident,
                                  bt_error *err)
{
    int64_t step = c->saving_position.step;
    *incident = (bt_incident){.step = step, .has_checksums = true, .checksums_step = step};
    bool is_finite;
    BT_TRY(err, bt_saver_await(c->saver, &is_finite, &incident->checksums, err));
    if (!is_finite)
        incident->kind = BT_INCIDENT_STATE;
    else if (!bt_replay_replicas_agree(c->replay, &incident->checksums))
        incident->kind = BT_INCIDENT_REPLICAS;
    return incident->kind ? BT_OK : bt_saver_publish(c->saver, folder, err);
}

static bt_status throw_away(bt_checkpointer *c, const char *folder, bt_error *err)
{
    c->pruner.trash.path = bt_attempt_path(&c->folder->place, "trash");
    return bt_folder_exists(folder) ? bt_trash_put(&c->pruner.trash, folder, err) : BT_OK;
}

static bt_status finish(bt_checkpointer *c, const char *folder, bt_incident *incident,
                        bt_error *err)
{
    bt_status status = publish_if_sound(c, folder, incident, err);
    if (status != BT_OK || incident->kind) {
        bt_checkpointer_discard(c);
        return status == BT_OK ? BT_OK
                               : bt_error_prefix(err, "cannot save step %" PRId64, incident->step);
    }
    c->saving_step = BT_NEVER;
    bt_replay_start_from(c->replay, folder, c->saving_position);
    if (*c->restore_point.text)
        BT_TRY(err,
               BT_ON_FIRST_RANK(c->job->world, err, throw_away(c, c->restore_point.text, err)));
    *c->restore_point.text = '\0';
    return BT_OK;
}

bt_status bt_checkpointer_finish(bt_checkpointer *c, bt_incident *incident, bt_error *err)
{
    int64_t step = c->saving_step;
    incident->kind = BT_INCIDENT_NONE;
    if (step == BT_NEVER)
        return BT_OK;
    bt_path folder = bt_checkpoint_path(c->folder->place.path.text, step);
    BT_TRY(err, finish(c, folder.text, incident, err));
    if (incident->kind)
        return BT_OK;
    if (c->saved_step == BT_NEVER && c->job->world->rank == 0)
        bt_job_binding_write(c->pruner.run_id);
    c->saved_step = step;
    c->has_spare = true;
    bt_log(BT_LOG_INFO, BT_SAVED_LOG_WORD "%s", folder.text);
    if (c->job->world->rank == 0)
        c->on_saved(c->listener, step);
    return BT_OK;
}

bt_status bt_checkpointer_finish_restore_point(bt_checkpointer *c, bt_incident *incident,
                                               bt_error *err)
{
    bt_path folder =
        bt_attempt_path(&c->folder->place, bt_path_format("restore-%" PRId64, c->begun).text);
    BT_TRY(err, finish(c, folder.text, incident, err));
    if (!incident->kind)
        c->restore_point = folder;
    return BT_OK;
}

void bt_checkpointer_discard(bt_checkpointer *c)
{
    if (c->saving_step != BT_NEVER)
        bt_saver_discard(c->saver);
    c->saving_step = BT_NEVER;
}

bt_status bt_checkpointer_prune(bt_checkpointer *c, bool newest_trains, bt_error *err)
{
    if (!c->has_spare)
        return BT_OK;
    c->has_spare = false;
    bt_spec_checkpoint policy = c->job->spec->checkpoint;
    policy.keep = BT_MAX(policy.keep, newest_trains ? 1 : 2);
    c->pruner.trash.path = bt_attempt_path(&c->folder->place, "trash");
    return BT_ON_FIRST_RANK(
        c->job->world, err,
        bt_history_prune(c->folder->place.path.text, &policy, c->saved_step, &c->pruner, err));
}
