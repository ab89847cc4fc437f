#include "spec/document.h"

#include <jansson.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/array.h"
#include "base/files.h"

enum { BYTES_MAX = 16 << 20, DEPTH_MAX = 16, NODES_MAX = 250000, ANCHORS_MAX = 1000 };

typedef struct {
    const char *name, *text;
    size_t length;
} source_text;

typedef struct {
    int depth, nodes, anchors, documents;
} tally;

static bt_status parser_start(yaml_parser_t *parser, const source_text *source, bt_error *err)
{
    if (!yaml_parser_initialize(parser))
        return BT_OUT_OF_MEMORY(err);
    const char *text = source->length ? source->text : "";
    yaml_parser_set_input_string(parser, (const unsigned char *)text, source->length);
    /* libyaml knows UTF-16 only by its mark. A spec starts with an ASCII character. */
    if (source->length >= 2 && !text[0] != !text[1])
        yaml_parser_set_encoding(parser, text[0] ? YAML_UTF16LE_ENCODING : YAML_UTF16BE_ENCODING);
    return BT_OK;
}

static bt_status refuse_syntax(const yaml_parser_t *parser, const source_text *source,
                               bt_error *err)
{
    if (parser->error == YAML_MEMORY_ERROR || !parser->problem) /* libyaml misses some */
        return BT_OUT_OF_MEMORY(err);
    if (parser->error != YAML_READER_ERROR)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s:%zu: this is not valid YAML: %s; use plain spaces, not tabs or no-break "
                       "spaces, and quote a value "
                       "that holds ': ' or starts with a sign such as '*'",
                       source->name, parser->problem_mark.line + 1, parser->problem);
    size_t line = 1;
    for (size_t i = 0; i < BT_MIN(parser->problem_offset, source->length); i++)
        line += source->text[i] == '\n';
    return BT_FAIL(err, BT_BAD_INPUT, "%s:%zu: %s; save the file as UTF-8 text", source->name, line,
                   parser->problem);
}

/* Returns the limit that the event passes, if any. */
static const char *count_event(tally *seen, const yaml_event_t *event)
{
    switch (event->type) {
    case YAML_DOCUMENT_START_EVENT:
        seen->documents++;
        return NULL;
    case YAML_SEQUENCE_END_EVENT:
    case YAML_MAPPING_END_EVENT:
        seen->depth--;
        return NULL;
    case YAML_SEQUENCE_START_EVENT:
        seen->depth++;
        seen->anchors += event->data.sequence_start.anchor != NULL;
        break;
    case YAML_MAPPING_START_EVENT:
        seen->depth++;
        seen->anchors += event->data.mapping_start.anchor != NULL;
        break;
    case YAML_SCALAR_EVENT:
        if (seen->documents > 1 && event->data.scalar.length == 0)
            return NULL; /* a closing "---" */
        seen->anchors += event->data.scalar.anchor != NULL;
        break;
    case YAML_ALIAS_EVENT:
        seen->anchors++;
        break;
    default:
        return NULL;
    }
    if (seen->documents > 1)
        return "a spec is one document, but a second starts here";
    if (seen->depth > DEPTH_MAX)
        return "a spec nests at most 16 levels deep";
    if (seen->anchors > ANCHORS_MAX)
        return "a spec holds at most 1,000 anchors and aliases";
    return ++seen->nodes > NODES_MAX ? "a spec holds at most 250,000 values" : NULL;
}

static bt_status check_limits(yaml_parser_t *parser, const source_text *source, bt_error *err)
{
    tally seen = {0};
    for (bool ended = false; !ended;) {
        yaml_event_t event;
        if (!yaml_parser_parse(parser, &event))
            return refuse_syntax(parser, source, err);
        const char *limit = count_event(&seen, &event);
        size_t line = event.start_mark.line + 1;
        ended = event.type == YAML_STREAM_END_EVENT;
        yaml_event_delete(&event);
        if (limit)
            return BT_FAIL(err, BT_BAD_INPUT, "%s:%zu: %s", source->name, line, limit);
    }
    return BT_OK;
}

static bt_status parse_yaml(const source_text *source, yaml_document_t *document, bt_error *err)
{
    yaml_parser_t parser;
    BT_TRY(err, parser_start(&parser, source, err));
    bt_status status = check_limits(&parser, source, err);
    yaml_parser_delete(&parser);
    BT_TRY(err, status);

    BT_TRY(err, parser_start(&parser, source, err));
    if (!yaml_parser_load(&parser, document))
        status = refuse_syntax(&parser, source, err);
    yaml_parser_delete(&parser);
    return status;
}

/* JSON may escape a character as a surrogate pair, which libyaml refuses. Returns such a text
 * with the characters themselves, for the caller to free, and NULL for any other. */
static char *respell_json(const char *text, size_t length)
{
    if (!length || (!memmem(text, length, "\\ud", 3) && !memmem(text, length, "\\uD", 3)))
        return NULL;
    json_t *json = json_loadb(text, length, JSON_REJECT_DUPLICATES, NULL);
    char *respelled = json_dumps(json, memchr(text, '\n', length - 1) ? JSON_INDENT(1) : 0);
    json_decref(json);
    return respelled;
}

bt_status bt_document_parse(const char *source, const char *text, size_t length,
                            yaml_document_t *document, bt_error *err)
{
    if (length > BYTES_MAX)
        return BT_FAIL(err, BT_BAD_INPUT, "%s is too big to be a spec: the limit is 16 MiB",
                       source);
    char *respelled = respell_json(text, length);
    const source_text input = {source, respelled ? respelled : text,
                               respelled ? strlen(respelled) : length};
    bt_status status = parse_yaml(&input, document, err);
    free(respelled);
    return status;
}

const char *bt_document_text(const yaml_node_t *node)
{
    if (node->type != YAML_SCALAR_NODE || node->data.scalar.length >= BT_PATH_MAX)
        return NULL;
    const char *text = (const char *)node->data.scalar.value;
    return strlen(text) == node->data.scalar.length ? text : NULL;
}

bool bt_document_is_null(const yaml_node_t *node)
{
    const char *text = bt_document_text(node);
    return text && node->data.scalar.style == YAML_PLAIN_SCALAR_STYLE &&
           (!*text || strcmp(text, "~") == 0 || strcasecmp(text, "null") == 0);
}

bt_status bt_document_read(const char *path, yaml_document_t *document, bt_error *err)
{
    bt_mapping file;
    BT_TRY(err, bt_file_map(path, &file, err));
    const bt_status status =
        bt_document_parse(path, (const char *)file.bytes, file.size, document, err);
    bt_file_unmap(&file);
    return status;
}
