/* Whether the spec's `parallel` section can work, and if not, the nearest numbers that can. */
#include <inttypes.h>

#include "base/array.h"
#include "spec/budget.h"

/* A shard group may be larger than the job, so that one spec serves any number of nodes. */
static bool shard_works(bt_spec_parallel p, int64_t replicas, bt_error *why)
{
    if (p.shard > 0 && p.zero == 0)
        (void)BT_FAIL(why, BT_BAD_INPUT,
                      "parallel.shard says how far ZeRO shards: set parallel.zero to 1, 2 or 3, or "
                      "shard to all");
    else if (p.shard > 0 && p.shard < replicas && replicas % p.shard != 0)
        (void)BT_FAIL(why, BT_BAD_INPUT,
                      "parallel.shard of %" PRId64 " does not divide the %" PRId64
                      " data and context ranks: choose a divisor, or all",
                      p.shard, replicas);
    else if (p.shard > 0 && p.shard < replicas && p.shard % p.expert != 0)
        (void)BT_FAIL(why, BT_BAD_INPUT,
                      "a shard group holds every expert, so parallel.shard of %" PRId64
                      " must be a multiple of expert %" PRId64 ", or all",
                      p.shard, p.expert);
    else
        return true;
    return false;
}

int64_t bt_spec_virtual_stages(bt_spec_parallel p)
{
    return p.pipeline == 1 ? 1 : p.schedule == BT_SPEC_ZERO_BUBBLE ? 2 : p.interleave;
}

static bool model_divides(const bt_spec_model *model, bt_spec_parallel p, bt_error *why)
{
    const int64_t layers = bt_model_size(model, "num_hidden_layers");
    const int64_t kv_heads = bt_model_size(model, "num_key_value_heads");
    const int64_t linear_heads = bt_model_size(model, "linear_num_key_heads");
    if (kv_heads < p.tensor)
        (void)BT_FAIL(why, BT_BAD_INPUT,
                      "tensor %" PRId64 " cannot share %" PRId64 " key/value heads", p.tensor,
                      kv_heads);
    else if (linear_heads > 0 && (linear_heads < p.tensor ||
                                  (p.context > 1 && linear_heads % (p.tensor * p.context) != 0)))
        (void)BT_FAIL(why, BT_BAD_INPUT,
                      "tensor %" PRId64 " x context %" PRId64 " cannot share the %" PRId64
                      " heads of linear_num_key_heads",
                      p.tensor, p.context, linear_heads);
    else if (layers < p.pipeline * bt_spec_virtual_stages(p))
        (void)BT_FAIL(why, BT_BAD_INPUT,
                      "%" PRId64 " layers are too few for %" PRId64 " stages of %" PRId64 " each",
                      layers, p.pipeline, bt_spec_virtual_stages(p));
    else
        return true;
    return false;
}

/* A teacher or reference is sharded as the trained model is, but need not have experts. */
static bool frozen_model_divides(const bt_spec *spec, bt_spec_parallel p, bt_error *why)
{
    if (!spec->objective.frozen)
        return true;
    const bt_spec_model *model = &spec->objective.frozen->model;
    const int64_t experts = bt_model_size(model, "num_local_experts");
    if (experts % p.expert != 0)
        (void)BT_FAIL(why, BT_BAD_INPUT, "expert %" PRId64 " must divide the %" PRId64 " experts",
                      p.expert, experts);
    else if (model_divides(model, p, why))
        return true;
    (void)bt_error_prefix(why, "in the %s", spec->objective.teacher ? "teacher" : "reference");
    return false;
}

bool bt_spec_layout_works(const bt_spec *spec, bt_spec_parallel p, int64_t ranks, bt_error *why)
{
    const int64_t experts = bt_model_size(&spec->model, "num_local_experts");
    const int64_t replica = p.tensor * p.context * p.pipeline;
    if (ranks % replica != 0)
        (void)BT_FAIL(why, BT_BAD_INPUT,
                      "%" PRId64 " ranks are not a multiple of tensor %" PRId64
                      " x context %" PRId64 " x pipeline %" PRId64,
                      ranks, p.tensor, p.context, p.pipeline);
    else if (spec->data.of_prompts && (replica > 1 || p.expert > 1 || p.zero > 2))
        (void)BT_FAIL(
            why, BT_BAD_INPUT,
            "%s samples from each rank's whole weights, so it works with data parallelism "
            "and ZeRO 0 to 2, not with %s",
            spec->objective.name,
            p.tensor > 1     ? "tensor parallelism"
            : p.context > 1  ? "context parallelism"
            : p.pipeline > 1 ? "pipeline parallelism"
            : p.expert > 1   ? "expert parallelism"
                             : "ZeRO 3");
    else if (!model_divides(&spec->model, p, why) || !frozen_model_divides(spec, p, why))
        return false;
    else if (spec->data.sequence % (p.tensor * p.context) != 0)
        (void)BT_FAIL(why, BT_BAD_INPUT,
                      "tensor %" PRId64 " x context %" PRId64
                      " does not divide the sequence of %" PRId64,
                      p.tensor, p.context, spec->data.sequence);
    else if (p.schedule == BT_SPEC_ZERO_BUBBLE && p.interleave > 2)
        (void)BT_FAIL(why, BT_BAD_INPUT,
                      "the zero_bubble schedule has 2 virtual stages on each rank, not %" PRId64
                      ": leave parallel.interleave out",
                      p.interleave);
    else if (p.expert > 1 && (experts == 0 || experts % p.expert != 0 ||
                              ranks / (p.tensor * p.pipeline) % p.expert != 0))
        (void)BT_FAIL(why, BT_BAD_INPUT,
                      "expert %" PRId64 " must divide both the %" PRId64 " experts and the %" PRId64
                      " data and context ranks",
                      p.expert, experts, ranks / (p.tensor * p.pipeline));
    else if (bt_smallest_batch(&spec->train) < ranks / replica)
        (void)BT_FAIL(why, BT_BAD_INPUT,
                      "a train.batch of %" PRId64 " sequences is too few for %" PRId64
                      " data ranks",
                      bt_smallest_batch(&spec->train), ranks / replica);
    else
        return shard_works(p, ranks / (p.tensor * p.pipeline), why);
    return false;
}

static double ratio(int64_t a, int64_t b)
{
    return (double)BT_MAX(a, b) / (double)BT_MIN(a, b);
}

/* Among the degrees that divide the ranks, those that differ least from the spec's. */
static bool find_nearest(const bt_spec *spec, int64_t ranks, bt_spec_parallel *nearest)
{
    const bt_spec_parallel *asked = &spec->parallel;
    bt_spec_parallel p = *asked;
    p.shard = 0;
    bt_error ignored;
    double least = 0;
    const int64_t layers = bt_model_size(&spec->model, "num_hidden_layers");
    const int64_t kv_heads = bt_model_size(&spec->model, "num_key_value_heads");
    for (p.tensor = 1; p.tensor <= BT_MIN(ranks, kv_heads); p.tensor++) {
        for (p.context = 1;
             p.tensor * p.context <= BT_MIN(ranks, BT_MAX(kv_heads, asked->context * p.tensor));
             p.context++) {
            int64_t rest = ranks % (p.tensor * p.context) ? 0 : ranks / (p.tensor * p.context);
            for (p.pipeline = 1; p.pipeline <= BT_MIN(rest, layers); p.pipeline++) {
                for (p.expert = asked->expert;
                     p.expert > 1 && !bt_spec_layout_works(spec, p, ranks, &ignored);)
                    p.expert--;
                double distance = ratio(p.expert, asked->expert) * ratio(p.tensor, asked->tensor) *
                                  ratio(p.context, asked->context) *
                                  ratio(p.pipeline, asked->pipeline);
                if ((least == 0 || distance < least) &&
                    bt_spec_layout_works(spec, p, ranks, &ignored)) {
                    least = distance;
                    *nearest = p;
                }
            }
        }
    }
    return least > 0;
}

bt_status bt_spec_check_layout(const bt_spec *spec, int64_t ranks, bt_error *err)
{
    if (spec->layout == BT_SPEC_LAYOUT_AUTO ||
        bt_spec_layout_works(spec, spec->parallel, ranks, err))
        return BT_OK;
    bt_spec_parallel p = spec->parallel;
    p.shard = 0;
    if (bt_spec_layout_works(spec, p, ranks, &(bt_error){0}))
        return err->status;
    if (!find_nearest(spec, ranks, &p))
        return BT_FAIL(err, BT_BAD_INPUT, "%s; no layout works on %" PRId64 " ranks, so use fewer",
                       err->message, ranks);
    return BT_FAIL(err, BT_BAD_INPUT,
                   "%s; the nearest that works is tensor %" PRId64 ", context %" PRId64
                   ", pipeline %" PRId64 " and expert %" PRId64,
                   err->message, p.tensor, p.context, p.pipeline, p.expert);
}
