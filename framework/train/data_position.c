#include "train/data_position.h"

#include <stdlib.h>
#include <string.h>

static size_t source_count(const bt_spec_data *data)
{
    return BT_MAX(data->mix_count, 1);
}

static bt_spec_paths files_of(const bt_spec_data *data, size_t source)
{
    char **paths = data->train.items;
    for (size_t i = 0; i < source; i++)
        paths += data->mix[i].files;
    return (bt_spec_paths){paths, data->mix_count ? data->mix[source].files : data->train.count};
}

static bool are_same_files(bt_spec_paths a, bt_spec_paths b)
{
    bool same = a.count == b.count;
    for (size_t i = 0; same && i < a.count; i++)
        same = strcmp(a.items[i], b.items[i]) == 0;
    return same;
}

/* The first release stored no positions. It assigned every sample to a source by the stored
 * weights, so the positions follow from those. Its sources are known by their paths, or else,
 * without a fingerprint, by their order. */
static bt_status infer_mix(bt_dataset *dataset, const bt_spec_data *data,
                           const bt_checkpoint *checkpoint, bt_mix *before, bt_error *err)
{
    const bt_spec_data *stored = &checkpoint->spec->data;
    const bt_mix *mix = bt_dataset_mix(dataset);
    bool has_changed = bt_dataset_fingerprint(dataset) != checkpoint->data_fingerprint;
    before->active = source_count(stored);
    bt_mixture_source *weights = calloc(before->active, sizeof *weights);
    if (!weights || !BT_RESERVE(before->sources, before->active)) {
        free(weights);
        return BT_OUT_OF_MEMORY(err);
    }
    for (size_t i = 0; i < before->active; i++)
        weights[i].weight = stored->mix_count ? stored->mix[i].weight : 1;
    for (size_t i = 0; i < before->active; i++) {
        bt_mix_source source = {.share = bt_mixture_source_share(weights, before->active, i),
                                .sequence = stored->sequence,
                                .order = (int64_t)i,
                                .first_shard = BT_MIX_UNKNOWN};
        for (size_t now = 0; has_changed && now < mix->active; now++)
            if (are_same_files(files_of(stored, i), files_of(data, now)))
                source.fingerprint = mix->sources.items[now].fingerprint;
        before->sources.items[before->sources.count++] = source;
    }
    free(weights);
    return BT_OK;
}

bt_status bt_data_position_resume(bt_dataset *dataset, const bt_spec *spec,
                                  const bt_checkpoint *checkpoint, bt_error *err)
{
    if (bt_dataset_table(dataset))
        return BT_OK;
    int64_t next_sample = checkpoint->position.samples;
    json_t *stored = json_object_get(checkpoint->manifest, "mix");
    bt_mix before = {0};
    bt_status status = stored ? bt_mix_from_json(stored, next_sample, &before, err)
                              : infer_mix(dataset, &spec->data, checkpoint, &before, err);
    if (status == BT_OK)
        status = bt_mix_continue(bt_dataset_mix(dataset), &before, next_sample, err);
    free(before.sources.items);
    return status == BT_OK ? BT_OK : bt_error_prefix(err, "%s", checkpoint->folder.text);
}
