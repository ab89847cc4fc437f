/* What an objective sees of the micro-batch: its inputs, its part of a mean, and metrics. */
#include <string.h>

#include "blutrain/objective.h"
#include "ops/primitive.h"

bt_value bt_batch_input(bt_graph *g, const char *name)
{
    const bt_graph_io *io = name ? bt_graph_io_find(g, name, BT_IO_DATA) : NULL;
    if (io && io->in)
        return io->in;
    return bt_graph_fail(g,
                         "the batch has no input %.80s: text has tokens, positions and labels, "
                         "and a table features, labels and class_weights",
                         name ? name : "NULL");
}

bt_value bt_document_lengths(bt_graph *g)
{
    const bt_graph_io *known = bt_graph_io_find(g, BT_DOCUMENT_LENGTHS, BT_IO_DATA);
    if (known)
        return known->in;
    const bt_type type = *bt_type_of(g, bt_batch_input(g, "positions"));
    return bt_graph_io_add(g, (bt_graph_io){.name = {BT_DOCUMENT_LENGTHS}}, type);
}

bt_value bt_document_exceeds(bt_graph *g, int64_t length)
{
    if (length < 1 || (g->length_threshold && g->length_threshold != length))
        return bt_graph_fail(g, "bt_document_exceeds takes one length of 1 or more in a model");
    g->length_threshold = length;
    if (g->labels && bt_shape_of(g, g->labels).dims[1].size <= length)
        return BT_NONE;
    return bt_less(g, bt_constant(g, (double)length), bt_document_lengths(g));
}

bt_value bt_loss_scale(bt_graph *g)
{
    return g->loss_scale ? g->loss_scale : bt_graph_fail(g, "only an objective has a batch");
}

bt_value bt_where_labelled(bt_graph *g, bt_value labels, bt_value x)
{
    bt_value masked = bt_map(g, BT_FUNCTION_LESS, labels, BT_NONE, BT_NONE, 0);
    return bt_select(g, masked, bt_constant(g, 0), x);
}

/* Divides a sample's number among its unmasked labels, so that the sum is a partial one however the
 * tokens are sharded, and rows that only pad a batch drop out. */
static bt_value spread_over_labels(bt_graph *g, bt_value labels, bt_value x)
{
    const bt_shape shape = bt_shape_of(g, labels);
    bt_value unmasked = bt_where_labelled(g, labels, bt_full(g, BT_F32, shape, 1));
    bt_value count = bt_maximum(g, bt_sum(g, unmasked, 1, true), bt_constant(g, 1));
    x = bt_reshape(g, bt_cast(g, x, BT_F32), bt_shape_of(g, count));
    return bt_multiply(g, unmasked, bt_divide(g, x, count));
}

bt_value bt_batch_mean(bt_graph *g, bt_value x)
{
    bt_value scale = bt_loss_scale(g), labels = g->labels;
    const bt_shape shape = bt_shape_of(g, labels);
    if (bt_shape_equal(&BT_DIMS(shape.dims[0]), &bt_type_of(g, x)->shape))
        x = spread_over_labels(g, labels, x);
    x = bt_where_labelled(g, labels, bt_cast(g, x, BT_F32));
    if (!bt_graph_failed(g) && !bt_shape_equal(&shape, &bt_type_of(g, x)->shape))
        return bt_graph_fail(g, "a batch's mean takes a number for each label, not %s",
                             bt_type_text(bt_type_of(g, x)).text);
    const bt_graph_io *weights = bt_graph_io_find(g, "class_weights", BT_IO_DATA);
    if (weights) {
        bt_value all = weights->in, classes = bt_reshape(g, labels, BT_DIMS(shape.dims[0]));
        x = bt_multiply(g, x, bt_reshape(g, bt_take(g, all, 0, classes), shape));
    }
    return bt_multiply(g, bt_sum_all(g, x), scale);
}

/* Within a scope, the scope is appended to the name, as in "load/layer.3.ffn". */
static bt_value accumulator_for(bt_graph *g, const char *name)
{
    const char *scope = g->scopes.items[g->origin.scope].text;
    bt_graph_io io = {.name =
                          bt_name_format(g, BT_METRIC_PREFIX "%s%s%.*s", name, *scope ? "/" : "",
                                         (int)strlen(scope) - (*scope != '\0'), scope)};
    const bt_graph_io *known = bt_graph_io_find(g, io.name.text, BT_IO_DATA);
    return known ? known->in : bt_graph_io_add(g, io, (bt_type){BT_F32, BT_SCALAR});
}

void bt_metric(bt_graph *g, const char *name, bt_value x)
{
    if (!name || !*name)
        bt_graph_fail(g, "a metric needs a name");
    if (bt_graph_failed(g) || (!g->labels && !g->is_update) || g->metric_scale < 0)
        return;
    bt_value part = g->is_update
                        ? bt_times(g, bt_sum_all(g, bt_cast(g, x, BT_F32)), g->metric_scale)
                        : bt_batch_mean(g, x);
    bt_accumulate(g, accumulator_for(g, name), part);
}
