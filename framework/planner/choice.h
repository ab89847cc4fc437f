/* `parallel: auto`: chooses a parallel layout. */
#ifndef BT_PLANNER_CHOICE_H
#define BT_PLANNER_CHOICE_H

#include "planner/estimate.h"

typedef struct {
    bool found;
    bt_spec_parallel parallel;
    char reason[400];
} bt_choice;

/* Of the layouts of the spec's ranks that fit the machine, the one with the shortest estimated
 * step. The spec's device, precision and vocabulary must be settled. */
bt_choice bt_choose_layout(const bt_spec *spec, const bt_machine *machine);

#endif
