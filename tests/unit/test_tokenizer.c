#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "data/corpus_tokenizer.h"
#include "infer/detokenizer.h"
#include "tests/unit/scratch.h"
#include "tokenizer/tokenizer.h"

static bt_tokenizer *open_tokenizer(const char *name)
{
    bt_tokenizer *tokenizer;
    assert_ok(bt_tokenizer_open(name, &tokenizer, &test_error));
    return tokenizer;
}

static void expect_ids(const bt_tokenizer *tokenizer, const char *text, size_t length,
                       const json_t *expected)
{
    bt_token_list ids = {0};
    assert_ok(bt_tokenizer_encode(tokenizer, text, length, &ids, &test_error));
    bool equal = ids.count == json_array_size(expected);
    for (size_t i = 0; equal && i < ids.count; i++)
        equal = ids.items[i] == json_integer_value(json_array_get(expected, i));
    if (!equal)
        fail_msg("wrong ids for \"%.*s\"", (int)length, text);
    free(ids.items);
}

static json_t *load_json(bt_path path)
{
    json_t *json = json_load_file(path.text, JSON_ALLOW_NUL, NULL);
    assert_non_null(json);
    return json;
}

static json_t *load_vectors(void)
{
    return load_json(repository_path("tests/data/tokenizer_vectors.json"));
}

static bt_tokenizer *open_form(const json_t *vectors, const json_t *form)
{
    json_t *base = json_object_get(vectors, "base");
    json_object_update(base, json_object_get(form, "pipeline"));
    json_object_set(json_object_get(base, "model"), "ignore_merges",
                    json_object_get(form, "ignore_merges"));
    assert_int_equal(json_dump_file(base, "form.json", 0), 0);
    return open_tokenizer("form.json");
}

/* Cuts the text at every place that the tokenizer calls safe. */
static void expect_ids_in_parts(const bt_tokenizer *tokenizer, const char *text, size_t length,
                                const json_t *expected)
{
    bt_token_list ids = {0};
    for (size_t start = 0, end; start < length; start = end) {
        end = bt_tokenizer_next_cut(tokenizer, text, length, start);
        assert_ok((start ? bt_tokenizer_encode_more : bt_tokenizer_encode)(
            tokenizer, text + start, end - start, &ids, &test_error));
    }
    assert_int_equal(ids.count, json_array_size(expected));
    for (size_t i = 0; i < ids.count; i++)
        assert_int_equal(ids.items[i], json_integer_value(json_array_get(expected, i)));
    free(ids.items);
}

static void every_form_matches_the_reference_library(void **state)
{
    (void)state;
    json_t *vectors = load_vectors(), *form, *text;
    const char *name;
    size_t i;
    json_object_foreach(json_object_get(vectors, "forms"), name, form) {
        bt_tokenizer *tokenizer = open_form(vectors, form);
        json_array_foreach(json_object_get(vectors, "texts"), i, text) {
            const json_t *ids = json_array_get(json_object_get(form, "ids"), i);
            expect_ids(tokenizer, json_string_value(text), json_string_length(text), ids);
            expect_ids_in_parts(tokenizer, json_string_value(text), json_string_length(text), ids);
        }
        bt_tokenizer_destroy(tokenizer);
    }
    json_decref(vectors);
}

/* What a stream has been given, up to `settled`, must be the start of the final text. */
static void expect_decoded(const bt_tokenizer *tokenizer, const json_t *ids, const json_t *expected)
{
    bt_detokenizer t = {.at_start = true};
    for (size_t i = 0; i <= json_array_size(ids); i++) {
        int32_t id = (int32_t)json_integer_value(json_array_get(ids, i));
        assert_true(i < json_array_size(ids)
                        ? bt_detokenizer_add_token(&t, tokenizer, id, &(bt_stops){0})
                        : bt_detokenizer_end(&t));
        if (t.settled > json_string_length(expected) ||
            (t.settled && memcmp(t.text.items, json_string_value(expected), t.settled) != 0))
            fail_msg("\"%.*s\" does not start \"%s\"", (int)t.settled, t.text.items,
                     json_string_value(expected));
    }
    assert_int_equal(t.settled, json_string_length(expected));
    free(t.text.items);
}

/* tests/peers sets BT_TEST_VECTORS to a larger file of the same form. */
static void sentencepiece_forms_match_the_reference_library(void **state)
{
    (void)state;
    const char *other = getenv("BT_TEST_VECTORS"), *name;
    json_t *vectors = load_json(other ? bt_path_format("%s", other)
                                      : repository_path("tests/data/sentencepiece_vectors.json")),
           *form, *item;
    size_t i;
    json_object_foreach(json_object_get(vectors, "forms"), name, form) {
        json_t *definition = json_object_get(form, "definition");
        json_object_update(json_object_get(definition, "model"), json_object_get(vectors, "model"));
        assert_int_equal(json_dump_file(definition, "form.json", 0), 0);
        bt_tokenizer *tokenizer = open_tokenizer("form.json");
        print_message("%s\n", name);
        json_array_foreach(json_object_get(vectors, "texts"), i, item) {
            const json_t *ids = json_array_get(json_object_get(form, "ids"), i);
            expect_ids(tokenizer, json_string_value(item), json_string_length(item), ids);
            expect_ids_in_parts(tokenizer, json_string_value(item), json_string_length(item), ids);
        }
        json_array_foreach(json_object_get(form, "decoded"), i, item)
            expect_decoded(tokenizer, json_array_get(item, 0), json_array_get(item, 1));
        bt_tokenizer_destroy(tokenizer);
    }
    json_decref(vectors);
}

static void gpt2_matches_the_ggml_vectors(void **state)
{
    (void)state;
    static const char separator[] = "\n__ggml_vocab_test__\n";
    bt_path input_path = test_data_path("tokenizers/vectors/ggml-vocab-gpt-2.gguf.inp");
    bt_path output_path = test_data_path("tokenizers/vectors/ggml-vocab-gpt-2.gguf.out");
    bt_tokenizer *tokenizer = open_tokenizer(test_data_path("tokenizers/gpt2/tokenizer.json").text);
    bt_mapping inputs;
    assert_ok(bt_file_map(input_path.text, &inputs, &test_error));
    FILE *outputs = fopen(output_path.text, "r");
    const char *text = (const char *)inputs.bytes, *end = text + inputs.size;
    int cases = 0;
    for (char line[4096]; fgets(line, sizeof line, outputs); cases++) {
        json_t *ids = json_array();
        for (char *word = strtok(line, " \n"); word; word = strtok(NULL, " \n"))
            json_array_append_new(ids, json_integer(strtol(word, NULL, 10)));
        const char *stop = memmem(text, end - text, separator, strlen(separator));
        expect_ids(tokenizer, text, stop - text, ids);
        text = stop + strlen(separator);
        json_decref(ids);
    }
    assert_int_equal(cases, 46);
    assert_int_equal(bt_tokenizer_vocab(tokenizer), 50257);
    assert_int_equal(bt_tokenizer_eos(tokenizer), 50256);
    fclose(outputs);
    bt_file_unmap(&inputs);
    bt_tokenizer_destroy(tokenizer);
}

static void smollm2_matches_its_vectors(void **state)
{
    (void)state;
    bt_path path = test_data_path("tokenizers/smollm2/tokenizer.json");
    json_t *cases = load_json(test_data_path("tokenizers/vectors/smollm2-generated.json")), *one;
    json_array_append_new(cases, json_pack("{ss s[ii]}", "text", "a\004b", "ids", 81, 82));
    json_array_append_new(
        cases, json_pack("{ss s[iiiiii]}", "text", "abc 2024", "ids", 25276, 216, 34, 32, 34, 36));
    bt_tokenizer *tokenizer = open_tokenizer(path.text);
    size_t i;
    json_array_foreach(cases, i, one) {
        const json_t *text = json_object_get(one, "text");
        expect_ids(tokenizer, json_string_value(text), json_string_length(text),
                   json_object_get(one, "ids"));
    }
    json_decref(cases);
    bt_tokenizer_destroy(tokenizer);
}

static void expect_digest(const bt_tokenizer *tokenizer, const char *corpus, const char *digest)
{
    bt_mapping text;
    bt_token_list ids = {0};
    assert_ok(bt_file_map(corpus, &text, &test_error));
    assert_ok(
        bt_tokenizer_encode(tokenizer, (const char *)text.bytes, text.size, &ids, &test_error));
    FILE *hasher = popen("sha256sum > digest", "w");
    BT_EACH(id, ids)
        fwrite(&(uint16_t){(uint16_t)*id}, sizeof(uint16_t), 1, hasher);
    assert_int_equal(pclose(hasher), 0);
    bt_file_unmap(&text);
    assert_ok(bt_file_map("digest", &text, &test_error));
    assert_memory_equal(text.bytes, digest, strlen(digest));
    bt_file_unmap(&text);
    free(ids.items);
}

static void whole_corpora_match_the_reference_digests(void **state)
{
    (void)state;
    const bt_path corpora[] = {test_data_path("text/tinyshakespeare.txt"),
                               test_data_path("text/wikitext2-test.txt"),
                               test_data_path("text/wikitext2-valid.txt")};
    const char *const digests[][4] = {
        {"gpt2", "25c01b32b32f4189", "33d3634d89dfb45a", "17bc83b54d943c68"},
        {"smollm2", "1895d231cbeb99f9", "2c0e88084f397bf0", "ddbd8288ea5d4da4"},
    };
    for (size_t i = 0; i < BT_COUNT(digests); i++) {
        bt_path name = bt_path_format("tokenizers/%s/tokenizer.json", digests[i][0]);
        bt_tokenizer *tokenizer = open_tokenizer(test_data_path(name.text).text);
        for (size_t j = 0; j < BT_COUNT(corpora); j++)
            expect_digest(tokenizer, corpora[j].text, digests[i][j + 1]);
        bt_tokenizer_destroy(tokenizer);
    }
}

static void expect_round_trip(const bt_tokenizer *tokenizer, const char *text, size_t length)
{
    bt_token_list ids = {0};
    assert_ok(bt_tokenizer_encode(tokenizer, text, length, &ids, &test_error));
    size_t at = 0, size;
    BT_EACH(id, ids) {
        const char *piece = bt_tokenizer_piece(tokenizer, *id, &size);
        assert_true(at + size <= length && memcmp(piece, text + at, size) == 0);
        at += size;
    }
    assert_int_equal(at, length);
    free(ids.items);
}

static void very_long_words_decode_to_themselves(void **state)
{
    (void)state;
    static char word[1 << 20];
    json_t *vectors = load_vectors();
    bt_tokenizer *tokenizer =
        open_form(vectors, json_object_get(json_object_get(vectors, "forms"), "llama3"));
    for (const char *filler = "a .\n"; *filler; filler++)
        expect_round_trip(tokenizer, memset(word, *filler, sizeof word), sizeof word);
    bt_tokenizer_destroy(tokenizer);
    json_decref(vectors);
}

static void characters_are_sorted_and_survive_saving(void **state)
{
    (void)state;
    scratch_write_text("a.txt", "\xef\xbb\xbf"
                                "cé\r\n");
    scratch_write_text("b.txt", "ab");
    bt_tokenizer *made, *loaded;
    assert_ok(bt_tokenizer_load(".", &loaded, &test_error));
    assert_null(loaded);
    assert_ok(bt_corpus_tokenizer_open(
        "chars", (bt_documents){(const char *[]){"a.txt", "b.txt"}, .count = 2}, &made,
        &test_error));
    assert_ok(bt_tokenizer_save(made, ".", &test_error));
    assert_ok(bt_tokenizer_load(".", &loaded, &test_error));
    assert_int_equal(bt_tokenizer_identity(loaded), bt_tokenizer_identity(made));
    assert_int_equal(bt_tokenizer_vocab(loaded), 5);
    json_t *expected = json_pack("[iiiii]", 4, 1, 2, 3, 0);
    expect_ids(loaded, "éabc\n", 6, expected);
    expect_round_trip(loaded, "éabc\n", 6);
    bt_token_list ids = {0};
    assert_refused(bt_tokenizer_encode(loaded, "z", 1, &ids, &test_error), "'z' (U+007A)");
    assert_refused(bt_tokenizer_encode(loaded, "a\xff", 2, &ids, &test_error), "not UTF-8");
    free(ids.items);
    json_decref(expected);
    bt_tokenizer_destroy(made);
    bt_tokenizer_destroy(loaded);
}

static void other_kinds_are_refused_by_name(void **state)
{
    (void)state;
    const char *const cases[][2] = {
        {"{\"model\": {\"type\": \"WordPiece\"}}", "the model WordPiece is not supported"},
        {"{\"model\": {\"dropout\": 0.1}}", "model.dropout is not supported"},
        {"{\"model\": {}, \"decoder\": {\"type\": \"CTC\"}}", "the decoder CTC"},
        {"{\"model\": {}, \"normalizer\": {\"type\": \"Replace\", \"pattern\": {\"Regex\": \" "
         "+\"}}}",
         "Replace of a Regex"},
        {"{\"model\": {}, \"normalizer\": {\"type\": \"NFKC\"}}", "the normalizer NFKC"},
        {"{\"model\": {}, \"pre_tokenizer\": {\"type\": \"Metaspace\"}}",
         "pre_tokenizer Metaspace"},
        {"{\"n_layer\": 12}", "not a tokenizer.json"},
        {"{\n\"model\": {", "other.json: line 2 is not valid JSON"},
        {"", "not valid JSON"},
    };
    for (size_t i = 0; i < BT_COUNT(cases); i++) {
        bt_tokenizer *tokenizer;
        scratch_write_text("other.json", cases[i][0]);
        assert_refused(bt_tokenizer_open("other.json", &tokenizer, &test_error), cases[i][1]);
    }
}

static void damaged_definitions_are_refused_or_work(void **state)
{
    (void)state;
    static const char whole[] =
        "{\"added_tokens\":[{\"id\":5,\"content\":\"<e>\"}],\"normalizer\":{\"type\":\"NFC\"},"
        "\"pre_tokenizer\":{\"type\":\"Sequence\",\"pretokenizers\":[{\"type\":\"Split\","
        "\"pattern\":"
        "{\"Regex\":\" "
        "?[^\\\\s]+|\\\\s+(?!\\\\S)\"},\"behavior\":\"Isolated\"},{\"type\":\"ByteLevel\"}]},"
        "\"model\":{\"vocab\":{\"a\":0,\"b\":1,\"Ġ\":2,\"ab\":3,\"Ġab\":4},"
        "\"merges\":[\"a b\",[\"Ġ\",\"ab\"]]}}";
    int accepted = 0;
    for (unsigned round = 0, seed = 1; round < 3000; round++) {
        size_t size = strlen(whole);
        char *damaged = damaged_copy(whole, &size, &seed);
        scratch_write("damaged.json", damaged, size);
        bt_tokenizer *tokenizer;
        bt_token_list ids = {0};
        bt_status status = bt_tokenizer_open("damaged.json", &tokenizer, &test_error);
        if (status == BT_OK)
            status = bt_tokenizer_encode(tokenizer, "ab ab<e> é ba", 14, &ids, &test_error);
        assert_true(status == BT_OK || status == BT_BAD_INPUT);
        BT_EACH(id, ids)
            assert_in_range(*id, 0, bt_tokenizer_vocab(tokenizer) - 1);
        accepted += status == BT_OK;
        free(ids.items);
        free(damaged);
        bt_tokenizer_destroy(tokenizer);
    }
    assert_in_range(accepted, 1, 1500);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(every_form_matches_the_reference_library),
        SCRATCH_TEST(sentencepiece_forms_match_the_reference_library),
        SCRATCH_TEST(gpt2_matches_the_ggml_vectors),
        SCRATCH_TEST(smollm2_matches_its_vectors),
        SCRATCH_TEST(whole_corpora_match_the_reference_digests),
        SCRATCH_TEST(very_long_words_decode_to_themselves),
        SCRATCH_TEST(characters_are_sorted_and_survive_saving),
        SCRATCH_TEST(other_kinds_are_refused_by_name),
        SCRATCH_TEST(damaged_definitions_are_refused_or_work),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
