#include "data/token_cache.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/activity.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/units.h"
#include "data/formats.h"
#include "data/npy.h"
#include "data/text.h"

/* Raise the version whenever the same text would get other ids. */
#define CACHE_FOLDER "tokens-v1"

enum { HASHED_BYTES_MAX = 32 << 20, CUT_SEARCH_BYTES = 64 << 10, PROGRESS_SECONDS = 2 };

/* A file is known by its content; a large one by its start, size and time of change. */
static bt_status hash_file(const char *path, uint64_t *hash, size_t *total_bytes, bt_error *err)
{
    bt_mapping file;
    BT_TRY(err, bt_file_map(path, &file, err));
    *hash = XXH3_64bits_withSeed(file.bytes, BT_MIN(file.size, HASHED_BYTES_MAX), *hash);
    struct stat info;
    if (file.size > HASHED_BYTES_MAX && stat(path, &info) == 0) {
        const int64_t facts[] = {info.st_size, info.st_mtim.tv_sec, info.st_mtim.tv_nsec};
        *hash = XXH3_64bits_withSeed(facts, sizeof facts, *hash);
    }
    *total_bytes += file.size;
    bt_file_unmap(&file);
    return BT_OK;
}

typedef struct {
    const bt_documents *documents;
    const char *path;
    int descriptor, width;
    bt_text text; /* read, and not yet encoded */
    bt_token_list ids;
    int64_t written_ids;
    size_t read_bytes, total_bytes;
    double next_progress;
} writer;

static bt_status flush_ids(writer *w, bt_error *err)
{
    /* Narrowed in place: each id lands at or before where it was. */
    char *bytes = (char *)w->ids.items;
    for (size_t i = 0; w->width == 2 && i < w->ids.count; i++)
        memcpy(bytes + 2 * i, &(uint16_t){(uint16_t)w->ids.items[i]}, 2);
    BT_TRY(err, bt_file_write_all(w->descriptor, bytes, w->ids.count * w->width, w->path, err));
    w->written_ids += (int64_t)w->ids.count;
    w->ids.count = 0;
    return BT_OK;
}

static void show_progress(writer *w)
{
    bt_activity_note("tokenising");
    if (bt_clock_seconds() < w->next_progress)
        return;
    w->next_progress = bt_clock_seconds() + PROGRESS_SECONDS;
    bt_log_progress((double)w->read_bytes / (double)w->total_bytes, "tokenising: %s of %s",
                    bt_bytes_text((double)w->read_bytes).text,
                    bt_bytes_text((double)w->total_bytes).text);
}

/* Encodes as much of the next block as the text after it cannot affect. */
static bt_status write_block(writer *w, bt_text_reader *reader, bt_error *err)
{
    const bt_tokenizer *tokenizer = w->documents->tokenizer;
    size_t before = reader->position;
    BT_TRY(err, bt_text_read(reader, &w->text, err));
    w->read_bytes += reader->position - before;
    size_t length = w->text.count, cut = length;
    if (reader->position < reader->file.size) {
        cut = bt_tokenizer_next_cut(tokenizer, w->text.items, length,
                                    length - BT_MIN(length, CUT_SEARCH_BYTES));
        if (cut == length)
            return BT_OK;
    }
    if (bt_tokenizer_encode(tokenizer, w->text.items, cut, &w->ids, err) != BT_OK)
        return bt_error_prefix(err, "%s", reader->path);
    w->text.count -= cut;
    memmove(w->text.items, w->text.items + cut, w->text.count);
    show_progress(w);
    return flush_ids(w, err);
}

static bt_status write_document(writer *w, const char *path, bt_error *err)
{
    bt_text_reader reader;
    bt_status status = bt_text_open(path, &reader, err);
    while (status == BT_OK && reader.position < reader.file.size)
        status = write_block(w, &reader, err);
    bt_text_close(&reader);
    BT_TRY(err, status);
    if (w->documents->end_token >= 0 && !BT_PUSH(w->ids, w->documents->end_token))
        return BT_OUT_OF_MEMORY(err);
    return flush_ids(w, err);
}

static bt_status write_documents(writer *w, bt_error *err)
{
    char header[BT_NPY_HEADER_BYTES] = {0};
    BT_TRY(err, bt_file_write_all(w->descriptor, header, sizeof header, w->path, err));
    for (size_t i = 0; i < w->documents->count; i++)
        BT_TRY(err, write_document(w, w->documents->paths[i], err));
    bt_npy_format_header(header, w->width, w->written_ids);
    if (pwrite(w->descriptor, header, sizeof header, 0) != sizeof header || fsync(w->descriptor))
        return BT_FAIL(err, BT_FAILED, "cannot write %s: %m", w->path);
    return BT_OK;
}

static bt_status write_entry(const bt_documents *documents, size_t total_bytes, const char *path,
                             bt_error *err)
{
    bt_path draft = bt_path_format("%s.XXXXXX", path);
    writer w = {
        .documents = documents,
        .path = path,
        .descriptor = mkostemp(draft.text, O_CLOEXEC),
        .width = bt_tokenizer_vocab(documents->tokenizer) <= UINT16_MAX + 1 ? 2 : 4,
        .total_bytes = total_bytes,
        .next_progress = bt_clock_seconds() + PROGRESS_SECONDS,
    };
    if (w.descriptor < 0)
        return BT_FAIL(err, BT_FAILED, "cannot write %s: %m", path);
    bt_status status = write_documents(&w, err);
    if (status == BT_OK && rename(draft.text, path) != 0)
        status = BT_FAIL(err, BT_FAILED, "cannot write %s: %m", path);
    if (status != BT_OK)
        unlink(draft.text);
    close(w.descriptor);
    free(w.text.items);
    free(w.ids.items);
    return status;
}

/* The lock only saves work. Where it does not reach, as between nodes, ranks write drafts of
 * their own with the same content, and each rename is atomic. */
static bt_status make_entry(const bt_documents *documents, size_t total_bytes, const char *folder,
                            const char *path, bt_token_file *file, bt_error *err)
{
    BT_TRY(err, bt_folder_create(folder, err));
    int lock = open(bt_path_format("%s.lock", path).text, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (lock >= 0)
        flock(lock, LOCK_EX);
    bt_status status = bt_token_file_open(path, file, &(bt_error){0});
    if (status != BT_OK && (status = write_entry(documents, total_bytes, path, err)) == BT_OK)
        status = bt_token_file_open(path, file, err);
    if (lock >= 0)
        close(lock);
    return status;
}

bt_status bt_token_cache_open(const bt_documents *documents, bt_token_file *file, bt_error *err)
{
    uint64_t hash = (uint64_t)documents->end_token;
    size_t total_bytes = 0;
    for (size_t i = 0; i < documents->count; i++)
        BT_TRY(err, hash_file(documents->paths[i], &hash, &total_bytes, err));
    bt_path folder = bt_path_format("%s/" CACHE_FOLDER,
                                    bt_user_folder("BT_CACHE", "XDG_CACHE_HOME", ".cache").text);
    bt_path path = bt_path_format("%s/%016" PRIx64 "-%016" PRIx64 ".npy", folder.text,
                                  bt_tokenizer_identity(documents->tokenizer), hash);
    /* An entry that is missing or damaged is made afresh. */
    if (bt_token_file_open(path.text, file, &(bt_error){0}) == BT_OK)
        return BT_OK;
    bt_status status = make_entry(documents, total_bytes, folder.text, path.text, file, err);
    if (status == BT_FAILED)
        return BT_FAIL(err, status,
                       "%s; set BT_CACHE to a writable folder with room for the tokens",
                       err->message);
    return status;
}
