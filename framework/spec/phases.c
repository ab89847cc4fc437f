/* train.phases. */
#include <math.h>
#include <stdlib.h>

#include "spec/types.h"

enum { PHASES_MAX = 1000 };

static bool is_whole(double number, double least, double most)
{
    return number >= least && number <= most && number == floor(number);
}

static bt_status read_at(const json_t *value, double *at, bt_error *err)
{
    const char *text = json_string_value(value);
    bool is_percentage = text && bt_spec_parse_percentage(text, at);
    *at = is_percentage ? *at / 100 : json_number_value(value);
    bool is_fraction = (is_percentage || json_is_number(value)) && *at >= 0 && *at < 1;
    /* 1.0 would be the run's end to one reader, and its first step to another. */
    if (is_fraction ||
        (json_is_number(value) && is_whole(*at, json_is_integer(value) ? 1 : 2, BT_SPEC_STEPS_MAX)))
        return BT_OK;
    return BT_FAIL(
        err, BT_BAD_INPUT,
        "at is a number of steps, or a fraction of the run below 1, such as 0.9 or 90%%");
}

static bt_status read_weights(const json_t *list, bt_spec_phase *phase, bt_error *err)
{
    phase->weight_count = json_array_size(list);
    if (!(phase->weights = calloc(phase->weight_count + 1, sizeof *phase->weights)))
        return BT_OUT_OF_MEMORY(err);
    double sum = 0;
    bool are_numbers = true;
    for (size_t i = 0; i < phase->weight_count; i++) {
        const json_t *weight = json_array_get(list, i);
        sum += phase->weights[i] = json_number_value(weight);
        are_numbers &= json_is_number(weight) && phase->weights[i] >= 0;
    }
    if (are_numbers && sum > 0 && isfinite(sum))
        return BT_OK;
    return BT_FAIL(err, BT_BAD_INPUT,
                   "weights is a list of numbers of 0 or more, of which one is above 0");
}

static bt_status read_phase(json_t *item, bt_spec_phase *phase, bt_error *err)
{
    json_t *at, *batch = NULL, *weights = NULL;
    json_error_t cause;
    bool is_read = json_unpack_ex(item, &cause, JSON_STRICT, "{s:o, s?o, s?o}", "at", &at, "batch",
                                  &batch, "weights", &weights) == 0;
    if (!is_read || (!batch && !weights))
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s; write it as {at: 0.9, batch: 512, weights: [1, 3]}, with batch, "
                       "weights or both",
                       is_read ? "it changes nothing" : cause.text);
    double most = bt_spec_key_find("train.batch")->most;
    if (batch && !is_whole(json_number_value(batch), 1, most))
        return BT_FAIL(err, BT_BAD_INPUT, "batch is a whole number from 1 to %.0f", most);
    phase->batch = (int64_t)json_number_value(batch);
    BT_TRY(err, read_at(at, &phase->at, err));
    return weights ? read_weights(weights, phase, err) : BT_OK;
}

static bt_status read_phases(const bt_spec_reading *reading, void *field, bt_error *err)
{
    bt_spec_phases *phases = field;
    json_t *list = reading->setting->tree;
    if (!json_is_array(list) || json_array_size(list) > PHASES_MAX)
        return BT_FAIL(err, BT_BAD_INPUT, "expected %s", reading->key->type->accepts);
    if (!(phases->items = calloc(json_array_size(list) + 1, sizeof *phases->items)))
        return BT_OUT_OF_MEMORY(err);
    double latest[2] = {-1, -1}; /* of the fractions, and of the steps */
    while (phases->count < json_array_size(list)) {
        bt_spec_phase *phase = &phases->items[phases->count];
        if (read_phase(json_array_get(list, phases->count++), phase, err) != BT_OK)
            return bt_error_prefix(err, "phase %zu", phases->count);
        if (phase->at <= latest[phase->at >= 1])
            return BT_FAIL(err, BT_BAD_INPUT,
                           "phase %zu does not begin after those above it; list them in order",
                           phases->count);
        latest[phase->at >= 1] = phase->at;
    }
    return BT_OK;
}

static void write_phases(const bt_spec_key *key, const void *field, FILE *out)
{
    (void)key;
    const bt_spec_phases *phases = field;
    fputc('[', out);
    for (size_t i = 0; i < phases->count; i++) {
        const bt_spec_phase *phase = &phases->items[i];
        fputs(i ? ",\n    {at: " : "{at: ", out);
        bt_spec_write_number(phase->at, out);
        if (phase->batch)
            fprintf(out, ", batch: %lld", (long long)phase->batch);
        for (size_t w = 0; w < phase->weight_count; w++) {
            fputs(w ? ", " : ", weights: [", out);
            bt_spec_write_number(phase->weights[w], out);
        }
        fputs(phase->weight_count ? "]}" : "}", out);
    }
    fputc(']', out);
}

static void release_phases(void *field)
{
    bt_spec_phases *phases = field;
    for (size_t i = 0; i < phases->count; i++)
        free(phases->items[i].weights);
    free(phases->items);
}

const bt_spec_type bt_spec_phase_list = {
    .takes_tree = true,
    .read = read_phases,
    .write = write_phases,
    .release = release_phases,
    .accepts = "a list of up to 1,000 of {at, batch, weights}",
};
