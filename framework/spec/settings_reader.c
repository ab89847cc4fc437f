/* Reads YAML files and --set into settings. */
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/files.h"
#include "spec/document.h"
#include "spec/field_list.h"
#include "spec/tree.h"
#include "spec/types.h"

enum { LIST_MAX = 100000, WEIGHTS_MAX = 1000, OPEN_KEYS_MAX = 2000 };
#define WEIGHT_MAX 1e30

typedef struct {
    bt_settings *settings;
    yaml_document_t *document;
    const char *source, *folder;
    bool has_lines;
    bool seen[BT_SPEC_KEYS_MAX];
} reader;

static bt_path origin_of(const reader *r, const yaml_node_t *node)
{
    if (!r->has_lines)
        return bt_path_format("%s", r->source);
    return bt_path_format("%s:%zu", r->source, node->start_mark.line + 1);
}

static bt_status add_word(bt_setting *setting, const char *text, bt_error *err)
{
    if (!text || setting->words.count == LIST_MAX)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "expected a value of under %d bytes, or a flat list of at most %d of them",
                       BT_PATH_MAX, LIST_MAX);
    char *word = strdup(text);
    if (word && BT_PUSH(setting->words, word))
        return BT_OK;
    free(word);
    return BT_OUT_OF_MEMORY(err);
}

static const char *text_at(const reader *r, int index)
{
    return bt_document_text(yaml_document_get_node(r->document, index));
}

static bt_status add_pairs(const reader *r, bt_setting *setting, const yaml_node_t *mapping,
                           bt_error *err)
{
    setting->is_list = true;
    for (const yaml_node_pair_t *pair = mapping->data.mapping.pairs.start;
         pair < mapping->data.mapping.pairs.top; pair++) {
        const char *name = text_at(r, pair->key), *value = text_at(r, pair->value);
        BT_TRY(err,
               add_word(setting, name && value ? bt_path_format("%s=%s", name, value).text : NULL,
                        err));
    }
    return BT_OK;
}

static bt_status add_words(const reader *r, bt_setting *setting, const yaml_node_t *value,
                           bt_error *err)
{
    setting->is_list = value->type == YAML_SEQUENCE_NODE;
    if (!setting->is_list)
        return add_word(setting, bt_document_text(value), err);
    for (const yaml_node_item_t *item = value->data.sequence.items.start;
         item < value->data.sequence.items.top; item++)
        BT_TRY(err, add_word(setting, text_at(r, *item), err));
    return BT_OK;
}

static const yaml_node_t *value_under(const reader *r, const yaml_node_t *mapping, const char *name)
{
    for (const yaml_node_pair_t *pair = mapping->data.mapping.pairs.start;
         pair < mapping->data.mapping.pairs.top; pair++)
        if (text_at(r, pair->key) && strcmp(text_at(r, pair->key), name) == 0)
            return yaml_document_get_node(r->document, pair->value);
    return NULL;
}

static bt_status add_weighted_item(const reader *r, bt_setting *setting, const yaml_node_t *item,
                                   bt_error *err)
{
    bool is_pair = item->type == YAML_MAPPING_NODE &&
                   item->data.mapping.pairs.top - item->data.mapping.pairs.start == 2;
    const yaml_node_t *paths = is_pair ? value_under(r, item, "path") : NULL;
    const yaml_node_t *weight = is_pair ? value_under(r, item, "weight") : NULL;
    const char *number = weight ? bt_document_text(weight) : NULL;
    bt_weighted_words added = {.words = setting->words.count};
    if (paths)
        BT_TRY(err, add_words(r, setting, paths, err));
    added.words = setting->words.count - added.words;
    if (!added.words || !number || !bt_spec_parse_number(number, &added.weight) ||
        added.weight <= 0 || added.weight > WEIGHT_MAX || setting->weighted.count == WEIGHTS_MAX)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "item %zu: a mix has up to %d items, each with a path and a weight above 0 "
                       "and nothing else, as in {path: a.bin, weight: 0.7}",
                       setting->weighted.count + 1, WEIGHTS_MAX);
    return BT_PUSH(setting->weighted, added) ? BT_OK : BT_OUT_OF_MEMORY(err);
}

static bt_status add_weighted(const reader *r, bt_setting *setting, const yaml_node_t *value,
                              bt_error *err)
{
    bool has_weights = false;
    const yaml_node_item_t *first = value->data.sequence.items.start;
    const yaml_node_item_t *end = value->data.sequence.items.top;
    for (const yaml_node_item_t *item = first; item < end; item++)
        has_weights |= yaml_document_get_node(r->document, *item)->type == YAML_MAPPING_NODE;
    if (!has_weights)
        return add_words(r, setting, value, err);
    for (const yaml_node_item_t *item = first; item < end; item++)
        BT_TRY(err, add_weighted_item(r, setting, yaml_document_get_node(r->document, *item), err));
    setting->is_list = true;
    return BT_OK;
}

static void unset_earlier_budget(const reader *r)
{
    for (size_t i = 0; i < bt_spec_key_count; i++)
        if (bt_spec_keys[i].is_budget && !r->seen[i])
            bt_setting_clear(&r->settings->of_key[i]);
}

static bt_status read_key(reader *r, const bt_spec_key *key, const char *origin,
                          const yaml_node_t *value, bt_error *err)
{
    size_t index = key - bt_spec_keys;
    if (r->seen[index])
        return BT_FAIL(err, BT_BAD_INPUT, "%s: %s is set twice; remove one", origin, key->name);
    r->seen[index] = true;

    bt_setting *setting = &r->settings->of_key[index];
    bt_setting_clear(setting);
    if (bt_document_is_null(value))
        return BT_OK;
    if (key->is_budget)
        unset_earlier_budget(r);
    setting->origin = strdup(origin);
    setting->folder = strdup(r->folder);
    if (!setting->origin || !setting->folder)
        return BT_OUT_OF_MEMORY(err);
    if (key->type->takes_tree || (key->type->takes_names && value->type == YAML_MAPPING_NODE))
        return bt_tree_read(r->document, value, &setting->tree, err) == BT_OK
                   ? BT_OK
                   : bt_error_prefix(err, "%s: %s", origin, key->name);
    bool has_pairs = key->type->takes_mapping && value->type == YAML_MAPPING_NODE;
    bool may_weigh = key->type->takes_weights && value->type == YAML_SEQUENCE_NODE;
    if ((has_pairs   ? add_pairs
         : may_weigh ? add_weighted
                     : add_words)(r, setting, value, err) != BT_OK)
        return bt_error_prefix(err, "%s: %s", origin, key->name);
    return BT_OK;
}

bt_status bt_settings_put_open(bt_settings *settings, const char *name, json_t *value,
                               const char *origin, bt_error *err)
{
    if (settings->open.count == OPEN_KEYS_MAX ||
        !BT_RESERVE(settings->open, settings->open.count + 1)) {
        json_decref(value);
        return settings->open.count < OPEN_KEYS_MAX
                   ? BT_OUT_OF_MEMORY(err)
                   : BT_FAIL(err, BT_BAD_INPUT, "%s: a spec sets at most %d keys", origin,
                             OPEN_KEYS_MAX);
    }
    bt_open_setting *added = &settings->open.items[settings->open.count++];
    *added = (bt_open_setting){strdup(name), strdup(origin), value, settings->top_layer};
    return added->name && added->origin && value ? BT_OK : BT_OUT_OF_MEMORY(err);
}

static bt_status read_open(reader *r, const char *name, const char *origin,
                           const yaml_node_t *value, bt_error *err)
{
    json_t *tree;
    if (bt_tree_read(r->document, value, &tree, err) == BT_OK)
        return bt_settings_put_open(r->settings, name, tree, origin, err);
    json_decref(tree);
    return bt_error_prefix(err, "%s: %.80s", origin, name);
}

static bt_status read_mapping(reader *r, const char *section, const yaml_node_t *mapping,
                              bt_error *err);

static bt_status read_entry(reader *r, const char *name, const char *origin,
                            const yaml_node_t *value, bt_error *err)
{
    const bt_spec_key *key = bt_spec_key_find(name);
    if (key)
        return read_key(r, key, origin, value, err);
    if (r->settings->skipped_section && strcmp(name, r->settings->skipped_section) == 0)
        return BT_OK;
    const bt_spec_section *section = bt_spec_section_find(name);
    if (!section)
        return bt_open_section_of(name) ? read_open(r, name, origin, value, err)
                                        : bt_refuse_unknown_key(name, origin, NULL, NULL, err);
    if (value->type == YAML_MAPPING_NODE)
        return read_mapping(r, name, value, err);
    if (bt_document_is_null(value))
        return BT_OK;
    if (section->shorthand && value->type == YAML_SCALAR_NODE)
        return read_key(r, bt_spec_key_find(section->shorthand), origin, value, err);
    return BT_FAIL(err, BT_BAD_INPUT,
                   "%s: %s is a section: put indented 'key: value' lines under it", origin, name);
}

static bt_status read_mapping(reader *r, const char *section, const yaml_node_t *mapping,
                              bt_error *err)
{
    for (const yaml_node_pair_t *pair = mapping->data.mapping.pairs.start;
         pair < mapping->data.mapping.pairs.top; pair++) {
        const yaml_node_t *label = yaml_document_get_node(r->document, pair->key);
        const char *leaf = bt_document_text(label);
        bt_path name = bt_path_format("%s%s%s", section, *section ? "." : "", leaf ? leaf : "?");
        BT_TRY(err, read_entry(r, name.text, origin_of(r, label).text,
                               yaml_document_get_node(r->document, pair->value), err));
    }
    return BT_OK;
}

/* Reads a whole spec, or with a `name` the value of that key or section. */
static bt_status read_document(reader r, const char *name, const char *text, size_t length,
                               bt_error *err)
{
    yaml_document_t document;
    BT_TRY(err, bt_document_parse(r.source, text, length, &document, err));
    r.document = &document;
    r.settings->top_layer++;
    const yaml_node_t *root = yaml_document_get_root_node(&document);
    bt_status status = BT_OK;
    if (root && name)
        status = read_entry(&r, name, r.source, root, err);
    else if (root && root->type == YAML_MAPPING_NODE)
        status = read_mapping(&r, "", root, err);
    else if (root && !bt_document_is_null(root))
        status = BT_FAIL(err, BT_BAD_INPUT,
                         "%s: a spec is YAML made of 'key: value' lines; `bt init` prints one",
                         origin_of(&r, root).text);
    yaml_document_delete(&document);
    return status;
}

bt_status bt_settings_read_file(bt_settings *settings, const char *path, bt_error *err)
{
    bt_mapping file;
    BT_TRY(err, bt_file_map(path, &file, err));
    bt_path copy = bt_path_format("%s", path), folder;
    reader r = {.settings = settings, .source = path, .folder = folder.text, .has_lines = true};
    bt_status status = realpath(dirname(copy.text), folder.text)
                           ? read_document(r, NULL, (const char *)file.bytes, file.size, err)
                           : BT_FAIL_ERRNO(err, "cannot find the folder of %s: %m", path);
    bt_file_unmap(&file);
    return status;
}

bt_status bt_settings_read_text(bt_settings *settings, const char *source, const char *text,
                                size_t length, bt_error *err)
{
    reader r = {.settings = settings, .source = source, .folder = "/"};
    return read_document(r, NULL, text, length, err);
}

static yaml_node_t scalar(const char *text, yaml_scalar_style_t style)
{
    return (yaml_node_t){.type = YAML_SCALAR_NODE,
                         .data.scalar = {(yaml_char_t *)text, strlen(text), style}};
}

bt_status bt_settings_assign(bt_settings *settings, const char *assignment, bt_error *err)
{
    const char *equals = strchr(assignment, '=');
    if (!equals)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "--set %s: expected KEY=VALUE, as in --set train.steps=100", assignment);
    bt_path name = bt_path_format("%.*s", (int)(equals - assignment), assignment), folder;
    if (!getcwd(folder.text, sizeof folder.text))
        return BT_FAIL_ERRNO(err, "cannot find the working folder: %m");
    reader r = {.settings = settings, .source = "--set", .folder = folder.text};

    const char *value = equals + 1;
    if (*value && strchr("[{\"'", *value))
        return read_document(r, name.text, value, strlen(value), err);
    /* The shell has already unquoted it, so '#', ':' and '*' mean themselves. */
    settings->top_layer++;
    yaml_node_t word = scalar(value, YAML_PLAIN_SCALAR_STYLE);
    return read_entry(&r, name.text, r.source, &word, err);
}

bt_status bt_settings_put(bt_settings *settings, const char *name, const char *word,
                          const char *origin, bt_error *err)
{
    reader r = {.settings = settings, .folder = "/"};
    yaml_node_t value = scalar(word, YAML_DOUBLE_QUOTED_SCALAR_STYLE);
    return read_entry(&r, name, origin, &value, err);
}
