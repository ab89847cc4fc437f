#include "data/shard.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "data/megatron.h"
#include "data/token_cache.h"
#include "data/token_writer.h"

static bt_status open_text(bt_documents documents, bt_shard *shard, bt_error *err)
{
    if (!documents.tokenizer)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s is text, and no tokenizer is known; set data.tokenizer to bytes, chars "
                       "or the model's tokenizer.json",
                       documents.paths[0]);
    shard->name = strdup(bt_path_format("%s%s, as tokenised", documents.paths[0],
                                        documents.count > 1 ? " and the files after it" : "")
                             .text);
    shard->text_paths = documents.paths;
    shard->text_count = documents.count;
    return bt_token_cache_open(&documents, &shard->file, &shard->lines, err);
}

static bt_status open_tokens(const char *path, bt_bare_format bare, bt_shard *shard, bt_error *err)
{
    shard->name = strdup(path);
    BT_TRY(err, bt_token_file_open(path, bare, &shard->file, err));
    const char *suffix = strrchr(path, '.');
    bool is_index = suffix && !strcmp(suffix, ".idx") && !strcmp(shard->file.format, "megatron");
    if (!(shard->path = strdup(is_index ? bt_megatron_partner(path).text : path)))
        return BT_OUT_OF_MEMORY(err);
    if (shard->file.width == 2 && shard->vocab > UINT16_MAX + 1)
        bt_log(BT_LOG_WARNING,
               "%s has 16-bit ids, but the vocabulary has %" PRId64 ": larger ids may have wrapped",
               path, shard->vocab);
    return BT_OK;
}

bt_status bt_shard_open(bt_documents files, bt_bare_format bare, int64_t vocab, bt_shard *shard,
                        size_t *taken, bt_error *err)
{
    *shard = (bt_shard){.vocab = vocab};
    bt_file_kind kind, next;
    BT_TRY(err, bt_file_kind_of(files.paths[0], bare, &kind, err));
    for (*taken = 1; kind != BT_FILE_TOKENS && *taken < files.count; ++*taken) {
        BT_TRY(err, bt_file_kind_of(files.paths[*taken], bare, &next, err));
        if (next != kind)
            break;
    }
    /* A glob names both files of a Megatron pair. */
    if (kind == BT_FILE_TOKENS && files.count > 1)
        *taken += strcmp(files.paths[1], bt_megatron_partner(files.paths[0]).text) == 0;
    files.count = *taken;
    BT_TRY(err, kind == BT_FILE_TOKENS ? open_tokens(files.paths[0], bare, shard, err)
                                       : open_text(files, shard, err));
    return shard->name ? BT_OK : BT_OUT_OF_MEMORY(err);
}

void bt_shard_close(bt_shard *shard)
{
    bt_file_unmap(&shard->file.mapping);
    bt_file_unmap(&shard->lines);
    free(shard->name);
    free(shard->path);
}

bt_path bt_shard_place_of(const bt_shard *shard, int64_t document)
{
    uint64_t place = UINT64_MAX;
    if ((size_t)document < shard->lines.size / sizeof place)
        memcpy(&place, shard->lines.bytes + document * sizeof place, sizeof place);
    if (place >> BT_LINE_BITS >= shard->text_count)
        return bt_path_format("example %" PRId64, document + 1);
    return bt_path_format("%s:%" PRIu64, shard->text_paths[place >> BT_LINE_BITS],
                          place % ((uint64_t)1 << BT_LINE_BITS));
}

bt_status bt_shard_read(const bt_shard *shard, int64_t first, int64_t count, int32_t *ids,
                        bt_error *err)
{
    int64_t valid = bt_token_file_read(&shard->file, first, count, shard->vocab, ids);
    if (valid == count)
        return BT_OK;
    const bt_path remedy =
        shard->vocab_role
            ? bt_path_format("that is objective.%s's, so choose one with every token of the data",
                             shard->vocab_role)
            : bt_path_format("raise model.vocab, or tokenise with the model's own tokenizer");
    return BT_FAIL(err, BT_BAD_INPUT,
                   "%s: the id %" PRId64 " at position %" PRId64
                   " is outside the vocabulary of %" PRId64 "; %s",
                   shard->name, bt_token_file_at(&shard->file, first + valid), first + valid,
                   shard->vocab, remedy.text);
}

static bt_status read_inputs(const bt_shard *shard, int64_t first, int64_t count, bt_sequence out,
                             bt_error *err)
{
    BT_TRY(err, bt_shard_read(shard, first, 1, out.inputs, err));
    BT_TRY(err, bt_shard_read(shard, first + 1, count, out.targets, err));
    memcpy(out.inputs + 1, out.targets, (count - 1) * sizeof *out.inputs);
    return BT_OK;
}

static void number(int32_t *positions, int64_t count)
{
#pragma omp simd
    for (int32_t i = 0; i < count; i++)
        positions[i] = i;
}

static void pad(bt_sequence out, int64_t filled, int64_t length)
{
    for (int64_t i = filled; i < length; i++) {
        out.inputs[i] = 0;
        out.targets[i] = BT_NO_TARGET;
    }
}

bt_status bt_shard_read_run(const bt_shard *shard, int64_t first, int64_t inputs, int64_t length,
                            bt_sequence out, bt_error *err)
{
    number(out.positions, length);
    pad(out, inputs, length);
    return read_inputs(shard, first, inputs, out, err);
}

bt_status bt_shard_read_row(const bt_shard *shard, const bt_packing *packing, int64_t row,
                            int64_t length, bt_sequence out, bt_error *err)
{
    int64_t filled = 0;
    for (int64_t index = packing->rows.items[row]; index != BT_ROW_ENDS;) {
        const bt_segment *segment = &packing->segments.items[index];
        bt_sequence part = {out.inputs + filled, out.targets + filled,
                            .positions = out.positions + filled};
        BT_TRY(err, read_inputs(shard, segment->start, segment->inputs, part, err));
        bt_segment_mask(&shard->file, segment, BT_NO_TARGET, part.targets);
        number(part.positions, segment->inputs);
        filled += segment->inputs;
        index = segment->next;
    }
    number(out.positions + filled, length - filled);
    pad(out, filled, length);
    return BT_OK;
}

bt_status bt_shard_read_prompt(const bt_shard *shard, const bt_packing *packing, int64_t row,
                               bt_prompt *out, bt_error *err)
{
    const bt_segment *prompt = &packing->segments.items[packing->rows.items[row]],
                     *json = prompt + 1;
    if (!BT_RESERVE(out->ids, (size_t)prompt->inputs) ||
        !BT_RESERVE(out->row, (size_t)json->inputs / 2))
        return BT_OUT_OF_MEMORY(err);
    out->ids.count = (size_t)prompt->inputs;
    out->row.count = (size_t)json->inputs / 2;
    for (size_t i = 0; i < out->row.count; i++) {
        const int64_t at = json->start + 2 * (int64_t)i;
        out->row.items[i] = (char)(bt_token_file_at(&shard->file, at) |
                                   bt_token_file_at(&shard->file, at + 1) << 4);
    }
    return bt_shard_read(shard, prompt->start, prompt->inputs, out->ids.items, err);
}
