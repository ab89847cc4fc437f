/* For back ends: the chunked form of the gated delta rule, written once for the CPU and the GPU.
 *
 * Within a chunk, let D[i, j] be the decay from token j to token i (0 unless j <= i, in one
 * document), a the decay from the chunk's start and b that to its end. With S the state at the
 * start, T = (I + the strictly lower part of diag(beta) K K^T * D)^-1      (the UT transform) U = T
 * diag(beta) V - W S,  where W = T diag(a beta) K             (the corrected values) out = diag(a)
 * Q S + P U,   where P = Q K^T * D the next S = a[last] S + K^T diag(b) U so only U and S need a
 * scan over the chunks, and all but T is GEMMs.
 *
 * A team does each task: one CPU thread, or one GPU block. Before it includes this file, a back end
 * defines
 *     TEAM_FUNCTION              how a function is declared
 *     EACH_ITEM(i, count)        a loop that is shared out among the team's threads
 *     EACH_ROW(i, count)         the same, among the few lanes that share a row
 *     row_sum(x), leads_row()    the sum over those lanes, and whether this lane is their first
 *     segment, column_of(item)   a lane's SEGMENT_ITEMS of BT_DELTA_TILE adjacent columns of a row
 *     get_segment, put_segment   move a segment of a record
 *     read_reals, write_reals    move one of an argument, where only `count` of its columns exist
 *     prefetch(data, count)      brings floats near, if that helps
 *     barrier()                  between writing and reading by different threads
 *     multiply(plan, matmul)     a bt_delta_matmul, and a barrier
 *     invert(lower, inverse)     (I + lower)^-1 for a strictly lower chunk x chunk, and a barrier
 */
#ifndef BT_KERNELS_DELTA_RULE_TASKS_H
#define BT_KERNELS_DELTA_RULE_TASKS_H

#include "kernels/delta_rule/backward.h"

TEAM_FUNCTION void prepare(const bt_delta_plan *plan, int64_t task, float *memory)
{
    const bt_delta_rule_args *args = &plan->args.forward;
    const int64_t line = task / plan->chunks, chunk = task % plan->chunks;
    const temporaries own = temporaries_of(plan, memory);
    record r = record_of(plan, line, chunk, 0);
    const tile q = like_keys(plan, r.q), k = like_keys(plan, r.k);
    read_normalised(keys_in(plan, &r, args->q), query_scale(plan), q, r.inverse_norms);
    read_normalised(keys_in(plan, &r, args->k), 1, k, r.inverse_norms + CHUNK);
    barrier();
    multiply(plan, matmul(square(own.kk), SET, k, transposed(k)));
    multiply(plan, matmul(square(own.squares[0]), SET, q, transposed(k)));
    for (int64_t member = 0; member < args->group; member++) {
        r = record_of(plan, line, chunk, member);
        if (chunk == 0)
            clear(like_state(plan, r.state));
        prepare_value_head(plan, &r, square(own.squares[0]), &own);
        if (plan->backward)
            prepare_gradients(plan, line, chunk, &r);
    }
}

/* The tasks count [states or gradients, lines, group, tiles of columns]. */
TEAM_FUNCTION void scan(const bt_delta_plan *plan, int64_t task)
{
    const int64_t tiles = plan->value_width / BT_DELTA_TILE, group = plan->args.forward.group;
    const int64_t line = task / tiles / group, member = task / tiles % group;
    const int column = (int)(task % tiles) * BT_DELTA_TILE;
    if (line < plan->lines)
        scan_states(plan, line, member, column);
    else
        scan_gradients(plan, line - plan->lines, member, column);
}

/* `memory` has the plan's temporary_floats. The scan needs none. */
TEAM_FUNCTION void run_task(const bt_delta_plan *plan, bt_delta_phase phase, int64_t task,
                            float *memory)
{
    if (phase == BT_DELTA_PREPARE)
        prepare(plan, task, memory);
    else if (phase == BT_DELTA_SCAN)
        scan(plan, task);
    else if (plan->backward)
        write_gradients(plan, task, memory);
    else
        write_output(plan, task, memory);
}

#endif
