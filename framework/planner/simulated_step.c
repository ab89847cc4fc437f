#include "planner/simulated_step.h"

#include <stdlib.h>

#include "state/hardware.h"
#include "train/stage.h"

typedef struct {
    bt_backend backend;
    bt_mock_groups mock;
    bt_plan plan;
    bt_stage stage;
} simulation;

void bt_count_node(const bt_graph *g, const bt_node *node, double runs, double *flops,
                   double *bytes_moved)
{
    if (node->overlap.starts || node->overlap.awaits)
        return;
    if (node->op->flops)
        *flops += runs * node->op->flops(node);
    else
        *bytes_moved += runs * bt_node_bytes(g, node);
}

static void count_work(const bt_program *program, double runs, bt_simulated_step *out)
{
    BT_EACH(node, program->graph->nodes)
        bt_count_node(program->graph, node, runs, &out->flops, &out->bytes_moved);
}

static bt_status simulate(simulation *t, const bt_spec *spec, bt_mesh mesh, int threads,
                          bt_simulated_step *out, bt_error *err)
{
    bt_mock_groups_init(&t->mock, mesh, &out->messages);
    BT_TRY(err, bt_device_open(&t->backend, 0, threads, &t->stage.device, err));
    BT_TRY(err, bt_plan_estimate(spec, mesh, &t->plan, err));
    BT_TRY(err, bt_store_allocate(&t->plan.store, t->stage.device, err));
    BT_TRY(err, bt_stage_open(&t->stage, spec, err));
    BT_TRY(err, bt_stage_run(&t->stage, BT_TRAIN, 1, err));
    out->first_of_update = out->messages.count;
    BT_TRY(err, bt_updater_step(&t->stage.updater, spec, 1, NULL, err));

    const bt_work *work = &t->plan.work[BT_TRAIN];
    out->memory = bt_plan_memory_use(&t->plan);
    out->memory_bytes = t->stage.device->allocator.statistics.reserved;
    out->offload_exposed_bytes = (double)t->plan.offload.exposed_bytes;
    out->micro_batches = t->stage.loader.micro_batches;
    out->bubble = bt_pipeline_schedule_bubble(&work->schedule);
    for (int virtual_stage = 0; virtual_stage < mesh.interleave; virtual_stage++)
        count_work(work->chunks[virtual_stage], (double)t->stage.loader.micro_batches, out);
    count_work(t->plan.update, 1, out);
    BT_EACH(message, out->messages)
        out->sent[message->axis] += bt_message_bytes_sent(message, &mesh);
    return BT_OK;
}

bt_status bt_simulate_step(const bt_spec *spec, bt_mesh mesh, int threads, bt_simulated_step *out,
                           bt_error *err)
{
    *out = (bt_simulated_step){0};
    simulation t = {
        .backend = bt_mock_backend(bt_target_of(spec)),
        .stage = {.plan = &t.plan, .groups = &t.mock.groups},
    };
    bt_status status = simulate(&t, spec, mesh, threads, out, err);
    bt_device *device = t.stage.device;
    bt_stage_release(&t.stage);
    bt_plan_release(&t.plan);
    bt_device_close(device);
    return status;
}

bt_status bt_check_layout(const bt_spec *spec, bt_mesh mesh, bt_error *err)
{
    int ranks = bt_mesh_ranks(&mesh);
    bt_messages *by_rank = calloc((size_t)ranks, sizeof *by_rank);
    if (!by_rank)
        return BT_OUT_OF_MEMORY(err);
    bt_status status = BT_OK;
    for (mesh.rank = 0; mesh.rank < ranks && status == BT_OK; mesh.rank++) {
        bt_simulated_step step;
        status = bt_simulate_step(spec, mesh, 1, &step, err);
        by_rank[mesh.rank] = step.messages;
    }
    if (status == BT_OK)
        status = bt_check_messages(mesh, by_rank, err);
    for (int rank = 0; rank < ranks; rank++)
        free(by_rank[rank].items);
    free(by_rank);
    return status;
}
