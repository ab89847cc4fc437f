/* Keys that name files. */
#include <glob.h>
#include <stdlib.h>
#include <string.h>

#include "base/data_folder.h"
#include "base/printable.h"
#include "spec/hub.h"
#include "spec/spec.h"
#include "spec/types.h"

/* A path as the folder it starts from, which is never a pattern, and the rest, which may be. */
typedef struct {
    bt_path folder; /* without a closing slash, so empty for the root */
    const char *rest;
} anchored_path;

static anchored_path anchor(const bt_setting *setting, const char *word)
{
    const char *folder = *word == '/' ? "" : setting->folder, *home = getenv("HOME");
    if (strncmp(word, "~/", 2) == 0 && home) {
        folder = home;
        word += 2;
    }
    anchored_path path = {bt_path_format("%s", strcmp(folder, "/") == 0 ? "" : folder), word};
    /* A setting's folder has no links in it, so its parent is its text less the last name. */
    while (folder == setting->folder) {
        char *last = strrchr(path.folder.text, '/');
        if (last && strncmp(path.rest, "../", 3) == 0)
            *last = '\0';
        else if (strncmp(path.rest, "./", 2) != 0)
            break;
        path.rest = strchr(path.rest, '/');
        path.rest += strspn(path.rest, "/");
    }
    path.rest += strspn(path.rest, "/");
    return path;
}

static bt_path absolute(const bt_setting *setting, const char *word)
{
    anchored_path parts = anchor(setting, word);
    bt_path path = bt_path_format("%s/%s", parts.folder.text, parts.rest);
    for (size_t length = strlen(path.text); length > 1 && path.text[length - 1] == '/';)
        path.text[--length] = '\0';
    return path;
}

static bt_path pattern_of(const bt_setting *setting, const char *word)
{
    anchored_path parts = anchor(setting, word);
    char escaped[2 * BT_PATH_MAX], *out = escaped;
    for (const char *c = parts.folder.text; *c; *out++ = *c++)
        if (strchr("*?[\\{}", *c))
            *out++ = '\\';
    *out = '\0';
    return bt_path_format("%s/%s", escaped, parts.rest);
}

static bt_status read_path(const bt_spec_reading *reading, void *field, bt_error *err)
{
    const char *word = reading->setting->words.items[0];
    if (!*word)
        return bt_spec_refuse(reading->key, word, err);
    return bt_spec_keep_text(absolute(reading->setting, word).text, field, err);
}

const bt_spec_type bt_spec_path = {
    .read = read_path,
    .write = bt_spec_write_text,
    .release = bt_spec_release_text,
    .accepts = "a path",
};

static bt_status read_model_path(const bt_spec_reading *reading, void *field, bt_error *err)
{
    const char *word = reading->setting->words.items[0];
    if (!*word)
        return bt_spec_refuse(reading->key, word, err);
    return bt_spec_keep_text(bt_hub_resolve(absolute(reading->setting, word).text, word).text,
                             field, err);
}

const bt_spec_type bt_spec_model_path = {
    .read = read_model_path,
    .write = bt_spec_write_text,
    .release = bt_spec_release_text,
    .accepts = "a path, or the name of a model in your Hugging Face cache",
};

static int compare_paths(const void *a, const void *b)
{
    return strcmp(*(char *const *)a, *(char *const *)b);
}

/* A folder that cannot be listed just now must not drop its files from the list. */
static int is_transient(const char *path, int number)
{
    (void)path;
    return !bt_errno_is_lasting(number);
}

static bt_status add_folder(const char *folder, bt_spec_paths *paths, bt_error *err)
{
    bt_names_list files = {0};
    bt_status status = bt_data_folder_list(folder, &files, err);
    if (status == BT_OK)
        status = bt_spec_keep_texts(paths, files.items, files.count, err);
    bt_names_list_release(&files);
    return status;
}

static bt_status add_matches(const bt_spec_reading *reading, const char *word, bt_spec_paths *paths,
                             bt_error *err)
{
    bt_path path = absolute(reading->setting, word);
    if ((!reading->looks_at_files && !strpbrk(word, "*?[{")) || bt_file_exists(path.text))
        return bt_spec_keep_texts(paths, (char *[]){path.text}, 1, err);
    if (reading->looks_at_files && bt_folder_exists(path.text))
        return add_folder(path.text, paths, err);
    glob_t found;
    int missed = glob(pattern_of(reading->setting, word).text, GLOB_NOSORT | GLOB_BRACE,
                      is_transient, &found);
    if (missed == GLOB_NOSPACE || missed == GLOB_ABORTED)
        return BT_FAIL(err, BT_FAILED, "cannot list %s: %m", path.text);
    /* A plan needs no data, but takes an alphabet or a table's columns from what there is. */
    if (missed && !reading->looks_at_files)
        return bt_spec_keep_texts(paths, (char *[]){path.text}, 1, err);
    if (missed)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "no file matches %s; paths are relative to the spec file, and in --set to "
                       "the working folder",
                       path.text);
    /* By bytes, so that the order does not depend on the locale. */
    qsort(found.gl_pathv, found.gl_pathc, sizeof *found.gl_pathv, compare_paths);
    bt_status status = bt_spec_keep_texts(paths, found.gl_pathv, found.gl_pathc, err);
    globfree(&found);
    return status;
}

static bt_status read_files(const bt_spec_reading *reading, void *field, bt_error *err)
{
    if (reading->setting->words.count == 0 && reading->key->required)
        return bt_spec_refuse(reading->key, "[]", err);
    BT_EACH(word, reading->setting->words)
        BT_TRY(err, add_matches(reading, *word, field, err));
    return BT_OK;
}

#define DATA_AROUND(field, member)                                                                 \
    ((bt_spec_data *)((char *)(field)-offsetof(bt_spec_data, member)))

static bt_status read_mix(const bt_spec_reading *reading, void *field, bt_error *err)
{
    const bt_setting *setting = reading->setting;
    bt_spec_data *data = DATA_AROUND(field, train);
    if (!setting->weighted.count)
        return read_files(reading, field, err);
    if (!(data->mix = calloc(setting->weighted.count, sizeof *data->mix)))
        return BT_OUT_OF_MEMORY(err);
    char **word = setting->words.items;
    BT_EACH(item, setting->weighted) {
        size_t before = data->train.count;
        for (size_t i = 0; i < item->words; i++)
            BT_TRY(err, add_matches(reading, *word++, field, err));
        data->mix[data->mix_count++] =
            (bt_spec_mixture_source){data->train.count - before, item->weight};
    }
    return BT_OK;
}

static void write_mix(const bt_spec_key *key, const void *field, FILE *out)
{
    const bt_spec_data *data = DATA_AROUND(field, train);
    if (!data->mix) {
        bt_spec_write_texts(key, field, out);
        return;
    }
    char **paths = data->train.items;
    for (size_t i = 0; i < data->mix_count; paths += data->mix[i++].files) {
        fputs(i ? ",\n    {weight: " : "[{weight: ", out);
        bt_spec_write_number(data->mix[i].weight, out);
        fputs(", path: ", out);
        bt_spec_write_texts(key, &(bt_spec_paths){paths, data->mix[i].files}, out);
        fputc('}', out);
    }
    fputc(']', out);
}

static void release_mix(void *field)
{
    bt_spec_release_texts(field);
    free(DATA_AROUND(field, train)->mix);
}

const bt_spec_type bt_spec_mix = {
    .takes_list = true,
    .takes_weights = true,
    .read = read_mix,
    .write = write_mix,
    .release = release_mix,
    .accepts = "a path, a glob, a list of them, or a list of {path, weight}",
};

static bt_status read_set(const bt_spec_reading *reading, const char *name, const json_t *paths,
                          bt_spec_data *data, bt_error *err)
{
    bt_spec_validation_set *set = &data->sets[data->set_count++];
    if (!*name || strcmp(bt_printable(name).text, name) != 0)
        return BT_FAIL(err, BT_BAD_INPUT, "a name is printable text, and not empty");
    BT_TRY(err, bt_spec_keep_text(name, &set->name, err));
    size_t before = data->validation.count;
    for (size_t i = 0; i < BT_MAX(json_array_size(paths), 1); i++) {
        const char *word =
            json_string_value(json_is_array(paths) ? json_array_get(paths, i) : paths);
        if (!word || !*word || strlen(word) >= BT_PATH_MAX)
            return BT_FAIL(err, BT_BAD_INPUT,
                           "expected a path, a glob or a list of them, as in {web: web.npy}");
        BT_TRY(err, add_matches(reading, word, &data->validation, err));
    }
    set->files = data->validation.count - before;
    return BT_OK;
}

static bt_status read_sets(const bt_spec_reading *reading, bt_spec_data *data, bt_error *err)
{
    json_t *sets = reading->setting->tree, *paths;
    if (json_object_size(sets) > BT_SPEC_VALIDATION_SETS_MAX)
        return BT_FAIL(err, BT_BAD_INPUT, "a job has at most %d named sets; join some",
                       BT_SPEC_VALIDATION_SETS_MAX);
    if (!(data->sets = calloc(json_object_size(sets) + 1, sizeof *data->sets)))
        return BT_OUT_OF_MEMORY(err);
    const char *name;
    json_object_foreach(sets, name, paths)
        if (read_set(reading, name, paths, data, err) != BT_OK)
            return bt_error_prefix(err, "the set '%s'", bt_printable(name).text);
    return BT_OK;
}

static bt_status read_split(const bt_spec_reading *reading, void *field, bt_error *err)
{
    const bt_setting *setting = reading->setting;
    double fraction;
    if (setting->tree)
        return read_sets(reading, DATA_AROUND(field, validation), err);
    if (setting->is_list || !bt_spec_parse_number(setting->words.items[0], &fraction))
        return read_files(reading, field, err);
    if (fraction < 0 || fraction >= 1)
        return bt_spec_refuse(reading->key, setting->words.items[0], err);
    DATA_AROUND(field, validation)->validation_fraction = fraction;
    return BT_OK;
}

static void write_sets(const bt_spec_key *key, const bt_spec_data *data, FILE *out)
{
    char **paths = data->validation.items;
    for (size_t i = 0; i < data->set_count; paths += data->sets[i++].files) {
        fputs(i ? ",\n    " : "{", out);
        bt_spec_write_text(key, &data->sets[i].name, out);
        fputs(": ", out);
        bt_spec_write_texts(key, &(bt_spec_paths){paths, data->sets[i].files}, out);
    }
    fputc('}', out);
}

static void write_split(const bt_spec_key *key, const void *field, FILE *out)
{
    const bt_spec_data *data = DATA_AROUND(field, validation);
    if (data->set_count)
        write_sets(key, data, out);
    else if (data->validation_fraction > 0)
        bt_spec_write_number(data->validation_fraction, out);
    else
        bt_spec_write_texts(key, field, out);
}

static void release_split(void *field)
{
    bt_spec_data *data = DATA_AROUND(field, validation);
    for (size_t i = 0; i < data->set_count; i++)
        free(data->sets[i].name);
    free(data->sets);
    bt_spec_release_texts(field);
}

const bt_spec_type bt_spec_split = {
    .takes_list = true,
    .takes_names = true,
    .read = read_split,
    .write = write_split,
    .release = release_split,
    .accepts = "a path, a glob, a list of them, {NAME: those}, or a fraction below 1",
};

static bt_status read_tokenizer(const bt_spec_reading *reading, void *field, bt_error *err)
{
    const char *word = reading->setting->words.items[0];
    if (strcmp(word, "bytes") == 0 || strcmp(word, "chars") == 0)
        return bt_spec_keep_text(word, field, err);
    bt_path path = bt_hub_resolve(absolute(reading->setting, word).text, word);
    if (reading->looks_at_files && bt_folder_exists(path.text))
        path = bt_path_format("%s/tokenizer.json", path.text);
    if (reading->looks_at_files && bt_hub_check(path.text, word, err) != BT_OK)
        return err->status == BT_BAD_INPUT ? BT_FAIL(err, BT_BAD_INPUT, "expected %s, but %s",
                                                     reading->key->type->accepts, err->message)
                                           : err->status;
    return bt_spec_keep_text(path.text, field, err);
}

const bt_spec_type bt_spec_tokenizer = {
    .read = read_tokenizer,
    .write = bt_spec_write_text,
    .release = bt_spec_release_text,
    .accepts = "bytes, chars, a tokenizer.json or its folder, or a Hugging Face model",
};

static bt_status read_chat_template(const bt_spec_reading *reading, void *field, bt_error *err)
{
    const char *word = reading->setting->words.items[0];
#define BT_CHAT_LAYOUT(name, ...)                                                                  \
    if (strcmp(word, name) == 0)                                                                   \
        return bt_spec_keep_text(word, field, err);
#include "tokenizer/chat_layouts.def"
#undef BT_CHAT_LAYOUT
    return strstr(word, "{%") || strstr(word, "{{") ? bt_spec_refuse(reading->key, word, err)
                                                    : read_path(reading, field, err);
}

const bt_spec_type bt_spec_chat_template = {
    .read = read_chat_template,
    .write = bt_spec_write_text,
    .release = bt_spec_release_text,
    .accepts = "the path of a Jinja file"
#define BT_CHAT_LAYOUT(name, ...) " or " name
#include "tokenizer/chat_layouts.def"
#undef BT_CHAT_LAYOUT
    ,
};
