/* The count of MoE layers, which scales the load-balancing loss. */
#include "base/config.h"
#include "nn/transformer_config.h"
#include "tests/unit/scratch.h"

static void the_count_is_that_of_the_layers_with_experts(void **state)
{
    (void)state;
    static const char *const configs[] = {
        "{}",
        "{\"first_k_dense_replace\": 3}",
        "{\"decoder_sparse_step\": 1}",
        "{\"decoder_sparse_step\": 1, \"mlp_only_layers\": [4, 0, 4, 40]}",
        "{\"decoder_sparse_step\": 3, \"mlp_only_layers\": [1, 2, 8, 2]}",
    };
    for (size_t i = 0; i < sizeof configs / sizeof *configs; i++) {
        bt_config *c = bt_config_create(json_loads(configs[i], 0, NULL));
        for (int layers = 1, count = 0; layers < 12; layers++) {
            count += bt_layer_has_experts(c, layers - 1);
            assert_int_equal(bt_layers_with_experts(c, layers), count);
        }
        bt_config_destroy(c);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_count_is_that_of_the_layers_with_experts)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
