#include "train/update.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

double bt_learning_rate(const bt_spec *spec, int64_t step)
{
    const bt_spec_optimizer *optimizer = &spec->optimizer;
    int64_t steps = spec->train.steps, steady_until = optimizer->warmup;
    if (step <= optimizer->warmup)
        return optimizer->lr * (double)step / (double)optimizer->warmup;
    if (optimizer->schedule == BT_SPEC_SCHEDULE_WSD)
        steady_until = BT_MAX(steady_until, steps - optimizer->decay_steps);
    if (optimizer->schedule == BT_SPEC_SCHEDULE_CONSTANT || step <= steady_until)
        return optimizer->lr;

    /* Measured at the step's start, so that the last step still learns when min_lr is 0. */
    double progress = (double)(step - 1 - steady_until) / (double)(steps - steady_until);
    bool cosine = optimizer->schedule == BT_SPEC_SCHEDULE_COSINE;
    double height = cosine ? (1 + cos(M_PI * progress)) / 2 : 1 - progress;
    return optimizer->min_lr + height * (optimizer->lr - optimizer->min_lr);
}

bt_adamw_settings bt_adamw_settings_of(const bt_spec_optimizer *optimizer)
{
    return (bt_adamw_settings){optimizer->betas[0], optimizer->betas[1], optimizer->eps,
                               optimizer->weight_decay};
}

static bt_name port_name(size_t bucket, bt_slot slot)
{
    static const char *const slots[] = {"master", "working", "gradient", "mean", "square"};
    bt_name name;
    snprintf(name.text, sizeof name.text, "bucket.%zu.%s", bucket, slots[slot]);
    return name;
}

static bt_shape bucket_shape(const bt_bucket *bucket)
{
    return BT_DIMS({bucket->elements, BT_ROLE_NONE});
}

static bt_value bucket_input(bt_graph *g, const bt_weights *weights, size_t index, bt_slot slot)
{
    const bt_bucket *bucket = &weights->buckets.items[index];
    if (!weights->has_slot[slot] || (slot == BT_SLOT_WORKING && bucket->kind != BT_PORT_WEIGHT))
        return BT_NONE;
    bt_port port = {.name = port_name(index, slot), .partial = slot == BT_SLOT_GRADIENT};
    return bt_port_add(g, port, (bt_type){bt_slot_dtype(slot), bucket_shape(bucket)});
}

static void update_bucket(bt_graph *g, const bt_weights *weights, size_t index, bt_value gradient,
                          bt_value rates, bt_value gradient_scale, bt_adamw_settings settings)
{
    bt_adamw_state before = {.gradient = gradient};
    before.master = bucket_input(g, weights, index, BT_SLOT_MASTER);
    before.working = bucket_input(g, weights, index, BT_SLOT_WORKING);
    before.mean = bucket_input(g, weights, index, BT_SLOT_MEAN);
    before.square = bucket_input(g, weights, index, BT_SLOT_SQUARE);
    if (weights->buckets.items[index].kind != BT_PORT_WEIGHT)
        settings.decay = 0;

    bt_adamw_state after = bt_adamw(g, before, rates, gradient_scale, settings);
    bt_overwrite(g, before.master, after.master);
    bt_overwrite(g, before.gradient, after.gradient);
    bt_overwrite(g, before.mean, after.mean);
    bt_overwrite(g, before.square, after.square);
    if (before.working)
        bt_overwrite(g, before.working, after.working);
}

void bt_update_trace(bt_graph *g, const bt_weights *weights, const bt_spec_optimizer *optimizer)
{
    size_t count = weights->buckets.count;
    bt_value *gradients = calloc(count, sizeof *gradients);
    if (!gradients) {
        bt_graph_fail_allocation(g);
        return;
    }
    for (size_t i = 0; i < count; i++)
        gradients[i] = bucket_input(g, weights, i, BT_SLOT_GRADIENT);
    bt_value rates = bt_input(g, "rates", BT_F32, BT_DIMS({BT_ADAMW_RATES, BT_ROLE_NONE}));
    bt_clipping clipping = bt_clip_global_norm(g, gradients, count, optimizer->clip);
    bt_output(g, "grad_norm", clipping.norm);
    for (size_t i = 0; i < count; i++)
        update_bucket(g, weights, i, gradients[i], rates, clipping.factor,
                      bt_adamw_settings_of(optimizer));
    free(gradients);
}

bt_status bt_update_bind(bt_executable *update, const bt_weights *weights, bt_error *err)
{
    for (size_t i = 0; i < weights->buckets.count; i++) {
        const bt_bucket *bucket = &weights->buckets.items[i];
        for (bt_slot slot = 0; slot < BT_SLOT_COUNT; slot++) {
            if (!weights->has_slot[slot])
                continue;
            bt_tensor view =
                bt_tensor_view(&weights->slots[slot], bucket->first, bucket_shape(bucket));
            BT_TRY(err,
                   bt_executable_bind(update, port_name(i, slot).text, BT_PORT_DATA, &view, err));
        }
    }
    return BT_OK;
}
