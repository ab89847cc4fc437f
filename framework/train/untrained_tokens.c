#include "train/untrained_tokens.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/log.h"
#include "state/library.h"
#include "state/model.h"

/* Tokenizers reserve such ids in runs, so a row's neighbours are enough. */
enum { SAMPLES = 16, NEIGHBOURS = 32 };
static const double alike = 0.01; /* the distance between two rows, relative to their length */

typedef struct {
    const bt_spec *spec;
    const bt_tokenizer *tokenizer;
    const bt_dataset *dataset;
    bt_graph *model;
    bt_checkpoint_reader reader;
    int32_t *sample;
    BT_ARRAY(float) rows;
} inspection;

/* A sample that cannot be read is for the step that needs it to report. */
static bool is_label(const inspection *in, int32_t id)
{
    const int64_t length = bt_sample_shape_of(in->spec).length;
    const bt_sequence sample = {
        .inputs = in->sample, .targets = in->sample + length, .positions = in->sample + 2 * length};
    for (int64_t index = 0; index < SAMPLES; index++) {
        if (bt_dataset_read_train(in->dataset, index, sample, &(bt_error){0}) != BT_OK)
            return false;
        for (int64_t i = 0; i < length; i++)
            if (sample.targets[i] == id)
                return true;
    }
    return false;
}

static bool are_alike(const float *a, const float *b, int64_t width)
{
    double distance = 0, length = 0;
    for (int64_t i = 0; i < width; i++) {
        distance += ((double)a[i] - b[i]) * ((double)a[i] - b[i]);
        length += (double)a[i] * a[i];
    }
    return distance <= alike * alike * length;
}

static bt_status check_row(inspection *in, const bt_graph_io *head, int32_t id, bt_error *err)
{
    const bt_shape *shape = &head->extent.whole;
    const int64_t width = shape->dims[1].size, first = BT_MAX(id - NEIGHBOURS, 0);
    const int64_t count = BT_MIN(id + NEIGHBOURS + 1, shape->dims[0].size) - first;
    const bt_piece piece = {bt_shard_extent_whole(*shape), first * width, count * width};
    if (!BT_RESERVE(in->rows, (size_t)piece.count))
        return BT_OUT_OF_MEMORY(err);
    BT_TRY(err, bt_checkpoint_read(&in->reader, head->name.text, &piece, in->rows.items, err));
    int64_t others = -1;
    for (int64_t row = 0; row < count; row++)
        others +=
            are_alike(in->rows.items + (id - first) * width, in->rows.items + row * width, width);
    if (others > 0)
        bt_log(BT_LOG_WARNING,
               "the stop token %" PRId32
               " is among the labels, and its frozen row in the head equals "
               "other tokens' rows, so the model cannot learn to stop: set model.lora_train to "
               "[embed_tokens, lm_head]",
               id);
    return BT_OK;
}

static bt_status inspect(inspection *in, bt_error *err)
{
    BT_TRY(err, bt_trace_parameters(&in->spec->model, &in->model, err));
    const bt_graph_io *head = bt_graph_io_find(in->model, "head.weight", BT_IO_WEIGHT);
    head = head ? head : bt_graph_io_find(in->model, "tokens.weight", BT_IO_WEIGHT);
    if (!head || !head->frozen || head->extent.whole.rank != 2)
        return BT_OK;
    if (!(in->sample = calloc(3 * (size_t)bt_sample_shape_of(in->spec).length, sizeof *in->sample)))
        return BT_OUT_OF_MEMORY(err);
    BT_EACH(stop, bt_tokenizer_special(in->tokenizer)->stops)
        if (*stop < head->extent.whole.dims[0].size && is_label(in, *stop))
            BT_TRY(err, check_row(in, head, *stop, err));
    return BT_OK;
}

bt_status bt_warn_of_untrained_tokens(const bt_spec *spec, const bt_checkpoint *start,
                                      const bt_tokenizer *tokenizer, const bt_dataset *dataset,
                                      bt_error *err)
{
    if (!spec->model.lora_rank || !start->manifest || !tokenizer ||
        bt_objective_reads(spec) == BT_READS_PROMPTS)
        return BT_OK;
    inspection in = {spec, tokenizer, dataset, .reader.checkpoint = start};
    bt_status status = inspect(&in, err);
    bt_checkpoint_reader_close(&in.reader);
    bt_graph_destroy(in.model);
    free(in.sample);
    free(in.rows.items);
    return status;
}
