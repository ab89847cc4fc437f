/* Scalar expressions, in which an element-wise op says what it computes. The compiler joins the
 * formulas of several nodes, and generates one fused kernel from them. */
#ifndef BT_GRAPH_FORMULA_H
#define BT_GRAPH_FORMULA_H

#include "blutrain/tensor.h"
#include "kernels/strided.h"

/* A generated kernel sees its tensors as rows and columns. The span says how a tensor
 * broadcasts. */
typedef enum { BT_PER_ELEMENT, BT_PER_KERNEL, BT_PER_COLUMN, BT_PER_ROW } bt_tensor_span;

/* An index into a formula's steps. 0 is none. */
typedef int bt_step_id;

typedef enum {
    BT_STEP_NUMBER,
    BT_STEP_INPUT,
    BT_STEP_APPLY,
    BT_STEP_ROUND,  /* to what the dtype can hold */
    BT_STEP_REDUCE, /* a row's sum or maximum */
} bt_step_kind;

/* Every step gives an fp32. */
typedef struct {
    bt_step_kind kind;
    bt_function function;
    bt_step_id operands[BT_MAP_OPERANDS];
    double number;
    bt_dtype dtype;
    int input;
    bool varies; /* along a row */
} bt_step;

enum { BT_STEPS_MAX = 512 };

typedef struct bt_formula {
    int count; /* once it is BT_STEPS_MAX, the formula is too long to be of use */
    bt_step steps[BT_STEPS_MAX];
} bt_formula;

bt_step_id bt_formula_add(bt_formula *f, bt_step step);
bt_step_id bt_formula_number(bt_formula *f, double number);
bt_step_id bt_formula_round(bt_formula *f, bt_step_id x, bt_dtype dtype);

/* BT_APPLY(f, MULTIPLY, a, b) */
#define BT_APPLY(f, name, ...)                                                                     \
    bt_formula_add((f), (bt_step){BT_STEP_APPLY, BT_FUNCTION_##name, .operands = {__VA_ARGS__}})

/* a + number, and a * number. */
bt_step_id bt_formula_plus(bt_formula *f, bt_step_id a, double number);
bt_step_id bt_formula_times(bt_formula *f, bt_step_id a, double number);

#endif
