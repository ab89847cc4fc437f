/* What the files of cases share. The comment on a case's function names its sizes, `n`. */
#ifndef BT_TESTS_OPS_CASE_BUILDERS_H
#define BT_TESTS_OPS_CASE_BUILDERS_H

#include <math.h>

#include "blutrain/model.h"
#include "blutrain/nn.h"
#include "ops/ops.h"
#include "tests/ops/cases.h"

static inline bt_dim dim(int64_t size)
{
    return (bt_dim){size, BT_ROLE_NONE};
}

static inline bt_dim batch(int64_t size)
{
    return (bt_dim){size, BT_ROLE_BATCH};
}

static inline bt_dim seq(int64_t size)
{
    return (bt_dim){size, BT_ROLE_SEQ};
}

/* The harness samples reals from N(mean, init_std), and integers from [mean, mean + init_std). */
static inline bt_value data(bt_graph *g, const char *name, bt_type type, double mean,
                            double init_std)
{
    bt_graph_io io = {.name = bt_scoped_name(g, name), .mean = mean, .init_std = init_std};
    return bt_graph_io_add(g, io, type);
}

static inline bt_value ids(bt_graph *g, const char *name, bt_shape shape, int64_t lowest,
                           int64_t end)
{
    return data(g, name, (bt_type){BT_I32, shape}, (double)lowest, (double)(end - lowest));
}

static inline bt_value operand(bt_graph *g, const char *name, bt_shape shape)
{
    return bt_weight(g, name, shape, 1);
}

static inline void enable_dropout(bt_graph *g, int64_t rows)
{
    g->sample_keys = data(g, "keys", (bt_type){BT_I64, BT_DIMS(batch(rows))}, 0, 1e9);
}

static inline bt_linear_options unit_variance(int64_t inputs, bool bias)
{
    return (bt_linear_options){1 / sqrt((double)inputs), bias};
}

static inline bt_value loss_of(bt_graph *g, bt_prediction prediction, bt_shape rows,
                               int64_t classes)
{
    bt_value targets = ids(g, "targets", rows, -1, classes);
    bt_value scale = data(g, "scale", (bt_type){BT_F32, BT_SCALAR}, 0.5, 0.01);
    return bt_head_loss(g, prediction.hidden, prediction.head, targets, scale);
}

#define SMALL(function, ...)                                                                       \
    {                                                                                              \
#function "(" #__VA_ARGS__ ")", function, {__VA_ARGS__ }, false, false                     \
    }
#define FORWARD(function, ...)                                                                     \
    {                                                                                              \
#function "(" #__VA_ARGS__ ")", function, {__VA_ARGS__ }, false, true                      \
    }
#define LARGE(function, ...)                                                                       \
    {                                                                                              \
#function "(" #__VA_ARGS__ ")", function, {__VA_ARGS__ }, true, false                      \
    }

typedef struct {
    const op_case *items;
    size_t count;
} op_case_list;

extern const op_case_list tensors_cases, layers_cases, token_mixers_cases, losses_cases,
    optimizers_cases, signals_cases;

#endif
