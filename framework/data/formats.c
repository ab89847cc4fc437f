#include "data/formats.h"

#include <string.h>

#include "data/npy.h"
#include "data/text.h"

enum { SNIFFED_BYTES = 4096 };

typedef struct {
    const char *magic;
    bt_status (*parse)(bt_token_file *file, bt_error *err);
    const char *refusal; /* in place of `parse`: what it is, and what to do */
} format;

#define LLMC_REFUSAL(type)                                                                         \
    "an llm.c shard; convert it with numpy.save(new, numpy.fromfile(old, '" type "', "             \
                                                                                 "offset=1024))"

static const format formats[] = {
    {BT_NPY_MAGIC, .parse = bt_npy_parse},
    {"\x88\xd8\x34\x01", .refusal = LLMC_REFUSAL("uint16")},
    {"\xa1\xd9\x34\x01", .refusal = LLMC_REFUSAL("uint32")},
    {"\x1f\x8b", .refusal = "compressed; unpack it with gunzip"},
    {"\x28\xb5\x2f\xfd", .refusal = "compressed; unpack it with unzstd"},
    {"PK\x03\x04", .refusal = "a zip or .npz archive; unpack it with unzip"},
    {"PAR1\x15", .refusal = "a Parquet file; write its text column to a text file"},
};

static const format headerless = {
    .refusal = "neither text nor a .npy file; save text as UTF-8, and convert bare token ids with "
               "numpy.save(new, numpy.fromfile(old, 'uint16'))"};

/* Read as plain text, its keys and quotes would be learnt too. */
static const format json_lines = {.refusal = "JSON Lines; extract its text with `jq -r .text`"};

/* NULL for text. */
static const format *format_of(const char *path, const bt_mapping *file)
{
    if (file->size == 0)
        return NULL;
    for (size_t i = 0; i < BT_COUNT(formats); i++) {
        size_t length = strlen(formats[i].magic);
        if (file->size >= length && memcmp(file->bytes, formats[i].magic, length) == 0)
            return &formats[i];
    }
    if (bt_text_encoding_of(file) == BT_TEXT_UTF8 &&
        memchr(file->bytes, 0, BT_MIN(file->size, SNIFFED_BYTES)))
        return &headerless;
    const char *suffix = strrchr(path, '.');
    return suffix && strcmp(suffix, ".jsonl") == 0 ? &json_lines : NULL;
}

bt_status bt_file_holds_text(const char *path, bool *text, bt_error *err)
{
    bt_mapping file;
    BT_TRY(err, bt_file_map(path, &file, err));
    const format *found = format_of(path, &file);
    bt_file_unmap(&file);
    *text = !found;
    if (found && found->refusal)
        return BT_FAIL(err, BT_BAD_INPUT, "%s is %s", path, found->refusal);
    return BT_OK;
}

bt_status bt_token_file_open(const char *path, bt_token_file *file, bt_error *err)
{
    *file = (bt_token_file){0};
    BT_TRY(err, bt_file_map(path, &file->mapping, err));
    const format *found = format_of(path, &file->mapping);
    bt_status status = found && found->parse ? found->parse(file, err)
                                             : BT_FAIL(err, BT_BAD_INPUT, "it holds no token ids");
    if (status == BT_OK)
        return BT_OK;
    bt_file_unmap(&file->mapping);
    return bt_error_prefix(err, "%s", path);
}
