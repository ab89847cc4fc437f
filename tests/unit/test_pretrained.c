/* Hugging Face folders: their rotary positions, and seeded fuzzing of each of their files. */
#include <glob.h>
#include <stdlib.h>
#include <string.h>

#include "io/checkpoint/checkpoint.h"
#include "io/huggingface/names.h"
#include "ops/ops.h"
#include "state/model.h"
#include "tests/unit/scratch.h"

static bt_rope_settings rope_of(const char *config)
{
    bt_spec *spec;
    bt_model model;
    assert_ok(bt_spec_load_pretrained(test_data_path(config).text, &spec, &test_error));
    assert_ok(bt_model_from_spec(&spec->model, &model, &test_error));
    bt_spec_destroy(spec);
    return model.config.rope;
}

/* The frequencies were worked out in double precision from Llama 3's published formula. */
static void published_configs_give_their_frequencies(void **state)
{
    (void)state;
    const bt_rope_table table = bt_rope_table_of(rope_of("configs/Llama-3.2-1B.json"), 64);
    assert_float_equal(table.frequencies[14] / 3.211446e-03, 1, 2e-6);
    assert_float_equal(table.frequencies[16] / 4.295568e-04, 1, 2e-6);
    assert_float_equal(table.frequencies[31] / 9.418307e-08, 1, 2e-6);
    assert_float_equal(rope_of("configs/SmolLM2-135M.json").base, 100000, 0);
}

static void an_element_turns_with_the_one_half_a_head_on(void **state)
{
    (void)state;
    float q[4] = {1, 0, 0, 0};
    const bt_rope_args args = {
        BT_REAL_F32, 1,     1, 1, 1, 4, .frequencies = {1, 0.01F}, .positions = &(int32_t){1},
        .x = q,      .y = q};
    assert_null(bt_cpu_rope(&args, &(bt_launch){.workers = 1}));
    for (int i = 0; i < 4; i++)
        assert_float_equal(q[i], ((float[]){0.540302F, 0, 0.841471F, 0})[i], 1e-6);
}

static bt_status read_parameters(const bt_checkpoint *checkpoint, const bt_graph *g)
{
    bt_status status = BT_OK;
    BT_EACH(io, g->ios) {
        if (!bt_graph_io_is_parameter(io) || status != BT_OK)
            continue;
        bt_piece whole = {io->extent, 0, bt_shape_elements(&io->extent.whole)};
        float *numbers = malloc((size_t)whole.count * sizeof *numbers);
        status =
            bt_pretrained_read(checkpoint->pretrained, io->name.text, &whole, numbers, &test_error);
        free(numbers);
    }
    return status;
}

static bt_status read_model(void)
{
    bt_checkpoint checkpoint;
    bt_graph *g = NULL;
    bt_status status = bt_checkpoint_open(".", false, &checkpoint, &test_error);
    if (status == BT_OK)
        status = bt_trace_parameters(&checkpoint.spec->model, &g, &test_error);
    if (status == BT_OK)
        status = read_parameters(&checkpoint, g);
    bt_graph_destroy(g);
    bt_checkpoint_close(&checkpoint);
    return status;
}

/* Damage to a safetensors file goes to its header, since any numbers will do. */
static void fuzz(const char *name, const bt_mapping *whole)
{
    uint64_t header = whole->size;
    if (strcmp(strrchr(name, '.'), ".safetensors") == 0)
        header = *(const uint64_t *)whole->bytes + sizeof header;
    int refused = 0;
    unsigned seed = 1;
    for (int round = 0; round < fuzz_rounds() / 4; round++) {
        size_t size = header;
        char *damaged = damaged_copy(whole->bytes, &size, &seed);
        char *file = malloc(size + whole->size - header);
        memcpy(mempcpy(file, damaged, size), whole->bytes + header, whole->size - header);
        scratch_write(name, file, size + whole->size - header);
        bt_status status = read_model();
        assert_true(status == BT_OK || status == BT_BAD_INPUT);
        refused += status != BT_OK;
        free(damaged);
        free(file);
    }
    assert_true(refused > 0);
    scratch_write(name, whole->bytes, whole->size);
}

static void fuzz_folder(const char *type)
{
    glob_t found;
    bt_path pattern =
        repository_path(bt_path_format("tests/models/golden/huggingface/%s/*", type).text);
    assert_int_equal(glob(pattern.text, 0, NULL, &found), 0);
    for (size_t i = 0; i < 2 * found.gl_pathc; i++) {
        const char *path = found.gl_pathv[i % found.gl_pathc], *name = strrchr(path, '/') + 1;
        bt_mapping whole;
        assert_ok(bt_file_map(path, &whole, &test_error));
        if (i < found.gl_pathc) {
            scratch_write(name, whole.bytes, whole.size);
        } else {
            assert_ok(read_model());
            fuzz(name, &whole);
        }
        bt_file_unmap(&whole);
    }
    globfree(&found);
}

static void damaged_folders_are_refused_or_read(void **state)
{
    (void)state;
    fuzz_folder("llama"); /* first, since a model.safetensors would hide its shards */
    fuzz_folder("gpt2");
    fuzz_folder("mixtral");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(published_configs_give_their_frequencies),
        SCRATCH_TEST(an_element_turns_with_the_one_half_a_head_on),
        SCRATCH_TEST(damaged_folders_are_refused_or_read),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
