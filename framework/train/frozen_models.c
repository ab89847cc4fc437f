#include "train/frozen_models.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "data/shard_records.h"
#include "io/checkpoint/frozen.h"
#include "io/checkpoint/history.h"
#include "io/checkpoint/verify.h"
#include "io/huggingface/peft.h"
#include "state/library.h"

static bool is_same_text(const char *a, const char *b)
{
    return a && b ? strcmp(a, b) == 0 : a == b;
}

static const char *named_model(const bt_spec *spec)
{
    return spec->objective.teacher ? spec->objective.teacher : spec->objective.reference;
}

static bool has_adapters(const bt_checkpoint *checkpoint)
{
    return checkpoint->manifest && checkpoint->spec->model.lora_rank > 0;
}

static bool applies_adapter(const bt_frozen_models *frozen)
{
    return frozen->spec->model.adapter && !has_adapters(frozen->start);
}

static bool includes(bt_spec_texts all, bt_spec_texts some)
{
    for (size_t i = 0; i < some.count; i++) {
        size_t at = 0;
        while (at < all.count && strcmp(all.items[at], some.items[i]) != 0)
            at++;
        if (at == all.count)
            return false;
    }
    return true;
}

static bt_status check_adapters(const bt_frozen_models *frozen, bt_error *err)
{
    const bt_spec_model *model = &frozen->spec->model;
    if (applies_adapter(frozen) && !frozen->start->manifest)
        return BT_FAIL(err, BT_BAD_INPUT, "model.adapter needs its base's weights: set model.from");
    if (applies_adapter(frozen))
        return bt_peft_check(model->adapter, model, err);
    if (!has_adapters(frozen->start) || !model->lora_rank)
        return BT_OK;
    const bt_spec_model *stored = &frozen->start->spec->model;
    if (!includes(model->lora_targets, stored->lora_targets) ||
        !includes(stored->lora_targets, model->lora_targets) ||
        !includes(model->lora_train, stored->lora_train) ||
        (!frozen->continues && model->adapter && !is_same_text(model->adapter, stored->adapter)))
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s has LoRA adapters, which another model.lora_targets, lora_train or "
                       "adapter would drop: leave those keys out, or start from what `bt export` "
                       "makes of it",
                       frozen->start->folder.text);
    return BT_OK;
}

/* A reference that is the base of a LoRA run has no weights of its own, and so no record. */
static bool continues_with_base(const bt_frozen_models *frozen)
{
    const bt_checkpoint *start = frozen->start;
    return frozen->continues && has_adapters(start) && !named_model(start->spec) &&
           is_same_text(frozen->spec->objective.name, start->spec->objective.name);
}

/* Without lora_targets there is no base, as the checkpoint itself holds the frozen weights. */
static bt_status open_base(bt_frozen_models *frozen, bt_error *err)
{
    if (!bt_frozen_record(frozen->start, "base"))
        return BT_OK;
    BT_TRY(err, bt_frozen_open(frozen->start, "base", false, frozen->world, &frozen->model, err));
    if (frozen->spec->model.adapter && !has_adapters(&frozen->model))
        frozen->adapter = bt_path_format("%s", frozen->spec->model.adapter);
    return BT_OK;
}

/* A run goes on with the model that it recorded, unless the spec now names another. */
static bt_status find_model(bt_frozen_models *frozen, bt_error *err)
{
    const bt_checkpoint *start = frozen->start;
    const char *named = named_model(frozen->spec);
    if (frozen->continues && bt_frozen_record(start, frozen->role) &&
        is_same_text(named, named_model(start->spec))) {
        if (!named && bt_frozen_record(start, "adapter"))
            BT_TRY(err, bt_frozen_find(start, "adapter", true, NULL, &frozen->adapter, err));
        bool is_base =
            json_equal(bt_frozen_record(start, frozen->role), bt_frozen_record(start, "base"));
        return bt_frozen_open(start, frozen->role, !is_base, frozen->world, &frozen->model, err);
    }
    if (named)
        return bt_history_open_model(named, frozen->world, &frozen->model, err) == BT_OK
                   ? BT_OK
                   : bt_error_prefix(err, "objective.%s", frozen->role);
    if (continues_with_base(frozen))
        return open_base(frozen, err);
    if (applies_adapter(frozen))
        frozen->adapter = bt_path_format("%s", frozen->spec->model.adapter);
    return start->manifest ? bt_checkpoint_open(start->folder.text, false, &frozen->model, err)
                           : BT_OK;
}

static bt_status check_tokenizer(const bt_frozen_models *frozen, const bt_tokenizer *own,
                                 bt_error *err)
{
    const int64_t common = BT_MIN(bt_tokenizer_vocab(own), bt_tokenizer_vocab(frozen->tokenizer));
    if (bt_vocabulary_hash(own, common) == bt_vocabulary_hash(frozen->tokenizer, common))
        return BT_OK;
    return BT_FAIL(
        err, BT_BAD_INPUT,
        "objective.%s: %s has another tokenizer, so its ids stand for other text; choose "
        "a model with the same one",
        frozen->role, frozen->model.folder.text);
}

/* The job traces the model that it has opened, which need not be the one that the path has now. */
static bt_status describe_named_model(bt_frozen_models *frozen, bt_error *err)
{
    bt_spec *spec = frozen->spec;
    const bt_checkpoint *model = &frozen->model;
    bt_spec_destroy(spec->objective.frozen);
    BT_TRY(err, bt_spec_load_pretrained(model->folder.text, &spec->objective.frozen, err));
    const bt_spec_model *described = &spec->objective.frozen->model;
    const int64_t context = bt_model_size(described, "max_position_embeddings");
    if (bt_spec_reads_table(described) || context < spec->data.sequence)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "objective.%s: %s reads at most %" PRId64
                       " tokens of text; lower data.sequence, or choose another model",
                       frozen->role, model->folder.text,
                       bt_spec_reads_table(described) ? 0 : context);
    bt_tokenizer *own;
    BT_TRY(err, bt_tokenizer_load(model->folder.text, &own, err));
    bt_status status = own && frozen->tokenizer ? check_tokenizer(frozen, own, err) : BT_OK;
    bt_tokenizer_destroy(own);
    return status;
}

static bt_status find_role(bt_frozen_models *frozen, bt_error *err)
{
    bt_objective objective;
    BT_TRY(err, bt_objective_open(frozen->spec, &objective, err));
    frozen->role = objective.frozen_model;
    return BT_OK;
}

bt_status bt_frozen_models_open(bt_frozen_models *frozen, bt_error *err)
{
    BT_TRY(err, BT_ON_FIRST_RANK(frozen->world, err, check_adapters(frozen, err)));
    BT_TRY(err, bt_world_agree(frozen->world, find_role(frozen, err), err));
    if (!frozen->role)
        return BT_OK;
    BT_TRY(err, BT_VERIFY_TOGETHER(frozen->world, err, find_model(frozen, err)));
    BT_TRY(err, bt_checkpoint_share(frozen->world, &frozen->model, err));
    bt_world_broadcast(frozen->world, 0, &frozen->adapter, sizeof frozen->adapter);
    frozen->spec->objective.starts_with_adapters =
        has_adapters(&frozen->model) || *frozen->adapter.text;
    return bt_world_agree(
        frozen->world, named_model(frozen->spec) ? describe_named_model(frozen, err) : BT_OK, err);
}

void bt_frozen_models_close(bt_frozen_models *frozen)
{
    bt_checkpoint_close(&frozen->model);
    json_decref(frozen->records);
}

/* The link lets a spec be read after the model that it names has gone. */
static bt_status link_role(const bt_frozen_models *frozen, bt_error *err)
{
    const bt_checkpoint *model = &frozen->model;
    const bt_path folder = bt_path_format("%s/" BT_FROZEN_FOLDER, frozen->spec->output);
    const bt_path link = bt_path_format("%s/%s", folder.text, frozen->role);
    const char *leaf = strrchr(model->folder.text, '/') + 1;
    if (!bt_folder_exists(bt_path_format("%s/%s", folder.text, leaf).text))
        return BT_OK;
    if ((unlink(link.text) != 0 && errno != ENOENT) || symlink(leaf, link.text) != 0)
        return BT_FAIL(err, BT_FAILED, "cannot make the link %s: %m", link.text);
    return BT_OK;
}

static bt_status keep_models(bt_frozen_models *frozen, bool has_own_weights, bt_error *err)
{
    const char *run = frozen->spec->output;
    const bool has_base = frozen->spec->model.lora_targets.count > 0;
    if (!(frozen->records = json_object()))
        return BT_OUT_OF_MEMORY(err);
    if (!frozen->start->manifest && (has_base || !frozen->model.manifest)) {
        bt_path folder;
        BT_TRY(err, bt_frozen_keep_initial(frozen->spec, frozen->tokenizer, &folder, err));
        BT_TRY(err, bt_checkpoint_open(folder.text, false, frozen->start, err));
    }
    bt_checkpoint *base =
        frozen->continues && frozen->start->base ? frozen->start->base : frozen->start;
    if (has_base)
        BT_TRY(err, bt_frozen_keep(run, base, "base", frozen->records, err));
    if (!has_own_weights)
        return BT_OK;
    if (!frozen->model.manifest)
        BT_TRY(err, bt_checkpoint_open(frozen->start->folder.text, false, &frozen->model, err));
    if (strcmp(frozen->model.folder.text, base->folder.text) == 0 && base->weights_checksum)
        frozen->model.weights_checksum = base->weights_checksum;
    BT_TRY(err, bt_frozen_keep(run, &frozen->model, frozen->role, frozen->records, err));
    if (*frozen->adapter.text)
        BT_TRY(err, bt_frozen_note_folder(frozen->adapter.text, "adapter", frozen->records, err));
    return named_model(frozen->spec) ? link_role(frozen, err) : BT_OK;
}

/* Under LoRA a reference model may have no weights of its own, and an objective may not use it. */
static bool holds_frozen_model(const bt_store *store)
{
    BT_EACH(parameter, store->parameters)
        if (parameter->io.of_frozen_model)
            return true;
    return false;
}

bt_status bt_frozen_models_keep(bt_frozen_models *frozen, const bt_store *store, bt_error *err)
{
    if (!frozen->role && !frozen->spec->model.lora_targets.count)
        return BT_OK;
    const bool has_own_weights = bt_world_sum(frozen->world, holds_frozen_model(store)) > 0;
    if (!has_own_weights && !frozen->spec->model.lora_targets.count)
        return BT_OK;
    BT_TRY(err, BT_ON_FIRST_RANK(frozen->world, err, keep_models(frozen, has_own_weights, err)));
    /* From here on the kept copies are read, as the originals may be pruned. */
    for (bt_checkpoint **model = (bt_checkpoint *[]){frozen->start, &frozen->model, NULL}; *model;
         model++) {
        if (frozen->world->rank > 0)
            bt_checkpoint_close(*model);
        BT_TRY(err, bt_checkpoint_share(frozen->world, *model, err));
    }
    return BT_OK;
}

bt_status bt_frozen_models_load_adapter(const bt_frozen_models *frozen, const bt_store *store,
                                        bt_error *err)
{
    const bt_spec_model *model = &frozen->spec->model;
    return applies_adapter(frozen) ? bt_peft_load(model->adapter, model, store, false, err) : BT_OK;
}

bt_status bt_frozen_models_load(const bt_frozen_models *frozen, const bt_store *store,
                                bt_error *err)
{
    if (!frozen->model.manifest || !holds_frozen_model(store))
        return BT_OK;
    BT_TRY(err, bt_checkpoint_load_frozen(&frozen->model, store, err));
    return *frozen->adapter.text
               ? bt_peft_load(frozen->adapter.text, &frozen->spec->model, store, true, err)
               : BT_OK;
}
