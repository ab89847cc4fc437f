#include "data/formats.h"

#include <fnmatch.h>
#include <string.h>

#include "base/log.h"
#include "base/text.h"
#include "data/megatron.h"
#include "data/npy.h"

enum { SNIFFED_BYTES = 4096, LLMC_HEADER_BYTES = 1024, LLMC_GPT2 = 20240520, WIDTH_EVIDENCE = 64 };

typedef struct {
    const char *magic, *name;
    bt_status (*parse)(bt_token_file *file, bt_error *err);
    const char *remedy; /* for a format that we do not read */
    size_t offset;      /* of the magic */
} format;

static bt_status parse_llmc(bt_token_file *file, bt_error *err)
{
    struct {
        uint32_t magic, version, count;
    } header;
    if (file->mapping.size < LLMC_HEADER_BYTES)
        return BT_FAIL(err, BT_BAD_INPUT, "its llm.c header is cut short; copy the file again");
    memcpy(&header, file->mapping.bytes, sizeof header);
    bool gpt2 = header.magic == LLMC_GPT2;
    if (header.version != (gpt2 ? 1 : 7))
        return BT_FAIL(err, BT_BAD_INPUT,
                       "version %u of llm.c's shards is unknown; write the file again",
                       header.version);
    file->width = gpt2 ? 2 : 4;
    file->count = header.count;
    return bt_token_file_place(file, LLMC_HEADER_BYTES, file->mapping.size, err);
}

#define WRONG_LLMC_FILE .remedy = "give llm.c's token shards instead"
#define UNPACK(command) .remedy = "unpack it with `" command "`, and name the files that it holds"

static const format megatron = {BT_MEGATRON_MAGIC, .name = "megatron"};
static const format parquet = {"PAR1\x15", .name = "parquet"};
static const format headerless = {.name = "headerless"};
/* Text can begin as these do, but has no zero bytes. */
static const format binary_formats[] = {
    {"ustar", "a tar archive", UNPACK("tar xf"), .offset = 257},
    {"07070", "a cpio archive", UNPACK("cpio -i")},
    {"SQLite format 3", "an SQLite database", .remedy = "write its rows as JSON Lines"},
};
static const format formats[] = {
    {BT_NPY_MAGIC, "npy", .parse = bt_npy_parse},
    {"\x88\xd8\x34\x01", "llm.c", .parse = parse_llmc},
    {"\xa1\xd9\x34\x01", "llm.c", .parse = parse_llmc},
    {"\x8a\xd8\x34\x01", "an llm.c multiple-choice file", WRONG_LLMC_FILE},
    {"\xc7\xd7\x34\x01", "an llm.c debug state", WRONG_LLMC_FILE},
    {"\xc8\xd7\x34\x01", "an llm.c tokenizer", WRONG_LLMC_FILE},
    {"ARROW1", "an Arrow file", .remedy = "write its rows as Parquet or JSON Lines"},

    {"PK\x03\x04", "a zip or .npz archive", .remedy = "unpack it with unzip"},
    {"\xfd\x37zXZ", "packed with xz", .remedy = "unpack it with unxz, or pack it with zstd"},
    {"1AY&SY", "packed with bzip2", .remedy = "unpack it with bunzip2, or pack it with zstd",
     .offset = 4},
    {"!<arch>\n", "an ar archive", UNPACK("ar x")},
    {"7z\xbc\xaf\x27\x1c", "a 7z archive", UNPACK("7z x")},
    {"Rar!\x1a\x07", "a RAR archive", UNPACK("unrar x")},
    {"\x89HDF\r\n\x1a\n", "an HDF5 file", .remedy = "save its token ids with numpy.save"},
    {"%PDF-1.", "a PDF file", .remedy = "extract its text with pdftotext"},
    {"%PDF-2.", "a PDF file", .remedy = "extract its text with pdftotext"},
    {"{\\rtf1", "an RTF document", .remedy = "save it as plain text"},
    {"version https://git-lfs", "a Git LFS pointer", .remedy = "fetch it with `git lfs pull`"},
};

/* A file's first bytes, after unpacking. */
typedef struct {
    char bytes[SNIFFED_BYTES];
    size_t size;
    const char *compression;
} opening;

static bt_status read_opening(const char *path, opening *out, bt_error *err)
{
    bt_stream *stream;
    bt_status status = bt_stream_open(path, &stream, err);
    if (status == BT_OK) {
        out->compression = bt_stream_compression(stream);
        status = bt_stream_read(stream, out->bytes, sizeof out->bytes, &out->size, err);
    }
    bt_stream_close(stream);
    return status;
}

static bool is_named(const char *path, const char *pattern)
{
    return fnmatch(pattern, path, FNM_EXTMATCH | FNM_CASEFOLD) == 0;
}

static bool has_magic(const opening *start, const format *f)
{
    return start->size >= f->offset + strlen(f->magic) &&
           memcmp(start->bytes + f->offset, f->magic, strlen(f->magic)) == 0;
}

/* Real text has a stray zero byte now and then. Ids have many, or are no UTF-8. */
static bool is_binary(const opening *start)
{
    size_t zeros = 0;
    for (size_t at = 0; at < start->size; at++)
        zeros += !start->bytes[at];
    bool valid = bt_utf8_valid_length(start->bytes, start->size) + 3 >= start->size;
    return !bt_text_encoding_of(start->bytes, start->size) && zeros &&
           (!valid || zeros > start->size / 8);
}

/* Does it begin with these characters, past any byte-order mark and whitespace, in any encoding? */
static bool opens_with(const opening *start, const char *expected)
{
    for (size_t at = 0; at < start->size && *expected; at++)
        if (!strchr(" \t\r\n\xef\xbb\xbf\xfe\xff", start->bytes[at]) &&
            start->bytes[at] != *expected++)
            return false;
    return !*expected;
}

static bt_status identify(const char *path, bt_bare_format bare, const format **found,
                          bt_file_kind *kind, bt_error *err)
{
    *kind = BT_FILE_TOKENS;
    *found = &megatron;
    if (is_named(path, "*.bin") && bt_file_exists(bt_megatron_partner(path).text))
        return BT_OK;
    opening start = {0};
    BT_TRY(err, read_opening(path, &start, err));
    if (has_magic(&start, &parquet)) {
        *found = NULL;
        *kind = BT_FILE_PARQUET;
        return start.compression
                   ? BT_FAIL(err, BT_BAD_INPUT, "%s is Parquet inside %s; decompress it", path,
                             start.compression)
                   : BT_OK;
    }
    *found = has_magic(&start, &megatron) ? &megatron : NULL;
    for (size_t i = 0; i < BT_COUNT(formats); i++)
        *found = has_magic(&start, &formats[i]) ? &formats[i] : *found;
    for (size_t i = 0; i < BT_COUNT(binary_formats) && memchr(start.bytes, 0, start.size); i++)
        *found = has_magic(&start, &binary_formats[i]) ? &binary_formats[i] : *found;
    if (*found && (*found)->remedy)
        return BT_FAIL(err, BT_BAD_INPUT, "%s is %s; %s", path, (*found)->name, (*found)->remedy);
    /* Bare ids need not have a zero byte. */
    if (!*found && (is_binary(&start) || (bare && is_named(path, "*.@(bin|npy)"))))
        *found = &headerless;
    if (*found && start.compression)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s is packed with %s, and does not hold text; unpack it, as token files "
                       "are read in place",
                       path, start.compression);
    if (!*found)
        *kind = is_named(path, "*.@(jsonl|ndjson|json)?(.gz|.zst|.zstd)") ||
                        opens_with(&start, "{\"") ||
                        (opens_with(&start, "[{\"") && !is_named(path, "*.txt?(.*)"))
                    ? BT_FILE_JSON
                    : BT_FILE_TEXT;
    if (*found == &headerless && !bare)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s is neither text nor a token file with a header; save text as UTF-8, and "
                       "for bare token ids set data.format (or --format) to uint16, as nanoGPT "
                       "writes them, or to uint32",
                       path);
    return BT_OK;
}

bt_status bt_file_kind_of(const char *path, bt_bare_format bare, bt_file_kind *kind, bt_error *err)
{
    const format *found;
    return identify(path, bare, &found, kind, err);
}

/* Read as 16 bits each, 32-bit ids would give a tiny id in every second place. */
static bool looks_twice_as_wide(const bt_token_file *file)
{
    bool has_large = false;
    for (int64_t i = 0; i + 1 < BT_MIN(file->count, SNIFFED_BYTES); i += 2) {
        if (bt_token_file_at(file, i + 1) > 3)
            return false;
        has_large |= bt_token_file_at(file, i) > 3;
    }
    return has_large && file->count >= WIDTH_EVIDENCE;
}

static bt_status parse_headerless(const char *path, bt_bare_format bare, bt_token_file *file,
                                  bt_error *err)
{
    file->width = bare == BT_BARE_UINT16 ? 2 : 4;
    file->ids = file->mapping.bytes;
    file->count = (int64_t)(file->mapping.size / file->width);
    if (file->mapping.size % file->width)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "its %zu bytes are no whole number of %d-byte ids; check data.format, or "
                       "copy the file again",
                       file->mapping.size, file->width);
    if (file->width == 2 && looks_twice_as_wide(file))
        bt_log(BT_LOG_WARNING, "%s is read as uint16, but looks like uint32: check data.format",
               path);
    return BT_OK;
}

static bt_status parse(const char *path, const format *found, bt_bare_format bare,
                       bt_token_file *file, bt_error *err)
{
    if (!found)
        return BT_FAIL(err, BT_BAD_INPUT, "it holds no token ids");
    file->format = found->name;
    if (found == &megatron)
        return bt_megatron_open(path, file, err);
    BT_TRY(err, bt_file_map(path, &file->mapping, err));
    return found->parse ? found->parse(file, err) : parse_headerless(path, bare, file, err);
}

bt_status bt_token_file_open(const char *path, bt_bare_format bare, bt_token_file *file,
                             bt_error *err)
{
    *file = (bt_token_file){0};
    const format *found;
    BT_TRY(err, identify(path, bare, &found, &(bt_file_kind){0}, err));
    if (parse(path, found, bare, file, err) == BT_OK)
        return BT_OK;
    bt_file_unmap(&file->mapping);
    return bt_error_prefix(err, "%s", path);
}
