/* Lists and mappings in a spec, as JSON. */
#ifndef BT_SPEC_TREE_H
#define BT_SPEC_TREE_H

#include <jansson.h>
#include <stdbool.h>
#include <stdio.h>
#include <yaml.h>

#include "base/error.h"

/* A scalar at the top stays a string, since only its key knows its type. The caller releases *out.
 */
bt_status bt_tree_read(yaml_document_t *document, const yaml_node_t *node, json_t **out,
                       bt_error *err);

/* Whether bt_tree_read would accept what bt_tree_write makes of it. */
bt_status bt_tree_check(const json_t *value, bt_error *err);

/* What an unquoted word stands for: a number, a flag or a string. NULL without memory. */
json_t *bt_tree_of_word(const char *word);

/* As YAML on one line. NULL is null. */
void bt_tree_write(const json_t *value, FILE *out);

/* In which 1 equals 1.0, and NULL equals null. */
bool bt_trees_equal(const json_t *a, const json_t *b);

#endif
