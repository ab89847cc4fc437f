#include "io/huggingface/names.h"

#include <stdio.h>
#include <string.h>

#include "kernels/mxfp4.h"
#include "state/weight_rules.h"

static int64_t volume(const bt_dim *dims, int first, int end)
{
    int64_t elements = 1;
    for (int dim = first; dim < end; dim++)
        elements *= dims[dim].size;
    return elements;
}

/* With ranges, our first dim counts the groups, and the ranges select along the second. */
static bt_hf_tensor select_rows(const bt_weight_rule *rule, int64_t unit, const bt_dim *dims,
                                int rank, bool is_matrix)
{
    const int row_dims = is_matrix ? BT_MAX(rule->output_dims, 1) : rank;
    bt_hf_tensor tensor = {.groups = 1, .columns = volume(dims, row_dims, rank)};
    tensor.rows = tensor.group_rows = tensor.ranges[0].count = volume(dims, 0, row_dims);
    if (!rule->ranges[0].first && !rule->ranges[0].end)
        return tensor;
    const int64_t members = dims[1].size, member_rows = volume(dims, 2, row_dims);
    tensor.groups = dims[0].size;
    tensor.group_rows = members * member_rows;
    tensor.rows = 0;
    for (size_t i = 0; i < BT_COUNT(rule->ranges); i++) {
        const bt_range range = bt_weight_rule_range(rule, i, unit, members);
        if (range.first == range.end)
            break;
        tensor.ranges[i] =
            (bt_rows_of_group){range.first * member_rows, (range.end - range.first) * member_rows};
        tensor.rows += tensor.groups * tensor.ranges[i].count;
    }
    return tensor;
}

static bt_status add_tensors(const bt_spec_model *model, const bt_weight_rule *rule, long layer,
                             const char *word, const bt_shape *shape, bt_hf_tensors *out,
                             bt_error *err)
{
    const bool is_matrix = strcmp(word, "weight") == 0, stacked = rule->of_experts;
    const int64_t unit = rule->range_unit ? bt_model_size(model, rule->range_unit) : 1;
    bt_hf_tensor tensor =
        select_rows(rule, unit, shape->dims + stacked, shape->rank - stacked, is_matrix);
    const bt_dim rows = {tensor.rows, BT_ROLE_NONE}, columns = {tensor.columns, BT_ROLE_NONE};
    const bool joined = stacked && !strchr(rule->tensor, '@');
    tensor.transposed = is_matrix && rule->transposed;
    if (joined)
        tensor.shape = BT_DIMS(shape->dims[0]);
    tensor.shape.dims[tensor.shape.rank++] = tensor.transposed ? columns : rows;
    if (rule->depthwise)
        tensor.shape.dims[tensor.shape.rank++] = (bt_dim){1, BT_ROLE_NONE};
    if (is_matrix)
        tensor.shape.dims[tensor.shape.rank++] = tensor.transposed ? rows : columns;
    for (long expert = 0; expert < (stacked ? shape->dims[0].size : 1); expert++) {
        bt_weight_rule_spell(rule->tensor, layer, expert, word, tensor.name, sizeof tensor.name);
        tensor.first_row = expert * tensor.groups * tensor.group_rows;
        tensor.first_element = joined ? expert * tensor.rows * tensor.columns : 0;
        if (!BT_PUSH(*out, tensor))
            return BT_OUT_OF_MEMORY(err);
    }
    return BT_OK;
}

bt_status bt_hf_tensors_of(const bt_spec_model *model, bool alternative, const char *parameter,
                           const bt_shape *shape, bt_hf_tensors *out, bt_error *err)
{
    const bt_family *family = model->family;
    const bool of_experts = shape->dims[0].role == BT_ROLE_EXPERT;
    bool is_known = false;
    out->count = 0;
    for (int table = 0; table < BT_FAMILY_TABLES && !is_known; table++) {
        for (const bt_weight_rule *rule = family->weights[table]; rule && rule->parameter; rule++) {
            long layer = 0;
            const char *word = bt_weight_rule_match(rule, parameter, &layer);
            if (!word || rule->of_experts != of_experts)
                continue;
            is_known = true;
            if (rule->alternative == alternative)
                BT_TRY(err, add_tensors(model, rule, layer, word, shape, out, err));
        }
    }
    if (!is_known)
        return BT_FAIL(
            err, BT_BAD_INPUT,
            "Hugging Face's %s has nothing like %s; check the model keys that the spec sets",
            family->name, parameter);
    return BT_OK;
}

bool bt_hf_tensor_can_pack(const bt_hf_tensor *tensor)
{
    return tensor->shape.rank >= 2 && tensor->columns % BT_MXFP4_BLOCK == 0;
}

bt_hf_tensor bt_hf_tensor_packed(const bt_hf_tensor *tensor, bool scales)
{
    bt_hf_tensor packed = *tensor;
    snprintf(packed.name, sizeof packed.name, "%.150s_%s", tensor->name,
             scales ? "scales" : "blocks");
    bt_dim *matrix = packed.shape.dims + packed.shape.rank - 2;
    matrix[0].size = tensor->rows;
    matrix[1].size = tensor->columns / BT_MXFP4_BLOCK;
    matrix[2] = (bt_dim){BT_MXFP4_BLOCK_BYTES, BT_ROLE_NONE};
    packed.shape.rank += !scales;
    return packed;
}

int64_t bt_hf_tensor_row(const bt_hf_tensor *tensor, int64_t row)
{
    const bt_rows_of_group *range = tensor->ranges;
    for (; row >= tensor->groups * range->count; range++)
        row -= tensor->groups * range->count;
    return tensor->first_row + row / range->count * tensor->group_rows + range->first +
           row % range->count;
}

const char *bt_without_prefix(const bt_family *family, const char *name)
{
    size_t length = family->weight_prefix ? strlen(family->weight_prefix) : 0;
    return length && strncmp(name, family->weight_prefix, length) == 0 ? name + length : name;
}
