#include "data/row_block.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "base/log.h"

enum { CHUNK_BYTES = 64 << 10 };

/* The rows that one thread encodes at a time. */
typedef struct {
    size_t first, end;
    bt_encoded out;
    bt_row_notes notes;
    bt_status status;
    bt_error err, warning;
    int64_t warning_line;
} chunk;

static void drop_nulls(bt_var *value)
{
    bt_var *items = value->object;
    size_t kept = 0;
    for (size_t i = 0; value->kind == BT_VAR_LIST && i < value->count; i++)
        drop_nulls(&items[i]);
    if (value->kind != BT_VAR_DICT)
        return;
    for (size_t i = 0; i < value->count; i++) {
        if (!bt_var_is_given(items[2 * i + 1]))
            continue;
        drop_nulls(&items[2 * i + 1]);
        memmove(items + 2 * kept++, items + 2 * i, 2 * sizeof *items);
    }
    value->count = (uint32_t)kept;
}

static bt_status encode_row(const bt_row_block *block, const bt_row_place *place,
                            bt_json_parser *parser, bt_row_encoder *encoder, bt_error *err)
{
    bt_var row;
    bt_bump_reset(&encoder->arena);
    if (bt_json_parse(parser, block->text + place->start, place->end - place->start,
                      &encoder->arena, &row, err) != BT_OK)
        return err->status != BT_BAD_INPUT
                   ? err->status
                   : BT_FAIL(err, BT_BAD_INPUT,
                             "%s; each line must be one whole object, as `jq -c` writes them, "
                             "unless the file is one array",
                             err->message);
    if (block->drops_nulls)
        drop_nulls(&row);
    return bt_row_encode(encoder, row,
                         bt_var_string(block->text + place->start, place->end - place->start),
                         place->line, err);
}

static void encode_chunk(const bt_row_format *format, const bt_row_block *block, chunk *c)
{
    bt_row_encoder encoder = {format, .warning = &c->warning};
    bt_json_parser *parser = bt_json_parser_create();
    c->status = parser ? BT_OK : BT_OUT_OF_MEMORY(&c->err);
    for (const bt_row_place *place = block->rows + c->first;
         c->status == BT_OK && place < block->rows + c->end; place++) {
        c->warning_line = *c->warning.message ? c->warning_line : place->line;
        if ((c->status = encode_row(block, place, parser, &encoder, &c->err)) != BT_OK)
            bt_error_prefix(&c->err, "%s:%lld", block->path, (long long)place->line);
        for (int kind = 0; kind < BT_IGNORED_KINDS; kind++)
            if (encoder.ignored >> kind & 1 && !c->notes.ignored[kind].rows++)
                c->notes.ignored[kind].first_line = place->line;
    }
    c->out = encoder.out;
    encoder.out = (bt_encoded){0};
    bt_row_encoder_release(&encoder);
    bt_json_parser_destroy(parser);
}

static bt_status collect(const chunk *c, const char *path, bt_encoded *out, bt_row_notes *notes,
                         bt_error *err)
{
    if (*c->warning.message && !notes->has_warned)
        bt_log(BT_LOG_WARNING, "%s:%lld: %s", path, (long long)c->warning_line, c->warning.message);
    notes->has_warned |= *c->warning.message != 0;
    if (c->status != BT_OK)
        return (*err = c->err).status;
    for (int kind = 0; kind < BT_IGNORED_KINDS; kind++) {
        if (!notes->ignored[kind].rows) {
            notes->ignored[kind].first_path = path;
            notes->ignored[kind].first_line = c->notes.ignored[kind].first_line;
        }
        notes->ignored[kind].rows += c->notes.ignored[kind].rows;
    }
    if (!BT_RESERVE(out->ids, out->ids.count + c->out.ids.count) ||
        !BT_RESERVE(out->spans, out->spans.count + c->out.spans.count) ||
        !BT_RESERVE(out->lines, out->lines.count + c->out.lines.count))
        return BT_OUT_OF_MEMORY(err);
    BT_EACH(span, c->out.spans)
        out->spans.items[out->spans.count++] =
            (bt_span){span->start + (int64_t)out->ids.count, span->marks};
    BT_EACH(id, c->out.ids)
        out->ids.items[out->ids.count++] = *id;
    BT_EACH(line, c->out.lines)
        out->lines.items[out->lines.count++] = *line;
    out->has_examples |= c->out.has_examples;
    return BT_OK;
}

bt_status bt_row_block_encode(const bt_row_format *format, bt_row_block block, bt_encoded *out,
                              bt_row_notes *notes, bt_error *err)
{
    if (!block.count)
        return BT_OK;
    chunk *chunks = calloc(block.rows[block.count - 1].end / CHUNK_BYTES + 1, sizeof *chunks);
    if (!chunks)
        return BT_OUT_OF_MEMORY(err);
    size_t count = 0;
    for (size_t row = 0; row < block.count; chunks[count++].end = row) {
        size_t limit = block.rows[row].start + CHUNK_BYTES;
        for (chunks[count].first = row; row < block.count && block.rows[row].start < limit;)
            row++;
    }
    /* Chunks after a failed one are passed over, or an endless template would run in each. */
    atomic_size_t failed = count;
#pragma omp parallel for schedule(dynamic) if (count > 1)
    for (size_t i = 0; i < count; i++) {
        if (i < failed)
            encode_chunk(format, &block, &chunks[i]);
        if (chunks[i].status != BT_OK)
            failed = i;
    }
    bt_status status = BT_OK;
    for (size_t i = 0; i < count; i++) {
        if (status == BT_OK)
            status = collect(&chunks[i], block.path, out, notes, err);
        bt_encoded_release(&chunks[i].out);
    }
    free(chunks);
    return status;
}

void bt_row_notes_report(bt_row_notes *notes)
{
    static const char *const parts[BT_IGNORED_KINDS] = {[BT_IGNORES_TOOLS] = "the tools",
                                                        [BT_IGNORES_TOOL_CALLS] = "tool calls",
                                                        [BT_IGNORES_REASONING] = "reasoning",
                                                        [BT_IGNORES_CONTENT] =
                                                            "a message's content"};
    for (int kind = 0; kind < BT_IGNORED_KINDS; kind++) {
        if (notes->ignored[kind].rows)
            bt_log(BT_LOG_WARNING,
                   "the chat template leaves out %s in %lld of the rows, first at %s:%lld; `bt "
                   "data inspect --show` prints what is trained on, and data.chat_template names "
                   "another template",
                   parts[kind], (long long)notes->ignored[kind].rows,
                   notes->ignored[kind].first_path, (long long)notes->ignored[kind].first_line);
        notes->ignored[kind].rows = 0;
    }
}
