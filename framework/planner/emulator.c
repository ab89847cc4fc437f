/* The step with free communication runs the same programs. Its collectives still have to fill their
 * outputs, or the GEMMs would run on stale bits, and faster than on real numbers. They do that on
 * the compute stream, and the time that it takes is measured and taken off. */
#include "planner/emulator.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "ops/collective.h"
#include "planner/emulated_routing.h"
#include "planner/mock_transport.h"
#include "state/hardware.h"
#include "state/model.h"
#include "train/stage.h"

/* Larger than a GPU's cache. */
enum { SPARE_ELEMENTS = 64 << 20, CALIBRATION_LAUNCHES = 500 };

enum { REPEAT_SHIFT_BYTES = 16 };

/* NCCL's default on an H100, for collectives that overlap nothing. */
enum { UNLIMITED_SMS = 24 };

/* A GPU's clock takes about this long to settle under load. */
static const double least_seconds = 2;

typedef struct {
    const bt_spec *spec;
    bt_network network;
    bt_mock_transport mock;
    bt_plan plan;
    bt_stage stage;
    bt_emulated_routing routing;
    bt_tensor spare, filling_time;
    bool is_free;  /* communication */
    int64_t fills; /* while it is */
    bt_error error;
} emulator;

static bt_fault stand_in(void *context, const bt_launch *launch, const bt_mock_call *call)
{
    emulator *e = context;
    const bt_device *device = e->stage.device;
    const size_t spare_bytes = bt_type_bytes(&e->spare.type);
    bt_stand_in_args args = {
        .from = call->from ? call->from : e->spare.data,
        .to = call->to,
        .from_bytes = call->from ? call->from_bytes : spare_bytes / 2,
        .to_bytes =
            call->from == call->to && call->from_bytes == call->to_bytes ? 0 : call->to_bytes,
        .spare = e->spare.data,
        .spare_bytes = spare_bytes};
    /* A stage that received what it had sent could multiply its gradients until they overflowed. */
    if (call->axis == BT_AXIS_PIPELINE && call->to) {
        args.from = e->spare.data;
        args.from_bytes = BT_MIN(call->to_bytes, spare_bytes / 2);
    }
    /* Exact repeats of a shard would make all heads alike, and a GPU runs faster on such data. So
     * each repeat is shifted, unless that would turn NF4's weights into scales. */
    if (bt_axis_is_of_replicas(call->axis) && args.to_bytes > args.from_bytes &&
        args.from_bytes > REPEAT_SHIFT_BYTES && !e->spec->model.frozen_dtype)
        args.from_bytes -= REPEAT_SHIFT_BYTES;
    bt_launch own = *launch;
    if (e->is_free) {
        own.workers = device->launch.workers;
        args.nanoseconds = e->filling_time.data;
        e->fills++;
    } else {
        const int sms = bt_mesh_sms(&e->mock.groups.mesh, call->axis);
        own.workers = sms ? sms : UNLIMITED_SMS;
        args.seconds = call->seconds;
        args.extra_bytes = (size_t)fmax(call->sent - (double)args.to_bytes, 0) / 16 * 16;
    }
    return device->backend->kernels.stand_in(&args, &own);
}

static bt_fault await_stream(const emulator *e, const bt_launch *launch)
{
    char byte;
    return e->stage.device->backend->download(launch, &byte, e->spare.data, 1);
}

static bt_fault run_free_collective(emulator *e, const bt_call *call, bt_axis axis)
{
    const bt_node *node = call->node;
    if (node->op->on_host || call->out[0] == call->in[0])
        return NULL;
    if (node->op == &bt_op_all_to_all_rows)
        return bt_mock_transport_run(&e->mock, call);
    const bt_mock_call fill = {.from = call->in[0],
                               bt_type_bytes(bt_type_of(call->graph, node->in[0])),
                               call->out[0],
                               bt_type_bytes(bt_type_of(call->graph, node->out[0])),
                               .axis = axis};
    return stand_in(e, &call->launch, &fill);
}

static bt_fault intercept(void *context, const bt_call *given, bt_fault (*step)(const bt_call *))
{
    emulator *e = context;
    const bt_op *op = given->node->op;
    bt_axis axis;
    if (e->is_free && bt_node_is_collective(given->node, &axis))
        return step == op->run ? run_free_collective(e, given, axis) : NULL;
    bt_call call = *given;
    if (bt_emulated_routing_apply(&e->routing, e->stage.device, &call, &e->error) != BT_OK)
        return e->error.message;
    if (!op->communicates || step != op->run)
        return step(&call);
    const bt_fault fault = bt_mock_transport_run(&e->mock, &call);
    return !fault && op->on_host ? await_stream(e, &call.launch) : fault;
}

/* Tokens are of this rank's shard of the vocabulary, or their embeddings would be zeros. */
static void make_up_batch(const emulator *e)
{
    const bt_batch_loader *loader = &e->stage.loader;
    const int64_t words = BT_MAX(
        bt_model_size(&e->spec->model, "vocab_size") / e->plan.mesh.sizes[BT_AXIS_TENSOR], 1);
    const int64_t count = loader->micro_batches * loader->micro_batch * loader->columns;
    for (const bt_loaded_input *input = loader->inputs; input < loader->inputs + BT_BATCH_COLUMNS;
         input++) {
        const bool is_position = input->name && strcmp(input->name, "positions") == 0;
        for (int64_t i = 0; input->name && input->tensor.type.dtype == BT_I32 && i < count; i++)
            ((int32_t *)input->host)[i] =
                (int32_t)(is_position ? i % loader->columns
                                      : (int64_t)(bt_random_key((uint64_t)(input - loader->inputs),
                                                                (uint64_t)i) %
                                                  (uint64_t)words));
    }
    for (int64_t i = 0; i < count; i++)
        ((int32_t *)loader->document_lengths.host)[i] = (int32_t)loader->sequence;
}

static bt_status open_rank(emulator *e, bt_mesh mesh, bt_error *err)
{
    const bt_backend *backend;
    int devices;
    if (bt_backend_find(bt_target_of(e->spec), &backend, &devices, err) != BT_OK)
        return bt_error_prefix(err, "--emulate runs a rank, so it needs one GPU here");
    bt_mock_transport_init(&e->mock, mesh);
    BT_TRY(err, bt_device_open(backend, 0, 0, &e->stage.device, err));
    bt_device *device = e->stage.device;
    device->interceptor.run = intercept;
    device->interceptor.context = e;
    const int64_t spare = backend->target == BT_TARGET_CUDA ? SPARE_ELEMENTS : SPARE_ELEMENTS >> 8;
    BT_TRY(err, bt_tensor_create(device,
                                 (bt_type){bt_precision_dtype(bt_precision_of(e->spec)),
                                           BT_DIMS({spare, BT_ROLE_NONE})},
                                 &e->spare, err));
    BT_TRY(err, bt_tensor_fill(&e->spare, 0, 0.1, 0, 0, err));
    BT_TRY(err, bt_tensor_create(device, (bt_type){BT_I64, BT_SCALAR}, &e->filling_time, err));
    BT_TRY(err, bt_plan_estimate(e->spec, mesh, &e->plan, err));
    BT_TRY(err, bt_store_allocate(&e->plan.store, device, err));
    BT_TRY(err, bt_store_initialise(&e->plan.store, (uint64_t)e->spec->seed, err));
    BT_TRY(err, bt_store_refresh(&e->plan.store, &e->mock.groups, err));
    BT_TRY(err, bt_stage_open(&e->stage, e->spec, err));
    make_up_batch(e);
    return BT_OK;
}

/* With no learning rate, the weights stay as they were, whatever the made-up gradients say. */
static bt_status take_step(emulator *e, bt_error *err)
{
    bt_spec still = *e->spec;
    still.optimizer.lr = still.optimizer.min_lr = 0;
    float grad_norm;
    e->mock.messages.count = 0;
    BT_TRY(err, bt_stage_run(&e->stage, BT_TRAIN,
                             1 / (double)(still.train.batch * still.data.sequence), err));
    BT_TRY(err, bt_updater_step(&e->stage.updater, &still, 1, NULL, err));
    BT_TRY(err, bt_tensor_read(&e->stage.updater.grad_norm, &grad_norm, err));
    return isfinite(grad_norm) ? BT_OK
                               : BT_FAIL(err, BT_FAILED,
                                         "the emulated rank's gradients are not finite, so its "
                                         "time would not be a real one's: try another seed");
}

typedef struct {
    double seconds, filling_seconds; /* the latter as the stand-ins' own clocks give it */
    double fills;
} timing;

/* The mean of as many runs as fill that time. */
static bt_status measure(emulator *e, bt_status (*work)(emulator *, bt_error *), double seconds,
                         timing *out, bt_error *err)
{
    uint64_t nanoseconds = 0;
    BT_TRY(err, bt_tensor_write(&e->filling_time, &nanoseconds, err));
    BT_TRY(err, bt_tensor_read(&e->filling_time, &nanoseconds, err));
    e->fills = 0;
    const double start = bt_clock_seconds();
    int runs = 0;
    for (; runs == 0 || bt_clock_seconds() - start < seconds; runs++)
        BT_TRY(err, work(e, err));
    BT_TRY(err, bt_tensor_read(&e->filling_time, &nanoseconds, err));
    *out = (timing){(bt_clock_seconds() - start) / runs, 1e-9 * (double)nanoseconds / runs,
                    (double)e->fills / runs};
    return BT_OK;
}

static bt_status launch_empty_fills(emulator *e, bt_error *err)
{
    for (int i = 0; i < CALIBRATION_LAUNCHES; i++)
        BT_TRY(err,
               bt_device_check(e->stage.device,
                               stand_in(e, &e->stage.device->launch, &(bt_mock_call){0}), err));
    return BT_OK;
}

static void set_free(emulator *e, bool is_free)
{
    e->is_free = e->mock.groups.is_serial = is_free;
}

static bt_status emulate(emulator *e, const bt_estimate *estimate, bt_emulation *out, bt_error *err)
{
    const double seconds = bt_target_of(e->spec) == BT_TARGET_CUDA ? least_seconds : 0;
    timing warm_up, empty, free_step, step;
    /* The last micro-batch alone loads every kernel. */
    set_free(e, false);
    e->stage.loader.first_micro_batch = e->stage.loader.micro_batches - 1;
    BT_TRY(err, measure(e, take_step, seconds / 2, &warm_up, err));
    e->stage.loader.first_micro_batch = 0;
    BT_TRY(err, measure(e, take_step, seconds, &step, err));
    set_free(e, true);
    BT_TRY(err, measure(e, take_step, seconds, &free_step, err));
    BT_TRY(err, measure(e, launch_empty_fills, 0, &empty, err));

    const double launch = (empty.seconds - empty.filling_seconds) / empty.fills;
    out->compute_seconds = free_step.seconds - free_step.filling_seconds - free_step.fills * launch;
    out->bubble_seconds = (estimate->step_seconds - estimate->busy.seconds) * out->compute_seconds /
                          estimate->busy.compute;
    out->step_seconds = step.seconds + out->bubble_seconds;
    return BT_OK;
}

bt_status bt_emulate(const bt_spec *spec, const bt_estimate *estimate, bt_emulation *out,
                     bt_error *err)
{
    if (spec->data.of_prompts || bt_spec_reads_table(&spec->model))
        return BT_FAIL(
            err, BT_BAD_INPUT,
            "--emulate makes up tokens, so it cannot time %s: run the job for a few steps instead",
            spec->objective.name);
    bt_mesh mesh = estimate->mesh;
    mesh.rank = bt_mesh_rank_at(&mesh, BT_AXIS_PIPELINE, estimate->busiest_stage);
    *out = (bt_emulation){.rank = mesh.rank};
    emulator e = {spec,
                  bt_machine_network(&estimate->machine, spec, &mesh),
                  {&e.network, stand_in, .context = &e},
                  .stage = {.plan = &e.plan, .groups = &e.mock.groups}};
    bt_status status = open_rank(&e, mesh, err);
    if (status == BT_OK) {
        snprintf(out->device, sizeof out->device, "%s", e.stage.device->info.name);
        status = emulate(&e, estimate, out, err);
    }
    bt_device *device = e.stage.device;
    bt_emulated_routing_release(&e.routing);
    bt_tensor_release(&e.spare);
    bt_tensor_release(&e.filling_time);
    bt_stage_release(&e.stage);
    bt_plan_release(&e.plan);
    bt_device_close(device);
    free(e.mock.messages.items);
    return status;
}
