/* bt data: tokenising ahead of a job, and saying what a file holds. */
#include <dirent.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>

#include "base/data_folder.h"
#include "base/log.h"
#include "base/output.h"
#include "base/printable.h"
#include "data/corpus_tokenizer.h"
#include "data/npy.h"
#include "data/sharding.h"
#include "data/token_writer.h"
#include "spec/hub.h"
#include "worker/commands.h"
#include "worker/json_memory.h"
#include "worker/tools/data_show.h"

enum { SHARD_TOKENS = 100 * 1000 * 1000, PARTS_MAX = 9999, SHOWN_IDS = 8 };

typedef struct {
    bt_words operands, field_words, template_arguments;
    const char *tokenizer_name;
    bt_tokenizer_settings settings;
    int64_t shown; /* examples of each file */
    bool json;

    bt_names_list files; /* the operands, with each folder's files in its place */
    bt_fields fields;
    bt_tokenizer *tokenizer;
    json_t *rows;
} command;

#define TOKENIZER_FLAGS(c)                                                                         \
    {"--tokenizer", "T", "bytes, chars, a tokenizer.json, or a Hugging Face model",                \
     .text = &(c)->tokenizer_name},                                                                \
        {"--field", "PART=COLUMN", "which column plays a part, as in text=content",                \
         .words = &(c)->field_words},                                                              \
        {"--chat-template", "FILE", "a Jinja file, chatml or llama3 (the tokenizer's own)",        \
         .text = &(c)->settings.chat_template},                                                    \
        {"--chat-template-kwarg", "NAME=VALUE", "a variable for the template",                     \
         .words = &(c)->template_arguments},                                                       \
        {"--bos-token", "TOKEN", "starts a document, or none (the tokenizer's own)",               \
         .text = &(c)->settings.bos_token},                                                        \
    {                                                                                              \
        "--eos-token", "TOKEN", "ends a document, or none (the tokenizer's own)",                  \
            .text = &(c)->settings.eos_token                                                       \
    }

static bt_documents documents_of(const command *c)
{
    return (bt_documents){(const char *const *)c->files.items, c->files.count, c->tokenizer,
                          c->files.count > 1, &c->fields};
}

static bt_status open_inputs(command *c, bt_error *err)
{
    BT_EACH(operand, c->operands) {
        if (bt_folder_exists(*operand))
            BT_TRY(err, bt_data_folder_list(*operand, &c->files, err));
        else if (!BT_PUSH(c->files, strdup(*operand)) || !c->files.items[c->files.count - 1])
            return BT_OUT_OF_MEMORY(err);
    }
    BT_TRY(err, bt_fields_read(c->field_words.items, c->field_words.count, &c->fields, err));
    const char *name = c->tokenizer_name;
    if (!name)
        return BT_OK;
    bt_path path = bt_hub_resolve(name, name);
    if (strcmp(name, "bytes") != 0 && strcmp(name, "chars") != 0)
        BT_TRY(err, bt_hub_check(path.text, name, err));
    BT_TRY(err, bt_corpus_tokenizer_open(path.text, documents_of(c), &c->tokenizer, err));
    c->settings.template_arguments = c->template_arguments.items;
    c->settings.template_argument_count = c->template_arguments.count;
    return bt_tokenizer_configure(c->tokenizer, &c->settings, err);
}

/* A part's shards come after its progress record, so one without that record is someone else's. */
static bt_status check_shard_folder(const bt_sharding *job, bt_error *err)
{
    bt_path record = bt_path_format("%s/progress-%04" PRId64 ".json", job->folder, job->part);
    bt_path pattern = bt_path_format("shard-%04" PRId64 "-??????.npy", job->part);
    DIR *folder = bt_file_exists(record.text) ? NULL : opendir(job->folder);
    bt_status status = BT_OK;
    for (const struct dirent *entry; folder && status == BT_OK && (entry = readdir(folder));) {
        if (fnmatch(pattern.text, entry->d_name, 0) != 0)
            continue;
        bt_path path = bt_path_format("%s/%s", job->folder, entry->d_name);
        bt_mapping shard;
        if ((status = bt_file_map(path.text, &shard, err)) == BT_OK && !bt_npy_is_own(&shard))
            status = BT_FAIL(err, BT_BAD_INPUT,
                             "%s is in the way of the shards; remove it, or choose an empty folder",
                             path.text);
        bt_file_unmap(&shard);
    }
    if (folder)
        closedir(folder);
    return status;
}

static bt_status write_tokens(bt_sharding *job, bt_sharding_result *result, bt_error *err)
{
    const char *suffix = strrchr(job->folder, '.');
    if (job->part < 1 || job->part > job->parts || job->parts > PARTS_MAX || !job->shard_tokens)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "--part runs from 1 to --parts, which is at most %d, and --shard-tokens "
                       "from 1",
                       PARTS_MAX);
    bt_path path;
    BT_TRY(err, bt_output_resolve(job->folder, &path, err));
    if (!suffix || strcmp(suffix, ".npy") != 0) {
        BT_TRY(err, check_shard_folder(job, err));
        return bt_shards_write(job, result, err);
    }
    if (job->parts > 1)
        return BT_FAIL(err, BT_BAD_INPUT, "parts write shards: give --output a folder");
    bt_path copy = path;
    BT_TRY(err, bt_folder_create(dirname(copy.text), err));
    *result = (bt_sharding_result){.shards = 1};
    return bt_tokens_write_for_user(job->documents, path.text, &result->tokens, &result->conflicts,
                                    err);
}

/* Output that the first release began goes on by its rules, so that a repeated command mixes no
 * tokens. */
static bt_status write_by_either_rules(command *c, bt_sharding *job, bt_sharding_result *result,
                                       bt_error *err)
{
    bt_status status = write_tokens(job, result, err);
    if (status != BT_BAD_INPUT || !result->conflicts)
        return status;
    bt_error second = {0};
    c->settings.legacy = true;
    if (bt_tokenizer_configure(c->tokenizer, &c->settings, &second) != BT_OK ||
        write_tokens(job, result, &second) != BT_OK)
        return result->conflicts ? status : (*err = second).status;
    bt_log(BT_LOG_WARNING,
           "%s was begun by the first release, and keeps its tokens, which do not follow the "
           "model's own chat template, BOS and EOS; remove it to tokenise by those",
           job->folder);
    return BT_OK;
}

static bt_status tokenize(command *c, char **arguments, bt_error *err)
{
    bt_sharding job = {.shard_tokens = SHARD_TOKENS, .part = 1, .parts = 1};
    const bt_flag flags[] = {
        {"FILE...", NULL, "text, JSON, JSON Lines or Parquet files, or their folder",
         .words = &c->operands},
        TOKENIZER_FLAGS(c),
        {"--output", "OUT", "NAME.npy, or else a folder for shards", .text = &job.folder},
        {"--shard-tokens", "N", "about how many a shard holds (100000000)",
         .count = &job.shard_tokens},
        {"--parts", "N", "deals the files out to N commands (1)", .count = &job.parts},
        {"--part", "I", "the one of them that this is (1)", .count = &job.part},
        {"--json", NULL, "prints the result as JSON", .present = &c->json},
        {0},
    };
    const bt_usage_text usage = {
        "bt data tokenize",
        "Writes token files, using all cores. Into a folder, the same command goes on after the\n"
        "last whole shard.",
        "bt data tokenize book.txt --tokenizer openai-community/gpt2 --output book.npy", flags};
    bool helped;
    BT_TRY(err, bt_flags_parse(&usage, arguments, &helped, err));
    if (helped)
        return BT_OK;
    if (!c->tokenizer_name || !job.folder || !*job.folder)
        return BT_FAIL(err, BT_BAD_INPUT, "give --tokenizer and --output, as in: %s",
                       usage.example);
    BT_TRY(err, open_inputs(c, err));
    job.documents = documents_of(c);
    bt_sharding_result result = {0};
    BT_TRY(err, write_by_either_rules(c, &job, &result, err));
    if (c->json)
        return bt_print_json(json_pack("{sI sI sI}", "tokens", (json_int_t)result.tokens, "files",
                                       (json_int_t)result.shards, "vocab",
                                       (json_int_t)bt_tokenizer_vocab(c->tokenizer)),
                             err);
    printf("%s: %" PRId64 " tokens in %" PRId64 " file%s\n", bt_printable(job.folder).text,
           result.tokens, result.shards, result.shards == 1 ? "" : "s");
    return BT_OK;
}

static void describe_examples(const bt_token_file *file, json_t *row)
{
    json_int_t examples = 0, counted = 0;
    for (int64_t i = 0; i < file->span_count; i++) {
        bt_span span = bt_token_file_span(file, i);
        int64_t end = bt_token_file_span(file, i + 1).start;
        bool begins = span.marks & BT_SPAN_BEGINS_DOCUMENT;
        examples += begins;
        if (span.marks & BT_SPAN_UNMASKED && span.start >= 0 && span.start < end &&
            end <= file->count)
            counted += end - span.start - begins;
    }
    json_object_set_new(row, "examples", json_integer(examples));
    json_object_set_new(row, "counted", json_integer(counted));
}

static bt_status describe(const char *path, bt_bare_format bare, json_t **row, bt_error *err)
{
    bt_file_kind kind;
    BT_TRY(err, bt_file_kind_of(path, bare, &kind, err));
    if (kind != BT_FILE_TOKENS) {
        *row = json_pack("{so? ss sn}", "path", json_string(path), "format",
                         kind == BT_FILE_TEXT      ? "text"
                         : kind == BT_FILE_PARQUET ? "parquet"
                                                   : "jsonl",
                         "tokens");
        return BT_OK;
    }
    bt_token_file file;
    BT_TRY(err, bt_token_file_open(path, bare, &file, err));
    json_t *first = json_array();
    for (int64_t i = 0; i < BT_MIN(file.count, SHOWN_IDS); i++)
        json_array_append_new(first, json_integer(bt_token_file_at(&file, i)));
    *row = json_pack("{so? ss sI so so}", "path", json_string(path), "format", file.format,
                     "tokens", (json_int_t)file.count, "dtype",
                     json_sprintf("%sint%d", file.is_signed ? "" : "u", 8 * file.width), "first",
                     first);
    if (file.span_count)
        describe_examples(&file, *row);
    bt_file_unmap(&file.mapping);
    return BT_OK;
}

static void print_row(const char *path, json_t *row)
{
    const char *format = "", *dtype = NULL;
    json_int_t examples = 0, counted = 0;
    json_unpack(row, "{ss s?s s?I s?I}", "format", &format, "dtype", &dtype, "examples", &examples,
                "counted", &counted);
    printf("%s: %s", bt_printable(path).text, format);
    if (dtype)
        printf(", %lld tokens of %s", json_integer_value(json_object_get(row, "tokens")), dtype);
    if (examples)
        printf(", %lld examples with %lld unmasked labels", examples, counted);
    size_t index;
    json_t *id;
    json_array_foreach(json_object_get(row, "first"), index, id)
        printf("%s %lld", index ? "" : ", starting", json_integer_value(id));
    putchar('\n');
}

static bt_status report(command *c, bt_bare_format bare, bt_error *err)
{
    const char *format = NULL;
    json_int_t tokens = 0;
    BT_EACH(path, c->files) {
        json_t *row = NULL;
        BT_TRY(err, describe(*path, bare, &row, err));
        if (json_array_append_new(c->rows, row) != 0)
            return BT_OUT_OF_MEMORY(err);
        const char *own = json_string_value(json_object_get(row, "format"));
        format = !format || strcmp(format, own) == 0 ? own : "mixed";
        tokens += json_integer_value(json_object_get(row, "tokens"));
        bt_documents one = documents_of(c);
        one.paths = (const char *const *)path;
        one.count = 1;
        if (c->shown)
            BT_TRY(err, bt_examples_describe(one, bare, (size_t)c->shown, row, err));
        if (!c->json) {
            print_row(*path, row);
            bt_examples_print(row);
        }
    }
    if (c->json)
        return bt_print_json(
            json_pack("{ss sI sO}", "format", format, "tokens", tokens, "files", c->rows), err);
    if (c->files.count > 1)
        printf("%lld tokens in all\n", tokens);
    return BT_OK;
}

static bt_status inspect(command *c, char **arguments, bt_error *err)
{
    static const char *const formats[] = {
        [BT_BARE_UNKNOWN] = "auto", [BT_BARE_UINT16] = "uint16", [BT_BARE_UINT32] = "uint32"};
    const char *format = "auto";
    const bt_flag flags[] = {
        {"FILE...", NULL, "data files, or their folder", .words = &c->operands},
        {"--show", "N", "prints the first N examples as they are trained on", .count = &c->shown},
        TOKENIZER_FLAGS(c),
        {"--format", "TYPE", "uint16 or uint32, for files with no header", .text = &format},
        {"--json", NULL, "prints the result as JSON", .present = &c->json},
        {0},
    };
    const bt_usage_text usage = {
        "bt data inspect",
        "Says what each file holds, and shows its examples with their loss mask.",
        "bt data inspect chats.jsonl --tokenizer Qwen/Qwen3-0.6B --show 2", flags};
    bool helped;
    BT_TRY(err, bt_flags_parse(&usage, arguments, &helped, err));
    if (helped)
        return BT_OK;
    if (c->shown && !c->tokenizer_name)
        return BT_FAIL(err, BT_BAD_INPUT, "--show needs --tokenizer, as in: %s", usage.example);
    BT_TRY(err, open_inputs(c, err));
    for (bt_bare_format bare = 0; bare < BT_COUNT(formats); bare++)
        if (strcmp(format, formats[bare]) == 0)
            return report(c, bare, err);
    return BT_FAIL(err, BT_BAD_INPUT, "--format takes uint16 or uint32, not '%s'", format);
}

static bt_status act(command *c, char **arguments, bt_error *err)
{
    const char *action = *arguments ? *arguments : "";
    if (strcmp(action, "tokenize") == 0)
        return tokenize(c, arguments + 1, err);
    if (strcmp(action, "inspect") == 0)
        return inspect(c, arguments + 1, err);
    const bt_flag flags[] = {
        {"ACTION", NULL, "tokenize or inspect, each with its own --help", .text = &action}, {0}};
    const bt_usage_text usage = {"bt data", "Tokenises text, or inspects data files.",
                                 "bt data inspect train.npy", flags};
    bool helped;
    BT_TRY(err, bt_flags_parse(&usage, (char *[]){*arguments, NULL}, &helped, err));
    return helped ? BT_OK
                  : BT_FAIL(err, BT_BAD_INPUT, "expected tokenize or inspect, not '%s'", action);
}

int bt_data_command(char **arguments)
{
    bt_json_exit_without_memory();
    command c = {.rows = json_array()};
    bt_error err = {0};
    bt_status status = act(&c, arguments, &err);
    free(c.operands.items);
    free(c.field_words.items);
    free(c.template_arguments.items);
    bt_names_list_release(&c.files);
    json_decref(c.rows);
    bt_tokenizer_destroy(c.tokenizer);
    return status == BT_OK ? BT_EXIT_DONE : bt_error_report(&err);
}
