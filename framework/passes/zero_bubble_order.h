/* ZB-V's table for training, where the actions' costs differ and transfers do not block. */
#ifndef BT_PASSES_ZERO_BUBBLE_ORDER_H
#define BT_PASSES_ZERO_BUBBLE_ORDER_H

#include "passes/pipeline_schedule.h"

typedef struct {
    double seconds[BT_SEGMENT_COUNT];
} bt_chunk_costs;

/* The nominal times of a compiled chunk's compute. */
bt_chunk_costs bt_chunk_costs_of(const bt_graph *g);

/* Takes the costs of every chunk. The caller frees table->actions either way. */
bt_status bt_zero_bubble_order(bt_pipeline_table *table, const bt_chunk_costs *costs,
                               double transfer_seconds, bt_error *err);

#endif
