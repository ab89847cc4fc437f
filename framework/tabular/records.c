#include "tabular/records.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#if __has_include(<csv.h>)
#include <csv.h>

enum { RECORD_MIB_MAX = 16, GROWTH_BYTES = 64 << 10 };

bt_status bt_records_open(const char *path, char delimiter, bt_records *records, bt_error *err)
{
    *records = (bt_records){.parser = malloc(sizeof *records->parser)};
    if (!records->parser)
        return BT_OUT_OF_MEMORY(err);
    csv_init(records->parser, 0);
    csv_set_delim(records->parser, (unsigned char)delimiter);
    csv_set_blk_size(records->parser, GROWTH_BYTES);
    return bt_text_open(path, &records->reader, err);
}

void bt_records_close(bt_records *records)
{
    if (records->parser)
        csv_free(records->parser);
    bt_text_close(&records->reader);
    free(records->parser);
    free(records->block.items);
    free(records->bytes.items);
    free(records->cells.items);
    *records = (bt_records){0};
}

static size_t space_bytes(const char *text, size_t length)
{
    return *text == ' ' ? 1 : length > 1 && memcmp(text, "\u00a0", 2) == 0 ? 2 : 0;
}

/* Accents may be saved within their letters or after them, and look alike. */
static bool append_composed(bt_text *bytes, const char *text, size_t length)
{
    size_t plain = 0;
    while (plain < length && (unsigned char)text[plain] < 0x80)
        plain++;
    if (plain == length)
        return bt_text_append(bytes, text, length);
    uint8_t *composed;
    ssize_t size = utf8proc_map((const uint8_t *)text, (ssize_t)length, &composed,
                                UTF8PROC_STABLE | UTF8PROC_COMPOSE);
    bool appended = size >= 0 && bt_text_append(bytes, (const char *)composed, (size_t)size);
    free(composed);
    return appended;
}

static void add_cell(void *cell, size_t length, void *context)
{
    bt_records *r = context;
    const char *text = cell ? cell : "";
    size_t start = 0, end = 0;
    for (size_t at = 0, space; at < length; at += space + !space) {
        space = space_bytes(text + at, length - at);
        start = end ? start : at;
        end = space ? end : at + 1;
    }
    r->filled += end > 0;
    r->lacks_memory |= !append_composed(&r->bytes, text + start, end ? end - start : 0) ||
                       !BT_PUSH(r->bytes, '\0') || !BT_PUSH(r->cells, NULL);
}

static void end_record(int character, void *context)
{
    (void)character;
    ((bt_records *)context)->whole = true;
}

static bt_status refuse(const bt_records *r, const char *cause, bt_error *err)
{
    return BT_FAIL(err, BT_BAD_INPUT, "%s:%lld: %s", r->reader.path, (long long)r->line, cause);
}

static bt_status finish_file(bt_records *r, bt_error *err)
{
    csv_set_opts(r->parser, CSV_STRICT | CSV_STRICT_FINI);
    if (csv_fini(r->parser, add_cell, end_record, r) != 0)
        return refuse(r, "a quote that opens here is never closed; close it", err);
    r->whole = true;
    return BT_OK;
}

/* A line at a time, so that no more than one record ends. */
static bt_status parse_line(bt_records *r, bt_error *err)
{
    if (r->offset == r->block.count) {
        r->offset = r->block.count = 0;
        return r->reader.ended ? finish_file(r, err) : bt_text_read(&r->reader, &r->block, err);
    }
    const char *start = r->block.items + r->offset;
    const char *feed = memchr(start, '\n', r->block.count - r->offset);
    size_t length = feed ? (size_t)(feed + 1 - start) : r->block.count - r->offset;
    r->offset += length;
    r->lines_done += feed != NULL;
    if (!r->record_bytes && *start == '\n') {
        r->line++;
        return BT_OK;
    }
    if (memchr(start, '\0', length))
        return refuse(r, "this is not text; save the table as CSV", err);
    if ((r->record_bytes += length) > RECORD_MIB_MAX << 20)
        return refuse(r, "this row passes the limit of 16 MiB; is a quote left open?", err);
    r->lacks_memory |= csv_parse(r->parser, start, length, add_cell, end_record, r) != length;
    return r->lacks_memory ? BT_OUT_OF_MEMORY(err) : BT_OK;
}

bt_status bt_records_next(bt_records *records, bt_error *err)
{
    bt_records *r = records;
    do {
        r->cells.count = r->bytes.count = r->filled = r->record_bytes = 0;
        r->line = r->lines_done + 1;
        for (r->whole = false; !r->whole;)
            BT_TRY(err, parse_line(r, err));
    } while (r->cells.count && !r->filled);
    if (r->lacks_memory)
        return BT_OUT_OF_MEMORY(err);
    const char *text = r->bytes.items;
    BT_EACH(cell, r->cells) {
        *cell = text;
        text += strlen(text) + 1;
    }
    return BT_OK;
}

#else /* conda-forge has no libcsv, and a build without root should not fail for that */

bt_status bt_records_open(const char *path, char delimiter, bt_records *records, bt_error *err)
{
    (void)path, (void)delimiter;
    *records = (bt_records){0};
    return bt_records_next(records, err);
}

void bt_records_close(bt_records *records)
{
    (void)records;
}

bt_status bt_records_next(bt_records *records, bt_error *err)
{
    (void)records;
    return BT_FAIL(err, BT_BAD_INPUT,
                   "this build cannot read tables: install libcsv, and build again from clean");
}

#endif
