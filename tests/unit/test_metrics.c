#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/metrics.h"
#include "tests/unit/scratch.h"

static void names_are_escaped_and_values_that_json_lacks_are_null(void **state)
{
    (void)state;
    const bt_named_metric metrics[] = {{"a\"b\\", 0.5}, {"loss", NAN}};
    bt_metric_list list = {0};
    char *members;
    assert_ok(bt_metric_list_add(&list, "validation/", metrics, BT_COUNT(metrics), &test_error));
    assert_ok(bt_metric_list_to_json(&list, &members, &test_error));
    assert_string_equal(members, "\"validation/a\\\"b\\\\\": 0.5, \"validation/loss\": null");
    free(members);
    bt_metric_list_clear(&list);
}

static void names_that_would_corrupt_a_line_are_refused(void **state)
{
    (void)state;
    char too_long[BT_METRIC_NAME_BYTES_MAX + 2] = "";
    memset(too_long, 'x', sizeof too_long - 1);
    const char *const cases[][2] = {
        {"", "needs a name"},       {"a\nb", "needs a name"}, {"\xff", "needs a name"},
        {too_long, "needs a name"}, {"step", "two metrics"},  {"first", "two metrics"},
    };
    for (size_t i = 0; i < BT_COUNT(cases); i++) {
        bt_named_metric metrics[] = {{"first", 1}, {cases[i][0], 2}};
        char *members;
        assert_refused(
            bt_metric_list_to_json(&(bt_metric_list){metrics, .count = 2}, &members, &test_error),
            cases[i][1]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(names_are_escaped_and_values_that_json_lacks_are_null),
        cmocka_unit_test(names_that_would_corrupt_a_line_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
