#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/array.h"
#include "spec/reference.h"
#include "spec/spec.h"
#include "tests/unit/scratch.h"

#define DATA_AND_STEPS "data: {train: input.txt}\ntrain: {steps: 10}\n"
#define MINIMAL "model: gpt2-tiny\n" DATA_AND_STEPS
#define SET(...) ((const char *const[]){__VA_ARGS__, NULL})

static bt_status load_file(const char *path, const char *const *overrides, bt_spec **spec)
{
    size_t count = 0;
    while (overrides && overrides[count])
        count++;
    scratch_write_text("input.txt", "text");
    return bt_spec_load(path, overrides, count, spec, &test_error);
}

static bt_spec *load(const char *text, const char *const *overrides)
{
    bt_spec *spec;
    scratch_write_text("job.yaml", text);
    assert_ok(load_file("job.yaml", overrides, &spec));
    return spec;
}

static void expect_refusal(const char *text, const char *const *overrides, const char *words)
{
    bt_spec *spec;
    scratch_write_text("job.yaml", text);
    assert_refused(load_file("job.yaml", overrides, &spec), words);
    assert_null(spec);
}

/* Checks lines of the formatted spec, that it reads back the same, and destroys it. */
static void expect_lines(bt_spec *spec, const char *const *lines)
{
    char *text, *again;
    bt_spec *stored;
    assert_ok(bt_spec_format(spec, &text, &test_error));
    for (; *lines; lines++)
        assert_contains(text, bt_path_format("%s\n", *lines).text);
    assert_ok(bt_spec_parse_stored(text, strlen(text), &stored, &test_error));
    assert_ok(bt_spec_format(stored, &again, &test_error));
    assert_string_equal(text, again);
    free(text);
    free(again);
    bt_spec_destroy(spec);
    bt_spec_destroy(stored);
}

static void defaults_follow_the_architecture(void **state)
{
    (void)state;
    expect_lines(load(MINIMAL, NULL),
                 SET("name: \"job\"", "/runs/job\"", "hidden: 1024", "head_width: 64", "tied: true",
                     "sequence: 256", "batch: 32", "lr: 0.0006", "ranks: 1", "tokenizer: null"));
    expect_lines(load("model: {arch: llama, layers: 2, width: 128, heads: 4}\n" DATA_AND_STEPS,
                      SET("data.sequence=48", "resources.gpus_per_node=4", "eval.batches=all")),
                 SET("hidden: 384", "bias: false", "activation: swiglu", "tied: false",
                     "vocab: auto", "context: 48", "ranks: 4", "batches: all"));
    expect_lines(
        load(MINIMAL, SET("model=llama-1b", "model.layers=2", "parallel=auto")),
        SET("layers: 2", "kv_heads: 8", "hidden: 8192", "tied: true", "rope_base: 500000"));
}

static void numbers_and_times_are_read_as_people_write_them(void **state)
{
    (void)state;
    const char *const cases[][2] = {
        {"optimizer.lr=3e-4", "lr: 0.0003"},
        {"optimizer.lr=3.0e-4", "lr: 0.0003"},
        {"optimizer.eps=1e-9", "eps: 1.0e-09"},
        {"train.steps=1.0e4", "steps: 10000"},
        {"train.steps=1_000", "steps: 1000"},
        {"optimizer.betas=[0.8, 0.99]", "betas: [0.8, 0.99]"},
        {"checkpoint.every=12:00:00", "every: 43200s"},
        {"checkpoint.every=1h30m", "every: 5400s"},
        {"data.shuffle=No", "shuffle: false"},
        {"name=a \"b\": #\\", "name: \"a \\\"b\\\": #\\\\\""},
    };
    for (size_t i = 0; i < BT_COUNT(cases); i++)
        expect_lines(load(MINIMAL, SET(cases[i][0])), SET(cases[i][1]));
}

static void mistakes_are_named_with_their_line(void **state)
{
    (void)state;
    const char *const cases[][2] = {
        {MINIMAL "optimizer:\n  lr: 3e-4x\n", "job.yaml:5: optimizer.lr: expected a number"},
        {MINIMAL "optimizer:\n  warmpu: 3\n", ":5: unknown key 'optimizer.warmpu'; the nearest "
                                              "known key is 'optimizer.warmup'"},
        {MINIMAL "lr: 3\n", "nearest known key is 'optimizer.lr'"},
        {MINIMAL "train: {steps: 4}\n", "job.yaml:4: train.steps is set twice"},
        {MINIMAL "eval: 4\n", "eval is a section"},
        {MINIMAL "seed: [1]\n", "not this list"},
        {MINIMAL "seed: 1.5\n", "a whole number"},
        {MINIMAL "eval:\n\tevery: 1\n", "job.yaml:5: this is not valid YAML"},
        {MINIMAL "name: caf\xe9 x\n", "job.yaml:4: "},
        {MINIMAL "name: ../up\n", "without slashes"},
        {MINIMAL "---\nseed: 1\n", "one document"},
        {MINIMAL "version: 2\n", "a newer BluTrain"},
        {MINIMAL "parallel: {pipeline: 8}\n", "4 layers are too few for 8 stages"},
        {MINIMAL "optimizer: {name: lion}\n", "muon"},
        {MINIMAL "resources: {launcher: pbs}\n", "expected auto, local or slurm"},
        {MINIMAL "resources: {partition: 'a --time=9'}\n", "without spaces"},
        {MINIMAL "resources: {account: \"a\\nreboot\"}\n", "without spaces"},
        {MINIMAL "resources: {env: {'A B': 1}}\n", "a list of NAME=VALUE"},
        {MINIMAL "resources: {sbatch_args: [other.sh]}\n", "long options"},
        {MINIMAL "resources: {time: 90}\n", "such as 30m"},
        {MINIMAL "resources: {nodes: 2, ranks: 3}\n", "cannot share 3 ranks"},
        {MINIMAL "resources: {nodes: 2, min_nodes: 3}\n", "above resources.nodes"},
        {MINIMAL "model.kv_heads: 3\n", "job.yaml:4: model.kv_heads: 3 must divide the 4 heads"},
        {MINIMAL "model.width: 2048\n", "the limit is 256"},
        {MINIMAL "model: {arch: llama, width: 12}\n", "an even size"},
        {MINIMAL "data.sequence: 257\n", "beyond the model's context of 256"},
        {MINIMAL "data.validation: missing*.txt\n", "no file matches"},
        {MINIMAL "optimizer.schedule: wsd\n", "needs optimizer.decay_steps"},
        {MINIMAL "parallel.data: 2\nresources.ranks: 4\n", "differs from resources.ranks"},
        {DATA_AND_STEPS, "the model is missing"},
        {"model: gpt2-tiny\ndata: {train: input.txt}\n", "train.steps: this key is missing"},
        {"just words", "`bt init` prints one"},
    };
    for (size_t i = 0; i < BT_COUNT(cases); i++)
        expect_refusal(cases[i][0], NULL, cases[i][1]);
    expect_refusal(MINIMAL, SET("seed"), "expected KEY=VALUE");
}

static void nesting_and_aliases_are_bounded(void **state)
{
    (void)state;
    static char deep[100000] = "seed: ";
    memset(deep + 6, '[', sizeof deep - 7);
    expect_refusal(deep, NULL, "at most 16 levels");
    expect_refusal(MINIMAL "data.validation: &loop [*loop]\n", NULL, "a flat list");
    expect_refusal("data: &loop {train: *loop}\n", NULL, "a flat list");
    expect_lines(load(MINIMAL "eval: {every: &often 7}\ncheckpoint: {keep: *often}\n", NULL),
                 SET("keep: 7"));
}

static void encodings_give_the_same_spec(void **state)
{
    (void)state;
    expect_lines(load("\xef\xbb\xbfseed: 7\r\n" MINIMAL "---", NULL), SET("seed: 7"));
    expect_lines(load("{\"name\": \"\\ud83e\\udd99\", \"model\": \"gpt2-tiny\", "
                      "\"data\": {\"train\": \"input.txt\"}, \"train\": {\"steps\": 1}}",
                      NULL),
                 SET("name: \"🦙\""));
    const char text[] = MINIMAL "seed: 7";
    for (int big = 0; big < 2; big++) {
        char wide[2 * sizeof text] = {(char)(0xff - big), (char)(0xfe + big)};
        for (size_t i = 0; text[i]; i++)
            wide[2 + 2 * i + big] = text[i];
        for (size_t skipped = 0; skipped <= 2; skipped += 2) {
            bt_spec *spec;
            scratch_write("job.yaml", wide + skipped, sizeof wide - skipped);
            assert_ok(load_file("job.yaml", NULL, &spec));
            expect_lines(spec, SET("seed: 7"));
        }
    }
}

static void paths_start_from_where_they_were_written(void **state)
{
    (void)state;
    assert_ok(bt_folder_create("specs", &test_error));
    scratch_write_text("specs/b.txt", "b");
    scratch_write_text("specs/a.txt", "a");
    scratch_write_text("specs/job.yaml", "model: gpt2-tiny\ntrain.steps: 1\n"
                                         "data.train: ['*.txt', ../input.txt]\n");
    bt_spec *spec;
    assert_ok(load_file("specs/job.yaml", SET("output=out/"), &spec));
    char *here = getcwd(NULL, 0);
    const char *const expected[] = {"specs/a.txt", "specs/b.txt", "input.txt"};
    assert_int_equal(spec->data.train.count, BT_COUNT(expected));
    for (size_t i = 0; i < BT_COUNT(expected); i++)
        assert_string_equal(spec->data.train.items[i],
                            bt_path_format("%s/%s", here, expected[i]).text);
    assert_string_equal(spec->output, bt_path_format("%s/out", here).text);
    free(here);
    bt_spec_destroy(spec);
}

static void later_layers_win(void **state)
{
    (void)state;
    scratch_write_text("site.yaml", "seed: 2\neval: {every: 2, batches: 2}\ncheckpoint.keep: 2\n");
    scratch_write_text("config.yaml", "seed: 3\neval: {every: 3, batches: 3}\n");
    expect_lines(load(MINIMAL "seed: 4\neval.every: 4\n", SET("seed=5")),
                 SET("keep: 2", "batches: 3", "every: 4", "seed: 5"));
}

static void model_from_gives_the_model_alone(void **state)
{
    (void)state;
    bt_spec *base = load(MINIMAL, SET("model.layers=3", "model.bias=false", "seed=9"));
    char *text;
    assert_ok(bt_spec_format(base, &text, &test_error));
    assert_ok(bt_folder_create("base", &test_error));
    scratch_write_text("base/spec.yaml", text);
    expect_lines(load("model: {from: base, dropout: 0.1}\n" DATA_AND_STEPS, NULL),
                 SET("layers: 3", "bias: false", "dropout: 0.1", "seed: 1", "preset: null"));
    expect_lines(load(text, SET("model.from=pruned")), SET("layers: 3"));
    expect_refusal("model: {from: nowhere}\n" DATA_AND_STEPS, NULL, "nowhere does not exist");
    free(text);
    bt_spec_destroy(base);
}

static bt_status resume_with(const char *override, bool allow_change)
{
    bt_spec *before = load(MINIMAL, NULL), *after = load(MINIMAL, SET(override));
    bt_status status = bt_spec_check_resume(before, after, allow_change, &test_error);
    bt_spec_destroy(before);
    bt_spec_destroy(after);
    return status;
}

static void resuming_guards_what_changes_the_run(void **state)
{
    (void)state;
    assert_ok(resume_with("train.steps=20", false));
    assert_ok(resume_with("resources.ranks=2", false));
    assert_ok(resume_with("model.vocab=auto", false));
    assert_refused(resume_with("model.layers=5", true), "model.layers was 4 and is now 5");
    assert_refused(resume_with("optimizer.lr=1e-3", false), "--allow-change");
    assert_ok(resume_with("optimizer.lr=1e-3", true));
}

static char *written_by(void (*write_text)(FILE *))
{
    char *text;
    size_t length;
    FILE *out = open_memstream(&text, &length);
    write_text(out);
    fclose(out);
    return text;
}

static void the_template_loads_and_the_page_is_current(void **state)
{
    (void)state;
    char *template = written_by(bt_spec_write_template),
         *tables = written_by(bt_spec_write_reference);
    expect_lines(load(template, NULL), SET("steps: 1000"));
    bt_mapping page;
    assert_ok(bt_file_map(repository_path("docs/spec.md").text, &page, &test_error));
    if (!memmem(page.bytes, page.size, tables, strlen(tables)))
        fail_msg("replace the tables of docs/spec.md with the output of `bt init --reference`");
    bt_file_unmap(&page);
    free(template);
    free(tables);
}

static void damaged_specs_are_refused_or_read_back(void **state)
{
    (void)state;
    bt_spec *spec = load(MINIMAL, SET("checkpoint.every=1h", "data.validation=0.1"));
    char *text;
    assert_ok(bt_spec_format(spec, &text, &test_error));
    bt_spec_destroy(spec);
    int accepted = 0;
    for (unsigned round = 0, seed = 1; round < 5000; round++) {
        size_t size = strlen(text);
        char *damaged = damaged_copy(text, &size, &seed);
        bt_status status = bt_spec_parse_stored(damaged, size, &spec, &test_error);
        assert_true(status == BT_OK || status == BT_BAD_INPUT);
        if (status == BT_OK)
            expect_lines(spec, SET("version: 1"));
        accepted += status == BT_OK;
        free(damaged);
    }
    assert_in_range(accepted, 1, 2500);
    free(text);
}

/* What users write has more forms than what is stored, and comes in layers. */
static void damaged_files_and_overrides_are_refused_or_read_back(void **state)
{
    (void)state;
    static const char *const layers[] = {
        "model: {arch: moe, layers: &n 2, width: 64, heads: *n, experts: 4}\n"
        "data:\n  train: [{path: input.txt, weight: 2}, {path: 'i*.txt', weight: 0.5}]\n"
        "  validation: {a: input.txt, b: ['i*.txt']}\n"
        "  tokenizer: bytes\n  sequence: 16\ntrain.tokens: 1e3\nparallel: auto\n"
        "train.phases: [{at: 1, batch: 8}, {at: 90%, weights: [0, 1]}]\noptimizer.warmup: 1%\n"
        "resources:\n  time: 1-12:00:00\n  env: {A: \"\\u00e9\"}\n  setup:\n    - |\n      true\n",
        "coordinator: {port: 1}\nresources: {memory: 4G, sbatch_args: [--hold]}\n",
        "optimizer={betas: [0.9, 0.99], lr: 3e-4}",
    };
    scratch_write_text("config.yaml", layers[1]);
    expect_lines(load(layers[0], SET(layers[2])), SET("experts: 4", "tokens: 1000"));
    int accepted = 0;
    for (unsigned round = 0, seed = 1; round < 3000; round++) {
        bt_path texts[BT_COUNT(layers)];
        for (size_t i = 0; i < BT_COUNT(layers); i++) {
            size_t size = strlen(layers[i]);
            char *damaged = damaged_copy(layers[i], &size, &seed);
            texts[i] = i == round % BT_COUNT(layers) ? bt_path_format("%.*s", (int)size, damaged)
                                                     : bt_path_format("%s", layers[i]);
            free(damaged);
        }
        scratch_write_text("job.yaml", texts[0].text);
        scratch_write_text("config.yaml", texts[1].text);
        bt_spec *spec;
        bt_status status = load_file("job.yaml", SET(texts[2].text), &spec);
        assert_true(status == BT_OK || status == BT_BAD_INPUT);
        if (status == BT_OK)
            expect_lines(spec, SET("version: 1"));
        accepted += status == BT_OK;
    }
    assert_in_range(accepted, 1, 1500);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(defaults_follow_the_architecture),
        SCRATCH_TEST(numbers_and_times_are_read_as_people_write_them),
        SCRATCH_TEST(mistakes_are_named_with_their_line),
        SCRATCH_TEST(nesting_and_aliases_are_bounded),
        SCRATCH_TEST(encodings_give_the_same_spec),
        SCRATCH_TEST(paths_start_from_where_they_were_written),
        SCRATCH_TEST(later_layers_win),
        SCRATCH_TEST(model_from_gives_the_model_alone),
        SCRATCH_TEST(resuming_guards_what_changes_the_run),
        SCRATCH_TEST(the_template_loads_and_the_page_is_current),
        SCRATCH_TEST(damaged_specs_are_refused_or_read_back),
        SCRATCH_TEST(damaged_files_and_overrides_are_refused_or_read_back),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
