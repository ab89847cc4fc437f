/* optimizer.groups. */
#include <math.h>
#include <stdlib.h>

#include "spec/types.h"

enum { GROUPS_MAX = 1000 };

static bt_status read_group(json_t *item, size_t number, bt_spec_group *group, bt_error *err)
{
    const char *match;
    json_t *decay = NULL;
    int frozen = false;
    json_error_t cause;
    *group = (bt_spec_group){.lr_scale = 1};
    if (json_unpack_ex(item, &cause, JSON_STRICT, "{s:s, s?o, s?F, s?b}", "match", &match,
                       "weight_decay", &decay, "lr_scale", &group->lr_scale, "frozen",
                       &frozen) != 0)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "group %zu: %s; write it as {match: \"tokens*\", weight_decay: 0, "
                       "lr_scale: 1, frozen: false}, of which only match is needed",
                       number, cause.text);
    group->frozen = frozen;
    group->weight_decay = decay ? json_number_value(decay) : -1;
    if (group->lr_scale < 0 || (decay && (!json_is_number(decay) || group->weight_decay < 0)))
        return BT_FAIL(err, BT_BAD_INPUT,
                       "group %zu: weight_decay and lr_scale are numbers of 0 or more", number);
    return bt_spec_keep_text(match, &group->match, err);
}

static bt_status read_groups(const bt_spec_reading *reading, void *field, bt_error *err)
{
    bt_spec_groups *groups = field;
    json_t *list = reading->setting->tree;
    if (!json_is_array(list) || json_array_size(list) > GROUPS_MAX)
        return BT_FAIL(err, BT_BAD_INPUT, "expected %s", reading->key->type->accepts);
    if (!(groups->items = calloc(json_array_size(list) + 1, sizeof *groups->items)))
        return BT_OUT_OF_MEMORY(err);
    for (; groups->count < json_array_size(list); groups->count++)
        BT_TRY(err, read_group(json_array_get(list, groups->count), groups->count + 1,
                               &groups->items[groups->count], err));
    return BT_OK;
}

static void write_groups(const bt_spec_key *key, const void *field, FILE *out)
{
    const bt_spec_groups *groups = field;
    fputc('[', out);
    for (const bt_spec_group *group = groups->items; group && group < groups->items + groups->count;
         group++) {
        fputs(group > groups->items ? ", {match: " : "{match: ", out);
        bt_spec_write_text(key, &group->match, out);
        if (group->weight_decay >= 0) {
            fputs(", weight_decay: ", out);
            bt_spec_write_number(group->weight_decay, out);
        }
        fputs(", lr_scale: ", out);
        bt_spec_write_number(group->lr_scale, out);
        fprintf(out, ", frozen: %s}", group->frozen ? "true" : "false");
    }
    fputc(']', out);
}

static void release_groups(void *field)
{
    bt_spec_groups *groups = field;
    for (size_t i = 0; i < groups->count; i++)
        free(groups->items[i].match);
    free(groups->items);
}

const bt_spec_type bt_spec_parameter_groups = {
    .takes_tree = true,
    .read = read_groups,
    .write = write_groups,
    .release = release_groups,
    .accepts = "a list of up to 1,000 of {match, weight_decay, lr_scale, frozen}",
};
