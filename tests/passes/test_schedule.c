/* Pipeline schedules, pieces of tensors, and the deadlock check. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#include <cmocka.h>

#include "planner/simulated_step.h"

enum { STAGES_MAX = 5, STASHES_MAX = 64 };

static bt_error err;

static bt_mesh pipeline(int stages, int interleave, int stage)
{
    return (bt_mesh){{1, 1, 1, stages}, stage, .interleave = interleave};
}

/* Each tensor is stamped with what made it, and each task checks the stamp of what it reads. */
static int64_t stamp(int chunk, int64_t micro_batch, bool backward)
{
    return 1 + 2 * (micro_batch * 100 + chunk) + backward;
}

typedef struct {
    int64_t boundaries[BT_BOUNDARY_COUNT], kept;
} stash;

static void deliver(const bt_pipeline_schedule *tables, size_t now, int stage,
                    stash stashes[][STASHES_MAX])
{
    const bt_pipeline_slot *slot = &tables[stage].slots.items[now];
    for (const bt_send_recv *in = slot->send_recvs; in < slot->send_recvs + slot->send_recv_count;
         in++) {
        const bt_pipeline_slot *other = &tables[in->stage].slots.items[now];
        bool receives = in->boundary == BT_ACTIVATION_IN || in->boundary == BT_GRADIENT_IN;
        for (int i = 0; receives && i < other->send_recv_count; i++) {
            const bt_send_recv *out = &other->send_recvs[i];
            if (out->stage == stage && out->boundary == in->boundary + 1)
                stashes[stage][in->stash].boundaries[in->boundary] =
                    stashes[in->stage][out->stash].boundaries[out->boundary];
        }
    }
}

static void work(const bt_pipeline_slot *slot, int chunk, int chunks, stash *s)
{
    int source = slot->backward ? chunk + 1 : chunk - 1;
    if (source >= 0 && source < chunks)
        assert_int_equal(s->boundaries[slot->backward ? BT_GRADIENT_IN : BT_ACTIVATION_IN],
                         stamp(source, slot->micro_batch, slot->backward));
    if (slot->backward)
        assert_int_equal(s->kept, stamp(chunk, slot->micro_batch, false));
    s->kept = stamp(chunk, slot->micro_batch, slot->backward);
    s->boundaries[slot->backward ? BT_GRADIENT_OUT : BT_ACTIVATION_OUT] = s->kept;
}

static void play(int stages, int interleave, int64_t micro_batches, bool backward)
{
    bt_pipeline_schedule tables[STAGES_MAX];
    stash stashes[STAGES_MAX][STASHES_MAX] = {0};
    for (int stage = 0; stage < stages; stage++) {
        bt_mesh mesh = pipeline(stages, interleave, stage);
        assert_int_equal(
            bt_pipeline_schedule_create(&mesh, micro_batches, backward, &tables[stage], &err),
            BT_OK);
        if (interleave == 1 && backward)
            assert_int_equal(tables[stage].stashes, BT_MIN(stages - stage, micro_batches));
    }
    int64_t tasks = 0;
    for (size_t now = 0; now < tables[0].slots.count; now++) {
        for (int stage = 0; stage < stages; stage++)
            deliver(tables, now, stage, stashes);
        for (int stage = 0; stage < stages; stage++) {
            const bt_pipeline_slot *slot = &tables[stage].slots.items[now];
            if (slot->works)
                work(slot, slot->virtual_stage * stages + stage, stages * interleave,
                     &stashes[stage][slot->stash]);
            tasks += slot->works;
        }
    }
    assert_int_equal(tasks, micro_batches * (1 + backward) * stages * interleave);
    for (int stage = 0; stage < stages; stage++)
        free(tables[stage].slots.items);
}

static void every_task_gets_its_own_tensors(void **state)
{
    (void)state;
    for (int stages = 2; stages <= STAGES_MAX; stages++)
        for (int interleave = 1; interleave <= 3; interleave++)
            for (int64_t micro_batches = 1; micro_batches <= 13; micro_batches++) {
                play(stages, interleave, micro_batches, true);
                play(stages, interleave, micro_batches, false);
            }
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
        cmocka_unit_test(the_check_finds_deadlocks_and_mismatches),
        cmocka_unit_test(pieces_copy_just_what_they_share),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
