/* A whole job's estimate: settles what the spec left open, and chooses its layout. */
#include "data/corpus_tokenizer.h"
#include "planner/choice.h"
#include "state/model.h"
#include "train/data_settings.h"
#include "train/tables.h"

static bt_status settle_vocab(bt_spec *spec, bt_error *err)
{
    if (bt_model_size(&spec->model, "vocab_size") != BT_SPEC_AUTO)
        return BT_OK;
    bt_tokenizer *tokenizer;
    bt_fields fields;
    BT_TRY(err, bt_data_settings_fields(&spec->data, &fields, err));
    const bt_spec_paths *texts = &spec->data.train;
    BT_TRY(err, bt_corpus_tokenizer_open(spec->data.tokenizer ? spec->data.tokenizer : "bytes",
                                         (bt_documents){(const char *const *)texts->items,
                                                        .count = texts->count, .fields = &fields},
                                         &tokenizer, err));
    int64_t vocab = bt_tokenizer_vocab(tokenizer);
    bt_tokenizer_destroy(tokenizer);
    return bt_model_settle_size(&spec->model, "vocab_size", vocab, err);
}

static bt_status settle_table(bt_spec *spec, bt_error *err)
{
    if (bt_model_size(&spec->model, "features") != BT_SPEC_AUTO &&
        bt_model_size(&spec->model, "classes") != BT_SPEC_AUTO)
        return BT_OK;
    bt_encoding *encoding;
    bt_status status = bt_tables_open_encoding(spec, NULL, &encoding, err);
    bt_encoding_destroy(encoding);
    return status;
}

/* The most checkpoints on disk at once. The newest is written before an old one is removed. */
static double most_checkpoints(const bt_spec *spec)
{
    const bt_spec_checkpoint *policy = &spec->checkpoint;
    int64_t steps = spec->train.steps;
    if (!steps) /* a budget in epochs */
        return (double)(policy->keep + 1);
    int64_t saved = policy->every_steps ? bt_ceil_div(steps, policy->every_steps) : steps;
    int64_t spared = policy->keep_every ? steps / policy->keep_every : 0;
    return (double)BT_MIN(saved, policy->keep + 1 + spared);
}

static bt_status estimate_chosen_layout(bt_spec *spec, bt_estimate *out, bt_error *err)
{
    bt_choice choice;
    BT_TRY(err, bt_choose_layout(spec, &out->machine, &choice, err));
    *out = choice.estimate;
    if (choice.estimate.fits) {
        *spec = choice.spec;
        return BT_OK;
    }
    if (!bt_spec_layout_works(spec, spec->parallel, spec->resources.ranks, err))
        return bt_error_prefix(err, "%s", out->reason);
    return bt_estimate_layout(spec, out, err);
}

bt_status bt_estimate_job(bt_spec *spec, bt_estimate *out, bt_error *err)
{
    *out = (bt_estimate){0};
    BT_TRY(err, bt_machine_choose(spec, &out->machine, err));
    BT_TRY(err, (bt_spec_reads_table(&spec->model) ? settle_table : settle_vocab)(spec, err));
    BT_TRY(err, (spec->layout == BT_SPEC_LAYOUT_AUTO ? estimate_chosen_layout
                                                     : bt_estimate_layout)(spec, out, err));
    out->parameters = bt_parameter_count(&spec->model);
    BT_TRY(err, bt_checkpoint_bytes(spec, &out->checkpoint_bytes, err));
    out->peak_disk_bytes = out->checkpoint_bytes * most_checkpoints(spec);
    return BT_OK;
}
