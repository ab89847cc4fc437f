/* One YAML document, within limits that keep any input quick to parse or to refuse. */
#ifndef BT_SPEC_DOCUMENT_H
#define BT_SPEC_DOCUMENT_H

#include <stdbool.h>
#include <yaml.h>

#include "base/error.h"

/* `source` names the text in messages. On success the caller deletes *document. An alias shares
 * its anchor's node, so nothing is expanded. */
bt_status bt_document_parse(const char *source, const char *text, size_t length,
                            yaml_document_t *document, bt_error *err);
bt_status bt_document_read(const char *path, yaml_document_t *document, bt_error *err);

/* A scalar's text; NULL for another node, or for text that no path could hold. */
const char *bt_document_text(const yaml_node_t *node);

bool bt_document_is_null(const yaml_node_t *node);

#endif
