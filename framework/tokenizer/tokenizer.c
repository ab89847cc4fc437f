#include "tokenizer/tokenizer.h"

#include <stdlib.h>
#include <string.h>

#include <xxhash.h>

#include "base/files.h"
#include "base/json.h"
#include "base/text.h"
#include "tokenizer/bpe.h"
#include "tokenizer/char_tokenizer.h"

enum { DEFINITION_MIB_MAX = 256, CHUNK_BYTES = 64 << 10 };

static const char BPE_FILE[] = "tokenizer.json", CHAR_TOKENIZER_FILE[] = "alphabet.json";

struct bt_tokenizer {
    bt_model_files files;
    bt_special_tokens special;
    json_t *post_processor;
    bt_error refusal;   /* why one that was loaded can only be saved again */
    bt_text definition; /* the JSON that it was made from, and is saved as */
    bt_vocabulary vocabulary;
    bt_bpe *bpe;   /* NULL for a character tokenizer, */
    bool of_bytes; /* which has bytes or characters */
};

static bt_status read_definition(bt_tokenizer *tokenizer, bool is_bpe, bt_error *err)
{
    json_error_t problem;
    json_t *json = json_loadb(tokenizer->definition.items ? tokenizer->definition.items : "",
                              tokenizer->definition.count, JSON_ALLOW_NUL, &problem);
    if (!json)
        return BT_FAIL(err, BT_BAD_INPUT, "line %d is not valid JSON (%s); fetch the file again",
                       problem.line, problem.text);
    bt_status status =
        is_bpe ? bt_bpe_read(json, &tokenizer->vocabulary, &tokenizer->bpe, err)
               : bt_char_tokenizer_read(json, &tokenizer->vocabulary, &tokenizer->of_bytes, err);
    tokenizer->post_processor = json_incref(json_object_get(json, "post_processor"));
    json_decref(json);
    if (is_bpe && status == BT_BAD_INPUT)
        return BT_FAIL(err, status, "%s; use a BPE tokenizer, or give token files as .npy",
                       err->message);
    return status;
}

static bt_status resolve_special_tokens(bt_tokenizer *tokenizer, bt_error *err)
{
    return bt_special_tokens_resolve(tokenizer->bpe, tokenizer->post_processor, &tokenizer->files,
                                     &tokenizer->special, err);
}

static bt_status read_file(bt_tokenizer *tokenizer, const char *path, bool is_bpe, bt_error *err)
{
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    bt_path folder =
        slash ? bt_path_format("%.*s", (int)(slash - path), path) : bt_path_format(".");
    bool has_model_files = !is_bpe || strcmp(name, BPE_FILE) == 0;
    tokenizer->special =
        (bt_special_tokens){.bos = BT_NO_TOKEN, .eos = BT_NO_TOKEN, .pad = BT_NO_TOKEN};
    BT_TRY(err, bt_text_read_file(path, DEFINITION_MIB_MAX, &tokenizer->definition, err));
    BT_TRY(err, bt_model_files_read(has_model_files ? folder.text : NULL, &tokenizer->files, err));
    if (read_definition(tokenizer, is_bpe, err) == BT_OK)
        return resolve_special_tokens(tokenizer, err);
    bt_error_prefix(err, "%s", path);
    tokenizer->refusal = *err;
    return err->status;
}

static bt_status define(bt_tokenizer *tokenizer, const char *characters, size_t length,
                        bt_error *err)
{
    if (!(tokenizer->definition.items = bt_char_tokenizer_define(characters, length)))
        return BT_OUT_OF_MEMORY(err);
    tokenizer->definition.count = strlen(tokenizer->definition.items);
    BT_TRY(err, bt_model_files_read(NULL, &tokenizer->files, err));
    BT_TRY(err, read_definition(tokenizer, false, err));
    return resolve_special_tokens(tokenizer, err);
}

static bt_status keep_if_made(bt_status status, bt_tokenizer **tokenizer)
{
    if (status != BT_OK) {
        bt_tokenizer_destroy(*tokenizer);
        *tokenizer = NULL;
    }
    return status;
}

bt_status bt_tokenizer_of_characters(const char *characters, size_t length, bt_tokenizer **out,
                                     bt_error *err)
{
    if (!(*out = calloc(1, sizeof **out)))
        return BT_OUT_OF_MEMORY(err);
    return keep_if_made(define(*out, characters, length, err), out);
}

bt_status bt_tokenizer_open(const char *name, bt_tokenizer **out, bt_error *err)
{
    if (strcmp(name, "bytes") == 0)
        return bt_tokenizer_of_characters(NULL, 0, out, err);
    if (!(*out = calloc(1, sizeof **out)))
        return BT_OUT_OF_MEMORY(err);
    bt_path path = bt_folder_exists(name) ? bt_path_format("%s/%s", name, BPE_FILE)
                                          : bt_path_format("%s", name);
    return keep_if_made(read_file(*out, path.text, true, err), out);
}

static bool is_char_tokenizer(const bt_tokenizer *tokenizer)
{
    return !tokenizer->bpe && tokenizer->refusal.status == BT_OK;
}

static bt_status save(const bt_tokenizer *tokenizer, const char *folder, bool with_settings,
                      bt_error *err)
{
    BT_TRY(err, bt_model_files_save(&tokenizer->files, folder, with_settings, err));
    bt_path path = bt_path_format("%s/%s", folder,
                                  is_char_tokenizer(tokenizer) ? CHAR_TOKENIZER_FILE : BPE_FILE);
    return bt_file_replace(path.text, tokenizer->definition.items, tokenizer->definition.count,
                           err);
}

bt_status bt_tokenizer_save(const bt_tokenizer *tokenizer, const char *folder, bt_error *err)
{
    bool has_settings =
        !is_char_tokenizer(tokenizer) || bt_model_files_template(&tokenizer->files, false).kind;
    return save(tokenizer, folder, has_settings, err);
}

bt_status bt_tokenizer_save_for_others(const bt_tokenizer *tokenizer, const char *folder,
                                       bt_error *err)
{
    BT_TRY(err, save(tokenizer, folder, false, err));
    if (!is_char_tokenizer(tokenizer))
        return BT_OK;
    return bt_json_write(bt_path_format("%s/%s", folder, BPE_FILE).text,
                         bt_char_tokenizer_as_bpe(&tokenizer->vocabulary, tokenizer->of_bytes),
                         err);
}

bt_status bt_tokenizer_load(const char *folder, bt_tokenizer **out, bt_error *err)
{
    *out = NULL;
    bool is_bpe = !bt_file_exists(bt_path_format("%s/%s", folder, CHAR_TOKENIZER_FILE).text);
    bt_path path = bt_path_format("%s/%s", folder, is_bpe ? BPE_FILE : CHAR_TOKENIZER_FILE);
    if (!bt_file_exists(path.text))
        return BT_OK;
    if (!(*out = calloc(1, sizeof **out)))
        return BT_OUT_OF_MEMORY(err);
    bt_status status = read_file(*out, path.text, is_bpe, err);
    if (!is_bpe || (*out)->refusal.status != BT_BAD_INPUT)
        return keep_if_made(status, out);
    bt_bpe_destroy((*out)->bpe);
    (*out)->bpe = NULL;
    bt_vocabulary_clear(&(*out)->vocabulary);
    return BT_OK;
}

bt_status bt_tokenizer_check(const bt_tokenizer *tokenizer, bt_error *err)
{
    return tokenizer->refusal.status == BT_OK ? BT_OK : (*err = tokenizer->refusal).status;
}

void bt_tokenizer_destroy(bt_tokenizer *tokenizer)
{
    if (!tokenizer)
        return;
    bt_bpe_destroy(tokenizer->bpe);
    bt_vocabulary_clear(&tokenizer->vocabulary);
    bt_model_files_release(&tokenizer->files);
    bt_special_tokens_release(&tokenizer->special);
    json_decref(tokenizer->post_processor);
    free(tokenizer->definition.items);
    free(tokenizer);
}

int64_t bt_tokenizer_vocab(const bt_tokenizer *tokenizer)
{
    return (int64_t)tokenizer->vocabulary.pieces.count;
}

int32_t bt_tokenizer_added_token(const bt_tokenizer *tokenizer, const char *name)
{
    return tokenizer->bpe ? bt_bpe_added_token(tokenizer->bpe, name) : BT_NO_TOKEN;
}

const bt_model_files *bt_tokenizer_files(const bt_tokenizer *tokenizer)
{
    return &tokenizer->files;
}

const bt_special_tokens *bt_tokenizer_special(const bt_tokenizer *tokenizer)
{
    return &tokenizer->special;
}

int32_t bt_tokenizer_eos(const bt_tokenizer *tokenizer)
{
    return tokenizer->special.eos;
}

int32_t bt_tokenizer_bos(const bt_tokenizer *tokenizer)
{
    return tokenizer->special.prefix.count ? *tokenizer->special.prefix.items : BT_NO_TOKEN;
}

bool bt_tokenizer_is_added(const bt_tokenizer *tokenizer, int32_t id)
{
    return tokenizer->bpe && bt_bpe_is_added(tokenizer->bpe, id);
}

bt_var bt_tokenizer_name(const bt_tokenizer *tokenizer, int32_t id)
{
    size_t length = 0;
    const char *name = tokenizer->bpe ? bt_bpe_name(tokenizer->bpe, id, &length) : "";
    return length && bt_utf8_valid_length(name, length) == length ? bt_var_string(name, length)
                                                                  : (bt_var){0};
}

bt_status bt_tokenizer_configure(bt_tokenizer *tokenizer, const bt_tokenizer_settings *settings,
                                 bt_error *err)
{
    BT_TRY(err, bt_model_files_configure(&tokenizer->files, settings, err));
    return tokenizer->refusal.status == BT_OK ? resolve_special_tokens(tokenizer, err) : BT_OK;
}

uint64_t bt_tokenizer_identity(const bt_tokenizer *tokenizer)
{
    return XXH3_64bits(tokenizer->definition.items, tokenizer->definition.count);
}

const char *bt_tokenizer_piece(const bt_tokenizer *tokenizer, int32_t id, size_t *length)
{
    return bt_vocabulary_text(&tokenizer->vocabulary, id, length);
}

const char *bt_tokenizer_first_piece(const bt_tokenizer *tokenizer, int32_t id, size_t *length)
{
    return tokenizer->bpe ? bt_bpe_first_piece(tokenizer->bpe, id, length)
                          : bt_tokenizer_piece(tokenizer, id, length);
}

bool bt_tokenizer_is_byte_token(const bt_tokenizer *tokenizer, int32_t id)
{
    return tokenizer->bpe && bt_bpe_is_byte_token(tokenizer->bpe, id);
}

size_t bt_tokenizer_next_cut(const bt_tokenizer *tokenizer, const char *text, size_t length,
                             size_t from)
{
    if (tokenizer->bpe)
        return bt_bpe_next_cut(tokenizer->bpe, text, length, from);
    size_t at = from + 1;
    while (at < length && (text[at] & 0xc0) == 0x80)
        at++;
    return BT_MIN(at, length);
}

static bt_status encode_serially(const bt_tokenizer *tokenizer, const char *text, size_t length,
                                 bool continues, bt_token_list *ids, bt_error *err)
{
    if (tokenizer->bpe)
        return bt_bpe_encode(tokenizer->bpe, text, length, continues, NULL, ids, err);
    return bt_char_tokenizer_encode(&tokenizer->vocabulary, tokenizer->of_bytes, text, length, ids,
                                    err);
}

/* A part of the text that one thread encodes. */
typedef struct {
    size_t start, end;
    bt_token_list ids;
    bt_error err;
} chunk;

static bt_status collect(const chunk *part, bt_token_list *ids, bt_error *err)
{
    if (part->err.status != BT_OK)
        return (*err = part->err).status;
    if (!BT_RESERVE(*ids, ids->count + part->ids.count))
        return BT_OUT_OF_MEMORY(err);
    BT_EACH(id, part->ids)
        ids->items[ids->count++] = *id;
    return BT_OK;
}

static bt_status check_text(const bt_tokenizer *tokenizer, const char *text, size_t length,
                            bt_error *err)
{
    BT_TRY(err, bt_tokenizer_check(tokenizer, err));
    size_t valid = tokenizer->of_bytes ? length : bt_utf8_valid_length(text, length);
    if (valid < length)
        return BT_FAIL(err, BT_BAD_INPUT, "the text is not UTF-8 at byte %zu", valid);
    return BT_OK;
}

static bt_status encode(const bt_tokenizer *tokenizer, const char *text, size_t length,
                        bool continues, bt_token_list *ids, bt_error *err)
{
    BT_TRY(err, check_text(tokenizer, text, length, err));
    if (length <= CHUNK_BYTES)
        return encode_serially(tokenizer, text, length, continues, ids, err);
    chunk *chunks = calloc(length / CHUNK_BYTES + 1, sizeof *chunks);
    if (!chunks)
        return BT_OUT_OF_MEMORY(err);
    size_t count = 0;
    for (size_t start = 0; start < length; start = chunks[count++].end) {
        chunks[count].start = start;
        chunks[count].end = bt_tokenizer_next_cut(tokenizer, text, length, start + CHUNK_BYTES);
    }
#pragma omp parallel for schedule(dynamic) if (count > 1)
    for (size_t i = 0; i < count; i++) {
        chunk *part = &chunks[i];
        encode_serially(tokenizer, text + part->start, part->end - part->start, continues || i > 0,
                        &part->ids, &part->err);
    }
    bt_status status = BT_OK;
    for (size_t i = 0; i < count; i++) {
        if (status == BT_OK)
            status = collect(&chunks[i], ids, err);
        free(chunks[i].ids.items);
    }
    free(chunks);
    return status;
}

bt_status bt_tokenizer_encode(const bt_tokenizer *tokenizer, const char *text, size_t length,
                              bt_token_list *ids, bt_error *err)
{
    return encode(tokenizer, text, length, false, ids, err);
}

bt_status bt_tokenizer_encode_more(const bt_tokenizer *tokenizer, const char *text, size_t length,
                                   bt_token_list *ids, bt_error *err)
{
    return encode(tokenizer, text, length, true, ids, err);
}

bt_status bt_tokenizer_encode_ranges(const bt_tokenizer *tokenizer, const char *text, size_t length,
                                     bt_text_ranges *ranges, bt_token_list *ids, bt_error *err)
{
    BT_TRY(err, check_text(tokenizer, text, length, err));
    if (tokenizer->bpe)
        return bt_bpe_encode(tokenizer->bpe, text, length, false, ranges, ids, err);
    size_t done = 0;
    BT_EACH(range, *ranges) {
        bt_text_range bytes = *range;
        BT_TRY(err, encode_serially(tokenizer, text + done, bytes.start - done, true, ids, err));
        range->start = ids->count;
        BT_TRY(err, encode_serially(tokenizer, text + bytes.start, bytes.end - bytes.start, true,
                                    ids, err));
        range->end = ids->count;
        done = bytes.end;
    }
    return encode_serially(tokenizer, text + done, length - done, true, ids, err);
}

bt_status bt_tokenizer_encode_with_bos(const bt_tokenizer *tokenizer, const char *text,
                                       size_t length, bt_token_list *ids, bt_error *err)
{
    const bt_token_list *prefix = &tokenizer->special.prefix;
    size_t first = ids->count, size = prefix->count * sizeof *ids->items;
    BT_EACH(id, *prefix)
        if (!BT_PUSH(*ids, *id))
            return BT_OUT_OF_MEMORY(err);
    BT_TRY(err, encode(tokenizer, text, length, false, ids, err));
    size_t own = first + prefix->count;
    if (size && !bt_model_files_are_legacy(&tokenizer->files) &&
        ids->count - own >= prefix->count && memcmp(ids->items + own, prefix->items, size) == 0) {
        memmove(ids->items + first, ids->items + own, (ids->count - own) * sizeof *ids->items);
        ids->count -= prefix->count;
    }
    return BT_OK;
}
