/* Seeded calls of the public operations with any operands: each works or leaves a message. */
#include <string.h>

#include "blutrain/blutrain.h"
#include "tests/ops/harness.h"

enum { ROUNDS = 3000, CALLS = 4, VALUES = 6 };

static uint64_t state = 1;
static bt_value values[VALUES];

static int below(int end)
{
    state = state * 6364136223846793005U + 1442695040888963407U;
    return (int)((state >> 33) % (uint64_t)end);
}

static int any_number(void)
{
    static const int odd[] = {-9, -2, -1, 0, 9, INT32_MAX, INT32_MIN};
    return below(4) ? below(3) : odd[below(BT_COUNT(odd))];
}

static bt_shape any_shape(void)
{
    bt_shape shape = {.rank = below(40) ? below(6) : any_number()};
    for (int i = 0; i < BT_MAX_RANK; i++)
        shape.dims[i] = (bt_dim){below(60) ? 1 + below(3) : -below(2), below(9) ? 0 : below(12)};
    return shape;
}

static bt_value any_value(void)
{
    return below(30) ? values[below(VALUES)] : (bt_value)any_number();
}

static bt_value any_data(bt_graph *g, int index)
{
    static int32_t numbers[2 * 6561];
    const char name[] = {(char)('a' + index), 0};
    for (int i = 0; i < 16; i++)
        numbers[i] = any_number();
    bt_shape shape = any_shape();
    if (below(2))
        return bt_weight(g, name, shape, 1);
    return bt_data(g, below(40) ? below(BT_BOOL + 1) : any_number(), shape, numbers);
}

static bt_value any_layer(bt_graph *g, const bt_value *x, const int *n)
{
    const bt_window window = {{{n[0], n[1], n[2], n[3]}, {n[3], n[2], n[1], n[0]}}};
    const bt_batch_norm_state statistics = {x[1], x[1], x[2], x[2]};
    const bt_dim dim = {n[0] % 16, BT_ROLE_NONE};
    switch (below(19)) {
    case 0:
        return bt_affine(g, x[0], x[1], n[1] ? BT_NONE : x[2], n[0]);
    case 1:
        return bt_nonlinearity(g, x[0], n[0] + 0U + n[1]);
    case 2:
        return bt_layer_norm(g, x[0], x[1], x[2], n[0]);
    case 3:
        return bt_embedding(g, x[0], x[1]);
    case 4:
        return bt_attention(g, x[0], n[0], n[1] / 2.0);
    case 5:
        return bt_rope(g, x[0], x[1], (bt_rope_settings){n[0], n[1], n[2], n[3]});
    case 6:
        return bt_convolve(g, x[0], x[1], BT_NONE, window);
    case 7:
        return bt_max_pool(g, x[0], window);
    case 8:
        return bt_average_pool(g, x[0], window);
    case 9:
        return bt_batch_norm(g, x[0], statistics, 1e-5, n[0]);
    case 10:
        return bt_lstm_layer(g, "lstm", x[0], dim.size, n[1]);
    case 11:
        return bt_cross_entropy(g, x[0], x[1], BT_NONE);
    case 12:
        return bt_linear(g, "linear", x[0], any_shape(), (bt_linear_options){1, n[0]});
    case 13:
        return bt_convolution_layer(g, "convolution", x[0], dim, (bt_window){{{.size = n[1] % 8}}});
    case 14:
        return bt_batch_norm_layer(g, "batch", x[0], n[0]);
    case 15:
        return bt_rms_norm_layer(g, "norm", x[0], n[0]);
    case 16:
        return bt_dropout(g, "dropout", x[0], n[0] / 2.0);
    case 17:
        return bt_head_loss(g, x[0], x[1], x[2], bt_constant(g, 1));
    default:
        return bt_route(g, x[0], n[0]).gates;
    }
}

static bt_value any_call(bt_graph *g)
{
    static bt_value (*const binary[])(bt_graph *, bt_value, bt_value) = {
        bt_add,           bt_multiply,          bt_divide, bt_maximum, bt_less,
        bt_squared_error, bt_mean_cross_entropy};
    bt_value x[3];
    int n[4];
    for (int i = 0; i < 4; i++)
        x[i % 3] = any_value(), n[i] = any_number();
    switch (below(30)) {
    case 0:
        return binary[below(BT_COUNT(binary))](g, x[0], x[1]);
    case 1:
        return bt_power(g, x[0], n[0]);
    case 2:
        return bt_cast(g, x[0], n[0] + 0U + n[1] + n[2]);
    case 3:
        return bt_select(g, x[0], x[1], x[2]);
    case 4:
        return bt_mean(g, x[0], n[0], n[1]);
    case 5:
        return bt_max(g, x[0], n[0], n[1]);
    case 6:
        return bt_argmax(g, x[0], n[0]);
    case 7:
        return bt_broadcast(g, x[0], any_shape());
    case 8:
        return bt_transpose(g, x[0], n[0], n[1]);
    case 9:
        return bt_reshape(g, x[0], any_shape());
    case 10:
        return bt_concatenate(g, x[0], x[1], n[0]);
    case 11:
        return bt_slice(g, x[0], n[0], n[1], n[2]);
    case 12:
        return bt_take(g, x[0], n[0], x[1]);
    case 13:
        return bt_pick(g, x[0], n[0], x[1]);
    case 14:
        return bt_matmul(g, x[0], x[1], n[0]);
    case 15:
        return bt_softmax(g, x[0], n[0]);
    case 16:
        return bt_full(g, n[0], any_shape(), n[1]);
    default:
        return any_layer(g, x, n);
    }
}

static void no_call_aborts(void **unused)
{
    (void)unused;
    int refused = 0;
    for (int round = 0; round < ROUNDS; round++) {
        bt_graph *g;
        bt_error err = {0};
        assert_int_equal(bt_eager_open("cpu", 1, &g, &err), BT_OK);
        bt_enable_dropout(g, 1 + below(3));
        for (int i = 0; i < VALUES; i++)
            values[i] = any_data(g, i);
        bt_value last = BT_NONE;
        for (int calls = 1 + below(CALLS); calls > 0; calls--) {
            last = any_call(g);
            values[below(VALUES)] = last;
        }
        bt_backward(g, bt_sum_all(g, last));
        bt_assign_adamw(g, 0.1, (bt_adamw_settings){.beta1 = 0.9, .beta2 = 0.9, .epsilon = 1e-8});
        bool failed = bt_eager_reset(g, &err) != BT_OK;
        assert_true(failed ? strlen(err.message) > 10 : last != BT_NONE);
        refused += failed;
        bt_eager_close(g);
    }
    assert_in_range(refused, ROUNDS / 2, ROUNDS - ROUNDS / 50);
}

static bt_dim sized(int64_t size)
{
    return (bt_dim){size, BT_ROLE_NONE};
}

static bt_value ids(bt_graph *g, bt_shape shape, double value)
{
    return bt_full(g, BT_I32, shape, value);
}

static bt_value past_a_limit(bt_graph *g, int which)
{
    const bt_dim one = sized(1), two = sized(2), many = sized(4096);
    bt_value qkv = bt_full(g, BT_F32, BT_DIMS(one, two, one, sized(3), many), 1);
    bt_value x = bt_full(g, BT_F32, BT_DIMS(one, two), 1);
    bt_routing routing = {x, ids(g, BT_DIMS(one, two), 4000), BT_NONE};
    switch (which) {
    case 0:
        return bt_rope(g, qkv, ids(g, BT_DIMS(one, two), 1), (bt_rope_settings){.base = 100});
    case 1:
        return bt_attention(g, qkv, BT_MASK_CAUSAL, 0);
    case 2:
        return bt_route(g, bt_full(g, BT_F32, BT_DIMS(one, two, many), 1), 2).gates;
    default:
        return bt_experts(g, x, routing, bt_weight(g, "up", BT_DIMS(many, one, two, two), 1),
                          bt_weight(g, "down", BT_DIMS(many, two, one), 1));
    }
}

/* Eager mode runs a node as it is added, and these kernels have arrays of a fixed size. */
static void limits_are_checked_before_a_kernel_runs(void **unused)
{
    (void)unused;
    for (int which = 0; which < 4; which++) {
        bt_graph *g;
        bt_error err = {0};
        assert_int_equal(bt_eager_open("cpu", 1, &g, &err), BT_OK);
        assert_int_equal(past_a_limit(g, which), BT_NONE);
        assert_int_equal(bt_eager_reset(g, &err), BT_BAD_INPUT);
        assert_non_null(strstr(err.message, "4096"));
        bt_eager_close(g);
    }
}

static void a_target_past_the_vocabulary_has_no_loss(void **unused)
{
    (void)unused;
    bt_graph *g;
    bt_error err = {0};
    assert_int_equal(bt_eager_open("cpu", 1, &g, &err), BT_OK);
    bt_shape square = BT_DIMS(sized(3), sized(3));
    bt_value loss = bt_head_loss(g, bt_weight(g, "x", square, 1), bt_weight(g, "head", square, 1),
                                 ids(g, BT_DIMS(sized(3)), 1e8), bt_constant(g, 1));
    float value = -1;
    assert_int_equal(bt_read(g, loss, &value, sizeof value, &err), BT_OK);
    assert_true(value == 0);
    bt_eager_close(g);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_call_aborts),
        cmocka_unit_test(limits_are_checked_before_a_kernel_runs),
        cmocka_unit_test(a_target_past_the_vocabulary_has_no_loss),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
