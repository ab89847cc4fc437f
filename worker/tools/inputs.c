#include "worker/tools/inputs.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "data/corpus.h"
#include "io/checkpoint/history.h"
#include "train/data_settings.h"

/* Of each list of files, so that a large corpus is still submitted in seconds. */
enum { HEADERS_MAX = 1000, TEXTS_MAX = 8, ROWS_MAX = 200 };

typedef struct {
    const bt_spec *spec;
    bt_checkpoint start;
    bt_tokenizer *tokenizer;
    bt_fields fields;
    bt_tokenizer *bytes; /* stands in where the job's own is not known yet */
} inputs;

static bt_status check_readable(const char *path, bt_error *err)
{
    struct stat info;
    if (stat(path, &info) != 0 || faccessat(AT_FDCWD, path, R_OK, AT_EACCESS) != 0)
        return BT_FAIL_ERRNO(err, "cannot read %s: %m", path);
    return S_ISREG(info.st_mode) ? BT_OK
                                 : BT_FAIL(err, BT_BAD_INPUT, "%s is not a regular file", path);
}

static bt_status check_weight_files(const char *checkpoint, bt_error *err)
{
    DIR *folder = opendir(checkpoint);
    if (!folder)
        return BT_FAIL_ERRNO(err, "cannot read %s: %m", checkpoint);
    bt_status status = BT_OK;
    for (const struct dirent *entry; status == BT_OK && (entry = readdir(folder));) {
        const char *suffix = strrchr(entry->d_name, '.');
        if (suffix && strcmp(suffix, ".safetensors") == 0)
            status = check_readable(bt_path_format("%s/%s", checkpoint, entry->d_name).text, err);
    }
    closedir(folder);
    return status;
}

/* Checksums are left to the job: they take minutes for a large model. */
static bt_status open_start(inputs *in, const char *from, bt_error *err)
{
    bt_step_list steps = {0};
    bt_status status = bt_history_list(from, &steps, err);
    for (size_t i = 0; i < steps.count && (i == 0 || status != BT_OK); i++) {
        bt_checkpoint_close(&in->start);
        status = bt_checkpoint_open(bt_checkpoint_path(from, steps.items[i]).text, false,
                                    &in->start, err);
    }
    free(steps.items);
    BT_TRY(err, status);
    if (!steps.count && bt_file_exists(bt_path_format("%s/manifest.json", from).text))
        BT_TRY(err, bt_checkpoint_open(from, false, &in->start, err));
    else if (!steps.count && bt_file_exists(bt_path_format("%s/spec.yaml", from).text))
        return BT_OK; /* a run that may have a checkpoint by the time that this job starts */
    else if (!steps.count)
        BT_TRY(err, bt_history_open_model(from, NULL, &in->start, err));
    if (in->start.pretrained)
        return bt_pretrained_check(in->start.pretrained, &in->spec->model, err);
    return check_weight_files(in->start.folder.text, err);
}

static bt_status open_origin(inputs *in, bt_error *err)
{
    const bt_spec *spec = in->spec;
    const char *from = spec->train.from ? spec->train.from : spec->model.from;
    if (from && !bt_pretrained_is_config_alone(from) && open_start(in, from, err) != BT_OK)
        return bt_error_prefix(err, spec->train.from ? "train.from" : "model.from");
    const char *name = spec->data.tokenizer;
    /* `chars` would read all of the text. Any other tokenizer finds the same faults in it. */
    if (name && bt_tokenizer_open(strcmp(name, "chars") == 0 ? "bytes" : name, &in->tokenizer,
                                  err) != BT_OK)
        return bt_error_prefix(err, "data.tokenizer");
    if (!name && in->start.manifest)
        BT_TRY(err, bt_tokenizer_load(in->start.folder.text, &in->tokenizer, err));
    const char *continued = spec->train.from && in->start.manifest ? in->start.folder.text : NULL;
    return in->tokenizer ? bt_data_settings_apply(&spec->data, continued, in->tokenizer, err)
                         : BT_OK;
}

static bt_status check_text(inputs *in, const char *path, bt_error *err)
{
    if (!in->tokenizer && !in->bytes)
        BT_TRY(err, bt_tokenizer_open("bytes", &in->bytes, err));
    BT_TRY(err, in->tokenizer ? bt_tokenizer_check(in->tokenizer, err) : BT_OK);
    bt_corpus corpus = bt_corpus_start((bt_documents){
        &path, 1, .tokenizer = in->tokenizer ? in->tokenizer : in->bytes, .fields = &in->fields});
    corpus.rows_max = ROWS_MAX;
    bt_status status =
        in->tokenizer ? bt_corpus_read(&corpus, err) : bt_corpus_check_syntax(&corpus, err);
    bt_corpus_close(&corpus);
    return status;
}

/* Whether a mixture's source or a named validation set begins with this file. */
static bool begins_source(const bt_spec_data *data, const bt_spec_paths *paths, size_t file)
{
    bool is_train = paths == &data->train;
    size_t first = 0;
    for (size_t i = 0; i < (is_train ? data->mix_count : data->set_count) && first < file; i++)
        first += is_train ? data->mix[i].files : data->sets[i].files;
    return first == file;
}

static bt_status check_files(inputs *in, const bt_spec_paths *paths, bt_error *err)
{
    static const bt_bare_format bare_formats[] = {[BT_SPEC_FORMAT_AUTO] = BT_BARE_UNKNOWN,
                                                  [BT_SPEC_FORMAT_UINT16] = BT_BARE_UINT16,
                                                  [BT_SPEC_FORMAT_UINT32] = BT_BARE_UINT32};
    bt_bare_format bare = bare_formats[in->spec->data.format];
    for (size_t i = 0, texts = 0; i < paths->count; i++) {
        const char *path = paths->items[i];
        BT_TRY(err, check_readable(path, err));
        bool is_first = begins_source(&in->spec->data, paths, i);
        if (i >= HEADERS_MAX && !is_first)
            continue;
        bt_file_kind kind;
        BT_TRY(err, bt_file_kind_of(path, bare, &kind, err));
        if (kind == BT_FILE_TOKENS) {
            bt_token_file file;
            BT_TRY(err, bt_token_file_open(path, bare, &file, err));
            bt_file_unmap(&file.mapping);
        } else if (texts++ < TEXTS_MAX || is_first) {
            BT_TRY(err, check_text(in, path, err));
        }
    }
    return BT_OK;
}

static bt_status check(inputs *in, bool resumes, bt_error *err)
{
    BT_TRY(err, bt_data_settings_fields(&in->spec->data, &in->fields, err));
    if (!resumes)
        BT_TRY(err, open_origin(in, err));
    if (check_files(in, &in->spec->data.train, err) != BT_OK)
        return bt_error_prefix(err, "data.train");
    if (check_files(in, &in->spec->data.validation, err) != BT_OK)
        return bt_error_prefix(err, "data.validation");
    return BT_OK;
}

bt_status bt_inputs_check(const bt_spec *spec, bool resumes, bt_error *err)
{
    inputs in = {.spec = spec};
    bt_status status = check(&in, resumes, err);
    bt_checkpoint_close(&in.start);
    bt_tokenizer_destroy(in.tokenizer);
    bt_tokenizer_destroy(in.bytes);
    return status;
}
