/* Pipeline schedules, pieces of tensors, and the deadlock check. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#include <cmocka.h>

#include "kernels/random.h"
#include "passes/pipeline_balance.h"
#include "passes/zero_bubble_order.h"
#include "planner/messages.h"

enum { STAGES_MAX = 8, HELD_MAX = 64, ZB_V = 0 };

static bt_error err;

static bt_mesh pipeline(int stages, int interleave, int stage)
{
    return (bt_mesh){{1, 1, 1, stages},
                     stage,
                     .interleave = interleave == ZB_V ? 2 : interleave,
                     .zero_bubble = interleave == ZB_V};
}

/* Each tensor is stamped with what made it, and each action checks the stamp of what it reads. */
static int64_t stamp(int chunk, int64_t micro_batch, int segment)
{
    return 1 + BT_SEGMENT_COUNT * (micro_batch * 100 + chunk) + segment;
}

typedef struct {
    int64_t p2p_buffers[HELD_MAX], stashes[HELD_MAX];
} memory;

/* The transfers between two stages match in the order in which they are listed. */
static void deliver(const bt_pipeline_schedule *tables, size_t now, int stage, memory *memories)
{
    const bt_pipeline_slot *slot = &tables[stage].slots.items[now];
    for (const bt_send_recv *in = slot->send_recvs; in < slot->send_recvs + slot->send_recv_count;
         in++) {
        const bt_pipeline_slot *other = &tables[in->stage].slots.items[now];
        for (const bt_send_recv *out = other->send_recvs;
             out < other->send_recvs + other->send_recv_count; out++)
            if (!in->sends && out->sends && out->stage == stage)
                memories[stage].p2p_buffers[in->p2p_buffer] =
                    memories[in->stage].p2p_buffers[out->p2p_buffer];
    }
}

static void work(const bt_pipeline_slot *slot, int chunk, int chunks, memory *own)
{
    const bt_action a = slot->action;
    const int source = a.segment == BT_SEGMENT_FORWARD ? chunk - 1 : chunk + 1;
    if (source >= 0 && source < chunks && a.segment != BT_SEGMENT_WEIGHT_GRADIENT)
        assert_int_equal(own->p2p_buffers[slot->recv_buffer],
                         stamp(source, a.micro_batch, a.segment));
    if (a.segment != BT_SEGMENT_FORWARD)
        assert_int_equal(own->stashes[slot->stash], stamp(chunk, a.micro_batch, a.segment - 1));
    own->stashes[slot->stash] = stamp(chunk, a.micro_batch, a.segment);
    if (slot->send_buffer != BT_NO_P2P_BUFFER)
        own->p2p_buffers[slot->send_buffer] = own->stashes[slot->stash];
}

/* Plays a table that has been filled, and frees it. Returns the most P2P buffers of a stage. */
static int play(bt_pipeline_table table)
{
    const bt_mesh *mesh = &table.mesh;
    const int stages = mesh->sizes[BT_AXIS_PIPELINE];
    bt_pipeline_schedule schedules[STAGES_MAX];
    memory memories[STAGES_MAX] = {0};
    int p2p_buffers = 0;
    for (int stage = 0; stage < stages; stage++) {
        assert_int_equal(bt_pipeline_schedule_create(&table, stage, &schedules[stage], &err),
                         BT_OK);
        const int64_t stashes = (int64_t)schedules[stage].stashes.count;
        if (mesh->interleave == 1 && table.trains)
            assert_int_equal(stashes, BT_MIN(stages - stage, table.micro_batches));
        if (mesh->zero_bubble)
            assert_in_range(stashes, 1, 2 * stages - table.spared_stashes);
        p2p_buffers = BT_MAX(p2p_buffers, schedules[stage].p2p_buffers);
    }
    int64_t tasks = 0;
    for (size_t now = 0; now < schedules[0].slots.count; now++) {
        for (int stage = 0; stage < stages; stage++)
            deliver(schedules, now, stage, memories);
        for (int stage = 0; stage < stages; stage++) {
            const bt_pipeline_slot *slot = &schedules[stage].slots.items[now];
            if (slot->action.works)
                work(slot, bt_mesh_chunk(mesh, stage, slot->action.virtual_stage),
                     bt_mesh_chunks(mesh), &memories[stage]);
            tasks += slot->action.works;
        }
    }
    assert_int_equal(tasks, table.micro_batches * (table.trains ? 2 + mesh->zero_bubble : 1) *
                                bt_mesh_chunks(mesh));
    for (int stage = 0; stage < stages; stage++)
        bt_pipeline_schedule_release(&schedules[stage]);
    free(table.actions.items);
    return p2p_buffers;
}

static bt_pipeline_table filled(bt_pipeline_table table)
{
    assert_int_equal(bt_pipeline_table_fill(&table, &err), BT_OK);
    return table;
}

static void every_task_gets_its_own_tensors(void **state)
{
    (void)state;
    for (int stages = 2; stages <= STAGES_MAX; stages++)
        for (int interleave = ZB_V; interleave <= 3; interleave++)
            for (int64_t micro_batches = 1; micro_batches <= 19; micro_batches++) {
                const bt_mesh mesh = pipeline(stages, interleave, 0);
                play(filled((bt_pipeline_table){mesh, micro_batches, .trains = false}));
                for (int spared = 0; spared < (mesh.zero_bubble ? stages : 1); spared++)
                    play(filled(
                        (bt_pipeline_table){mesh, micro_batches, true, .spared_stashes = spared}));
            }
}

/* A stage has two chunks, each with two passes, and each pass may have two tensors waiting. */
static void zb_v_ordered_by_random_costs_gives_each_task_its_own_tensors(void **state)
{
    (void)state;
    for (unsigned round = 0, seed = 1; round < 300; round++) {
        const int stages = 2 + rand_r(&seed) % (STAGES_MAX - 1);
        bt_pipeline_table table = {pipeline(stages, ZB_V, 0), 1 + rand_r(&seed) % 70, true,
                                   .spared_stashes = round % 2 ? rand_r(&seed) % stages : 0};
        bt_chunk_costs costs[2 * STAGES_MAX];
        for (int chunk = 0; chunk < 2 * stages; chunk++)
            costs[chunk] = (bt_chunk_costs){
                {1 + rand_r(&seed) % 4, rand_r(&seed) % 12, round % 3 ? rand_r(&seed) % 4 : 0}};
        assert_int_equal(bt_zero_bubble_order(&table, costs, rand_r(&seed) % 3, &err), BT_OK);
        assert_in_range(play(table), 1, 2 * 2 * 2 + 2);
    }
}

/* The step's time, if each stage takes its actions in the table's order as early as it can. */
static double makespan(const bt_pipeline_table *table, bt_chunk_costs costs)
{
    const size_t stages = (size_t)table->mesh.sizes[BT_AXIS_PIPELINE];
    double(*ends)[2 * STAGES_MAX][BT_SEGMENT_COUNT] =
        calloc((size_t)table->micro_batches, sizeof *ends);
    double now[STAGES_MAX] = {0}, last = 0;
    assert_non_null(ends);
    for (size_t i = 0; i < table->actions.count; i++) {
        const bt_action a = table->actions.items[i];
        const int stage = (int)(i % stages), source = bt_action_source(table, stage, a);
        if (!a.works)
            continue;
        if (source != BT_NO_CHUNK)
            now[stage] = fmax(now[stage], ends[a.micro_batch][source][a.segment]);
        now[stage] += costs.seconds[a.segment];
        ends[a.micro_batch][bt_mesh_chunk(&table->mesh, stage, a.virtual_stage)][a.segment] =
            now[stage];
        last = fmax(last, now[stage]);
    }
    free(ends);
    return last;
}

/* 1F1B idles for stages - 1 micro-batches' work, however many there are. An order that idles in the
 * steady state loses to that in a long step. */
static void zb_v_idles_less_than_1f1b_whatever_its_actions_cost(void **state)
{
    (void)state;
    const bt_chunk_costs kinds[] = {{{1, 1.2, 0.8}}, {{1, 1.2, 0}}, {{1, 2.4, 0.3}}, {{1, 3, 0}}};
    for (const bt_chunk_costs *kind = kinds; kind < kinds + BT_COUNT(kinds); kind++)
        for (int stages = 2; stages <= STAGES_MAX; stages++)
            for (int micro_batches = 2 * stages; micro_batches <= 16 * stages; micro_batches *= 8) {
                bt_pipeline_table table = {pipeline(stages, ZB_V, 0), micro_batches,
                                           .trains = true};
                bt_chunk_costs costs[2 * STAGES_MAX];
                for (int chunk = 0; chunk < 2 * stages; chunk++)
                    costs[chunk] = *kind;
                assert_int_equal(bt_zero_bubble_order(&table, costs, 0, &err), BT_OK);
                const double work = 2 * (kind->seconds[0] + kind->seconds[1] + kind->seconds[2]);
                assert_true(makespan(&table, *kind) < (micro_batches + stages - 1) * work);
                free(table.actions.items);
            }
}

/* Its stashes are of half a stage each. */
static void zb_v_idles_a_third_as_much_as_1f1b_in_its_memory(void **state)
{
    (void)state;
    for (int stages = 2; stages <= 32; stages++) {
        const bt_pipeline_table table =
            filled((bt_pipeline_table){pipeline(stages, ZB_V, 0), 2L * stages, .trains = true});
        double bubble;
        assert_int_equal(bt_pipeline_bubble(&table, &bubble, &err), BT_OK);
        assert_true(bubble <= (stages - 1.0) / (3 * stages - 1) / 3);
        for (int stage = 0; stage < stages; stage++) {
            bt_pipeline_schedule schedule;
            assert_int_equal(bt_pipeline_schedule_create(&table, stage, &schedule, &err), BT_OK);
            assert_true(schedule.stashes.count <= 2 * (size_t)stages);
            bt_pipeline_schedule_release(&schedule);
        }
        free(table.actions.items);
    }
}

static void the_head_takes_the_place_of_blocks(void **state)
{
    (void)state;
    struct bt_block_load loads[10] = {0};
    bt_stage_cut cut = {10, 10, .loads = loads};
    for (int block = 0; block < cut.blocks; block++)
        loads[block].seconds = block == 9 ? 1 + 2.2 : 1;
    const bt_mesh four = pipeline(4, 1, 0), v = pipeline(2, ZB_V, 0);
    assert_true(bt_stage_cut_balance(&cut, &four));
    for (int block = 0; block < cut.blocks; block++)
        assert_int_equal(loads[block].chunk, block / 3);
    /* With a heavier head, the first stage of a V gives up blocks of its other chunk too. */
    loads[9].seconds = 1 + 6;
    assert_true(bt_stage_cut_balance(&cut, &v));
    for (int block = 0; block < cut.blocks; block++)
        assert_int_equal(bt_mesh_stage_of_chunk(&v, loads[block].chunk), block > 0 && block < 9);
}

static bt_status check_two(bt_message first[2], bt_message second[2])
{
    const bt_messages by_rank[] = {{first, 2, 2}, {second, 2, 2}};
    return bt_check_messages(pipeline(2, 1, 0), by_rank, &err);
}

static bt_message message(bt_message_kind kind, size_t bytes, int peer, bool with_next)
{
    return (bt_message){kind, BT_AXIS_PIPELINE, bytes, peer, with_next};
}

static void the_check_finds_deadlocks_and_mismatches(void **state)
{
    (void)state;
    for (int together = 0; together < 2; together++) {
        bt_message first[] = {message(BT_SEND, 8, 1, together), message(BT_RECEIVE, 8, 1, false)};
        bt_message second[] = {message(BT_SEND, 8, 0, together), message(BT_RECEIVE, 8, 0, false)};
        assert_int_equal(check_two(first, second), together ? BT_OK : BT_FAILED);
    }
    bt_message sum = message(BT_ALL_REDUCE, 8, 0, false),
               gather = message(BT_ALL_GATHER, 8, 0, false);
    bt_message longer = message(BT_ALL_GATHER, 12, 0, false), usual[] = {sum, gather};
    bt_message swapped[] = {gather, sum}, unequal[] = {sum, longer};
    assert_int_equal(check_two(usual, usual), BT_OK);
    assert_int_equal(check_two(usual, swapped), BT_FAILED);
    assert_int_equal(check_two(usual, unequal), BT_FAILED);
}

enum { ELEMENTS = 3 * 4 * 5 };

static int64_t below(int64_t end, uint64_t key, uint64_t draw)
{
    return (int64_t)(bt_random_key(key, draw) % (uint64_t)end);
}

/* Lists the piece's indices in the whole, element by element. */
static bt_piece random_piece(uint64_t key, float *indices)
{
    bt_shape whole = BT_DIMS({3, BT_ROLE_NONE}, {4, BT_ROLE_NONE}, {5, BT_ROLE_NONE});
    bt_shard_extent extent = bt_shard_extent_whole(whole);
    for (int dim = 0; dim < whole.rank; dim++) {
        if (below(2, key, 10 + dim) == 0)
            continue;
        extent.starts[dim] = below(whole.dims[dim].size, key, 20 + dim);
        extent.sizes[dim] = 1 + below(whole.dims[dim].size - extent.starts[dim], key, 30 + dim);
    }
    bt_piece piece = {extent, .first = below(4, key, 3)};
    for (int64_t i = 0, in_extent = 0; i < ELEMENTS && piece.count <= below(ELEMENTS, key, 4);
         i++) {
        const int64_t coordinates[] = {i / 20, i / 5 % 4, i % 5};
        bool inside = true;
        for (int dim = 0; dim < whole.rank; dim++)
            inside &= coordinates[dim] >= extent.starts[dim] &&
                      coordinates[dim] < extent.starts[dim] + extent.sizes[dim];
        if (inside && in_extent++ >= piece.first)
            indices[piece.count++] = (float)i;
    }
    return piece;
}

static void pieces_copy_just_what_they_share(void **state)
{
    (void)state;
    for (uint64_t seed = 0; seed < 2000; seed++) {
        float from[ELEMENTS], expected[ELEMENTS], to[ELEMENTS];
        bt_piece source = random_piece(2 * seed, from),
                 target = random_piece(2 * seed + 1, expected);
        for (int i = 0; i < ELEMENTS; i++)
            to[i] = -1;
        int64_t copied = bt_piece_copy(&target, to, &source, from);
        for (int64_t i = 0; i < target.count; i++) {
            bool shared = false;
            for (int64_t j = 0; j < source.count; j++)
                shared |= from[j] == expected[i];
            assert_true(to[i] == (shared ? expected[i] : -1));
            copied -= shared;
        }
        assert_int_equal(copied, 0);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_task_gets_its_own_tensors),
        cmocka_unit_test(zb_v_ordered_by_random_costs_gives_each_task_its_own_tensors),
        cmocka_unit_test(zb_v_idles_less_than_1f1b_whatever_its_actions_cost),
        cmocka_unit_test(zb_v_idles_a_third_as_much_as_1f1b_in_its_memory),
        cmocka_unit_test(the_head_takes_the_place_of_blocks),
        cmocka_unit_test(the_check_finds_deadlocks_and_mismatches),
        cmocka_unit_test(pieces_copy_just_what_they_share),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
