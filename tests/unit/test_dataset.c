#include <glob.h>
#include <jansson.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "data/corpus_tokenizer.h"
#include "data/dataset.h"
#include "tests/unit/scratch.h"

enum { SEQUENCE = 4 };

#define TRAIN(...)                                                                                 \
    .train = (const char *const[]){__VA_ARGS__},                                                   \
    .train_count = BT_COUNT(((const char *const[]){__VA_ARGS__}))

typedef struct {
    int32_t inputs[SEQUENCE], targets[SEQUENCE], positions[SEQUENCE];
} sample;

#define INTO(s) ((bt_sequence){(s).inputs, (s).targets, .positions = (s).positions})

static void write_npy(const char *path, int version, const char *header, const void *ids,
                      size_t size)
{
    uint32_t length = (uint32_t)strlen(header) + 1;
    FILE *file = fopen(path, "w");
    fprintf(file, "\x93NUMPY%c%c", version, 0);
    fwrite(&length, version == 1 ? 2 : 4, 1, file);
    fprintf(file, "%s\n", header);
    fwrite(ids, 1, size, file);
    fclose(file);
}

static void write_typed(const char *type, const char *shape, const void *ids, size_t size)
{
    bt_path header =
        bt_path_format("{'descr': '%s', 'fortran_order': False, 'shape': (%s), }", type, shape);
    write_npy("ids.npy", 1, header.text, ids, size);
}

/* Each id is `first` plus its position. */
static void write_counting(const char *path, int32_t first, int32_t count)
{
    int32_t *ids = calloc(count, sizeof *ids);
    for (int32_t i = 0; i < count; i++)
        ids[i] = first + i;
    write_typed("<i4", bt_path_format("%d,", count).text, ids, count * sizeof *ids);
    rename("ids.npy", path);
    free(ids);
}

static bt_status try_open(bt_dataset_source source, bt_dataset **dataset)
{
    source.vocab = source.vocab ? source.vocab : 65536;
    source.sequence = source.sequence ? source.sequence : SEQUENCE;
    return bt_dataset_open(&source, dataset, &test_error);
}

static bt_dataset *open_dataset(bt_dataset_source source)
{
    bt_dataset *dataset;
    assert_ok(try_open(source, &dataset));
    return dataset;
}

static void expect_refusal(bt_dataset_source source, const char *words)
{
    bt_dataset *dataset;
    assert_refused(try_open(source, &dataset), words);
}

/* The first id of a sample of counting ids. */
static int32_t start_of(const bt_dataset *dataset, int64_t sample_index)
{
    sample s;
    assert_ok(bt_dataset_read_train(dataset, sample_index, INTO(s), &test_error));
    for (int i = 0; i < SEQUENCE; i++) {
        assert_int_equal(s.inputs[i], s.inputs[0] + i);
        assert_int_equal(s.targets[i], s.inputs[i] + 1);
    }
    return s.inputs[0];
}

static void samples_come_in_order_and_wrap(void **state)
{
    (void)state;
    write_counting("a", 0, 12);
    write_counting("short", 50, 3);
    write_counting("b", 100, 9);
    bt_dataset *dataset = open_dataset((bt_dataset_source){TRAIN("a", "short", "b")});
    const int32_t starts[] = {0, 4, 100, 104, 0, 4};
    for (size_t sample_index = 0; sample_index < BT_COUNT(starts); sample_index++)
        assert_int_equal(start_of(dataset, (int64_t)sample_index), starts[sample_index]);
    bt_dataset_close(dataset);
}

/* Checks that each epoch takes every sample once at one offset, and returns the offsets seen. */
static unsigned offsets_of_epochs(int32_t tokens, int64_t samples)
{
    write_counting("a", 0, tokens);
    bt_dataset *dataset = open_dataset((bt_dataset_source){TRAIN("a"), .shuffle = true, .seed = 3});
    unsigned offsets = 0;
    for (int64_t epoch = 0; epoch < 40; epoch++) {
        bool seen[1024] = {0};
        int32_t offset = start_of(dataset, epoch * samples) % SEQUENCE;
        for (int64_t sample_index = epoch * samples; sample_index < (epoch + 1) * samples;
             sample_index++) {
            int32_t start = start_of(dataset, sample_index);
            assert_int_equal(start % SEQUENCE, offset);
            assert_false(seen[start / SEQUENCE]);
            seen[start / SEQUENCE] = true;
        }
        offsets |= 1u << offset;
    }
    bt_dataset_close(dataset);
    return offsets;
}

static void each_shuffled_epoch_is_a_permutation(void **state)
{
    (void)state;
    assert_int_equal(offsets_of_epochs(10 * SEQUENCE + 1, 10), 0x1);
    assert_int_equal(offsets_of_epochs(65 * SEQUENCE + 2, 65), 0x3);
    assert_int_equal(offsets_of_epochs(1000 * SEQUENCE + 1, 999), 0xf);
}

static void the_order_depends_on_seed_and_epoch(void **state)
{
    (void)state;
    write_counting("a", 0, 100 * SEQUENCE + 1);
    bt_dataset *one = open_dataset((bt_dataset_source){TRAIN("a"), .shuffle = true, .seed = 1});
    bt_dataset *same = open_dataset((bt_dataset_source){TRAIN("a"), .shuffle = true, .seed = 1});
    bt_dataset *other = open_dataset((bt_dataset_source){TRAIN("a"), .shuffle = true, .seed = 2});
    int coincidences = 0;
    for (int64_t sample_index = 0; sample_index < 100; sample_index++) {
        int32_t start = start_of(one, sample_index);
        assert_int_equal(start, start_of(same, sample_index));
        coincidences += (start == start_of(other, sample_index)) +
                        (start == start_of(one, sample_index + 100)) +
                        (start == sample_index * SEQUENCE);
    }
    assert_in_range(coincidences, 0, 12);
    bt_dataset_close(one);
    bt_dataset_close(same);
    bt_dataset_close(other);
}

static void validation_covers_each_held_back_target_once(void **state)
{
    (void)state;
    write_counting("a", 0, 28);
    bt_dataset *dataset =
        open_dataset((bt_dataset_source){TRAIN("a"), .validation_fraction = 0.25});
    const sample expected[] = {
        {{21, 22, 23, 24}, {22, 23, 24, 25}, {0, 1, 2, 3}},
        {{25, 26, 0, 0}, {26, 27, BT_NO_TARGET, BT_NO_TARGET}, {0, 1, 2, 3}}};
    assert_int_equal(bt_dataset_train_tokens(dataset), 21);
    assert_int_equal(bt_dataset_validation_samples(dataset), BT_COUNT(expected));
    for (size_t i = 0; i < BT_COUNT(expected); i++) {
        sample s;
        assert_ok(bt_dataset_read_validation(dataset, (int64_t)i, INTO(s), &test_error));
        assert_memory_equal(&s, &expected[i], sizeof s);
    }
    bt_dataset_close(dataset);
}

static uint64_t fingerprint_of(bt_dataset_source source)
{
    bt_dataset *dataset = open_dataset(source);
    uint64_t fingerprint = bt_dataset_fingerprint(dataset);
    bt_dataset_close(dataset);
    return fingerprint;
}

static void every_integer_layout_gives_the_same_corpus(void **state)
{
    (void)state;
    const bt_dataset_source source = {TRAIN("ids.npy")};
    write_counting("ids.npy", 1, 6);
    uint64_t expected = fingerprint_of(source);
    write_typed("|u1", "6,", "\1\2\3\4\5\6", 6);
    assert_int_equal(fingerprint_of(source), expected);
    write_typed(">u2", "2, 3", "\0\1\0\2\0\3\0\4\0\5\0\6", 12);
    assert_int_equal(fingerprint_of(source), expected);
    write_npy("ids.npy", 2, "{\"shape\": (6,), \"fortran_order\": True, \"descr\": \"<i8\"}",
              (int64_t[]){1, 2, 3, 4, 5, 6}, 48);
    assert_int_equal(fingerprint_of(source), expected);
    write_counting("ids.npy", 2, 6);
    assert_int_not_equal(fingerprint_of(source), expected);
}

static void wrong_token_files_are_refused(void **state)
{
    (void)state;
    const bt_dataset_source source = {TRAIN("ids.npy"), .vocab = 65};
    write_counting("ids.npy", 57, 9);
    expect_refusal(source, "ids.npy: the id 65 at position 8 is outside the vocabulary of 65");
    write_counting("ids.npy", -1, 9);
    expect_refusal(source, "the id -1 at position 0");
    write_counting("ids.npy", 0, SEQUENCE);
    expect_refusal(source, "lower data.sequence");
    write_typed("<u2", "1000000000000,", "ab", 2);
    expect_refusal(source, "promises 1000000000000 ids");
    write_typed("<f4", "1,", "abcd", 4);
    expect_refusal(source, "it holds '<f4'");
    write_npy("ids.npy", 1, "{'descr': '|u1', 'fortran_order': True, 'shape': (2, 2)}", "abcd", 4);
    expect_refusal(source, "stored by columns");
    scratch_write("ids.npy", "\1\0\2\0", 4);
    expect_refusal(source, "set data.format");
    scratch_write_text("ids.npy", "\x1f\x8b\x08");
    expect_refusal(source, "gzip data is damaged (it ends too early)");
    scratch_write_text("ids.npy", "plain text");
    expect_refusal(source, "set data.tokenizer");
}

static void a_large_corpus_is_checked_as_it_is_read(void **state)
{
    (void)state;
    write_typed("|u1", "60000000,", "\0\0\0\0\0\xff", 6);
    bt_mapping file;
    assert_ok(bt_file_map("ids.npy", &file, &test_error));
    assert_int_equal(truncate("ids.npy", (off_t)file.size - 6 + 60000000), 0);
    bt_file_unmap(&file);
    bt_dataset *dataset = open_dataset((bt_dataset_source){TRAIN("ids.npy"), .vocab = 65});
    sample s;
    assert_refused(bt_dataset_read_train(dataset, 1, INTO(s), &test_error),
                   "the id 255 at position 5");
    bt_dataset_close(dataset);
}

static bt_tokenizer *open_tokenizer(const char *name, const char *text_path)
{
    bt_tokenizer *tokenizer;
    assert_ok(bt_corpus_tokenizer_open(name, (bt_documents){&text_path, .count = 1}, &tokenizer,
                                       &test_error));
    return tokenizer;
}

static void text_is_the_same_however_it_was_saved(void **state)
{
    (void)state;
    bt_tokenizer *bytes = open_tokenizer("bytes", NULL);
    write_typed("|u1", "8,", "é\n🦙\n", 8);
    uint64_t expected = fingerprint_of((bt_dataset_source){TRAIN("ids.npy")});
    const bt_dataset_source source = {TRAIN("text"), .tokenizer = bytes};
    scratch_write_text("text", "\xef\xbb\xbfé\r\n🦙\r");
    assert_int_equal(fingerprint_of(source), expected);
    scratch_write("text", "\xff\xfe\xe9\0\r\0\n\0\x3e\xd8\x99\xdd\n\0", 14);
    assert_int_equal(fingerprint_of(source), expected);
    scratch_write("text", "\xfe\xff\0\xe9\0\n\xd8\x3e\xdd\x99\0\n", 12);
    assert_int_equal(fingerprint_of(source), expected);

    glob_t entries;
    assert_int_equal(glob("cache/*/*.npy", 0, NULL, &entries), 0);
    for (size_t i = 0; i < entries.gl_pathc; i++)
        assert_int_equal(truncate(entries.gl_pathv[i], 130), 0);
    globfree(&entries);
    assert_int_equal(fingerprint_of(source), expected);

    scratch_write_text("text", "one\ncaf\xe9\n");
    expect_refusal(source, "text:2: byte 0xe9 is not UTF-8");
    bt_tokenizer_destroy(bytes);
}

static void text_read_in_blocks_has_the_ids_of_the_whole(void **state)
{
    (void)state;
    json_t *vectors = json_load_file(repository_path("tests/data/tokenizer_vectors.json").text,
                                     JSON_ALLOW_NUL, NULL);
    json_t *form = json_object_get(json_object_get(vectors, "forms"), "gpt2");
    json_object_update(json_object_get(vectors, "base"), json_object_get(form, "pipeline"));
    json_dump_file(json_object_get(vectors, "base"), "tokenizer.json", 0);
    json_decref(vectors);
    bt_tokenizer *tokenizer = open_tokenizer("tokenizer.json", NULL);

    static char text[5 << 20];
    static const char line[] = "the training  models 学习\n\n";
    for (char *end = text; end + sizeof line < text + sizeof text;)
        end = stpcpy(end, line);
    scratch_write_text("long", text);
    scratch_write_text("short", line);
    bt_token_list ids = {0};
    for (int i = 0; i < 2; i++) {
        const char *document = i ? line : text;
        assert_ok(bt_tokenizer_encode(tokenizer, document, strlen(document), &ids, &test_error));
        assert_true(BT_PUSH(ids, bt_tokenizer_eos(tokenizer)));
    }
    int64_t sequence = (int64_t)ids.count - 1;
    bt_dataset *dataset = open_dataset(
        (bt_dataset_source){TRAIN("long", "short"), .tokenizer = tokenizer, .sequence = sequence});
    int32_t *read = calloc(3 * sequence, sizeof *read);
    assert_ok(bt_dataset_read_train(
        dataset, 0, (bt_sequence){read, read + sequence, .positions = read + 2 * sequence},
        &test_error));
    assert_int_equal(memcmp(read + sequence, ids.items + 1, sequence * sizeof *read), 0);
    free(read);
    free(ids.items);
    bt_dataset_close(dataset);
    bt_tokenizer_destroy(tokenizer);
}

static void shakespeare_splits_as_in_nanogpt(void **state)
{
    (void)state;
    bt_path path = test_data_path("text/tinyshakespeare.txt");
    bt_tokenizer *chars = open_tokenizer("chars", path.text);
    bt_dataset *dataset = open_dataset((bt_dataset_source){
        TRAIN(path.text), .tokenizer = chars, .vocab = 65, .validation_fraction = 0.1});
    assert_int_equal(bt_tokenizer_vocab(chars), 65);
    assert_int_equal(bt_dataset_train_tokens(dataset), 1003854);
    bt_dataset_close(dataset);
    bt_tokenizer_destroy(chars);
}

static void a_mix_keeps_its_proportions_and_each_part_its_epochs(void **state)
{
    (void)state;
    const bt_mixture_source mix[] = {{1, 0.5}, {2, 7}, {1, 2.5}};
    const int samples[] = {3, 10, 20};
    write_counting("a", 0, 3 * SEQUENCE + 1);
    write_counting("b1", 1000, 4 * SEQUENCE + 1);
    write_counting("b2", 1000 + 4 * SEQUENCE, 6 * SEQUENCE + 1);
    write_counting("c", 2000, 20 * SEQUENCE + 1);
    bt_dataset *dataset = open_dataset((bt_dataset_source){TRAIN("a", "b1", "b2", "c"), .mix = mix,
                                                           .mix_count = 3, .shuffle = true});
    int taken[3] = {0}, times[3][20] = {0};
    for (int sample_index = 0; sample_index < 2000; sample_index++) {
        int start = start_of(dataset, sample_index), part = start / 1000;
        assert_int_equal(times[part][start % 1000 / SEQUENCE]++, taken[part]++ / samples[part]);
        for (int i = 0; i < 3; i++)
            assert_true(fabs(taken[i] - (sample_index + 1) * mix[i].weight / 10) <= 1);
    }
    start_of(dataset, INT64_MAX - 1);
    bt_dataset_close(dataset);
}

#define NO BT_NO_TARGET

static void examples_are_packed_whole_with_their_prompts_uncounted(void **state)
{
    (void)state;
    scratch_write_text("lines", "{\"prompt\": \"ab\", \"completion\": \"c\"}\n\n"
                                "{\"prompt\": \"d\", \"completion\": \"efg\", \"id\": 1e3}\n"
                                "{\"prompt\": \"nothing to learn\", \"completion\": \"\"}\n"
                                "{\"text\": \"hij\"}\n"
                                "{\"prompt\": \"klmnop\", \"completion\": \"qrst\"}");
    const sample expected[] = {
        {{'a', 'b', 'h', 'i'}, {NO, 'c', 'i', 'j'}, {0, 1, 0, 1}},
        {{'d', 'e', 'f', 's'}, {'e', 'f', 'g', 't'}, {0, 1, 2, 0}},
        {{'o', 'p', 'q', 'r'}, {NO, 'q', 'r', 's'}, {0, 1, 2, 3}},
    };
    bt_tokenizer *bytes = open_tokenizer("bytes", NULL);
    bt_dataset *dataset = open_dataset((bt_dataset_source){TRAIN("lines"), .tokenizer = bytes});
    assert_true(bt_dataset_is_packed(dataset));
    assert_int_equal(bt_dataset_train_samples(dataset), BT_COUNT(expected));
    for (size_t i = 0; i < BT_COUNT(expected); i++) {
        sample s;
        assert_ok(bt_dataset_read_train(dataset, (int64_t)i, INTO(s), &test_error));
        assert_memory_equal(&s, &expected[i], sizeof s);
    }
    bt_dataset_close(dataset);
    bt_tokenizer_destroy(bytes);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(samples_come_in_order_and_wrap),
        SCRATCH_TEST(each_shuffled_epoch_is_a_permutation),
        SCRATCH_TEST(the_order_depends_on_seed_and_epoch),
        SCRATCH_TEST(validation_covers_each_held_back_target_once),
        SCRATCH_TEST(every_integer_layout_gives_the_same_corpus),
        SCRATCH_TEST(wrong_token_files_are_refused),
        SCRATCH_TEST(a_large_corpus_is_checked_as_it_is_read),
        SCRATCH_TEST(text_is_the_same_however_it_was_saved),
        SCRATCH_TEST(text_read_in_blocks_has_the_ids_of_the_whole),
        SCRATCH_TEST(shakespeare_splits_as_in_nanogpt),
        SCRATCH_TEST(a_mix_keeps_its_proportions_and_each_part_its_epochs),
        SCRATCH_TEST(examples_are_packed_whole_with_their_prompts_uncounted),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
