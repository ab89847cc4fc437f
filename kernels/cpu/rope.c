/* RoPE, alone and after QK norm. */
#include "kernels/cpu/functions.h"

/* A late position makes many turns, so the whole ones are taken off in double precision. */
static void find_rotations(const bt_rope_args *args, int32_t position, rotation *rotations)
{
    for (int64_t i = 0; i < args->rotary_width / 2; i += LANES) {
        float fractions[LANES];
        for (int lane = 0; lane < LANES; lane++) {
            const float angle = (float)position * args->frequencies[i + lane];
            const double turns = (args->inverse ? -angle : angle) * (M_1_PI / 2);
            fractions[lane] = (float)(turns - (turns + 0x1.8p52 - 0x1.8p52));
        }
        rotations[i / LANES] = rotation_by(get(fractions));
        rotations[i / LANES].cosine *= args->magnitude;
        rotations[i / LANES].sine *= args->magnitude;
    }
}

static void rotate_halves(const rotation *rotations, reals x, reals y, int64_t half)
{
    for (int64_t i = 0; i < half; i += LANES) {
        const rotation by = rotations[i / LANES];
        const vector low = load(x, i, half), high = load(skip(x, half), i, half);
        store(y, i, half, low * by.cosine - high * by.sine);
        store(skip(y, half), i, half, high * by.cosine + low * by.sine);
    }
}

static void rotate_neighbours(const rotation *rotations, reals x, reals y, int64_t width)
{
    for (int64_t i = 0; i < width; i += 2 * LANES) {
        const rotation by = rotations[i / (2 * LANES)];
        const vector first = load(x, i, width), second = load(x, i + LANES, width);
        const vector even = SHUFFLE(first, second, EVENS), odd = SHUFFLE(first, second, ODDS);
        const vector low = even * by.cosine - odd * by.sine,
                     high = odd * by.cosine + even * by.sine;
        store(y, i, width, SHUFFLE(low, high, ZIP_LOW));
        store(y, i + LANES, width, SHUFFLE(low, high, ZIP_HIGH));
    }
}

/* Writes one head of y: the rotary elements rotated, and the others as they are. */
static void rotate(const bt_rope_args *args, const rotation *rotations, reals x, reals y)
{
    for (int64_t i = 0; args->rotary_width < args->width && i < args->width; i += LANES)
        store(y, i, args->width, load(x, i, args->width));
    x = skip(x, args->rotary_start);
    y = skip(y, args->rotary_start);
    if (args->interleaved)
        rotate_neighbours(rotations, x, y, args->rotary_width);
    else
        rotate_halves(rotations, x, y, args->rotary_width / 2);
}

bt_fault ISA(rope)(const bt_rope_args *given, const bt_launch *launch)
{
    bt_rope_args resolved = *given;
    const bt_rope_args *args = &resolved;
    const bt_fault fault = bt_rope_resolve(&resolved);
    if (fault)
        return fault;
    const int64_t rows = args->heads * args->members, width = args->width;
#pragma omp parallel for num_threads(threads_for(launch, args->tokens *rows *width))
    for (int64_t token = 0; token < args->tokens; token++) {
        const reals x = reals_at(args->x, args->type, token * rows * width);
        const reals y = reals_at(args->y, args->type, token * rows * width);
        if (x.data != y.data)
            memcpy(y.data, x.data, rows * width * bt_real_bytes(args->type));
        rotation rotations[BT_MAX_HEAD_DIM / 2 / LANES];
        find_rotations(args, args->positions[token], rotations);
        for (int64_t head = 0; head < rows; head += args->members)
            for (int64_t row = head; row < head + args->rotated; row++)
                rotate(args, rotations, skip(x, row * width), skip(y, row * width));
    }
    return NULL;
}

enum { MAX_BANDS = 64, MIN_BAND_TOKENS = 4 };

/* Writes the row over its root mean square, and returns the inverse of that. */
static float normalise(const bt_qk_norm_rope_args *args, reals x, float *normal)
{
    const int64_t width = args->rope.width;
    vector squares = {0};
    for (int64_t i = 0; i < width; i += LANES)
        squares += load(x, i, width) * load(x, i, width);
    const float scale = 1 / sqrtf(sum_of_lanes(squares) / width + args->epsilon);
    for (int64_t i = 0; i < width; i += LANES)
        put(normal + i, load(x, i, width) * scale);
    return scale;
}

bt_fault ISA(qk_norm_rope)(const bt_qk_norm_rope_args *args, const bt_launch *launch)
{
    bt_rope_args resolved = args->rope;
    const bt_rope_args *rope = &resolved;
    const bt_fault fault = bt_rope_resolve(&resolved);
    if (fault)
        return fault;
    const int64_t rows = rope->heads * rope->members, width = rope->width;
#pragma omp parallel for num_threads(threads_for(launch, rope->tokens *rows *width))
    for (int64_t token = 0; token < rope->tokens; token++) {
        rotation rotations[BT_MAX_HEAD_DIM / 2 / LANES];
        find_rotations(rope, rope->positions[token], rotations);
        for (int64_t row = token * rows; row < (token + 1) * rows; row++) {
            const int64_t member = row % rope->members;
            const reals x = reals_at(rope->x, rope->type, row * width);
            const reals y = reals_at(rope->y, rope->type, row * width);
            if (member >= rope->rotated) {
                memmove(y.data, x.data, width * bt_real_bytes(rope->type));
                continue;
            }
            const reals weight = floats(args->weights[member == rope->rotated - 1]);
            float normal[BT_MAX_HEAD_DIM];
            normalise(args, x, normal);
            for (int64_t i = 0; i < width; i += LANES)
                put(normal + i, get(normal + i) * (load(weight, i, width) + args->weight_offset));
            rotate(rope, rotations, floats(normal), y);
        }
    }
    return NULL;
}

/* Writes the token's dx, and adds its terms to the two rows of `d_weights`. */
static void differentiate_token(const bt_qk_norm_rope_backward_args *args,
                                const bt_rope_args *inverse, int64_t token, float *d_weights)
{
    const int64_t rows = inverse->heads * inverse->members, width = inverse->width;
    const float offset = args->forward.weight_offset;
    rotation rotations[BT_MAX_HEAD_DIM / 2 / LANES];
    find_rotations(inverse, inverse->positions[token], rotations);
    for (int64_t row = token * rows; row < (token + 1) * rows; row++) {
        const int64_t member = row % inverse->members, is_key = member == inverse->rotated - 1;
        const reals dy = reals_at(args->dy, inverse->type, row * width);
        const reals dx = reals_at(args->dx, inverse->type, row * width);
        if (member >= inverse->rotated) {
            memmove(dx.data, dy.data, width * bt_real_bytes(inverse->type));
            continue;
        }
        const reals weight = floats(args->forward.weights[is_key]);
        float normal[BT_MAX_HEAD_DIM], unrotated[BT_MAX_HEAD_DIM];
        float *d_weight = d_weights + is_key * BT_MAX_HEAD_DIM;
        const float scale =
            normalise(&args->forward, reals_at(inverse->x, inverse->type, row * width), normal);
        rotate(inverse, rotations, dy, floats(unrotated));
        vector products = {0};
        for (int64_t i = 0; i < width; i += LANES) {
            const vector term = load(floats(unrotated), i, width) * get(normal + i);
            put(d_weight + i, get(d_weight + i) + term);
            products += term * (load(weight, i, width) + offset);
        }
        const float slope = sum_of_lanes(products) / width;
        for (int64_t i = 0; i < width; i += LANES) {
            const vector d_normal =
                load(floats(unrotated), i, width) * (load(weight, i, width) + offset);
            store(dx, i, width, (d_normal - get(normal + i) * slope) * scale);
        }
    }
}

/* The tokens are cut into bands by the sizes alone, and each band makes sums of its own. */
bt_fault ISA(qk_norm_rope_backward)(const bt_qk_norm_rope_backward_args *args,
                                    const bt_launch *launch)
{
    enum { BAND_FLOATS = 2 * BT_MAX_HEAD_DIM };
    bt_rope_args inverse = args->forward.rope;
    inverse.inverse = true;
    bt_fault fault = bt_rope_resolve(&inverse);
    if (fault)
        return fault;
    const int64_t tokens = inverse.tokens;
    const int64_t bands = lesser(MAX_BANDS, bt_ceil_div(tokens, MIN_BAND_TOKENS));
    float *sums = memset(shared_scratch(launch), 0, bands * BAND_FLOATS * sizeof(float));
    const int threads =
        threads_for(launch, tokens * inverse.heads * inverse.members * inverse.width);
#pragma omp parallel for num_threads(threads)
    for (int64_t band = 0; band < bands; band++)
        for (int64_t token = tokens * band / bands; token < tokens * (band + 1) / bands; token++)
            differentiate_token(args, &inverse, token, sums + band * BAND_FLOATS);
    for (int64_t i = 0; i < 2 && !fault; i++) {
        bt_column_sum_args total = {BT_REAL_F32,
                                    bands,
                                    inverse.width,
                                    BAND_FLOATS,
                                    sums + i * BT_MAX_HEAD_DIM,
                                    args->d_weight_addends[i],
                                    args->d_weights[i]};
        fault = ISA(column_sum)(&total, launch);
    }
    return fault;
}
