/* A fusion region: nodes that one generated kernel can do in a single pass over rows. */
#ifndef BT_CODEGEN_REGION_H
#define BT_CODEGEN_REGION_H

#include "graph/graph.h"

/* What a node asks of the kernel that it joins. */
typedef struct {
    int64_t elements; /* 0 for a node that can join none */
    int64_t columns;  /* 0 if any will do */
    bt_role last_role;
    bt_tensor_span spans[BT_INPUT_SLOTS], result; /* a reduction's is not BT_PER_ELEMENT */
} bt_demand;

bt_demand bt_demand_of(const bt_graph *g, const bt_node *node);

typedef struct {
    bt_value value;
    bt_dtype dtype;
    bt_tensor_span
        span; /* an output that is BT_PER_COLUMN is the step's sum over the rows of a part */
    bt_step_id step;
} bt_region_tensor;

typedef struct {
    int64_t rows, columns;
    bt_formula formula;
    int input_count, output_count;
    bt_region_tensor inputs[BT_GENERATED_INPUTS], outputs[BT_GENERATED_OUTPUTS];
} bt_region;

typedef struct {
    const bt_node *node;
    const bt_demand *demand;
    bt_tensor_span span; /* of the elements that it visits, within the region */
    bool exported;
} bt_member;

/* The span of one of a member's operands, and of its result, within the region. */
bt_tensor_span bt_member_operand_span(const bt_member *member, int slot);
bt_tensor_span bt_member_result_span(const bt_member *member);

/* Fills a region whose sizes are set. False if the members are too much for one kernel. */
bool bt_region_fill(bt_region *region, const bt_graph *g, const bt_member *members, int count);

/* Appends the nodes that do the region's work. */
void bt_region_append(bt_graph *g, const bt_region *region, bt_target target);

#endif
