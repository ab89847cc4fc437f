/* The chunked delta rule's backward pass, in the notation of tasks.h. */
#ifndef BT_KERNELS_DELTA_RULE_BACKWARD_H
#define BT_KERNELS_DELTA_RULE_BACKWARD_H

#include "kernels/delta_rule/forward.h"

/* Leaves the output's own terms in the gradients of U and of the state, which for the chunk before
 * is the next state. */
TEAM_FUNCTION void prepare_gradients(const bt_delta_plan *plan, int64_t line, int64_t chunk,
                                     const record *r)
{
    const tile d_out = like_values(plan, r->d_out);
    read_tile(outputs_in(plan, r, plan->args.d_out), d_out);
    if (chunk == plan->chunks - 1)
        clear(like_state(plan, r->d_next_state));
    barrier();
    multiply(plan, matmul(like_values(plan, r->d_u), SET, transposed(square(r->p)), d_out));
    if (chunk == 0)
        return;
    const tile d_state = like_state(plan, record_of(plan, line, chunk - 1, r->member).d_next_state);
    multiply(plan, depth_scaled(r->gates->from_start,
                                matmul(d_state, SET, transposed(like_keys(plan, r->q)), d_out)));
}

TEAM_FUNCTION void scan_gradients(const bt_delta_plan *plan, int64_t line, int64_t member,
                                  int column)
{
    for (int64_t chunk = plan->chunks - 1; chunk >= 0; chunk--) {
        const record r = record_of(plan, line, chunk, member);
        const tile d_u = columns_from(like_values(plan, r.d_u), column);
        const tile d_next = columns_from(like_state(plan, r.d_next_state), column);
        prefetch_chunk(plan, line, chunk - 1, member, true);
        multiply(plan,
                 rows_scaled(r.gates->to_end, matmul(d_u, ADD, like_keys(plan, r.k), d_next)));
        if (chunk == 0)
            return;
        const tile d_state =
            like_state(plan, record_of(plan, line, chunk - 1, member).d_next_state);
        bt_delta_matmul update =
            matmul(columns_from(d_state, column), SUBTRACT, transposed(like_keys(plan, r.w)), d_u);
        update.kept = d_next.data;
        update.keep = r.gates->from_start[CHUNK - 1];
        multiply(plan, update);
    }
}

/* Adds `factor` times row i of `term` to that of `sum`, and returns its dot product with
 * `other`'s. */
TEAM_FUNCTION float add_row(int i, float factor, tile term, const float *other, float *sum)
{
    float dot = 0;
    EACH_SEGMENT(j, term.columns) {
        const int at = i * term.stride + j;
        const segment x = get_segment(term.data + at);
        dot += dot_of(x, get_segment(other + at));
        put_segment(sum + at, plus_scaled(get_segment(sum + at), x, factor));
    }
    return row_sum(dot);
}

/* The terms that come through the state. It writes dv, and leaves in own->values the gradient of
 * diag(beta) (V - diag(a) K S), which T turns into U. */
TEAM_FUNCTION void differentiate_state_terms(const bt_delta_plan *plan, const record *r,
                                             const temporaries *own)
{
    const bt_delta_gates *gates = r->gates;
    const int width = plan->width, value_width = plan->value_width;
    const tile d_residual = like_values(plan, own->values), term = like_keys(plan, own->keys);
    const tile state = transposed(like_state(plan, r->state));
    const argument v = values_in(plan, r, plan->args.forward.v),
                   dv = values_in(plan, r, plan->args.dv);
    multiply(plan, matmul(d_residual, SET, transposed(square(r->t)), like_values(plan, r->d_u)));
    multiply(plan, matmul(term, SET, d_residual, state));
    EACH_ROW(i, CHUNK) {
        float with_value = 0;
        EACH_SEGMENT(j, value_width) {
            const segment d = segment_at(d_residual, i, j);
            with_value += dot_of(d, read_segment(v, i, j));
            write_segment(dv, i, j, scaled(d, gates->beta[i]));
        }
        with_value = row_sum(with_value);
        const float with_key = add_row(i, -gates->from_start_beta[i], term, r->k, own->dk);
        if (leads_row()) {
            own->d_beta[i] = with_value - gates->from_start[i] * with_key;
            own->d_sums[i] = -gates->from_start_beta[i] * with_key;
        }
    }
    barrier();
    multiply(plan, matmul(term, SET, like_values(plan, r->d_out), state));
    EACH_ROW(i, CHUNK) {
        const float with_query = add_row(i, gates->from_start[i], term, r->q, own->dq);
        if (leads_row())
            own->d_sums[i] += gates->from_start[i] * with_query;
    }
    barrier();
    multiply(plan, matmul(term, SET, like_values(plan, r->u),
                          transposed(like_state(plan, r->d_next_state))));
    EACH_ROW(i, CHUNK) {
        const float with_key = add_row(i, gates->to_end[i], term, r->k, own->dk);
        if (leads_row())
            own->d_to_end[i] = gates->to_end[i] * with_key;
    }
    EACH_ROW(i, CHUNK) {
        float dot = 0;
        for (int row = i; row < width; row += CHUNK)
            EACH_SEGMENT(j, value_width)
                dot += dot_of(segment_at(like_state(plan, r->state), row, j),
                              segment_at(like_state(plan, r->d_next_state), row, j));
        dot = row_sum(dot);
        if (leads_row())
            own->d_carried[i] = dot;
    }
}

/* The terms between the chunk's own tokens, through P and T. */
TEAM_FUNCTION void differentiate_pair_terms(const bt_delta_plan *plan, const record *r,
                                            const temporaries *own)
{
    const bt_delta_gates *gates = r->gates;
    const tile u = transposed(like_values(plan, r->u)), k = like_keys(plan, r->k);
    float *d_qk = own->squares[0], *d_kk = own->squares[1], *d_log_decays = own->squares[2];
    multiply(plan, matmul(square(d_qk), SET, like_values(plan, r->d_out), u));
    multiply(plan, matmul(square(d_kk), SET, like_values(plan, own->values), u));
    EACH_ROW(i, CHUNK) {
        const float beta = gates->beta[i];
        float d_beta = 0, d_sum = 0;
        EACH_SEGMENT(j, CHUNK) {
            const int at = i * CHUNK + j;
            const segment kk = get_segment(own->kk + at), p = get_segment(r->p + at);
            segment d_p = get_segment(d_qk + at), d_lower = get_segment(d_kk + at), d_logs;
            EACH_IN_SEGMENT(n) {
                const bool below = j + column_of(n) < i;
                const float decay = decay_between(gates, i, j + column_of(n));
                d_lower.items[n] *= below ? -decay : 0;
                d_logs.items[n] =
                    (below ? d_p.items[n] * p.items[n] : 0) + d_lower.items[n] * beta * kk.items[n];
                d_sum += d_logs.items[n];
                d_p.items[n] *= decay;
            }
            d_beta += dot_of(d_lower, kk);
            put_segment(d_log_decays + at, d_logs);
            put_segment(d_qk + at, d_p);
            put_segment(d_kk + at, scaled(d_lower, beta));
        }
        d_beta = row_sum(d_beta);
        d_sum = row_sum(d_sum);
        if (leads_row()) {
            own->d_beta[i] += d_beta;
            own->d_sums[i] += d_sum;
        }
    }
    barrier();
    EACH_ITEM(j, CHUNK) {
        float sum = own->d_sums[j];
        for (int i = 0; i < CHUNK; i++)
            sum -= d_log_decays[i * CHUNK + j];
        own->d_sums[j] = sum;
    }
    const tile dk = like_keys(plan, own->dk);
    multiply(plan, matmul(like_keys(plan, own->dq), ADD, square(d_qk), k));
    multiply(plan, matmul(dk, ADD, transposed(square(d_qk)), like_keys(plan, r->q)));
    multiply(plan, matmul(dk, ADD, square(d_kk), k));
    multiply(plan, matmul(dk, ADD, transposed(square(d_kk)), k));
}

/* A token's decay is in the sums of its document's later tokens, in what earlier tokens leave at
 * the chunk's end, and in what the first state leaves there. */
TEAM_FUNCTION void write_gate_gradients(const bt_delta_plan *plan, const record *r,
                                        const temporaries *own)
{
    const bt_delta_gates *gates = r->gates;
    EACH_ITEM(i, r->count) {
        float carried = 0, sum = 0;
        for (int j = 0; j < CHUNK; j++) {
            const float earlier = own->d_to_end[j], later = own->d_sums[j];
            const float term = j < i ? earlier : later;
            carried += own->d_carried[j];
            sum += gates->document[j] == gates->document[i] ? term : 0;
        }
        sum += carried * gates->from_start[CHUNK - 1];
        plan->args.d_log_decay[gate_index(plan, r, i)] = gates->document[i] == i ? 0 : sum;
        plan->args.d_beta[gate_index(plan, r, i)] = own->d_beta[i];
    }
}

/* The backward pass of read_normalised(). */
TEAM_FUNCTION void write_unnormalised(tile x, const float *d_x, float scale,
                                      const float *inverse_norms, argument to)
{
    EACH_ROW(i, CHUNK) {
        float dot = 0;
        EACH_SEGMENT(j, x.columns)
            dot += dot_of(segment_at(x, i, j), get_segment(d_x + i * x.stride + j));
        const float along = row_sum(dot) / scale, inverse = inverse_norms[i];
        EACH_SEGMENT(j, x.columns) {
            const segment d = scaled(get_segment(d_x + i * x.stride + j), scale);
            write_segment(to, i, j, scaled(plus_scaled(d, segment_at(x, i, j), -along), inverse));
        }
    }
}

TEAM_FUNCTION void write_gradients(const bt_delta_plan *plan, int64_t task, float *memory)
{
    const int64_t line = task / plan->chunks, chunk = task % plan->chunks;
    const temporaries own = temporaries_of(plan, memory);
    record r = record_of(plan, line, chunk, 0);
    const tile q = like_keys(plan, r.q), k = like_keys(plan, r.k);
    clear(like_keys(plan, own.dq));
    clear(like_keys(plan, own.dk));
    multiply(plan, matmul(square(own.kk), SET, k, transposed(k)));
    for (int64_t member = 0; member < plan->args.forward.group; member++) {
        r = record_of(plan, line, chunk, member);
        differentiate_state_terms(plan, &r, &own);
        differentiate_pair_terms(plan, &r, &own);
        write_gate_gradients(plan, &r, &own);
    }
    write_unnormalised(q, own.dq, query_scale(plan), r.inverse_norms,
                       keys_in(plan, &r, plan->args.dq));
    write_unnormalised(k, own.dk, 1, r.inverse_norms + CHUNK, keys_in(plan, &r, plan->args.dk));
    barrier();
}

#endif
