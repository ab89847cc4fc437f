#include "passes/lora.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ops/ops.h"

typedef struct {
    bt_graph *g;
    const bt_lora *lora;
    bt_graph_io weight;
    bt_lora_module modules[BT_LORA_MODULES_MAX];
    int count;
} adaptation;

bt_name bt_lora_parameter_name(const bt_graph_io *weight, const bt_lora_module *module,
                               const char *leaf)
{
    const char *whole = weight->name.text, *dot = strrchr(whole, '.');
    bt_name name;
    if (snprintf(name.text, sizeof name.text, "%.*s%s%s%s", (int)(dot ? dot + 1 - whole : 0), whole,
                 module->name, *module->name ? "." : "", leaf) >= BT_NAME_MAX)
        *name.text = '\0';
    return name;
}

static bt_value add_parameter(const adaptation *a, const bt_lora_module *module, const char *leaf,
                              bt_shape shape, int contracted, double init_std)
{
    bt_graph_io io = {bt_lora_parameter_name(&a->weight, module, leaf), BT_IO_WEIGHT,
                      .init_std = init_std, .contracted = contracted, .adapter = true};
    if (!*io.name.text)
        return bt_graph_fail(a->g, "the name %s is too long for an adapter: shorten it",
                             a->weight.name.text);
    return bt_graph_io_add(a->g, io, (bt_type){bt_dtype_of(a->g, a->weight.in), shape});
}

static bt_value add_a(const adaptation *a, const bt_lora_module *module)
{
    const bt_shape *matrix = &a->weight.extent.whole;
    bt_shape shape = {matrix->dims[0].role == BT_ROLE_EXPERT, {matrix->dims[0]}};
    shape.dims[shape.rank++] = (bt_dim){module->rank, BT_ROLE_NONE};
    double inputs = 1;
    for (int dim = matrix->rank - a->weight.contracted; dim < matrix->rank; dim++) {
        shape.dims[shape.rank++] = matrix->dims[dim];
        inputs *= (double)matrix->dims[dim].size;
    }
    /* The variance of PEFT's Kaiming-uniform initialisation. */
    return add_parameter(a, module, "lora_a", shape, a->weight.contracted, sqrt(1 / (3 * inputs)));
}

static bt_value add_b(const adaptation *a, const bt_lora_module *module)
{
    bt_shape shape = a->weight.extent.whole;
    shape.rank -= a->weight.contracted;
    if (module->count)
        shape.dims[1].size = module->count;
    shape.dims[shape.rank++] = (bt_dim){module->rank, BT_ROLE_NONE};
    return add_parameter(a, module, "lora_b", shape, 1, 0);
}

static bt_value append(bt_graph *g, bt_value so_far, bt_value more, int dim)
{
    return so_far ? bt_concatenate(g, so_far, more, dim) : more;
}

/* The rest of the packed matrix's second dim, around the module. */
static bt_padding other_rows(const adaptation *a, const bt_lora_module *module)
{
    const int64_t after = a->weight.extent.whole.dims[1].size - module->first - module->count;
    return (bt_padding){module->first, module->count ? after : 0};
}

/* The ranks of the modules before and after it. */
static bt_padding other_ranks(const adaptation *a, const bt_lora_module *module)
{
    bt_padding ranks = {0};
    for (const bt_lora_module *other = a->modules; other < a->modules + a->count; other++) {
        ranks.before += other < module ? other->rank : 0;
        ranks.after += other > module ? other->rank : 0;
    }
    return ranks;
}

static bt_value sum_with(bt_graph *g, bt_value so_far, bt_value more)
{
    return so_far ? bt_add(g, so_far, more) : more;
}

/* Dropout cannot be sharded by heads, so it sees the inputs as one dim. */
static bt_value dropped(const adaptation *a, const bt_lora_module *module, bt_value x)
{
    const bt_shape shape = bt_shape_of(a->g, x);
    bt_shape flat = shape;
    for (int merged = 1; merged < a->weight.contracted; merged++, flat.rank--)
        flat.dims[flat.rank - 2] =
            (bt_dim){flat.dims[flat.rank - 2].size * flat.dims[flat.rank - 1].size, BT_ROLE_NONE};
    const bt_name site = bt_name_format(a->g, "%s.lora_dropout", module->name);
    return bt_reshape(
        a->g, bt_dropout(a->g, site.text, bt_reshape(a->g, x, flat), a->lora->dropout), shape);
}

/* The modules' A are stacked and their B made block-diagonal, so that a packed layer still has one
 * low-rank term, which can be fused into its GEMM. Only dropout, with a mask for each module, needs
 * a GEMM for each A. */
static void adapt_linear(const adaptation *a, bt_node linear)
{
    bt_graph *g = a->g;
    const bool drops = a->lora->dropout > 0 && bt_is_training(g);
    const int contracted = a->weight.contracted;
    bt_value x = linear.in[BT_LINEAR_X], y = linear.out[0];
    bt_value all_a = BT_NONE, all_b = BT_NONE, narrow = BT_NONE;
    for (const bt_lora_module *module = a->modules; module < a->modules + a->count; module++) {
        const bt_padding ranks = other_ranks(a, module);
        bt_value own = add_a(a, module);
        if (drops)
            narrow = append(g, narrow,
                            bt_affine(g, dropped(a, module, x), own, BT_NONE, contracted), -1);
        else
            all_a = sum_with(g, all_a, bt_pad(g, own, 0, ranks, (bt_padding){0}));
        all_b = sum_with(g, all_b, bt_pad(g, add_b(a, module), 1, other_rows(a, module), ranks));
    }
    linear.out[0] = bt_value_create(g, *bt_type_of(g, y));
    bt_graph_append(g, linear);
    if (!drops)
        narrow = bt_affine(g, x, all_a, BT_NONE, contracted);
    bt_value change = bt_affine(g, bt_times(g, narrow, a->lora->scale), all_b, BT_NONE, 1);
    change = bt_cast(g, change, bt_dtype_of(g, y));
    bt_graph_append(g,
                    (bt_node){&bt_op_add, {linear.out[0], change}, {y}, .origin = linear.origin});
}

/* As in PEFT, the experts' change is added to their weights. The gate and up projections take a
 * matmul each, which keeps intermediate_size a dim of its own that tensor ranks can shard. */
static bt_value adapted_experts(const adaptation *a)
{
    bt_graph *g = a->g;
    if (a->lora->dropout > 0)
        return bt_graph_fail(g, "model.lora_dropout: the experts' adapters cannot have dropout, as "
                                "in PEFT; set it to 0, or leave them out of model.lora_targets");
    bt_value down = add_a(a, a->modules), up = bt_times(g, add_b(a, a->modules), a->lora->scale);
    const bt_shape b = bt_shape_of(g, up);
    if (b.rank == 3)
        return bt_add(g, a->weight.in, bt_matmul(g, up, down, BT_PLAIN));
    bt_shape member = a->weight.extent.whole;
    member.dims[2].size = 1;
    bt_value change = BT_NONE;
    for (int64_t left = b.dims[2].size; left > 0; left--) {
        const bt_parts parts = left > 1 ? bt_cut(g, up, 2, 1) : (bt_parts){.first = up};
        bt_value own = bt_reshape(g, parts.first, BT_DIMS(b.dims[0], b.dims[1], b.dims[3]));
        up = parts.rest;
        change = append(g, change, bt_reshape(g, bt_matmul(g, own, down, BT_PLAIN), member), 2);
    }
    return bt_add(g, a->weight.in, change);
}

static bool is_linear_layer(const bt_node *node)
{
    return node->op == &bt_op_linear || node->op == &bt_op_linear_to_f32;
}

static bool finds_modules(adaptation *a, const bt_node *node, int operand)
{
    const bt_graph_io *io = bt_graph_io_of(a->g, node->in[operand]);
    if (!io || io->kind != BT_IO_WEIGHT || node->origin.block == BT_NO_BLOCK)
        return false;
    const bool is_linear = is_linear_layer(node) && operand == BT_LINEAR_WEIGHT;
    a->weight = *io;
    a->count = a->lora->modules_of(a->lora->context, a->g, &a->weight, is_linear, a->modules);
    return a->count > 0;
}

static void adapt_node(adaptation *a, bt_node node)
{
    if (is_linear_layer(&node) && finds_modules(a, &node, BT_LINEAR_WEIGHT)) {
        adapt_linear(a, node);
        return;
    }
    for (int i = 0; i < BT_MAX_OPERANDS && !is_linear_layer(&node); i++)
        if (finds_modules(a, &node, i))
            node.in[i] = adapted_experts(a);
    bt_graph_append(a->g, node);
}

void bt_lora_adapt(bt_graph *g, size_t first_node, size_t first_io, const bt_lora *lora)
{
    adaptation a = {g, .lora = lora};
    struct bt_origin outside = g->origin;
    bt_node_list nodes = bt_graph_take_nodes(g);
    for (size_t i = first_io; i < g->ios.count; i++)
        g->ios.items[i].frozen = bt_graph_io_is_parameter(&g->ios.items[i]);
    for (size_t i = 0; i < nodes.count; i++) {
        g->origin = nodes.items[i].origin;
        if (i < first_node)
            bt_graph_keep(g, &nodes.items[i]);
        else
            adapt_node(&a, nodes.items[i]);
    }
    g->origin = outside;
    bt_graph_recycle_nodes(g, nodes);
}
