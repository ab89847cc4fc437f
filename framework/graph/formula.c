#include "graph/formula.h"

bt_step_id bt_formula_add(bt_formula *f, bt_step step)
{
    if (f->count >= BT_STEPS_MAX - 1) {
        f->count = BT_STEPS_MAX;
        return 0;
    }
    for (int i = 0; i < BT_MAP_OPERANDS && step.kind != BT_STEP_REDUCE; i++)
        step.varies |= f->steps[step.operands[i]].varies;
    f->steps[++f->count] = step;
    return f->count;
}

bt_step_id bt_formula_number(bt_formula *f, double number)
{
    return bt_formula_add(f, (bt_step){BT_STEP_NUMBER, .number = number});
}

bt_step_id bt_formula_round(bt_formula *f, bt_step_id x, bt_dtype dtype)
{
    if (dtype == BT_F32)
        return x;
    return bt_formula_add(f, (bt_step){BT_STEP_ROUND, .operands = {x}, .dtype = dtype});
}

bt_step_id bt_formula_plus(bt_formula *f, bt_step_id a, double number)
{
    return BT_APPLY(f, ADD, a, bt_formula_number(f, number));
}

bt_step_id bt_formula_times(bt_formula *f, bt_step_id a, double number)
{
    return BT_APPLY(f, MULTIPLY, a, bt_formula_number(f, number));
}
