#include "data/packing.h"

enum { OPEN_ROWS = 64 };

typedef struct {
    int64_t last_segment, room;
} open_row;

typedef struct {
    const bt_token_file *file;
    int64_t sequence;
    bt_long_examples long_examples;
    bt_packing *out;
    open_row rows[OPEN_ROWS];
    bt_segment chosen; /* of the pair that is being read */
} packer;

/* Takes the document whose first span is `span`, and whose ids end before `end`. */
typedef bt_status document_taker(packer *p, int64_t document, int64_t span, int64_t end,
                                 bt_error *err);

/* Best fit among the open rows. A new row takes the place of the fullest. */
static bt_status place(packer *p, bt_segment segment, bt_error *err)
{
    open_row *best = NULL, *fullest = p->rows;
    for (open_row *row = p->rows; row < p->rows + OPEN_ROWS; row++) {
        best = row->room >= segment.inputs && (!best || row->room < best->room) ? row : best;
        fullest = row->room < fullest->room ? row : fullest;
    }
    int64_t index = (int64_t)p->out->segments.count;
    if (!BT_PUSH(p->out->segments, segment) || (!best && !BT_PUSH(p->out->rows, index)))
        return BT_OUT_OF_MEMORY(err);
    if (best)
        p->out->segments.items[best->last_segment].next = index;
    int64_t room = best ? best->room : p->sequence;
    *(best ? best : fullest) = (open_row){index, room - segment.inputs};
    return BT_OK;
}

static int64_t unmasked_labels(const bt_token_file *file, const bt_segment *segment)
{
    int64_t count = 0, first = segment->start + 1, end = first + segment->inputs;
    for (int64_t index = segment->span;; index++) {
        bt_span span = bt_token_file_span(file, index);
        if (span.start >= end)
            return count;
        if (span.marks & BT_SPAN_UNMASKED)
            count +=
                BT_MIN(bt_token_file_span(file, index + 1).start, end) - BT_MAX(span.start, first);
    }
}

static bt_status add_document(packer *p, int64_t document, int64_t span, int64_t end, bt_error *err)
{
    bt_packing_counts *counts = &p->out->counts;
    bt_span opening = bt_token_file_span(p->file, span);
    int64_t start = opening.start, inputs = end - 1 - start;
    if (opening.marks & BT_SPAN_REJECTED) {
        counts->pairs++;
        return BT_OK;
    }
    counts->examples++;
    counts->longest = BT_MAX(counts->longest, inputs);
    if (inputs > p->sequence && !counts->too_long++)
        counts->first_too_long = document;
    if (inputs > p->sequence && p->long_examples != BT_LONG_SPLIT)
        end = p->long_examples == BT_LONG_TRUNCATE ? start + p->sequence + 1 : start;
    for (; start < end - 1; start += p->sequence) {
        while (bt_token_file_span(p->file, span + 1).start <= start + 1)
            span++;
        bt_segment segment = {start, BT_MIN(p->sequence, end - 1 - start), span, BT_ROW_ENDS};
        int64_t unmasked = unmasked_labels(p->file, &segment);
        if (!unmasked)
            continue;
        counts->labels += segment.inputs;
        counts->unmasked += unmasked;
        BT_TRY(err, place(p, segment, err));
    }
    return BT_OK;
}

static bt_status add_own_row(packer *p, bt_segment segment, bt_error *err)
{
    p->out->counts.labels += segment.inputs;
    p->out->counts.unmasked += unmasked_labels(p->file, &segment);
    return BT_PUSH(p->out->rows, (int64_t)p->out->segments.count) &&
                   BT_PUSH(p->out->segments, segment)
               ? BT_OK
               : BT_OUT_OF_MEMORY(err);
}

static bt_status add_side(packer *p, int64_t document, int64_t span, int64_t end, bt_error *err)
{
    bt_packing_counts *counts = &p->out->counts;
    const bt_span opening = bt_token_file_span(p->file, span);
    const bool is_rejected = opening.marks & BT_SPAN_REJECTED;
    int64_t next = span + 1;
    while (bt_token_file_span(p->file, next).start < end)
        next++;
    if (!is_rejected && !(bt_token_file_span(p->file, next).marks & BT_SPAN_REJECTED))
        return BT_FAIL(
            err, BT_BAD_INPUT,
            "it has a row that is no preference pair, which the objective needs; give each row "
            "\"chosen\" and \"rejected\", or name them in data.fields");
    bt_segment sides[] = {p->chosen, {opening.start, end - 1 - opening.start, span, BT_ROW_ENDS}};
    sides[1].span +=
        bt_token_file_span(p->file, span + 1).start <= opening.start + 1 && sides[1].inputs;
    if (!is_rejected) {
        p->chosen = sides[1];
        return BT_OK;
    }
    const int64_t longer = BT_MAX(sides[0].inputs, sides[1].inputs);
    counts->examples++;
    counts->longest = BT_MAX(counts->longest, longer);
    if (longer > p->sequence && !counts->too_long++)
        counts->first_too_long = document;
    if (longer > p->sequence && p->long_examples == BT_LONG_DROP)
        return BT_OK;
    for (int i = 0; i < 2; i++) {
        sides[i].inputs = BT_MIN(sides[i].inputs, p->sequence);
        if (!sides[i].inputs || !unmasked_labels(p->file, &sides[i])) {
            counts->left_out++;
            return BT_OK;
        }
    }
    BT_TRY(err, add_own_row(p, sides[0], err));
    return add_own_row(p, sides[1], err);
}

static bt_status add_prompt(packer *p, int64_t document, int64_t span, int64_t end, bt_error *err)
{
    bt_packing *out = p->out;
    const bt_span prompt = bt_token_file_span(p->file, span),
                  json = bt_token_file_span(p->file, span + 1);
    if (!(json.marks & BT_SPAN_ROW_TEXT))
        return BT_FAIL(err, BT_BAD_INPUT,
                       "it holds token ids, and the objective needs rows with a \"prompt\"");
    const int64_t length = json.start - prompt.start, index = (int64_t)out->segments.count;
    out->counts.longest = BT_MAX(out->counts.longest, length);
    if (length > p->sequence && !out->counts.too_long++)
        out->counts.first_too_long = document;
    if (length > p->sequence)
        return BT_OK;
    return BT_PUSH(out->rows, index) &&
                   BT_PUSH(out->segments, (bt_segment){prompt.start, length, span, index + 1}) &&
                   BT_PUSH(out->segments,
                           (bt_segment){json.start, end - json.start, span + 1, BT_ROW_ENDS})
               ? BT_OK
               : BT_OUT_OF_MEMORY(err);
}

/* With `keeps_pairs`, a pair's rejected side goes where its chosen side does. */
static bt_status read_documents(packer *p, int64_t first, int64_t end, bool keeps_pairs,
                                document_taker *take, bt_error *err)
{
    const bt_token_file *file = p->file;
    bool is_within = false;
    for (int64_t index = 0, opening = 0, document = 0; index < file->span_count; index++) {
        bt_span span = bt_token_file_span(file, index), next = bt_token_file_span(file, index + 1);
        if (span.start < 0 || next.start <= span.start || next.start > file->count)
            return BT_FAIL(err, BT_BAD_INPUT,
                           "its spans are out of order; tokenise the text again");
        if (!(next.marks & BT_SPAN_BEGINS_DOCUMENT))
            continue;
        const bt_span start = bt_token_file_span(file, opening);
        if (!keeps_pairs || !(start.marks & BT_SPAN_REJECTED))
            is_within = start.start >= first && start.start < end;
        if (is_within)
            BT_TRY(err, take(p, document, opening, next.start, err));
        opening = index + 1;
        document++;
    }
    return BT_OK;
}

bt_status bt_pack(const bt_token_file *file, int64_t first, int64_t end, int64_t sequence,
                  bt_long_examples long_examples, bt_packing *out, bt_error *err)
{
    packer p = {file, sequence, long_examples, .out = out};
    return read_documents(&p, first, end, false, add_document, err);
}

bt_status bt_pack_pairs(const bt_token_file *file, int64_t first, int64_t end, int64_t sequence,
                        bt_long_examples long_examples, bt_packing *out, bt_error *err)
{
    packer p = {file, sequence, long_examples, .out = out};
    return read_documents(&p, first, end, true, add_side, err);
}

bt_status bt_pack_prompts(const bt_token_file *file, int64_t first, int64_t end, int64_t longest,
                          bt_packing *out, bt_error *err)
{
    packer p = {file, longest, .out = out};
    return read_documents(&p, first, end, false, add_prompt, err);
}

void bt_segment_mask(const bt_token_file *file, const bt_segment *segment, int32_t filler,
                     int32_t *targets)
{
    for (int64_t index = segment->span, done = 0; done < segment->inputs; index++) {
        int64_t end =
            BT_MIN(segment->inputs, bt_token_file_span(file, index + 1).start - segment->start - 1);
        if (!(bt_token_file_span(file, index).marks & BT_SPAN_UNMASKED))
            for (int64_t at = done; at < end; at++)
                targets[at] = filler;
        done = end;
    }
}
