/* `parallel: auto`: chooses a parallel layout. */
#ifndef BT_PLANNER_CHOICE_H
#define BT_PLANNER_CHOICE_H

#include "planner/estimate.h"

typedef struct {
    bt_spec spec;         /* a shallow copy, with the layout, micro-batch and recompute settled */
    bt_estimate estimate; /* if no layout fits, it has only the machine and the reason */
} bt_choice;

/* Of the layouts of the spec's ranks that fit the machine, the one with the shortest estimated
 * step. The spec's device, precision and vocabulary must be settled. */
bt_status bt_choose_layout(const bt_spec *spec, const bt_machine *machine, bt_choice *out,
                           bt_error *err);

#endif
