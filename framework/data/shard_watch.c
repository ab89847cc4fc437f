#include "data/shard_watch.h"

#include <sys/stat.h>
#include <xxhash.h>

#include "base/log.h"
#include "base/mapped_reads.h"

enum { WINDOW_TOKENS = 4096 };

typedef struct {
    const bt_token_file *file;
    int64_t tokens;
    uint64_t hash;
} sampling;

/* By value, so that the same ids hash alike in every file format. */
static void hash_windows(void *context)
{
    sampling *s = context;
    int64_t count = s->file->count, windows = BT_MAX(s->tokens / WINDOW_TOKENS, 1);
    int64_t stride = s->tokens >= count ? WINDOW_TOKENS : BT_MAX(WINDOW_TOKENS, count / windows);
    for (int64_t at = 0; at < count; at += stride) {
        int32_t window[WINDOW_TOKENS];
        int64_t read =
            bt_token_file_read(s->file, at, BT_MIN(WINDOW_TOKENS, count - at), INT32_MAX, window);
        s->hash = XXH3_64bits_withSeed(window, (size_t)read * sizeof *window, s->hash);
    }
}

uint64_t bt_shard_sample_hash(const bt_shard *shard, int64_t tokens)
{
    sampling s = {&shard->file, tokens, (uint64_t)shard->file.count};
    return bt_read_mapped(hash_windows, &s) ? s.hash : 0;
}

void bt_shard_watch(bt_shard *shard, int64_t tokens)
{
    shard->hashed_tokens = tokens;
    shard->hash = shard->path ? bt_shard_sample_hash(shard, tokens) : 0;
}

bt_status bt_shard_check_unchanged(bt_shard *shard, bt_error *err)
{
    bt_mapping *mapping = &shard->file.mapping;
    struct stat now;
    if (!shard->path || stat(shard->path, &now) != 0 || now.st_ino != mapping->inode)
        return BT_OK;
    bool same_size = (size_t)now.st_size == mapping->size;
    if (same_size && now.st_mtim.tv_sec == mapping->modified.tv_sec &&
        now.st_mtim.tv_nsec == mapping->modified.tv_nsec)
        return BT_OK;
    if (!same_size || bt_shard_sample_hash(shard, shard->hashed_tokens) != shard->hash)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s has changed while the job was reading it: restore it and go on from the "
                       "last checkpoint, or pass --allow-change to go on with it as it is",
                       shard->path);
    if (shard->hashed_tokens < shard->file.count)
        bt_log(BT_LOG_WARNING,
               "%s has been touched or changed while the job was reading it; its size and a sample "
               "of its ids are the same, so the job goes on",
               shard->path);
    mapping->modified = now.st_mtim;
    return BT_OK;
}
