#include "planner/simulated_step.h"

#include <math.h>
#include <stdlib.h>

#include "ops/ops.h"
#include "passes/cost.h"
#include "planner/mock_device.h"
#include "planner/mock_transport.h"
#include "state/hardware.h"
#include "train/stage.h"

/* Between two kernels of a CUDA graph. */
static const double launch_seconds = 1.5e-6;

/* From the end of what the host waits for to its next kernel. */
static const double host_seconds = 40e-6;

typedef struct {
    const bt_spec *spec;
    const bt_machine *machine;
    bt_backend backend;
    bt_network network;
    bt_mock_transport mock;
    bt_plan plan;
    bt_stage stage;
    double compute_seconds;
    bool leaves_sms_outside; /* the action in hand does, to the replicas' collectives */
    bool skips_repeats;      /* which leaves out their messages */
    struct repeat {
        int runs;
        double sent[BT_AXIS_COUNT];
    } repeats[BT_SPEC_INTERLEAVE_MAX][BT_SEGMENT_COUNT];
} simulation;

static double *clock_of(const simulation *s, void *stream)
{
    return stream ? stream : s->stage.device->launch.stream;
}

/* The pipeline's transfers depend on the other stages, so planner/timeline.c times them. */
static bt_fault advance_stream(void *context, const bt_launch *launch, const bt_mock_call *call)
{
    if (call->axis != BT_AXIS_PIPELINE || launch->stream == clock_of(context, NULL))
        *clock_of(context, launch->stream) += call->seconds;
    return NULL;
}

/* A kernel that left no SMs to a collective is held up for as long as both last. */
static double held_up(const simulation *s, const bt_call *call, double seconds)
{
    const bt_device *device = s->stage.device;
    double longest = 0;
    for (int i = 0; i < BT_COMM_STREAMS && device->comm_streams[i]; i++)
        if (!(call->node->schedule.overlaps & BT_BIT(i + 1)) &&
            !(i + 1 == BT_STREAM_PARAMETERS && s->leaves_sms_outside))
            longest = fmax(longest, *clock_of(s, device->comm_streams[i]) - *clock_of(s, NULL));
    return fmin(longest, seconds);
}

/* A roofline with a rounded ridge: near it, a narrow layer's GEMM hides neither its arithmetic nor
 * its memory traffic behind the other in full. */
static double arithmetic_seconds(const simulation *s, const bt_call *call, double flops)
{
    const double seconds = bt_machine_compute_seconds(s->machine, s->spec, flops);
    if (flops == 0 || !bt_node_extent(call->node, 'K'))
        return seconds;
    const double traffic =
        bt_machine_memory_seconds(s->machine, bt_node_bytes(call->graph, call->node));
    return cbrt(pow(seconds, 3) + pow(traffic, 3));
}

static bt_fault advance_compute(void *context, const bt_call *call,
                                bt_fault (*step)(const bt_call *))
{
    simulation *s = context;
    const bt_op *op = call->node->op;
    if (step != op->run) {
        /* A collective's packing or rounding takes every SM, but briefly. */
        const bool has_work = call->launch.workspace && (step == op->before || !op->before);
        *clock_of(s, s->plan.syncs[0][0] && !call->node->schedule.stream ? call->launch.stream
                                                                         : NULL) +=
            has_work ? bt_machine_memory_seconds(s->machine,
                                                 1.5 * bt_node_bytes(call->graph, call->node))
                     : 0;
        return NULL;
    }
    bt_cost cost = bt_node_cost(call->graph, call->node);
    if (s->mock.groups.mesh.expert > 1 && (op == &bt_op_experts || op == &bt_op_experts_backward))
        cost.flops *= BT_BUSIEST_EXPERT_LOAD;
    if (cost.flops > 0 || cost.bytes > 0) {
        const double seconds = launch_seconds + arithmetic_seconds(s, call, cost.flops) +
                               bt_machine_memory_seconds(s->machine, cost.bytes);
        const double narrowed = seconds * s->stage.device->launch.workers / call->launch.workers;
        *clock_of(s, NULL) += narrowed + held_up(s, call, seconds);
        s->compute_seconds += seconds;
    }
    const bt_fault fault = op->communicates ? bt_mock_transport_run(&s->mock, call) : NULL;
    if (op->communicates && op->on_host)
        *clock_of(s, NULL) =
            fmax(*clock_of(s, NULL), *clock_of(s, call->launch.stream) + host_seconds);
    return fault;
}

static bt_duration since(const simulation *s, bt_duration start)
{
    return (bt_duration){*clock_of(s, NULL) - start.seconds, s->compute_seconds - start.compute};
}

/* Of an event or a stream, which may be NULL. */
static double time_of(const void *clock)
{
    return clock ? *(const double *)clock : 0;
}

/* Between the first micro-batch and the last, an action takes as long each time. `took` is its
 * latest duration, and `start` its start. */
static bt_status run_slot(simulation *s, const bt_pipeline_slot *slot, bt_duration start,
                          bt_duration took, bt_error *err)
{
    enum { RUNS_TO_SETTLE = 2 };
    const bt_action a = slot->action;
    if (!a.works || bt_first_or_last(a.micro_batch, 0, s->stage.loader.micro_batches))
        return bt_stage_run_slot(&s->stage, BT_TRAIN, slot, err);
    struct repeat *repeat = &s->repeats[a.virtual_stage][a.segment];
    if (!s->skips_repeats || repeat->runs++ < RUNS_TO_SETTLE) {
        memcpy(repeat->sent, s->mock.sent, sizeof repeat->sent);
        BT_TRY(err, bt_stage_run_slot(&s->stage, BT_TRAIN, slot, err));
        for (bt_axis axis = 0; axis < BT_AXIS_COUNT; axis++)
            repeat->sent[axis] =
                axis == BT_AXIS_PIPELINE ? 0 : s->mock.sent[axis] - repeat->sent[axis];
        return BT_OK;
    }
    BT_TRY(err, bt_device_check(s->stage.device,
                                bt_p2p_buffers_transfer(&s->stage.p2p_buffers, slot), err));
    for (bt_axis axis = 0; axis < BT_AXIS_COUNT; axis++)
        s->mock.sent[axis] += repeat->sent[axis];
    *clock_of(s, NULL) = start.seconds + took.seconds;
    s->compute_seconds += took.compute;
    return BT_OK;
}

static bt_status run_step(simulation *s, bt_stage_times *times, bt_error *err)
{
    const bt_duration zero = {0};
    const int interleave = s->plan.mesh.interleave;
    BT_TRY(err, bt_stage_begin(&s->stage, err));
    for (int v = 0; v < interleave; v++)
        times->gathered_at[v] = time_of(s->stage.sync.chunks[BT_SYNC_GATHER][v].done);
    BT_EACH(slot, s->plan.work[BT_TRAIN].schedule.slots) {
        const bt_action a = slot->action;
        void *const *reduced = &s->stage.sync.chunks[BT_SYNC_REDUCE][a.virtual_stage].done;
        const bool was_reduced = *reduced;
        const double idle_from = time_of(s->stage.device->comm_streams[BT_STREAM_PARAMETERS - 1]);
        s->leaves_sms_outside =
            bt_replica_sync_sms(&s->stage.sync, a, s->stage.loader.micro_batches) > 0;
        bt_duration start = since(s, zero);
        start.seconds = fmax(start.seconds, times->gathered_at[a.virtual_stage]);
        bt_duration *took =
            &times->actions[a.virtual_stage][a.segment]
                           [bt_first_or_last(a.micro_batch, 0, s->stage.loader.micro_batches)];
        BT_TRY(err, run_slot(s, slot, start, *took, err));
        if (!a.works)
            continue;
        *took = since(s, start);
        if (*reduced && !was_reduced)
            times->reduction[a.virtual_stage] =
                time_of(*reduced) - fmax(idle_from, *clock_of(s, NULL));
    }
    BT_TRY(err, bt_stage_end(&s->stage, err));
    const bt_duration start = since(s, zero);
    BT_TRY(err, bt_updater_step(&s->stage.updater, s->spec, 1, NULL, err));
    const double offloading = bt_machine_offload_seconds((double)s->plan.offload.exposed_bytes);
    *clock_of(s, NULL) += offloading;
    s->compute_seconds += offloading;
    times->update = since(s, start);
    times->busy = since(s, zero);
    return BT_OK;
}

static bt_status simulate(simulation *s, bt_mesh mesh, int threads, bt_simulated_step *out,
                          bt_error *err)
{
    bt_mock_transport_init(&s->mock, mesh);
    BT_TRY(err, bt_device_open(&s->backend, 0, threads, &s->stage.device, err));
    s->stage.device->interceptor.run = advance_compute;
    s->stage.device->interceptor.context = s;
    BT_TRY(err, bt_plan_estimate(s->spec, mesh, &s->plan, err));
    BT_TRY(err, bt_store_allocate(&s->plan.store, s->stage.device, err));
    BT_TRY(err, bt_stage_open(&s->stage, s->spec, err));
    BT_TRY(err, run_step(s, &out->times, err));

    out->memory = bt_plan_memory_use(&s->plan);
    out->memory_bytes = s->stage.device->allocator.statistics.reserved;
    out->table = s->plan.table;
    s->plan.table = (bt_pipeline_table){0};
    out->boundary_bytes = bt_plan_p2p_buffer_bytes(&s->plan);
    memcpy(out->sent, s->mock.sent, sizeof out->sent);
    return bt_stage_cut_copy(&s->plan.cut, &out->cut) ? BT_OK : BT_OUT_OF_MEMORY(err);
}

static bt_status simulate_rank(const bt_spec *spec, const bt_machine *machine, bt_mesh mesh,
                               int threads, bt_messages *messages, bt_simulated_step *out,
                               bt_error *err)
{
    *out = (bt_simulated_step){0};
    simulation s = {
        spec,
        machine,
        bt_mock_backend(bt_target_of(spec)),
        bt_machine_network(machine, spec, &mesh),
        .mock = {&s.network, advance_stream, .context = &s},
        .stage = {.plan = &s.plan, .groups = &s.mock.groups},
        .skips_repeats = !messages,
    };
    const bt_status status = simulate(&s, mesh, threads, out, err);
    if (messages)
        *messages = s.mock.messages;
    else
        free(s.mock.messages.items);
    bt_device *device = s.stage.device;
    bt_stage_release(&s.stage);
    bt_plan_release(&s.plan);
    bt_device_close(device);
    return status;
}

bt_status bt_simulate_step(const bt_spec *spec, const bt_machine *machine, bt_mesh mesh,
                           int threads, bt_simulated_step *out, bt_error *err)
{
    return simulate_rank(spec, machine, mesh, threads, NULL, out, err);
}

void bt_simulated_step_release(bt_simulated_step *step)
{
    free(step->cut.loads);
    free(step->table.actions.items);
}

bt_status bt_check_layout(const bt_spec *spec, const bt_machine *machine, bt_mesh mesh,
                          bt_error *err)
{
    int ranks = bt_mesh_ranks(&mesh);
    bt_messages *by_rank = calloc((size_t)ranks, sizeof *by_rank);
    if (!by_rank)
        return BT_OUT_OF_MEMORY(err);
    bt_status status = BT_OK;
    for (mesh.rank = 0; mesh.rank < ranks && status == BT_OK; mesh.rank++) {
        bt_simulated_step step;
        status = simulate_rank(spec, machine, mesh, 1, &by_rank[mesh.rank], &step, err);
        bt_simulated_step_release(&step);
    }
    if (status == BT_OK)
        status = bt_check_messages(mesh, by_rank, err);
    for (int rank = 0; rank < ranks; rank++)
        free(by_rank[rank].items);
    free(by_rank);
    return status;
}
