#include "data/shard_records.h"

#include <dirent.h>
#include <fnmatch.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/files.h"
#include "base/json.h"
#include "base/log.h"

typedef struct {
    int64_t records, parts, unfinished;
    int64_t vocab; /* 0 where no record names its tokenizer */
    uint64_t vocabulary_hash;
} summary;

uint64_t bt_vocabulary_hash(const bt_tokenizer *tokenizer, int64_t vocab)
{
    uint64_t hash = 0;
    for (int32_t id = 0; id < vocab; id++) {
        size_t length;
        const char *piece = bt_tokenizer_piece(tokenizer, id, &length);
        hash = XXH3_64bits_withSeed(piece, length, hash + 1);
    }
    return hash;
}

/* The first release's records lack `ended`, but one that stands inside a file has not. */
static void add_record(summary *s, const char *path, int64_t part)
{
    json_t *record;
    if (bt_json_read(path, &record, &(bt_error){0}) != BT_OK)
        return;
    json_t *ended = json_object_get(record, "ended");
    const char *hash = json_string_value(json_object_get(record, "vocabulary_hash"));
    s->records++;
    s->parts = BT_MAX(BT_MAX(s->parts, part), json_integer_value(json_object_get(record, "parts")));
    s->unfinished +=
        ended ? json_is_false(ended) : json_integer_value(json_object_get(record, "block")) > 0;
    if (hash) {
        s->vocab = json_integer_value(json_object_get(record, "vocab"));
        s->vocabulary_hash = strtoull(hash, NULL, 16);
    }
    json_decref(record);
}

static bool lacks_a_shard(const char *folder, const char *record_path, int64_t part)
{
    json_t *record;
    if (bt_json_read(record_path, &record, &(bt_error){0}) != BT_OK)
        return false;
    json_int_t shards = json_integer_value(json_object_get(record, "shards"));
    json_decref(record);
    for (json_int_t i = 0; i < shards; i++)
        if (!bt_file_exists(
                bt_path_format("%s/shard-%04lld-%06lld.npy", folder, (long long)part, i).text))
            return true;
    return false;
}

static summary scan_folder(const char *path)
{
    summary s = {0};
    bool has_draft = false, has_gap = false;
    DIR *folder = opendir(path);
    for (const struct dirent *entry; folder && (entry = readdir(folder));) {
        has_draft |= fnmatch("shard-*.draft", entry->d_name, 0) == 0;
        if (fnmatch("progress-*.json", entry->d_name, 0) != 0)
            continue;
        int64_t part = strtoll(strchr(entry->d_name, '-') + 1, NULL, 10);
        bt_path record = bt_path_format("%s/%s", path, entry->d_name);
        add_record(&s, record.text, part);
        has_gap |= lacks_a_shard(path, record.text, part);
    }
    if (folder)
        closedir(folder);
    s.unfinished = BT_MAX(s.unfinished + s.parts - s.records, has_draft || has_gap);
    return s;
}

void bt_shard_records_check(const char *const *paths, size_t count, const bt_tokenizer *tokenizer)
{
    bt_path last = {""}, first_named = {""};
    uint64_t first_hash = 0;
    if (tokenizer && bt_tokenizer_check(tokenizer, &(bt_error){0}) != BT_OK)
        tokenizer = NULL;
    for (size_t i = 0; i < count; i++) {
        bt_path copy = bt_path_format("%s", paths[i]);
        if (fnmatch("shard-[0-9]*-[0-9]*.npy", basename(copy.text), 0) != 0)
            continue;
        const char *folder = dirname(copy.text);
        if (strcmp(folder, last.text) == 0)
            continue;
        last = bt_path_format("%s", folder);
        summary s = scan_folder(folder);
        if (s.records && s.unfinished)
            bt_log(
                BT_LOG_WARNING,
                "%s is incomplete: %lld of its %lld parts are unfinished or lack a shard, so the "
                "job reads only some of the corpus; run its `bt data tokenize` again to finish",
                folder, (long long)s.unfinished, (long long)s.parts);
        if (!s.vocab)
            continue;
        if (!*first_named.text) {
            first_named = last;
            first_hash = s.vocabulary_hash;
        }
        if (s.vocabulary_hash != (tokenizer ? bt_vocabulary_hash(tokenizer, s.vocab) : first_hash))
            bt_log(BT_LOG_WARNING,
                   "%s was made with another tokenizer than %s, so its ids stand for other text: "
                   "tokenise it again, or set data.tokenizer",
                   folder, tokenizer ? "this job's" : first_named.text);
    }
}
