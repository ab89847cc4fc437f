#include "data/mix.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/permutation.h"

#define SOURCE_FIELDS "{ss sI sI sI sI sI}"

size_t bt_mix_locate(const bt_mix *mix, int64_t *sample_index)
{
    size_t index = 0;
    *sample_index -= mix->start;
    while (!bt_share_takes(mix->sources.items[index].share, sample_index))
        index++;
    *sample_index += mix->sources.items[index].consumed;
    return index;
}

/* How many of the samples from `start` up to `sample_index` fall to a source. */
static int64_t dealt(const bt_mix *mix, size_t source, int64_t sample_index)
{
    int64_t left = sample_index - mix->start, taken = 0;
    for (size_t i = 0; i <= source && source < mix->active; i++) {
        left -= taken;
        int64_t number = left;
        taken = bt_share_takes(mix->sources.items[i].share, &number) ? number : left - number;
    }
    return taken;
}

static int64_t position_of(const bt_mix *mix, size_t source, int64_t sample_index)
{
    return mix->sources.items[source].consumed + dealt(mix, source, sample_index);
}

static bool has_same_weights(const bt_mix *mix, const bt_mix *other)
{
    bool same = mix->active == other->active;
    for (size_t i = 0; same && i < mix->active; i++)
        same = mix->sources.items[i].share == other->sources.items[i].share;
    return same;
}

/* With another sequence length, the source goes on after as many tokens. */
static void take_over(bt_mix *mix, size_t index, const bt_mix *before, size_t from,
                      int64_t sample_index)
{
    bt_mix_source *source = &mix->sources.items[index];
    const bt_mix_source *old = &before->sources.items[from];
    __int128 tokens = (__int128)position_of(before, from, sample_index) * old->sequence;
    source->consumed = (int64_t)((tokens + source->sequence - 1) / source->sequence) -
                       dealt(mix, index, sample_index);
    source->order = old->order;
    if (old->first_shard != BT_MIX_UNKNOWN)
        source->first_shard = old->first_shard;
}

/* `matched` has a flag for each of the sources of `before`, and then for each of the mix's. */
static bt_status match_sources(bt_mix *mix, const bt_mix *before, int64_t sample_index,
                               bool *matched, bt_error *err)
{
    bool *placed = matched + before->sources.count;
    for (size_t i = 0; i < mix->active; i++) {
        for (size_t old = 0; old < before->sources.count && !placed[i]; old++) {
            if (matched[old] ||
                before->sources.items[old].fingerprint != mix->sources.items[i].fingerprint)
                continue;
            matched[old] = placed[i] = true;
            take_over(mix, i, before, old, sample_index);
        }
    }
    for (size_t i = 0; i < mix->active; i++) {
        if (!placed[i] && i < before->active && !matched[i])
            take_over(mix, i, before, i, sample_index);
        else if (!placed[i])
            mix->sources.items[i].consumed = -dealt(mix, i, sample_index);
    }
    for (size_t old = 0; old < before->sources.count; old++) {
        bt_mix_source dropped = before->sources.items[old];
        dropped.consumed = position_of(before, old, sample_index);
        dropped.share = 0;
        if (!matched[old] && dropped.fingerprint && !BT_PUSH(mix->sources, dropped))
            return BT_OUT_OF_MEMORY(err);
    }
    return BT_OK;
}

bt_status bt_mix_continue(bt_mix *mix, const bt_mix *before, int64_t sample_index, bt_error *err)
{
    mix->start = has_same_weights(mix, before) ? before->start : sample_index;
    bool *matched = calloc(before->sources.count + mix->active + 1, sizeof *matched);
    bt_status status =
        matched ? match_sources(mix, before, sample_index, matched, err) : BT_OUT_OF_MEMORY(err);
    free(matched);
    return status;
}

void bt_mix_reweigh(bt_mix *mix, const uint64_t *shares, int64_t sample_index)
{
    bool same = true;
    for (size_t i = 0; i < mix->active; i++)
        same &= mix->sources.items[i].share == shares[i];
    if (same)
        return;
    /* Backwards, since a source's position depends on the shares of those before it. */
    for (size_t i = mix->active; i-- > 0;) {
        mix->sources.items[i].consumed = position_of(mix, i, sample_index);
        mix->sources.items[i].share = shares[i];
    }
    mix->start = sample_index;
}

json_t *bt_mix_json(const bt_mix *mix, int64_t sample_index)
{
    json_t *sources = json_array();
    for (size_t i = 0; i < mix->sources.count; i++) {
        const bt_mix_source *source = &mix->sources.items[i];
        char fingerprint[17];
        snprintf(fingerprint, sizeof fingerprint, "%016" PRIx64, source->fingerprint);
        json_t *entry =
            json_pack(SOURCE_FIELDS, "fingerprint", fingerprint, "samples",
                      (json_int_t)position_of(mix, i, sample_index), "sequence",
                      (json_int_t)source->sequence, "share", (json_int_t)source->share, "order",
                      (json_int_t)source->order, "first_shard", (json_int_t)source->first_shard);
        if (json_array_append_new(sources, entry) != 0) {
            json_decref(sources);
            return NULL;
        }
    }
    return json_pack("{sI sI so}", "start", (json_int_t)mix->start, "active",
                     (json_int_t)mix->active, "sources", sources);
}

bt_status bt_mix_from_json(json_t *json, int64_t sample_index, bt_mix *mix, bt_error *err)
{
    json_t *sources = json_object_get(json, "sources"), *entry;
    mix->start = json_integer_value(json_object_get(json, "start"));
    mix->active = (size_t)json_integer_value(json_object_get(json, "active"));
    bool valid =
        mix->start >= 0 && mix->start <= sample_index && mix->active <= json_array_size(sources);
    size_t index;
    json_array_foreach(sources, index, entry) {
        const char *fingerprint = json_string_value(json_object_get(entry, "fingerprint"));
        bt_mix_source source = {
            .fingerprint = fingerprint ? strtoull(fingerprint, NULL, 16) : 0,
            .share = (uint64_t)json_integer_value(json_object_get(entry, "share")),
            .consumed = json_integer_value(json_object_get(entry, "samples")),
            .sequence = json_integer_value(json_object_get(entry, "sequence")),
            .order = json_integer_value(json_object_get(entry, "order")),
            .first_shard = json_integer_value(json_object_get(entry, "first_shard")),
        };
        valid &= fingerprint && source.consumed >= 0 && source.sequence > 0 &&
                 source.share <= bt_share_of(1);
        if (!BT_PUSH(mix->sources, source))
            return BT_OUT_OF_MEMORY(err);
        if (valid)
            mix->sources.items[index].consumed -= dealt(mix, index, sample_index);
    }
    return valid ? BT_OK : BT_FAIL(err, BT_BAD_INPUT, "its data positions are malformed");
}
