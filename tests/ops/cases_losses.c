/* The cases of the LM head and the losses. */
#include "blutrain/objective.h"
#include "blutrain/signals.h"
#include "tests/ops/case_builders.h"

/* rows, width, classes, soft cap */
static bt_value log_probs(bt_graph *g, const int64_t *n)
{
    bt_value hidden = operand(g, "hidden", BT_DIMS(batch(n[0]), dim(n[1])));
    bt_value head = bt_weight(g, "head", BT_DIMS(dim(n[2]), dim(n[1])), 2 / sqrt((double)n[1]));
    bt_cap_logits(g, (double)n[3]);
    bt_token_scores scores =
        bt_log_probs(g, hidden, head, ids(g, "targets", BT_DIMS(batch(n[0])), -1, n[2]));
    return bt_add(g, scores.log_probs, bt_times(g, scores.logsumexp, 0.5));
}

/* rows, width, classes, soft cap, one label in how many is not masked */
static bt_value label_log_probs(bt_graph *g, const int64_t *n)
{
    bt_prediction model = {.hidden = operand(g, "hidden", BT_DIMS(batch(n[0]), dim(n[1])))};
    model.head = bt_weight(g, "head", BT_DIMS(dim(n[2]), dim(n[1])), 2 / sqrt((double)n[1]));
    bt_cap_logits(g, (double)n[3]);
    g->labels = ids(g, "labels", BT_DIMS(batch(n[0])), (1 - n[4]) * n[2], n[2]);
    return bt_label_log_probs(g, model, 0.8);
}

/* rows, width, classes, the teacher's classes, soft cap */
static bt_value kl_divergence(bt_graph *g, const int64_t *n)
{
    bt_value hidden = operand(g, "hidden", BT_DIMS(batch(n[0]), dim(n[1])));
    bt_value head = bt_weight(g, "head", BT_DIMS(dim(n[2]), dim(n[1])), 2 / sqrt((double)n[1]));
    bt_value rows = bt_cast(g, bt_indices(g, batch(n[0])), BT_F32);
    bt_value classes = bt_cast(g, bt_indices(g, dim(n[3])), BT_F32);
    bt_value columns = bt_cast(g, bt_indices(g, dim(8)), BT_F32);
    bt_prediction teacher = {
        bt_sin(g, bt_multiply(g, bt_reshape(g, rows, BT_DIMS(batch(n[0]), dim(1))), columns)),
        bt_cos(g, bt_multiply(g, bt_reshape(g, classes, BT_DIMS(dim(n[3]), dim(1))), columns))};
    teacher.hidden = bt_cast(g, teacher.hidden, bt_dtype_of(g, head));
    teacher.head = bt_cast(g, teacher.head, bt_dtype_of(g, head));
    bt_cap_logits(g, (double)n[4]);
    return bt_kl_divergence(g, teacher, (bt_prediction){hidden, head}, 1.5);
}

/* rows, width, classes */
static bt_value head_loss(bt_graph *g, const int64_t *n)
{
    bt_value hidden = operand(g, "hidden", BT_DIMS(batch(n[0]), dim(n[1])));
    bt_value head = bt_weight(g, "head", BT_DIMS(dim(n[2]), dim(n[1])), 2 / sqrt((double)n[1]));
    return loss_of(g, (bt_prediction){hidden, head}, BT_DIMS(batch(n[0])), n[2]);
}

/* rows, classes, weighted */
static bt_value class_loss(bt_graph *g, const int64_t *n)
{
    bt_value logits = operand(g, "logits", BT_DIMS(batch(n[0]), dim(n[1])));
    bt_value weights =
        n[2] ? data(g, "weights", (bt_type){BT_F32, BT_DIMS(dim(n[1]))}, 2, 0.5) : BT_NONE;
    return bt_cross_entropy(g, logits, ids(g, "targets", BT_DIMS(batch(n[0])), -1, n[1]), weights);
}

static const op_case cases[] = {
    SMALL(log_probs, 29, 13, 65),
    SMALL(log_probs, 300, 8, 9001, 3),
    LARGE(log_probs, 5700, 768, 12001, 30),
    SMALL(label_log_probs, 29, 13, 65, 0, 2),
    SMALL(label_log_probs, 320, 8, 301, 3, 3),
    SMALL(label_log_probs, 576, 8, 9001, 0, 4),
    LARGE(label_log_probs, 8704, 64, 16392, 0, 1),
    LARGE(label_log_probs, 8704, 72, 16385, 30, 3),
    SMALL(kl_divergence, 29, 13, 65, 50),
    SMALL(kl_divergence, 40, 8, 301, 310, 3),
    LARGE(kl_divergence, 5700, 768, 12001, 12001, 30),
    SMALL(head_loss, 1, 4, 2),
    SMALL(head_loss, 29, 13, 65),
    SMALL(head_loss, 300, 16, 9001),
    LARGE(head_loss, 5700, 768, 12001),
    LARGE(head_loss, 300, 64, 50257),
    LARGE(head_loss, 130, 64, 128256),
    SMALL(class_loss, 37, 2, false),
    SMALL(class_loss, 67, 45, true),
};

const op_case_list losses_cases = {cases, BT_COUNT(cases)};
