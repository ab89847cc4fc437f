#include "data/packing.h"

enum { OPEN_ROWS = 64 };

typedef struct {
    int64_t last_passage, room;
} open_row;

typedef struct {
    const bt_token_file *file;
    int64_t sequence;
    bt_packing *out;
    open_row rows[OPEN_ROWS];
} packer;

/* Best fit among the open rows. A new row takes the place of the fullest. */
static bt_status place(packer *p, bt_passage passage, bt_error *err)
{
    open_row *best = NULL, *fullest = p->rows;
    for (open_row *row = p->rows; row < p->rows + OPEN_ROWS; row++) {
        best = row->room >= passage.inputs && (!best || row->room < best->room) ? row : best;
        fullest = row->room < fullest->room ? row : fullest;
    }
    int64_t index = (int64_t)p->out->passages.count;
    if (!BT_PUSH(p->out->passages, passage) || (!best && !BT_PUSH(p->out->rows, index)))
        return BT_OUT_OF_MEMORY(err);
    if (best)
        p->out->passages.items[best->last_passage].next = index;
    int64_t room = best ? best->room : p->sequence;
    *(best ? best : fullest) = (open_row){index, room - passage.inputs};
    return BT_OK;
}

static bool has_counted_target(const bt_token_file *file, const bt_passage *passage)
{
    for (int64_t index = passage->span;; index++) {
        bt_span span = bt_token_file_span(file, index);
        if (span.start > passage->start + passage->inputs)
            return false;
        if (span.marks & BT_SPAN_COUNTED)
            return true;
    }
}

static bt_status add_document(packer *p, int64_t span, int64_t end, bt_error *err)
{
    int64_t start = bt_token_file_span(p->file, span).start;
    p->out->cut_documents += end - 1 - start > p->sequence;
    for (; start < end - 1; start += p->sequence) {
        while (bt_token_file_span(p->file, span + 1).start <= start + 1)
            span++;
        bt_passage passage = {start, BT_MIN(p->sequence, end - 1 - start), span, BT_ROW_ENDS};
        if (has_counted_target(p->file, &passage))
            BT_TRY(err, place(p, passage, err));
    }
    return BT_OK;
}

bt_status bt_pack(const bt_token_file *file, int64_t first, int64_t end, int64_t sequence,
                  bt_packing *out, bt_error *err)
{
    packer p = {file, sequence, .out = out};
    for (int64_t index = 0, opening = 0; index < file->span_count; index++) {
        bt_span span = bt_token_file_span(file, index), next = bt_token_file_span(file, index + 1);
        if (span.start < 0 || next.start <= span.start || next.start > file->count)
            return BT_FAIL(err, BT_BAD_INPUT,
                           "its spans are out of order; tokenise the text again");
        if (!(next.marks & BT_SPAN_BEGINS_DOCUMENT))
            continue;
        int64_t start = bt_token_file_span(file, opening).start;
        if (start >= first && start < end)
            BT_TRY(err, add_document(&p, opening, next.start, err));
        opening = index + 1;
    }
    return BT_OK;
}

void bt_passage_mask(const bt_token_file *file, const bt_passage *passage, int32_t filler,
                     int32_t *targets)
{
    for (int64_t index = passage->span, done = 0; done < passage->inputs; index++) {
        int64_t end =
            BT_MIN(passage->inputs, bt_token_file_span(file, index + 1).start - passage->start - 1);
        if (!(bt_token_file_span(file, index).marks & BT_SPAN_COUNTED))
            for (int64_t at = done; at < end; at++)
                targets[at] = filler;
        done = end;
    }
}
