/* Keys whose values end up in a batch script or on sbatch's command line. */
#include <stdlib.h>
#include <string.h>

#include "base/files.h"
#include "spec/spec.h"
#include "spec/types.h"

enum { LABEL_BYTES_MAX = 200 };

/* In an #SBATCH line a space would begin another option, and a line break a command. */
static bt_status read_label(const bt_spec_reading *reading, void *field, bt_error *err)
{
    const char *word = reading->setting->words.items[0];
    size_t length = strspn(word, BT_SPEC_NAME_CHARACTERS ".,:@&|*+-[]()");
    if (word[length] || length == 0 || length > LABEL_BYTES_MAX)
        return bt_spec_refuse(reading->key, word, err);
    return bt_spec_keep_text(word, field, err);
}

const bt_spec_type bt_spec_label = {
    .read = read_label,
    .write = bt_spec_write_text,
    .release = bt_spec_release_text,
    .accepts = "a word as Slurm takes it, without spaces or quotes",
};

static bt_status read_lines(const bt_spec_reading *reading, void *field, bt_error *err)
{
    const bt_setting *setting = reading->setting;
    return bt_spec_keep_texts(field, setting->words.items, setting->words.count, err);
}

const bt_spec_type bt_spec_lines = {
    .takes_list = true,
    .read = read_lines,
    .write = bt_spec_write_texts,
    .release = bt_spec_release_texts,
    .accepts = "text, or a list of texts",
};

static bt_status read_options(const bt_spec_reading *reading, void *field, bt_error *err)
{
    BT_EACH(word, reading->setting->words)
        if (strncmp(*word, "--", 2) != 0 || !(*word)[2])
            return bt_spec_refuse(reading->key, *word, err);
    return read_lines(reading, field, err);
}

const bt_spec_type bt_spec_options = {
    .takes_list = true,
    .read = read_options,
    .write = bt_spec_write_texts,
    .release = bt_spec_release_texts,
    .accepts = "a list of long options, such as [--exclusive, --reservation=lab]",
};

/* In resources.env, a bare name stands for a withheld value, and no message shows a value. */
static bt_status read_variables(const bt_spec_reading *reading, void *field, bt_error *err)
{
    bool is_secret = reading->key->offset == offsetof(bt_spec, resources.env);
    BT_EACH(word, reading->setting->words) {
        size_t length = strspn(*word, BT_SPEC_NAME_CHARACTERS);
        bool is_bare = is_secret && reading->setting->is_list && !(*word)[length];
        if (length > 0 && ((*word)[length] == '=' || is_bare))
            continue;
        int shown = (int)(is_secret ? length + ((*word)[length] != 0) : strlen(*word));
        return bt_spec_refuse(
            reading->key, bt_path_format("%.*s%s", shown, *word, (*word)[shown] ? "..." : "").text,
            err);
    }
    return read_lines(reading, field, err);
}

const bt_spec_type bt_spec_variables = {
    .takes_list = true,
    .takes_mapping = true,
    .read = read_variables,
    .write = bt_spec_write_texts,
    .release = bt_spec_release_texts,
    .accepts = "a mapping such as {NAME: VALUE}, or a list of NAME=VALUE",
};
