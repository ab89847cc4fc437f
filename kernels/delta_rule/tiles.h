/* The chunked delta rule's matrices: in a chunk's record, among a task's temporaries and in the
 * arguments. See tasks.h. */
#ifndef BT_KERNELS_DELTA_RULE_TILES_H
#define BT_KERNELS_DELTA_RULE_TILES_H

#include "kernels/delta_rule_plan.h"

enum { CHUNK = BT_DELTA_CHUNK, SQUARE = CHUNK * CHUNK };

/* Row-wise work goes a segment at a time, so that a GPU has many loads under way at once. */
/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments are variables' names. */
#define EACH_SEGMENT(j, columns) for (int j = 0; j < (columns); j += BT_DELTA_TILE)
#define EACH_IN_SEGMENT(n) for (int n = 0; n < SEGMENT_ITEMS; n++)
/* NOLINTEND(bugprone-macro-parentheses) */

TEAM_FUNCTION segment scaled(segment x, float factor)
{
    EACH_IN_SEGMENT(n)
        x.items[n] *= factor;
    return x;
}

TEAM_FUNCTION segment plus_scaled(segment sum, segment x, float factor)
{
    EACH_IN_SEGMENT(n)
        sum.items[n] += factor * x.items[n];
    return sum;
}

/* The lane's part of a dot product. */
TEAM_FUNCTION float dot_of(segment x, segment y)
{
    float sums[4] = {0};
    EACH_IN_SEGMENT(n)
        sums[n % 4] += x.items[n] * y.items[n];
    return sums[0] + sums[1] + (sums[2] + sums[3]);
}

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
    float
        *d_carried; /* [CHUNK]: parts of the dot product of the state and the next one's gradient */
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

TEAM_FUNCTION segment segment_at(tile x, int i, int j)
{
    return get_segment(x.data + i * x.stride + j);
}

TEAM_FUNCTION void set_segment(tile x, int i, int j, segment value)
{
    put_segment(x.data + i * x.stride + j, value);
}

TEAM_FUNCTION void clear(tile x)
{
    const segment zeros = {{0}};
    EACH_ROW(i, x.rows)
        EACH_SEGMENT(j, x.columns)
            set_segment(x, i, j, zeros);
}

/* A chunk's tokens of one head in an argument. */
typedef struct {
    void *data;
    bt_real type;
    int64_t first, stride;
    int count, width;
} argument;

TEAM_FUNCTION argument keys_in(const bt_delta_plan *plan, const record *r, bt_heads heads)
{
    const argument x = {heads.data,
                        plan->args.forward.type,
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

TEAM_FUNCTION segment read_segment(argument x, int i, int j)
{
    return read_reals(x.data, x.type, x.first + i * x.stride + j, i < x.count ? x.width - j : 0);
}

TEAM_FUNCTION void write_segment(argument x, int i, int j, segment value)
{
    write_reals(x.data, x.type, x.first + i * x.stride + j, i < x.count ? x.width - j : 0, value);
}

TEAM_FUNCTION void read_tile(argument from, tile to)
{
    EACH_ROW(i, CHUNK)
        EACH_SEGMENT(j, to.columns)
            set_segment(to, i, j, read_segment(from, i, j));
}

#endif
