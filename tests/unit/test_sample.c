#include <math.h>

#include "infer/sample.h"
#include "tests/unit/scratch.h"

enum { TOKENS = 4, DRAWS = 20000 };

static void expect_shares(bt_sampling sampling, const double expected[TOKENS])
{
    const float logits[TOKENS] = {logf(0.15F), logf(0.5F), logf(0.05F), logf(0.3F)};
    bt_candidate scratch[TOKENS];
    double shares[TOKENS] = {0};
    for (int draw = 0; draw < DRAWS; draw++)
        shares[bt_sample(logits, TOKENS, &sampling, draw, scratch)] += 1.0 / DRAWS;
    for (int token = 0; token < TOKENS; token++)
        assert_float_equal(shares[token], expected[token], expected[token] > 0 ? 0.012 : 0);
}

static void tokens_are_drawn_in_proportion_from_those_that_are_kept(void **state)
{
    (void)state;
    expect_shares((bt_sampling){1, .top_p = 1}, (double[]){0.15, 0.5, 0.05, 0.3});
    expect_shares((bt_sampling){0.5, .top_p = 1}, (double[]){0.0616, 0.6849, 0.0068, 0.2466});
    expect_shares((bt_sampling){1, .top_p = 0.79}, (double[]){0, 0.625, 0, 0.375});
    expect_shares((bt_sampling){1, .top_p = 0.81}, (double[]){0.1579, 0.5263, 0, 0.3158});
    /* Top-p counts among those that top-k leaves. */
    expect_shares((bt_sampling){1, .top_k = 2, .top_p = 0.6}, (double[]){0, 1, 0, 0});
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(tokens_are_drawn_in_proportion_from_those_that_are_kept),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
