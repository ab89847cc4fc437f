#include "train/update.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "ops/collective.h"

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

static bt_value bucket_input(bt_graph *g, const bt_weights *weights, size_t index, bt_slot slot)
{
    bt_type type = bt_bucket_view(weights, &weights->buckets.items[index], slot).type;
    return bt_input(g, port_name(index, slot).text, type.dtype, type.shape);
}

/* The sum over all ranks, of the part of the bucket that this rank updates. */
static bt_value summed_gradient(bt_graph *g, const bt_weights *weights, size_t index)
{
    const bt_mesh *mesh = &weights->mesh;
    const bt_bucket *bucket = &weights->buckets.items[index];
    bt_value stored = bucket_input(g, weights, index, BT_SLOT_GRADIENT), sum = stored;
    if (!bt_bucket_is_shared(weights, bucket, BT_SLOT_MASTER)) {
        sum = bt_all_reduce(g, mesh, BT_AXIS_REPLICAS, stored);
    } else if (!bt_bucket_is_shared(weights, bucket, BT_SLOT_GRADIENT)) {
        sum = bt_scatter_shares(g, mesh, stored);
        bt_overwrite(g, stored, bt_clear(g, stored));
    }
    if (bucket->partial)
        sum = bt_all_reduce(g, mesh, BT_AXIS_TENSOR, sum);
    return bucket->tied ? bt_all_reduce(g, mesh, BT_AXIS_ENDS, sum) : sum;
}

/* Each number counts once, however many ranks hold it. `counted` is scratch for a value a bucket.
 */
static bt_value global_squares(bt_graph *g, const bt_weights *weights, const bt_value *gradients,
                               bt_value *counted)
{
    const bt_mesh *mesh = &weights->mesh;
    bool counts_whole_buckets = mesh->zero == 0 || bt_mesh_index(mesh, BT_AXIS_REPLICAS) == 0;
    for (size_t i = 0; i < weights->buckets.count; i++) {
        const bt_bucket *bucket = &weights->buckets.items[i];
        bool counts =
            bt_bucket_is_original(weights, bucket) &&
            (counts_whole_buckets || bt_bucket_is_shared(weights, bucket, BT_SLOT_MASTER));
        counted[i] = counts ? gradients[i] : BT_NONE;
    }
    bt_value total = bt_total_of_squares(g, counted, weights->buckets.count);
    if (mesh->zero > 0)
        total = bt_all_reduce(g, mesh, BT_AXIS_REPLICAS, total);
    total = bt_all_reduce(g, mesh, BT_AXIS_TENSOR, total);
    return bt_all_reduce(g, mesh, BT_AXIS_PIPELINE, total);
}

typedef struct {
    bt_value rates, gradient_scale;
    bt_adamw_settings settings;
} step_inputs;

static void update_bucket(bt_graph *g, const bt_weights *weights, size_t index, bt_value gradient,
                          step_inputs s)
{
    const bt_bucket *bucket = &weights->buckets.items[index];
    bool has_working = bt_bucket_has(weights, bucket, BT_SLOT_WORKING);
    bool gathers = bt_bucket_is_shared(weights, bucket, BT_SLOT_MASTER) &&
                   !bt_bucket_is_shared(weights, bucket, BT_SLOT_WORKING);
    bt_adamw_state before = {.gradient = gradient};
    before.master = bucket_input(g, weights, index, BT_SLOT_MASTER);
    before.mean = bucket_input(g, weights, index, BT_SLOT_MEAN);
    before.square = bucket_input(g, weights, index, BT_SLOT_SQUARE);
    if (has_working && !gathers)
        before.working = bucket_input(g, weights, index, BT_SLOT_WORKING);
    if (!bucket->matrix)
        s.settings.decay = 0;

    bt_adamw_state after = bt_adamw(g, before, s.rates, s.gradient_scale, s.settings);
    bt_overwrite(g, before.master, after.master);
    bt_overwrite(g, before.mean, after.mean);
    bt_overwrite(g, before.square, after.square);
    bt_port *stored = bt_port_find(g, port_name(index, BT_SLOT_GRADIENT).text, BT_PORT_DATA);
    if (stored && !stored->out)
        stored->out = after.gradient;
    if (before.working)
        bt_overwrite(g, before.working, after.working);
    if (gathers) {
        bt_type whole = bt_bucket_view(weights, bucket, BT_SLOT_WORKING).type;
        bt_value share = bt_cast(g, after.master, whole.dtype);
        bt_output(g, port_name(index, BT_SLOT_WORKING).text,
                  bt_gather_shares(g, &weights->mesh, share, whole.shape));
    }
}

void bt_update_trace(bt_graph *g, const bt_weights *weights, const bt_spec_optimizer *optimizer)
{
    size_t count = weights->buckets.count;
    bt_value *gradients = calloc(2 * count + 1, sizeof *gradients);
    if (!gradients) {
        bt_graph_fail_allocation(g);
        return;
    }
    for (size_t i = 0; i < count; i++)
        gradients[i] = summed_gradient(g, weights, i);
    bt_value squares = global_squares(g, weights, gradients, gradients + count);
    bt_clipping clipping = bt_clip_factor(g, squares, optimizer->clip);
    bt_output(g, "grad_norm", clipping.norm);

    bt_value rates = bt_input(g, "rates", BT_F32, BT_DIMS({BT_ADAMW_RATES, BT_ROLE_NONE}));
    for (size_t i = 0; i < count; i++)
        update_bucket(g, weights, i, gradients[i],
                      (step_inputs){rates, clipping.factor, bt_adamw_settings_of(optimizer)});
    free(gradients);
}

bt_status bt_update_bind(bt_executable *update, const bt_weights *weights, bt_error *err)
{
    for (size_t i = 0; i < weights->buckets.count; i++) {
        for (bt_slot slot = 0; slot < BT_SLOT_COUNT; slot++) {
            bt_tensor view = bt_bucket_view(weights, &weights->buckets.items[i], slot);
            BT_TRY(err,
                   bt_executable_bind(update, port_name(i, slot).text, BT_PORT_DATA, &view, err));
        }
    }
    return BT_OK;
}
