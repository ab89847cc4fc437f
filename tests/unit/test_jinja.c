/* The template engine: Jinja's own results, the limits, and seeded fuzzing, which `make
 * test-sanitizers` runs under ASan. */
#include <stdlib.h>

#include "base/json_data.h"
#include "tests/unit/scratch.h"
#include "tokenizer/jinja/jinja.h"

static bt_bump_arena arena;
static bt_jinja_output output;

static bt_var load_vectors(const char *path)
{
    bt_text text = {0};
    bt_var vectors;
    assert_ok(
        bt_text_read_file(path ? path : repository_path("tests/data/template_vectors.json").text,
                          1024, &text, &test_error));
    assert_ok(bt_json_parse_once(text.items, text.count, &arena, &vectors, &test_error));
    free(text.items);
    return vectors;
}

static bt_status render(bt_var source, bt_var variables)
{
    bt_jinja *template;
    struct tm now;
    localtime_r(&(time_t){time(NULL)}, &now);
    bt_status status = bt_jinja_parse(source.text, source.count, &template, &test_error);
    if (status == BT_OK)
        status = bt_jinja_render(template, variables, &now, false, &output, &test_error);
    bt_jinja_destroy(template);
    return status;
}

/* A null is expected where Jinja raises. tests/peers sets BT_TEST_VECTORS to published templates.
 */
static void templates_render_as_in_jinja(void **state)
{
    (void)state;
    bt_var vectors = load_vectors(getenv("BT_TEST_VECTORS"));
    bt_var cases = bt_var_get(vectors, "cases"), variables = bt_var_get(vectors, "variables");
    int wrong = 0;
    assert_true(cases.count > 100);
    for (size_t i = 0; i < cases.count; i++) {
        bt_var source = bt_var_get(cases.items[i], "source"),
               name = bt_var_get(cases.items[i], "name");
        for (size_t j = 0; j < variables.count; j++) {
            bt_var expected = bt_var_get(cases.items[i], "expected").items[j];
            bt_status status = render(source, variables.items[j]);
            bt_var got = status == BT_OK ? bt_var_string(output.text.items, output.text.count)
                                         : bt_var_text(test_error.message);
            if (expected.kind == BT_VAR_NONE ? status == BT_BAD_INPUT
                                             : status == BT_OK && bt_var_same_string(got, expected))
                continue;
            name = name.kind ? name : source;
            print_message("%.*s, with variables %zu, gives\n%.*s\nand not\n%.*s\n", (int)name.count,
                          name.text, j, (int)got.count, got.text, (int)expected.count,
                          expected.count ? expected.text : "");
            wrong++;
        }
    }
    assert_int_equal(wrong, 0);
}

static void what_is_not_implemented_is_refused_by_name(void **state)
{
    (void)state;
    const char *const cases[][2] = {
        {"\n{% include 'secret.txt' %}", "line 2: the tag include is not supported"},
        {"{% call f() %}{% endcall %}", "the tag call"},
        {"{{ 'a' | wordwrap }}", "the filter wordwrap"},
        {"{{ 1 is escaped }}", "the test escaped"},
        {"{{ 'a'.zfill(3) }}", "the string method zfill"},
        {"{{ 'a'.find('a', 1) }}", "find with these arguments"},
        {"{{ cycler(1) }}", "the function cycler"},
        {"{{ '%5s' % 1 }}", "the format '%5s'"},
        {"{{ 2 ** 64 }}", "above 64 bits"},

        {"{% for x in [] recursive %}{% endfor %}", "a recursive loop"},
        {"{{ ''.__class__.__mro__ }}", "'__class__' is undefined"},
    };
    for (size_t i = 0; i < BT_COUNT(cases); i++)
        assert_refused(render(bt_var_text(cases[i][0]), bt_var_dict(NULL, 0)), cases[i][1]);
}

#define DOUBLED(start, doubling)                                                                   \
    "{% set n = namespace(v=" start ") %}{% for i in range(99) %}{% set n.v = " doubling           \
    " %}{% endfor %}"

static void runaway_templates_are_stopped(void **state)
{
    (void)state;
    const char *const cases[][2] = {
        {"{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
         "steps"},
        {"{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "levels"},
        {DOUBLED("'a'", "n.v ~ n.v"), "MiB of memory"},
        {DOUBLED("[]", "[n.v, n.v]") "{{ n.v == n.v }}", "steps"},
        {"{% set n = namespace(v=[]) %}{% for i in range(9999) %}{% set n.v = [n.v] %}{% endfor "
         "%}{{ n.v | tojson }}",
         "levels"},
        {"{{ 'ab' * 999999999999 }}", "MiB of memory"},
        {"{% set s = 'a' * 9999 %}{% for i in range(99999) %}{{ s }}{% endfor %}", "MiB of output"},
        {"{{ range(1, 2, 0) }}", "100000 items"},
    };
    for (size_t i = 0; i < BT_COUNT(cases); i++)
        assert_refused(render(bt_var_text(cases[i][0]), bt_var_dict(NULL, 0)), cases[i][1]);
    static char deep[100000] = "{{";
    for (const char *filler = "([-"; *filler; filler++) {
        memset(deep + 3, *filler, sizeof deep - 4);
        deep[2] = ' ';
        assert_int_equal(render(bt_var_text(deep), bt_var_dict(NULL, 0)), BT_BAD_INPUT);
    }
}

/* Joins the start of one vector to the end of another, and damages every second result. */
static void spliced_and_damaged_templates_survive(void **state)
{
    (void)state;
    bt_var vectors = load_vectors(NULL), cases = bt_var_get(vectors, "cases");
    unsigned seed = 1;
    int rendered = 0;
    for (int round = 0; round < 30 * fuzz_rounds(); round++) {
        bt_var a = bt_var_get(cases.items[(unsigned)rand_r(&seed) % cases.count], "source");
        bt_var b = bt_var_get(cases.items[(unsigned)rand_r(&seed) % cases.count], "source");
        const char *joint = &" |.[("[rand_r(&seed) % 5];
        const char *cut = memrchr(a.text, *joint, a.count), *rest = memchr(b.text, *joint, b.count);
        bt_path spliced =
            bt_path_format("%.*s%.*s", cut ? (int)(cut - a.text) : (int)a.count, a.text,
                           rest ? (int)(b.text + b.count - rest) : 0, rest ? rest : "");
        size_t size = strlen(spliced.text);
        char *damaged = round % 2 && size ? damaged_copy(spliced.text, &size, &seed) : NULL;
        const char *source = damaged ? damaged : spliced.text;
        bt_status status = render(bt_var_string(source, bt_utf8_valid_length(source, size)),
                                  *bt_var_get(vectors, "variables").items);
        assert_true(status == BT_OK || status == BT_BAD_INPUT);
        assert_true(status != BT_OK || bt_utf8_valid_length(output.text.items, output.text.count) ==
                                           output.text.count);
        rendered += status == BT_OK;
        free(damaged);
    }
    assert_true(rendered > 3 * fuzz_rounds());
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(templates_render_as_in_jinja),
        SCRATCH_TEST(what_is_not_implemented_is_refused_by_name),
        SCRATCH_TEST(runaway_templates_are_stopped),
        SCRATCH_TEST(spliced_and_damaged_templates_survive),
    };
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    bt_jinja_output_release(&output);
    bt_bump_release(&arena);
    return failures;
}
