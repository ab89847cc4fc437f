/* Seeded fuzzing of every reader of data. `make test-sanitizers` runs it under ASan, and
 * BT_FUZZ_ROUNDS makes it longer. */
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <zlib.h>
#include <zstd.h>

#include "base/log.h"
#include "data/dataset.h"
#include "data/token_writer.h"
#include "tests/unit/scratch.h"

enum { SEQUENCE = 4 };

static const char lines[] =
    "{\"text\": \"a\\u00e9\\n b\"}\r\n\n{\"prompt\": \"ab\", \"completion\": \"ba\"}\n"
    "{\"messages\": [{\"role\": \"user\", \"content\": \"a\"}, "
    "{\"role\": \"assistant\", \"content\": \"b a\", \"weight\": 1}]}";

static bt_tokenizer *open_chat_tokenizer(void)
{
    scratch_write_text(
        "tokenizer.json",
        "{\"added_tokens\": [{\"id\": 4, \"content\": \"<|im_start|>\"}, {\"id\": 5, "
        "\"content\": \"<|im_end|>\"}], \"pre_tokenizer\": {\"type\": \"ByteLevel\"},"
        "\"model\": {\"vocab\": {\"a\": 0, \"b\": 1, \"Ġ\": 2, \"ab\": 3}, "
        "\"merges\": [\"a b\"]}}");
    bt_tokenizer *tokenizer;
    assert_ok(bt_tokenizer_open("tokenizer.json", &tokenizer, &test_error));
    return tokenizer;
}

static bt_status read_all(const char *path, const bt_tokenizer *tokenizer)
{
    const bt_dataset_source source = {&path,          .train_count = 1,     .tokenizer = tokenizer,
                                      .vocab = 65536, .sequence = SEQUENCE, .shuffle = true};
    bt_dataset *dataset;
    BT_TRY(&test_error, bt_dataset_open(&source, &dataset, &test_error));
    int32_t inputs[SEQUENCE], targets[SEQUENCE], positions[SEQUENCE];
    for (int64_t draw = 0; draw < bt_dataset_train_samples(dataset); draw++)
        assert_ok(bt_dataset_read_train(
            dataset, draw, (bt_sequence){inputs, targets, .positions = positions}, &test_error));
    bt_dataset_fingerprint(dataset);
    bt_dataset_close(dataset);
    return BT_OK;
}

static void fuzz(const char *path, const void *whole, size_t whole_size)
{
    bt_tokenizer *tokenizer = open_chat_tokenizer();
    scratch_write(path, whole, whole_size);
    assert_ok(read_all(path, tokenizer));
    int refused = 0;
    unsigned seed = 1;
    for (int round = 0; round < fuzz_rounds(); round++) {
        size_t size = whole_size;
        char *damaged = damaged_copy(whole, &size, &seed);
        scratch_write(path, damaged, size);
        bt_status status = read_all(path, tokenizer);
        assert_true(status == BT_OK || status == BT_BAD_INPUT);
        refused += status != BT_OK;
        free(damaged);
    }
    assert_true(refused > 0);
    bt_tokenizer_destroy(tokenizer);
}

static void text_survives(void **state)
{
    (void)state;
    static const char utf16[] = "\xff\xfe\x61\0b\0 \0b\0\r\0\n\0\x3e\xd8\x99\xdd\x61\0 \0a\0";
    static const char utf8[] = "\xef\xbb\xbf a é\r\n🦙 学习。b a";
    fuzz("utf16", utf16, sizeof utf16 - 1);
    fuzz("utf8", utf8, sizeof utf8 - 1);
    fuzz("lines.jsonl", lines, strlen(lines));
}

static void packed_text_survives(void **state)
{
    (void)state;
    char packed[1024];
    fuzz("lines.zst", packed, ZSTD_compress(packed, sizeof packed, lines, strlen(lines), 3));
    gzFile file = gzopen("whole.gz", "w");
    gzputs(file, lines);
    gzclose(file);
    bt_mapping whole;
    assert_ok(bt_file_map("whole.gz", &whole, &test_error));
    fuzz("lines.gz", whole.bytes, whole.size);
    bt_file_unmap(&whole);
}

static void npy_files_and_their_spans_survive(void **state)
{
    (void)state;
    bt_tokenizer *tokenizer = open_chat_tokenizer();
    const char *path = "lines.jsonl";
    scratch_write_text(path, lines);
    assert_ok(bt_tokens_write_all((bt_documents){&path, 1, .tokenizer = tokenizer}, "whole.npy",
                                  &(int64_t){0}, &test_error));
    bt_mapping whole;
    assert_ok(bt_file_map("whole.npy", &whole, &test_error));
    fuzz("examples.npy", whole.bytes, whole.size);
    bt_file_unmap(&whole);
    bt_tokenizer_destroy(tokenizer);
}

static void llmc_and_megatron_files_survive(void **state)
{
    (void)state;
    const int32_t shard[256 + 9] = {20240801, 7, 9};
    fuzz("llmc", shard, sizeof shard);
    static const char index[] = "MMIDIDX\0\0\1\0\0\0\0\0\0\0\x08"
                                "\2\0\0\0\0\0\0\0\1\0\0\0\0\0\0\0"
                                "\4\0\0\0\5\0\0\0"
                                "\0\0\0\0\0\0\0\0\x08\0\0\0\0\0\0\0"
                                "\0\0\0\0\0\0\0\0";
    scratch_write("megatron.bin", (const uint16_t[9]){0}, 9 * sizeof(uint16_t));
    fuzz("megatron.idx", index, sizeof index - 1);
}

static bt_status read_table(const bt_table_source *source, const char *stored)
{
    bt_encoding *encoding;
    bt_status status = stored ? bt_encoding_load(stored, &encoding, &test_error)
                              : bt_schema_infer(source, &encoding, &test_error);
    bt_row_table table = {.encoding = encoding};
    if (status == BT_OK)
        status = bt_row_table_read(&table, source, &test_error);
    for (size_t row = 0; status == BT_OK && row < table.rows.count; row++) {
        float *features = malloc((size_t)encoding->features * sizeof *features);
        assert_in_range(bt_row_table_get(&table, (int64_t)row, features), 0, encoding->classes - 1);
        for (int64_t i = 0; i < encoding->features; i++)
            assert_true(fabsf(features[i]) <= 10);
        free(features);
    }
    bt_row_table_release(&table);
    bt_encoding_destroy(encoding);
    return status;
}

static void fuzz_table(const char *path, const void *whole, size_t whole_size,
                       const bt_table_source *source, const char *stored)
{
    int refused = 0;
    unsigned seed = 1;
    for (int round = 0; round < fuzz_rounds(); round++) {
        size_t size = whole_size;
        char *damaged = damaged_copy(whole, &size, &seed);
        scratch_write(path, damaged, size);
        bt_status status = read_table(source, stored);
        assert_true(status == BT_OK || status == BT_BAD_INPUT);
        refused += status != BT_OK;
        free(damaged);
    }
    assert_in_range(refused, 1, fuzz_rounds() - 1);
    scratch_write(path, whole, whole_size);
    assert_ok(read_table(source, stored));
}

static void tables_and_their_encodings_survive(void **state)
{
    (void)state;
    static const char headed[] =
        "Title\r\nx;\"y;é\";kind\r\n1,5;a;p\n;\"b\n\"\"\";q\n\n-inf;a;p\n2e3;c;q\n";
    static const char bare[] = "1.5,a,p\n2,\"b,\",q,\nNA,a,p";
    const char *paths[] = {"headed", "bare"};
    scratch_write_text("headed", headed);
    scratch_write_text("bare", bare);
    const bt_table_source named = {{paths, 2}, .validation_fraction = 0.2, .label = "kind"};
    const bt_table_source numbered = {
        {paths + 1, 1}, {paths, 1}, .label = "3", .logarithmic = true};
    fuzz_table("headed", headed, strlen(headed), &named, NULL);
    fuzz_table("headed", headed, strlen(headed), &numbered, NULL);
    fuzz_table("bare", bare, strlen(bare), &numbered, NULL);

    bt_encoding *encoding;
    assert_ok(bt_schema_infer(&named, &encoding, &test_error));
    char *text = json_dumps(encoding->definition, JSON_COMPACT);
    fuzz_table("table.json", text, strlen(text), &named, ".");
    free(text);
    bt_encoding_destroy(encoding);
}

int main(void)
{
    bt_log_set_threshold(BT_LOG_ERROR);
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(text_survives),
        SCRATCH_TEST(packed_text_survives),
        SCRATCH_TEST(npy_files_and_their_spans_survive),
        SCRATCH_TEST(llmc_and_megatron_files_survive),
        SCRATCH_TEST(tables_and_their_encodings_survive),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
