/* A region as the nodes that run its generated kernel. */
#include <stdlib.h>
#include <string.h>

#include "codegen/mlir/kernel.h"
#include "graph/signature.h"
#include "ops/ops.h"

/* Takes over the kernel's source. Layers that are alike share a kernel. */
static int64_t kernel_index(bt_graph *g, bt_generated kernel)
{
    BT_EACH(known, g->generated) {
        if (kernel.source && known->tiling.rows == kernel.tiling.rows &&
            strcmp(known->source, kernel.source) == 0) {
            free(kernel.source);
            return known - g->generated.items;
        }
    }
    if (!kernel.source || !BT_PUSH(g->generated, kernel)) {
        free(kernel.source);
        return bt_graph_fail_allocation(g);
    }
    return (int64_t)g->generated.count - 1;
}

/* A kernel reads an element of every input before it writes that element of any output. */
static int64_t reusable_operands(const bt_region *r)
{
    int64_t bits = 0;
    for (int o = 0; o < r->output_count; o++)
        for (int i = 0; i < r->input_count; i++)
            if (r->outputs[o].span == BT_PER_ELEMENT && r->inputs[i].span == BT_PER_ELEMENT &&
                r->outputs[o].dtype == r->inputs[i].dtype)
                bits |= BT_REUSE_BIT(o, i);
    return bits;
}

void bt_region_append(bt_graph *g, const bt_region *region, bt_target target)
{
    bt_generated kernel = bt_kernel_write(region, target);
    bt_node node = {&bt_op_generated, .origin = g->origin};
    node.attributes[BT_GENERATED_KERNEL].integer = kernel_index(g, kernel);
    node.attributes[BT_GENERATED_REUSES].integer = reusable_operands(region);
    const bt_type partial_sums = {
        BT_F32, BT_DIMS({kernel.tiling.parts, BT_ROLE_NONE}, {region->columns, BT_ROLE_NONE})};

    char letter[] = "A";
    for (int i = 0; i < region->input_count; i++, letter[0]++) {
        node.in[i] = region->inputs[i].value;
        bt_form_add(&node.form, letter, region->inputs[i].dtype);
    }
    bt_form_begin_outputs(&node.form);
    for (int i = 0; i < region->output_count; i++, letter[0]++) {
        const bt_region_tensor *output = &region->outputs[i];
        node.out[i] =
            output->span == BT_PER_COLUMN ? bt_value_create(g, partial_sums) : output->value;
        bt_form_add(&node.form, letter, output->dtype);
    }
    bt_graph_append(g, node);
    for (int i = 0; i < region->output_count; i++)
        if (region->outputs[i].span == BT_PER_COLUMN)
            bt_graph_append(g, (bt_node){&bt_op_column_sum, .in = {node.out[i]},
                                         .out = {region->outputs[i].value}, .origin = g->origin});
}
