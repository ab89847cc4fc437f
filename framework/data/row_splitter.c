#include "data/row_splitter.h"

#include <stdlib.h>

#include "base/json.h"

enum { ROW_MIB_MAX = 256, UNCHECKED_BYTES = 1 << 20 };

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

static const bt_json_limits row_limits = {.numbers = 1 << 24, .others = 1 << 20, .depth = 2048};

static bt_status check_size(const char *row, size_t length, bt_error *err)
{
    if (length > (size_t)ROW_MIB_MAX << 20)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "the row passes the limit of %d MiB; split it into several", ROW_MIB_MAX);
    if (length > UNCHECKED_BYTES && bt_json_check_limits(row, length, row_limits, err) != BT_OK)
        return BT_FAIL(err, BT_BAD_INPUT, "%s; split the row into several", err->message);
    return BT_OK;
}

static void advance(bt_row_splitter *s, const bt_text *text, size_t to)
{
    for (const char *at = text->items + s->done;
         (at = memchr(at, '\n', (size_t)(text->items + to - at))); at++)
        s->lines_done++;
    s->done = s->scanned = to;
}

static bt_status add_row(bt_row_splitter *s, const bt_text *text, size_t start, size_t end,
                         bt_error *err)
{
    BT_TRY(err, check_size(text->items + start, end - start, err));
    return BT_PUSH(s->rows, (bt_row_place){start, end, s->lines_done + 1}) ? BT_OK
                                                                           : BT_OUT_OF_MEMORY(err);
}

/* Files that were joined keep their byte-order marks. */
static size_t skip_blanks(const bt_text *text, size_t at, size_t end)
{
    for (;; at++) {
        at += end - at >= 3 && memcmp(text->items + at, BYTE_ORDER_MARK, 3) == 0 ? 3 : 0;
        if (at == end ||
            (text->items[at] != ' ' && text->items[at] != '\t' && text->items[at] != '\n'))
            return at;
    }
}

static bt_status scan_lines(bt_row_splitter *s, const bt_text *text, bool ended, bt_error *err)
{
    while (s->done < text->count) {
        const char *feed = memchr(text->items + s->scanned, '\n', text->count - s->scanned);
        size_t end = s->scanned = feed ? (size_t)(feed - text->items) : text->count;
        if (!feed && !ended)
            return end - s->done > (size_t)ROW_MIB_MAX << 20
                       ? check_size(text->items, end - s->done, err)
                       : BT_OK;
        size_t start = skip_blanks(text, s->done, end);
        BT_TRY(err, start < end ? add_row(s, text, start, end, err) : BT_OK);
        s->lines_done++;
        s->done = s->scanned = end + (feed != NULL);
    }
    return BT_OK;
}

/* The parser finds the element's end. It is fed a little at a time, so that an element of countless
 * values is refused before it fills the memory. */
static bt_status scan_element(bt_row_splitter *s, const bt_text *text, bt_error *err)
{
    size_t used;
    bool is_whole;
    BT_TRY(err,
           bt_json_skip(s->parser, text->items + s->scanned,
                        BT_MIN(text->count - s->scanned, UNCHECKED_BYTES), &used, &is_whole, err));
    if (!used && !is_whole)
        return BT_FAIL(err, BT_BAD_INPUT, "this is not valid JSON (a zero byte)");
    s->scanned += used;
    if (is_whole) {
        BT_TRY(err, add_row(s, text, s->done, s->scanned, err));
        advance(s, text, s->scanned);
        s->state = BT_ROWS_COMMA;
    } else if (s->scanned - s->done > 2 * s->checked) {
        s->checked = s->scanned - s->done;
        BT_TRY(err, check_size(text->items + s->done, s->checked, err));
    }
    return BT_OK;
}

/* Arrays may follow one another, as when files were joined. */
static bt_status scan_punctuation(bt_row_splitter *s, char byte, bt_error *err)
{
    if (byte == '[' && s->state == BT_ROWS_CLOSED)
        s->state = BT_ROWS_FIRST;
    else if (byte == ']' && (s->state == BT_ROWS_FIRST || s->state == BT_ROWS_COMMA))
        s->state = BT_ROWS_CLOSED;
    else if (byte == ',' && s->state == BT_ROWS_COMMA)
        s->state = BT_ROWS_ELEMENT;
    else if (s->state == BT_ROWS_FIRST || s->state == BT_ROWS_ELEMENT)
        s->state = BT_ROWS_IN_ELEMENT;
    else
        return BT_FAIL(err, BT_BAD_INPUT, "this is not valid JSON (%s); correct the file",
                       s->state == BT_ROWS_COMMA ? "expected , or ] after a row"
                                                 : "text follows the array");
    s->checked = 0;
    return BT_OK;
}

static bt_status scan_array(bt_row_splitter *s, const bt_text *text, bool ended, bt_error *err)
{
    if (!s->parser && !(s->parser = bt_json_parser_create()))
        return BT_OUT_OF_MEMORY(err);
    while (s->scanned < text->count) {
        if (s->state == BT_ROWS_IN_ELEMENT) {
            BT_TRY(err, scan_element(s, text, err));
            continue;
        }
        advance(s, text, skip_blanks(text, s->done, text->count));
        if (s->done == text->count)
            break;
        BT_TRY(err, scan_punctuation(s, text->items[s->done], err));
        advance(s, text, s->done + (s->state != BT_ROWS_IN_ELEMENT));
    }
    if (ended && s->state != BT_ROWS_CLOSED)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "this is not valid JSON (the array is never closed); fetch the file again");
    return BT_OK;
}

bt_status bt_row_splitter_scan(bt_row_splitter *s, const bt_text *text, bool ended, bt_error *err)
{
    size_t first =
        s->state == BT_ROWS_UNKNOWN ? skip_blanks(text, s->done, text->count) : text->count;
    if (first < text->count)
        s->state = text->items[first] == '[' ? BT_ROWS_CLOSED : BT_ROWS_LINES;
    bt_status status = s->state <= BT_ROWS_LINES ? scan_lines(s, text, ended, err)
                                                 : scan_array(s, text, ended, err);
    return status == BT_OK ? BT_OK : bt_error_prefix(err, "%lld", (long long)s->lines_done + 1);
}

void bt_row_splitter_take(bt_row_splitter *splitter)
{
    splitter->scanned -= splitter->done;
    splitter->done = splitter->rows.count = 0;
}

void bt_row_splitter_release(bt_row_splitter *splitter)
{
    free(splitter->rows.items);
    bt_json_parser_destroy(splitter->parser);
    *splitter = (bt_row_splitter){0};
}
