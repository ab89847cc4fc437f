/* What tracing refuses, and what the passes promise of memory. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "blutrain/math.h"
#include "blutrain/nn.h"
#include "graph/autodiff.h"
#include "ops/ops.h"
#include "passes/compile.h"
#include "state/model.h"

static bt_error err;
static const bt_dim rows = {6, BT_ROLE_BATCH}, embed = {8, BT_ROLE_EMBED};

static bt_graph *new_graph(void)
{
    bt_graph *g;
    assert_int_equal(bt_graph_create(BT_PRECISION_BF16, &g, &err), BT_OK);
    return g;
}

static void assert_refused(bt_graph *g, const char *words)
{
    bt_program *program;
    assert_int_equal(bt_compile(g, &(bt_compile_options){.name = "test"}, &program, &err),
                     BT_BAD_INPUT);
    if (!strstr(err.message, words))
        fail_msg("'%s' lacks '%s'", err.message, words);
}

static void the_first_mistake_is_reported_with_its_place(void **state)
{
    (void)state;
    bt_graph *g = new_graph();
    bt_value x = bt_input(g, "x", BT_BF16, BT_DIMS(rows, embed));
    bt_block_begin(g, "layer", 3);
    bt_value y = bt_linear(g, "wider", x, BT_DIMS({8, BT_ROLE_FFN}), (bt_linear_options){1, true});
    y = bt_add(g, x, y);
    assert_int_equal(bt_rms_norm_layer(g, "norm", y, 1e-5), BT_NONE);
    assert_refused(g, "in layer.3.*: bt_add cannot broadcast bf16[batch 6, embed 8] against "
                      "bf16[batch 6, ffn 8]");
}

static void misuse_is_refused(void **state)
{
    (void)state;
    bt_graph *g = new_graph();
    bt_weight(g, "twice", BT_DIMS(embed), 1);
    bt_coefficients(g, "twice", BT_DIMS(embed), 1);
    assert_refused(g, "the name twice is taken");

    bt_scope_begin(g = new_graph(), "open");
    assert_refused(g, "never ended");

    const bt_dim vast = {1LL << 40, BT_ROLE_NONE};
    bt_weight(g = new_graph(), "vast", BT_DIMS(vast, vast), 1);
    assert_refused(g, "over 2^44 elements");

    bt_value table = bt_weight(g = new_graph(), "table", BT_DIMS(rows, embed), 1);
    bt_embedding(g, table, table);
    assert_refused(g, "embedding");

    bt_value stored = bt_input(g = new_graph(), "stored", BT_F32, BT_DIMS(embed));
    bt_overwrite(g, stored, bt_times(g, stored, 2));
    bt_output(g, "old", bt_times(g, stored, 3));
    assert_refused(g, "stored cannot be updated in place");
}

static void a_node_that_is_changed_in_place_must_be_refreshed(void **state)
{
    (void)state;
    bt_graph *g = new_graph();
    bt_value x = bt_input(g, "x", BT_F32, BT_DIMS(rows, embed)), y = bt_add(g, x, x);
    g->types.items[x].shape.dims[0].size = g->types.items[y].shape.dims[0].size = 3;
    bt_output(g, "y", y);
    assert_refused(g, "has the extents of other operands");
}

static bt_program *compile_gpt2(bt_recompute recompute, bool fuse)
{
    static const char text[] = "{name: test, output: /, data.train: /, train.steps: 1, "
                               "model: {preset: gpt2-124m, vocab: 50304}}";
    bt_spec *spec;
    assert_int_equal(bt_spec_parse_stored(text, sizeof text - 1, &spec, &err), BT_OK);
    bt_model model;
    assert_int_equal(bt_model_from_spec(&spec->model, &model, &err), BT_OK);
    bt_graph *g = new_graph();
    bt_shape tokens = bt_token_shape(64, 1024); /* its logits are past 2^31 */
    bt_prediction prediction = bt_model_trace(&model, g, tokens);
    bt_spec_destroy(spec);
    bt_value targets = bt_input(g, "targets", BT_I32, tokens);
    bt_value loss = bt_head_loss(g, prediction.hidden, prediction.head, targets, bt_constant(g, 1));
    bt_output(g, "loss", loss);
    bt_differentiate(g, loss, BT_NONE);
    bt_program *program;
    bt_compile_options options = {"test", BT_TARGET_CUDA, .recompute = recompute, .fuse = fuse};
    assert_int_equal(bt_compile(g, &options, &program, &err), BT_OK);
    return program;
}

static size_t most_live_bytes(const bt_program *program)
{
    size_t most = 0;
    BT_EACH(born, program->buffers) {
        size_t live = 0;
        BT_EACH(other, program->buffers) {
            if (other->first > born->first || other->last < born->first)
                continue;
            live += other->bytes;
            assert_true(other == born || other->offset >= born->offset + born->bytes ||
                        born->offset >= other->offset + other->bytes);
        }
        most = BT_MAX(most, live);
    }
    return most;
}

static void arenas_are_sound_tight_and_shrink_with_recompute(void **state)
{
    (void)state;
    /* A layer keeps 16 widths of bf16 for each token; `cheap` 10 of them, and `block` 1. */
    const double widths_kept[] = {16, 10, 1}, width_bytes = 12.0 * 64 * 1024 * 768 * 2;
    for (bt_recompute policy = BT_RECOMPUTE_NONE; policy <= BT_RECOMPUTE_BLOCK; policy++) {
        bt_program *program = compile_gpt2(policy, true);
        double arena = (double)program->arena_bytes[BT_ARENA_SCRATCH];
        assert_true(arena <= 1.1 * (double)most_live_bytes(program));
        assert_true(arena >= widths_kept[policy] * width_bytes);
        assert_true(arena <= (widths_kept[policy] + 1.6) * width_bytes);
        bt_program_destroy(program);
    }
}

static int count_of(const bt_program *program, const bt_op *op)
{
    int count = 0;
    BT_EACH(node, program->graph->nodes)
        count += node->op == op;
    return count;
}

static void fusion_leaves_no_addition_or_activation(void **state)
{
    (void)state;
    const bt_op *const fusible[] = {&bt_op_add, &bt_op_activation, &bt_op_activation_backward};
    bt_program *plain = compile_gpt2(BT_RECOMPUTE_NONE, false),
               *fused = compile_gpt2(BT_RECOMPUTE_NONE, true);
    for (size_t i = 0; i < BT_COUNT(fusible); i++) {
        assert_true(count_of(plain, fusible[i]) >= 12);
        assert_int_equal(count_of(fused, fusible[i]), 0);
    }
    bt_program_destroy(plain);
    bt_program_destroy(fused);
}

static void sums_merge_only_over_neighbouring_dims(void **state)
{
    (void)state;
    static const struct {
        int dims[3];
        bool keep[3];
        int sums;
        const char *last;
    } cases[] = {
        {{3, 2, 1}, {true, true, true}, 1, "abcd:bf16 -> a111:f32"},
        {{-1, -1, -1}, {false, false, false}, 1, "abcd:bf16 -> a:f32"},
        {{1, 1, 0}, {false, true, false}, 1, "abcd:bf16 -> 1d:f32"},
        {{3, 1, 0}, {true, true, true}, 2, "abcd:f32 -> 11cd:f32"},
        {{0, 2, 0}, {false, false, true}, 3, "ab:f32 -> 1b:f32"},
    };
    for (size_t i = 0; i < BT_COUNT(cases); i++) {
        bt_graph *g = new_graph();
        bt_value x =
            bt_input(g, "x", BT_BF16, BT_DIMS(rows, {3, BT_ROLE_NONE}, {5, BT_ROLE_NONE}, embed));
        for (int step = 0; step < 3; step++)
            x = bt_sum(g, x, cases[i].dims[step], cases[i].keep[step]);
        bt_output(g, "y", x);
        bt_merge_sums(g);
        bt_prune(g);
        assert_int_equal(g->nodes.count, cases[i].sums);
        assert_string_equal(g->nodes.items[g->nodes.count - 1].form.signature, cases[i].last);
        bt_graph_destroy(g);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_first_mistake_is_reported_with_its_place),
        cmocka_unit_test(misuse_is_refused),
        cmocka_unit_test(a_node_that_is_changed_in_place_must_be_refreshed),
        cmocka_unit_test(arenas_are_sound_tight_and_shrink_with_recompute),
        cmocka_unit_test(fusion_leaves_no_addition_or_activation),
        cmocka_unit_test(sums_merge_only_over_neighbouring_dims),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
