#include "data/sharding.h"

#include <dirent.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "base/json.h"
#include "base/log.h"
#include "base/permutation.h"
#include "data/shard_records.h"
#include "data/token_writer.h"

enum { PROGRESS_VERSION = 1 };

#define PROGRESS_FIELDS "{si ss sI sI sI sI}"

typedef struct {
    const bt_sharding *job;
    char identity[17]; /* of all that decides what the shards hold */
    char sample[17];   /* of the files' content, which large files' identity leaves out */
    char vocabulary_hash[17];
    bt_corpus corpus;
    bt_sharding_result *result;
} work;

static bt_path progress_path(const bt_sharding *job)
{
    return bt_path_format("%s/progress-%04" PRId64 ".json", job->folder, job->part);
}

static bt_path shard_path(const bt_sharding *job, int64_t shard)
{
    return bt_path_format("%s/shard-%04" PRId64 "-%06" PRId64 ".npy", job->folder, job->part,
                          shard);
}

static bt_status save_progress(const work *w, bt_error *err)
{
    json_t *json =
        json_pack(PROGRESS_FIELDS, "version", PROGRESS_VERSION, "identity", w->identity, "shards",
                  (json_int_t)w->result->shards, "tokens", (json_int_t)w->result->tokens, "file",
                  (json_int_t)w->corpus.place.file, "block", (json_int_t)w->corpus.place.block);
    json_t *optional =
        json_pack("{ss sI sb sI ss}", "sample", w->sample, "parts", (json_int_t)w->job->parts,
                  "ended", bt_corpus_has_ended(&w->corpus), "vocab",
                  (json_int_t)bt_tokenizer_vocab(w->job->documents.tokenizer), "vocabulary_hash",
                  w->vocabulary_hash);
    if (json_object_update_new(json, optional) != 0) {
        json_decref(json);
        return BT_OUT_OF_MEMORY(err);
    }
    return bt_json_write(progress_path(w->job).text, json, err);
}

/* Every part's record must be of the same work, or the folder would mix two corpora. */
static bt_status read_progress(work *w, const char *path, bt_error *err)
{
    json_t *json = NULL;
    if (bt_json_read(path, &json, err) == BT_FAILED)
        return BT_FAILED;
    int version;
    const char *identity;
    json_int_t shards, tokens, file, block;
    bool fits =
        json_unpack(json, PROGRESS_FIELDS, "version", &version, "identity", &identity, "shards",
                    &shards, "tokens", &tokens, "file", &file, "block", &block) == 0 &&
        version == PROGRESS_VERSION && strcmp(identity, w->identity) == 0 &&
        (shards | tokens | file | block) >= 0;
    const char *sample = json_string_value(json_object_get(json, "sample"));
    fits &= !sample || strcmp(sample, w->sample) == 0;
    json_decref(json);
    w->result->conflicts = !fits;
    if (!fits)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s holds shards of other files, another tokenizer or other settings; "
                       "repeat the first command, or choose an empty folder",
                       w->job->folder);
    if (strcmp(path, progress_path(w->job).text) == 0) {
        *w->result = (bt_sharding_result){shards, .tokens = tokens};
        w->corpus.place = (bt_corpus_place){(size_t)file, block};
    }
    return BT_OK;
}

/* Reads the records, and removes the temporary files that this part left when it was killed. */
static bt_status scan_folder(work *w, bt_error *err)
{
    DIR *folder = opendir(w->job->folder);
    if (!folder)
        return BT_FAIL(err, BT_FAILED, "cannot read %s: %m", w->job->folder);
    bt_path own_drafts = bt_path_format("shard-%04" PRId64 "-*.draft", w->job->part);
    bt_status status = BT_OK;
    for (const struct dirent *entry; status == BT_OK && (entry = readdir(folder));) {
        bt_path path = bt_path_format("%s/%s", w->job->folder, entry->d_name);
        if (fnmatch("progress-*.json", entry->d_name, 0) == 0)
            status = read_progress(w, path.text, err);
        else if (fnmatch(own_drafts.text, entry->d_name, 0) == 0)
            unlink(path.text);
    }
    closedir(folder);
    return status;
}

static bt_status write_shards(work *w, bt_error *err)
{
    const bt_sharding *job = w->job;
    bt_sharding_result *result = w->result;
    uint64_t identity, sample;
    BT_TRY(err, bt_documents_sample(&job->documents, &sample, err));
    snprintf(w->sample, sizeof w->sample, "%016" PRIx64, sample);
    BT_TRY(err, bt_documents_identity(&job->documents, &identity, err));
    identity = bt_keyed_hash(bt_keyed_hash(identity, job->shard_tokens), job->parts);
    snprintf(w->identity, sizeof w->identity, "%016" PRIx64, identity);
    const bt_tokenizer *tokenizer = job->documents.tokenizer;
    snprintf(w->vocabulary_hash, sizeof w->vocabulary_hash, "%016" PRIx64,
             bt_vocabulary_hash(tokenizer, bt_tokenizer_vocab(tokenizer)));
    BT_TRY(err, bt_folder_create(job->folder, err));
    BT_TRY(err, scan_folder(w, err));
    for (int64_t shard = 0; shard < result->shards; shard++)
        if (!bt_file_exists(shard_path(job, shard).text))
            return BT_FAIL(err, BT_BAD_INPUT, "%s has gone; remove %s to start this part again",
                           shard_path(job, shard).text, progress_path(job).text);
    if (result->shards && !bt_corpus_has_ended(&w->corpus))
        bt_log(BT_LOG_INFO, "going on after %s", shard_path(job, result->shards - 1).text);

    BT_TRY(err, save_progress(w, err));
    while (!bt_corpus_has_ended(&w->corpus)) {
        BT_TRY(err, bt_tokens_write(&w->corpus, job->shard_tokens,
                                    shard_path(job, result->shards).text, &result->tokens, err));
        result->shards++;
        BT_TRY(err, save_progress(w, err));
    }
    return BT_OK;
}

bt_status bt_shards_write(const bt_sharding *job, bt_sharding_result *result, bt_error *err)
{
    *result = (bt_sharding_result){0};
    bt_documents own = job->documents;
    size_t first = own.count * (job->part - 1) / job->parts;
    own.paths += first;
    own.count = own.count * job->part / job->parts - first;
    work w = {job, .corpus = bt_corpus_start(own), .result = result};
    bt_status status = write_shards(&w, err);
    bt_corpus_close(&w.corpus);
    return status;
}
