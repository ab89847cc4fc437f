#include "data/token_cache.h"

#include <fcntl.h>
#include <inttypes.h>
#include <sys/file.h>
#include <unistd.h>

#include "base/log.h"
#include "base/units.h"
#include "data/token_writer.h"

#define CACHE_FOLDER "tokens-v1"

/* Raise it whenever the same text would get other ids or marks, or be refused. */
enum { READER_REVISION = 2 };

enum { LARGE_CORPUS_BYTES = 1 << 30 };

static bool opens(const char *path, bt_token_file *file)
{
    return bt_token_file_open(path, BT_BARE_UNKNOWN, file, &(bt_error){0}) == BT_OK;
}

static bt_status write_entry(const bt_documents *documents, const char *path, bt_token_file *file,
                             bt_error *err)
{
    bt_corpus corpus = bt_corpus_start(*documents);
    if (corpus.bytes > LARGE_CORPUS_BYTES)
        bt_log(BT_LOG_WARNING,
               "the job waits while %s of text is tokenised: `bt data tokenize`, or Slurm's "
               "tokenize.sbatch, does that beforehand and without a GPU",
               bt_bytes_text(corpus.bytes).text);
    bt_status status =
        bt_tokens_write_with_lines(&corpus, path, bt_path_format("%s.lines", path).text, err);
    bt_corpus_close(&corpus);
    return status == BT_OK ? bt_token_file_open(path, BT_BARE_UNKNOWN, file, err) : status;
}

/* The lock only saves work. Where it does not reach, as between nodes, ranks write temporary files
 * of their own with the same content, and each rename is atomic. */
static bt_status make_entry(const bt_documents *documents, const char *folder, const char *path,
                            bt_token_file *file, bt_error *err)
{
    BT_TRY(err, bt_folder_create(folder, err));
    int lock = open(bt_path_format("%s.lock", path).text, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (lock >= 0)
        flock(lock, LOCK_EX);
    bt_status status = opens(path, file) ? BT_OK : write_entry(documents, path, file, err);
    if (lock >= 0)
        close(lock);
    return status;
}

bt_status bt_token_cache_open(const bt_documents *documents, bt_token_file *file, bt_mapping *lines,
                              bt_error *err)
{
    uint64_t identity;
    BT_TRY(err, bt_documents_cache_key(documents, &identity, err));
    bt_path folder = bt_path_format("%s/" CACHE_FOLDER,
                                    bt_user_folder("BT_CACHE", "XDG_CACHE_HOME", ".cache").text);
    bt_path path = bt_path_format("%s/%016" PRIx64 ".npy", folder.text, identity + READER_REVISION);
    /* An entry that is missing or damaged is made afresh. */
    bt_status status =
        opens(path.text, file) ? BT_OK : make_entry(documents, folder.text, path.text, file, err);
    if (status == BT_FAILED)
        return BT_FAIL(err, status,
                       "%s; set BT_CACHE to a writable folder with room for the tokens",
                       err->message);
    /* Only messages need the lines. */
    if (status != BT_OK || !file->span_count ||
        bt_file_map(bt_path_format("%s.lines", path.text).text, lines, &(bt_error){0}) != BT_OK)
        *lines = (bt_mapping){0};
    return status;
}
