#include "coordinator/daemon/settings.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "spec/defaults.h"
#include "spec/document.h"

static const char *text_at(yaml_document_t *document, int index)
{
    return bt_document_text(yaml_document_get_node(document, index));
}

static bool read_accounts(yaml_document_t *document, const yaml_node_t *list, bt_strings *names)
{
    bt_strings_clear(names);
    if (list->type != YAML_SEQUENCE_NODE)
        return false;
    for (const yaml_node_item_t *item = list->data.sequence.items.start;
         item < list->data.sequence.items.top; item++) {
        if (!text_at(document, *item))
            return false;
        bt_strings_add(names, "%s", text_at(document, *item));
    }
    return true;
}

static bool read_setting(yaml_document_t *document, const char *key, const yaml_node_t *node,
                         bt_coordinator_settings *settings)
{
    const char *value = bt_document_text(node);
    if (bt_document_is_null(node))
        return true;
    if (key && strcmp(key, "allow") == 0)
        return read_accounts(document, node, &settings->allow);
    if (!key || !value || !*value)
        return false;
    if (strcmp(key, "host") == 0 || strcmp(key, "page_host") == 0) {
        *(strcmp(key, "host") == 0 ? &settings->host : &settings->page_host) =
            bt_path_format("%s", value);
        return true;
    }
    if (strcmp(key, "socket") == 0) {
        settings->socket = bt_path_format("%s", value);
        return *value == '/';
    }
    char *end;
    bool is_for_page = strcmp(key, "page_port") == 0;
    int64_t *port = is_for_page ? &settings->page_port : &settings->port;
    *port = strtoll(value, &end, 10);
    return (is_for_page || strcmp(key, "port") == 0) && !*end && *port >= 0 && *port <= UINT16_MAX;
}

static const yaml_node_t *find_section(yaml_document_t *document)
{
    const yaml_node_t *root = yaml_document_get_root_node(document);
    if (!root || root->type != YAML_MAPPING_NODE)
        return NULL;
    for (const yaml_node_pair_t *pair = root->data.mapping.pairs.start;
         pair < root->data.mapping.pairs.top; pair++) {
        const char *key = text_at(document, pair->key);
        if (key && strcmp(key, BT_CONFIG_COORDINATOR_SECTION) == 0)
            return yaml_document_get_node(document, pair->value);
    }
    return NULL;
}

/* Returns the first invalid node, or NULL. */
static const yaml_node_t *read_section(yaml_document_t *document, bt_coordinator_settings *settings)
{
    const yaml_node_t *section = find_section(document);
    if (!section || bt_document_is_null(section))
        return NULL;
    if (section->type != YAML_MAPPING_NODE)
        return section;
    for (const yaml_node_pair_t *pair = section->data.mapping.pairs.start;
         pair < section->data.mapping.pairs.top; pair++)
        if (!read_setting(document, text_at(document, pair->key),
                          yaml_document_get_node(document, pair->value), settings))
            return yaml_document_get_node(document, pair->key);
    return NULL;
}

static bt_status read_file(const char *path, bt_coordinator_settings *settings, bt_error *err)
{
    yaml_document_t document;
    BT_TRY(err, bt_document_read(path, &document, err));
    bt_status status = BT_OK;
    const yaml_node_t *wrong = read_section(&document, settings);
    if (wrong)
        status =
            BT_FAIL(err, BT_BAD_INPUT,
                    "%s:%zu: the coordinator's settings are host and page_host (names), port and "
                    "page_port (numbers), socket (an absolute path) and allow (a list of accounts)",
                    path, wrong->start_mark.line + 1);
    yaml_document_delete(&document);
    return status;
}

bt_status bt_coordinator_settings_read(bt_coordinator_settings *settings, bt_error *err)
{
    *settings = (bt_coordinator_settings){.page_host = {"127.0.0.1"}};
    gethostname(settings->machine.text, BT_PATH_MAX - 1);
    settings->host = settings->machine;
    for (bt_defaults_file config = 0; config < BT_CONFIG_COUNT; config++)
        if (bt_file_exists(bt_defaults_path(config).text))
            BT_TRY(err, read_file(bt_defaults_path(config).text, settings, err));
    return settings->allow.incomplete ? BT_OUT_OF_MEMORY(err) : BT_OK;
}
