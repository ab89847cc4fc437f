/* The chunked delta rule's forward pass, in the notation of tasks.h. The backward pass repeats all
 * but the output. */
#ifndef BT_KERNELS_DELTA_RULE_FORWARD_H
#define BT_KERNELS_DELTA_RULE_FORWARD_H

#include "kernels/delta_rule/tiles.h"

TEAM_FUNCTION float query_scale(const bt_delta_plan *plan)
{
    return 1 / sqrtf((float)plan->args.forward.width);
}

TEAM_FUNCTION void read_normalised(argument from, float scale, tile to, float *inverse_norms)
{
    EACH_ROW(i, CHUNK) {
        float squares = 0;
        EACH_SEGMENT(j, to.columns) {
            const segment x = read_segment(from, i, j);
            squares += dot_of(x, x);
        }
        const float inverse = 1 / sqrtf(row_sum(squares) + BT_DELTA_RULE_EPSILON);
        EACH_SEGMENT(j, to.columns)
            set_segment(to, i, j, scaled(read_segment(from, i, j), inverse * scale));
        if (leads_row())
            inverse_norms[i] = inverse;
    }
}

/* What is smaller would count for nothing, and a CPU is slow at subnormal numbers. */
TEAM_FUNCTION float decay_of(double log_decay)
{
    return log_decay < -40 ? 0 : expf((float)log_decay);
}

TEAM_FUNCTION float decay_between(const bt_delta_gates *gates, int later, int earlier)
{
    const float decay = decay_of(gates->log_decay[later] - gates->log_decay[earlier]);
    const bool joined = gates->document[earlier] == gates->document[later];
    return earlier <= later && joined ? decay : 0;
}

TEAM_FUNCTION void read_gates(const bt_delta_plan *plan, const record *r)
{
    const bt_delta_rule_args *args = &plan->args.forward;
    bt_delta_gates *gates = r->gates;
    EACH_ITEM(i, CHUNK) {
        const bool inside = i < r->count;
        const float log_decay = inside ? args->log_decay[gate_index(plan, r, i)] : 0;
        const float beta = inside ? args->beta[gate_index(plan, r, i)] : 0;
        gates->begins[i] = inside && args->positions && args->positions[r->token + i] == 0;
        gates->own_log_decay[i] = log_decay;
        gates->beta[i] = beta;
    }
    barrier();
    EACH_ITEM(i, CHUNK) {
        double sum = 0;
        int document = -1;
        for (int j = 0; j < CHUNK; j++) {
            const float log_decay = gates->own_log_decay[j];
            const bool begins = gates->begins[j] && j <= i;
            sum = begins ? 0 : sum + (j <= i ? log_decay : 0);
            document = begins ? j : document;
        }
        gates->log_decay[i] = sum;
        gates->document[i] = document;
        gates->from_start[i] = document < 0 ? decay_of(sum) : 0;
        gates->from_start_beta[i] = gates->from_start[i] * gates->beta[i];
    }
    barrier();
    EACH_ITEM(i, CHUNK)
        gates->to_end[i] = decay_between(gates, CHUNK - 1, i);
}

/* Leaves T, P, W, and U as it is with a state of zeros. `qk` is Q K^T. */
TEAM_FUNCTION void prepare_value_head(const bt_delta_plan *plan, const record *r, tile qk,
                                      const temporaries *own)
{
    const bt_delta_gates *gates = r->gates;
    const tile values = like_values(plan, own->values);
    float *lower = own->squares[1];
    read_tile(values_in(plan, r, plan->args.forward.v), values);
    read_gates(plan, r);
    EACH_ROW(i, CHUNK) {
        EACH_SEGMENT(j, CHUNK) {
            segment p = segment_at(qk, i, j), below = segment_at(square(own->kk), i, j);
            EACH_IN_SEGMENT(n) {
                const float decay = decay_between(gates, i, j + column_of(n));
                p.items[n] *= decay;
                below.items[n] *= j + column_of(n) < i ? decay : 0;
            }
            below = scaled(below, gates->beta[i]);
            set_segment(square(r->p), i, j, p);
            set_segment(square(lower), i, j, below);
        }
    }
    barrier();
    invert(lower, r->t);
    multiply(plan,
             depth_scaled(gates->from_start_beta,
                          matmul(like_keys(plan, r->w), SET, square(r->t), like_keys(plan, r->k))));
    multiply(plan,
             depth_scaled(gates->beta, matmul(like_values(plan, r->u), SET, square(r->t), values)));
}

/* A scan waits for each GEMM in turn, so it asks for the next chunk's operands early. */
TEAM_FUNCTION void prefetch_chunk(const bt_delta_plan *plan, int64_t line, int64_t chunk,
                                  int64_t member, bool gradients)
{
    if (chunk < 0 || chunk >= plan->chunks)
        return;
    const record r = record_of(plan, line, chunk, member);
    prefetch(r.gates->from_start, 3 * CHUNK);
    prefetch(r.k, CHUNK * plan->width);
    prefetch(r.w, CHUNK * plan->width);
    prefetch(gradients ? r.d_u : r.u, CHUNK * plan->value_width);
    if (gradients)
        prefetch(r.d_next_state, plan->width * plan->value_width);
}

TEAM_FUNCTION void scan_states(const bt_delta_plan *plan, int64_t line, int64_t member, int column)
{
    for (int64_t chunk = 0; chunk < plan->chunks; chunk++) {
        const record r = record_of(plan, line, chunk, member);
        const tile u = columns_from(like_values(plan, r.u), column);
        const tile state = columns_from(like_state(plan, r.state), column);
        prefetch_chunk(plan, line, chunk + 1, member, false);
        multiply(plan, matmul(u, SUBTRACT, like_keys(plan, r.w), state));
        if (chunk == plan->chunks - 1)
            return;
        const tile next = like_state(plan, record_of(plan, line, chunk + 1, member).state);
        bt_delta_matmul update =
            matmul(columns_from(next, column), SET, transposed(like_keys(plan, r.k)), u);
        update.kept = state.data;
        update.keep = r.gates->from_start[CHUNK - 1];
        multiply(plan, depth_scaled(r.gates->to_end, update));
    }
}

TEAM_FUNCTION void write_output(const bt_delta_plan *plan, int64_t task, float *memory)
{
    const tile out = like_values(plan, temporaries_of(plan, memory).values);
    for (int64_t member = 0; member < plan->args.forward.group; member++) {
        const record r = record_of(plan, task / plan->chunks, task % plan->chunks, member);
        multiply(plan, rows_scaled(r.gates->from_start, matmul(out, SET, like_keys(plan, r.q),
                                                               like_state(plan, r.state))));
        multiply(plan, matmul(out, ADD, square(r.p), like_values(plan, r.u)));
        const argument to = outputs_in(plan, &r, plan->args.forward.out);
        EACH_ROW(i, CHUNK)
            EACH_SEGMENT(j, out.columns)
                write_segment(to, i, j, segment_at(out, i, j));
        barrier();
    }
}

#endif
