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
 *     EACH_ROW, EACH_COLUMN      the same, among its warps and among a warp's lanes
 *     row_sum(x), leads_row()    the sum over a warp's lanes, and whether this lane is its first
 *     barrier()                  between writing and reading by different threads
 *     multiply(plan, matmul)     a bt_delta_matmul, and a barrier
 *     invert(lower, inverse)     (I + lower)^-1 for a strictly lower chunk x chunk, and a barrier
 */
#ifndef BT_KERNELS_DELTA_RULE_CHUNKS_H
#define BT_KERNELS_DELTA_RULE_CHUNKS_H

#include "kernels/delta_rule_plan.h"

enum { CHUNK = BT_DELTA_CHUNK, SQUARE = CHUNK * CHUNK };

/* One value head's view of a chunk's record. The last three exist only in the backward pass. */
typedef struct {
    int64_t token, head, member; /* the chunk's first token counts over the whole batch */
    int count;                   /* of its tokens; the rest are zeros */
    float *q, *k;                /* normalised, and q scaled */
    float *inverse_norms;        /* [2, CHUNK], of q and of k */
    bt_delta_gates *gates;
    float *t, *p, *w, *u, *state;
    float *d_out, *d_u, *d_next_state;
} record;

TEAM_FUNCTION record record_of(const bt_delta_plan *plan, int64_t line, int64_t chunk,
                               int64_t member)
{
    const bt_delta_rule_args *args = &plan->args.forward;
    const int keys = CHUNK * plan->width, values = CHUNK * plan->value_width;
    record r;
    r.token = (plan->first_line + line) / args->heads * args->sequence + chunk * CHUNK;
    r.head = (plan->first_line + line) % args->heads;
    r.member = member;
    r.count = (int)bt_least(CHUNK, args->sequence - chunk * CHUNK);
    r.q = plan->records +
          (line * plan->chunks + chunk) * (plan->key_floats + args->group * plan->value_floats);
    r.k = r.q + keys;
    r.inverse_norms = r.k + keys;
    r.gates = (bt_delta_gates *)(r.q + plan->key_floats + member * plan->value_floats);
    r.t = (float *)(r.gates + 1);
    r.p = r.t + SQUARE;
    r.w = r.p + SQUARE;
    r.u = r.w + keys;
    r.state = r.u + values;
    r.d_out = r.state + plan->width * plan->value_width;
    r.d_u = r.d_out + values;
    r.d_next_state = r.d_u + values;
    return r;
}

typedef struct {
    float *kk, *squares[3];            /* [CHUNK, CHUNK]; the first is K K^T */
    float *values;                     /* [CHUNK, value_width] */
    float *keys, *dq, *dk;             /* [CHUNK, width] */
    float *d_beta, *d_sums, *d_to_end; /* [CHUNK]; the last two by logarithms of decays */
    float *d_carried; /* [width]: the state's rows times those of the next one's gradient */
} temporaries;

TEAM_FUNCTION temporaries temporaries_of(const bt_delta_plan *plan, float *memory)
{
    temporaries own;
    own.kk = memory;
    for (int i = 0; i < 3; i++)
        own.squares[i] = memory + (i + 1) * SQUARE;
    own.values = memory + 4 * SQUARE;
    own.keys = own.values + CHUNK * plan->value_width;
    own.dq = own.keys + CHUNK * plan->width;
    own.dk = own.dq + CHUNK * plan->width;
    own.d_beta = own.dk + CHUNK * plan->width;
    own.d_sums = own.d_beta + CHUNK;
    own.d_to_end = own.d_sums + CHUNK;
    own.d_carried = own.d_to_end + CHUNK;
    return own;
}

/* A row-major matrix. */
typedef struct {
    float *data;
    int rows, columns, stride;
    bool transposed;
} tile;

TEAM_FUNCTION tile tile_of(float *data, int rows, int columns)
{
    const tile x = {data, rows, columns, columns, false};
    return x;
}

TEAM_FUNCTION tile square(float *data)
{
    return tile_of(data, CHUNK, CHUNK);
}

TEAM_FUNCTION tile like_keys(const bt_delta_plan *plan, float *data)
{
    return tile_of(data, CHUNK, plan->width);
}

TEAM_FUNCTION tile like_values(const bt_delta_plan *plan, float *data)
{
    return tile_of(data, CHUNK, plan->value_width);
}

TEAM_FUNCTION tile like_state(const bt_delta_plan *plan, float *data)
{
    return tile_of(data, plan->width, plan->value_width);
}

TEAM_FUNCTION tile transposed(tile x)
{
    const tile turned = {x.data, x.columns, x.rows, x.stride, !x.transposed};
    return turned;
}

TEAM_FUNCTION tile columns_from(tile x, int first)
{
    x.data += first;
    x.columns = BT_DELTA_TILE;
    return x;
}

/* out = x y, or with `sign` out += sign x y. */
TEAM_FUNCTION bt_delta_matmul matmul(tile out, float sign, tile x, tile y)
{
    const bt_delta_matmul m = {out.rows,
                               out.columns,
                               x.columns,
                               {x.data, x.stride, !x.transposed},
                               {y.data, y.stride, y.transposed},
                               out.data,
                               out.stride,
                               sign != 0,
                               sign != 0 ? sign : 1,
                               0,
                               NULL,
                               NULL,
                               NULL};
    return m;
}

enum { SET = 0, ADD = 1, SUBTRACT = -1 };

/* diag(scales) x y */
TEAM_FUNCTION bt_delta_matmul rows_scaled(const float *scales, bt_delta_matmul m)
{
    m.row_scales = scales;
    return m;
}

/* x diag(scales) y */
TEAM_FUNCTION bt_delta_matmul depth_scaled(const float *scales, bt_delta_matmul m)
{
    m.depth_scales = scales;
    return m;
}

TEAM_FUNCTION void clear(tile x)
{
    EACH_ROW(i, x.rows)
        EACH_COLUMN(j, x.columns)
            x.data[i * x.stride + j] = 0;
}

/* A chunk's tokens of one head in an argument. */
typedef struct {
    void *data;
    bt_element type;
    int64_t first, stride;
    int count, width;
} argument;

TEAM_FUNCTION argument keys_in(const bt_delta_plan *plan, const record *r, bt_heads heads)
{
    const argument x = {heads.data,
                        bt_element_of_real(plan->args.forward.type),
                        r->token * heads.token_stride + r->head * heads.head_stride,
                        heads.token_stride,
                        r->count,
                        (int)plan->args.forward.width};
    return x;
}

TEAM_FUNCTION argument values_in(const bt_delta_plan *plan, const record *r, bt_heads heads)
{
    argument x = keys_in(plan, r, heads);
    x.width = (int)plan->args.forward.value_width;
    x.first += r->member * x.width;
    return x;
}

TEAM_FUNCTION argument outputs_in(const bt_delta_plan *plan, const record *r, const void *data)
{
    const bt_delta_rule_args *args = &plan->args.forward;
    const int64_t head_stride = args->group * args->value_width;
    const bt_heads dense = {(void *)data, args->heads * head_stride, head_stride};
    return values_in(plan, r, dense);
}

TEAM_FUNCTION int64_t gate_index(const bt_delta_plan *plan, const record *r, int i)
{
    const bt_delta_rule_args *args = &plan->args.forward;
    return ((r->token + i) * args->heads + r->head) * args->group + r->member;
}

TEAM_FUNCTION float read_element(argument x, int i, int j)
{
    return i < x.count && j < x.width ? bt_load_real(x.data, x.type, x.first + i * x.stride + j)
                                      : 0;
}

TEAM_FUNCTION void write_element(argument x, int i, int j, float value)
{
    if (i < x.count && j < x.width)
        bt_store_real(x.data, x.type, x.first + i * x.stride + j, value);
}

TEAM_FUNCTION void read_tile(argument from, tile to)
{
    EACH_ROW(i, CHUNK)
        EACH_COLUMN(j, to.columns)
            to.data[i * to.stride + j] = read_element(from, i, j);
}

TEAM_FUNCTION float query_scale(const bt_delta_plan *plan)
{
    return 1 / sqrtf((float)plan->args.forward.width);
}

TEAM_FUNCTION void read_normalised(argument from, float scale, tile to, float *inverse_norms)
{
    EACH_ROW(i, CHUNK) {
        float squares = 0;
        EACH_COLUMN(j, to.columns)
            squares += read_element(from, i, j) * read_element(from, i, j);
        const float inverse = 1 / sqrtf(row_sum(squares) + BT_DELTA_RULE_EPSILON);
        EACH_COLUMN(j, to.columns)
            to.data[i * to.stride + j] = read_element(from, i, j) * inverse * scale;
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
    const bool joined = earlier <= later && gates->document[earlier] == gates->document[later];
    return joined ? decay_of(gates->log_decay[later] - gates->log_decay[earlier]) : 0;
}

TEAM_FUNCTION void read_gates(const bt_delta_plan *plan, const record *r)
{
    const bt_delta_rule_args *args = &plan->args.forward;
    bt_delta_gates *gates = r->gates;
    EACH_ITEM(i, CHUNK) {
        double sum = 0;
        int document = -1;
        for (int j = 0; j <= i && j < r->count; j++) {
            const bool begins = args->positions && args->positions[r->token + j] == 0;
            const float log_decay = args->log_decay[gate_index(plan, r, j)];
            sum = begins ? 0 : sum + log_decay;
            document = begins ? j : document;
        }
        gates->log_decay[i] = sum;
        gates->document[i] = document;
        gates->beta[i] = i < r->count ? args->beta[gate_index(plan, r, i)] : 0;
        gates->from_start[i] = document < 0 ? decay_of(sum) : 0;
        gates->from_start_beta[i] = gates->from_start[i] * gates->beta[i];
    }
    barrier();
    EACH_ITEM(i, CHUNK)
        gates->to_end[i] = decay_between(gates, CHUNK - 1, i);
}

/* Leaves T, P, W, and U as it is with a state of zeros. `qk` is Q K^T. */
TEAM_FUNCTION void prepare_value_head(const bt_delta_plan *plan, const record *r, const float *qk,
                                      const temporaries *own)
{
    const bt_delta_gates *gates = r->gates;
    const tile values = like_values(plan, own->values);
    float *lower = own->squares[1];
    read_tile(values_in(plan, r, plan->args.forward.v), values);
    read_gates(plan, r);
    EACH_ITEM(at, SQUARE) {
        const int i = at / CHUNK, j = at % CHUNK;
        const float decay = decay_between(gates, i, j);
        r->p[at] = qk[at] * decay;
        lower[at] = j < i ? gates->beta[i] * own->kk[at] * decay : 0;
    }
    barrier();
    invert(lower, r->t);
    multiply(plan,
             depth_scaled(gates->from_start_beta,
                          matmul(like_keys(plan, r->w), SET, square(r->t), like_keys(plan, r->k))));
    multiply(plan,
             depth_scaled(gates->beta, matmul(like_values(plan, r->u), SET, square(r->t), values)));
}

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
        prepare_value_head(plan, &r, own.squares[0], &own);
        if (plan->backward)
            prepare_gradients(plan, line, chunk, &r);
    }
}

TEAM_FUNCTION void scan_states(const bt_delta_plan *plan, int64_t line, int64_t member, int column)
{
    for (int64_t chunk = 0; chunk < plan->chunks; chunk++) {
        const record r = record_of(plan, line, chunk, member);
        const tile u = columns_from(like_values(plan, r.u), column);
        const tile state = columns_from(like_state(plan, r.state), column);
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

TEAM_FUNCTION void scan_gradients(const bt_delta_plan *plan, int64_t line, int64_t member,
                                  int column)
{
    for (int64_t chunk = plan->chunks - 1; chunk >= 0; chunk--) {
        const record r = record_of(plan, line, chunk, member);
        const tile d_u = columns_from(like_values(plan, r.d_u), column);
        const tile d_next = columns_from(like_state(plan, r.d_next_state), column);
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
            EACH_COLUMN(j, out.columns)
                write_element(to, i, j, out.data[i * out.stride + j]);
        barrier();
    }
}

/* Adds `factor` times row i of `term` to that of `sum`, and returns its dot product with
 * `other`'s. */
TEAM_FUNCTION float add_row(int width, int i, float factor, const float *term, const float *other,
                            float *sum)
{
    float dot = 0;
    EACH_COLUMN(j, width) {
        dot += term[i * width + j] * other[i * width + j];
        sum[i * width + j] += factor * term[i * width + j];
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
        EACH_COLUMN(j, value_width)
            with_value += own->values[i * value_width + j] * read_element(v, i, j);
        EACH_COLUMN(j, value_width)
            write_element(dv, i, j, gates->beta[i] * own->values[i * value_width + j]);
        with_value = row_sum(with_value);
        const float with_key =
            add_row(width, i, -gates->from_start_beta[i], term.data, r->k, own->dk);
        if (leads_row()) {
            own->d_beta[i] = with_value - gates->from_start[i] * with_key;
            own->d_sums[i] = -gates->from_start_beta[i] * with_key;
        }
    }
    barrier();
    multiply(plan, matmul(term, SET, like_values(plan, r->d_out), state));
    EACH_ROW(i, CHUNK) {
        const float with_query = add_row(width, i, gates->from_start[i], term.data, r->q, own->dq);
        if (leads_row())
            own->d_sums[i] += gates->from_start[i] * with_query;
    }
    barrier();
    multiply(plan, matmul(term, SET, like_values(plan, r->u),
                          transposed(like_state(plan, r->d_next_state))));
    EACH_ROW(i, CHUNK) {
        const float with_key = add_row(width, i, gates->to_end[i], term.data, r->k, own->dk);
        if (leads_row())
            own->d_to_end[i] = gates->to_end[i] * with_key;
    }
    EACH_ROW(i, width) {
        float dot = 0;
        EACH_COLUMN(j, value_width)
            dot += r->state[i * value_width + j] * r->d_next_state[i * value_width + j];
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
        float d_beta = 0;
        EACH_COLUMN(j, CHUNK) {
            const int at = i * CHUNK + j;
            const float decay = decay_between(gates, i, j), d_p = d_qk[at];
            const float d_lower = j < i ? -d_kk[at] * decay : 0, kk = own->kk[at];
            d_beta += d_lower * kk;
            d_log_decays[at] = j < i ? d_p * r->p[at] + d_lower * gates->beta[i] * kk : 0;
            d_qk[at] = d_p * decay;
            d_kk[at] = d_lower * gates->beta[i];
        }
        d_beta = row_sum(d_beta);
        if (leads_row())
            own->d_beta[i] += d_beta;
    }
    barrier();
    EACH_ITEM(i, CHUNK) {
        float sum = own->d_sums[i];
        for (int j = 0; j < CHUNK; j++)
            sum += d_log_decays[i * CHUNK + j] - d_log_decays[j * CHUNK + i];
        own->d_sums[i] = sum;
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
        float sum = 0;
        for (int j = 0; j < plan->width; j++)
            sum += own->d_carried[j];
        sum *= gates->from_start[CHUNK - 1];
        for (int j = 0; j < CHUNK; j++)
            if (gates->document[j] == gates->document[i])
                sum += j < i ? own->d_to_end[j] : own->d_sums[j];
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
        EACH_COLUMN(j, x.columns)
            dot += x.data[i * x.stride + j] * d_x[i * x.stride + j];
        const float along = row_sum(dot) / scale;
        EACH_COLUMN(j, x.columns)
            write_element(to, i, j,
                          inverse_norms[i] *
                              (scale * d_x[i * x.stride + j] - along * x.data[i * x.stride + j]));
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
