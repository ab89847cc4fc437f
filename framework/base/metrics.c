#include "base/metrics.h"

#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/printable.h"

static const char *const fixed_fields[] = {
    "step",
    "loss",
    "grad_norm",
    "lr",
    "tokens",
    "step_ms",
    "tokens_per_s",
    "memory_bytes",
    "validation_loss",
    "skipped_batches",
};

bt_status bt_metric_list_add(bt_metric_list *list, const char *prefix,
                             const bt_named_metric *metrics, size_t count, bt_error *err)
{
    if (count && !BT_RESERVE(*list, list->count + count))
        return BT_OUT_OF_MEMORY(err);
    for (size_t i = 0; i < count; i++) {
        char *name;
        if (asprintf(&name, "%s%s", prefix, metrics[i].name) < 0)
            return BT_OUT_OF_MEMORY(err);
        list->items[list->count++] = (bt_named_metric){name, metrics[i].value};
    }
    return BT_OK;
}

void bt_metric_list_clear(bt_metric_list *list)
{
    BT_EACH(metric, *list)
        free((char *)metric->name);
    free(list->items);
    *list = (bt_metric_list){0};
}

static bt_status add_member(json_t *object, bt_named_metric metric, bt_error *err)
{
    const char *name = metric.name;
    if (!*name || strlen(name) > BT_METRIC_NAME_BYTES_MAX ||
        strcmp(bt_printable(name).text, name) != 0)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "the metric '%.60s' needs a name of 1 to %d bytes of UTF-8, without control "
                       "characters: rename it",
                       bt_printable(name).text, BT_METRIC_NAME_BYTES_MAX);
    bool is_taken = json_object_get(object, name) != NULL;
    for (size_t i = 0; i < BT_COUNT(fixed_fields); i++)
        is_taken |= strcmp(name, fixed_fields[i]) == 0;
    if (is_taken)
        return BT_FAIL(err, BT_BAD_INPUT, "a step has two metrics named '%s': rename one", name);
    json_t *value = json_real(metric.value);
    return json_object_set_new(object, name, value ? value : json_null()) == 0
               ? BT_OK
               : BT_OUT_OF_MEMORY(err);
}

bt_status bt_metric_list_to_json(const bt_metric_list *list, char **members, bt_error *err)
{
    if (list->count > BT_NAMED_METRICS_MAX)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "a step has %zu named metrics, and the limit is %d: record fewer",
                       list->count, BT_NAMED_METRICS_MAX);
    json_t *object = json_object();
    bt_status status = BT_OK;
    for (size_t i = 0; i < list->count && status == BT_OK; i++)
        status = add_member(object, list->items[i], err);
    if (status == BT_OK && !(*members = json_dumps(object, JSON_EMBED | JSON_REAL_PRECISION(9))))
        status = BT_OUT_OF_MEMORY(err);
    json_decref(object);
    return status;
}
