#include "spec/tree.h"

#include <math.h>
#include <string.h>
#include <strings.h>

#include "spec/document.h"
#include "spec/types.h"

/* An alias can make a short document endless, so both are counted as the tree grows. */
enum { DEPTH_MAX = 8, VALUES_MAX = 100000, KEY_BYTES_MAX = 100 };

static bt_status count(int depth, int *values, const char *key, bt_error *err)
{
    if (depth > DEPTH_MAX || ++*values > VALUES_MAX || strlen(key) > KEY_BYTES_MAX)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "a value holds up to %d others, nested up to %d deep, under keys of up to "
                       "%d bytes",
                       VALUES_MAX, DEPTH_MAX, KEY_BYTES_MAX);
    return BT_OK;
}

json_t *bt_tree_of_word(const char *word)
{
    double number;
    if (bt_spec_parse_number(word, &number))
        return !strpbrk(word, ".eE") && fabs(number) <= 0x1p53 ? json_integer((json_int_t)number)
                                                               : json_real(number);
    bool is_true = strcasecmp(word, "true") == 0;
    return is_true || strcasecmp(word, "false") == 0 ? json_boolean(is_true)
                                                     : json_string_nocheck(word);
}

static bt_status read_scalar(const yaml_node_t *node, int depth, json_t **out, bt_error *err)
{
    const char *text = (const char *)node->data.scalar.value;
    if (strlen(text) != node->data.scalar.length)
        return BT_FAIL(err, BT_BAD_INPUT, "a value cannot hold a NUL character");
    bool is_word = depth > 0 && node->data.scalar.style == YAML_PLAIN_SCALAR_STYLE;
    *out = bt_document_is_null(node) ? json_null()
           : is_word                 ? bt_tree_of_word(text)
                                     : json_string_nocheck(text);
    return *out ? BT_OK : BT_OUT_OF_MEMORY(err);
}

static bt_status read_node(yaml_document_t *document, const yaml_node_t *node, int depth,
                           int *values, json_t **out, bt_error *err)
{
    if (node->type == YAML_SCALAR_NODE)
        return read_scalar(node, depth, out, err);
    bool is_list = node->type == YAML_SEQUENCE_NODE;
    if (!(*out = is_list ? json_array() : json_object()))
        return BT_OUT_OF_MEMORY(err);
    const yaml_node_item_t *items = node->data.sequence.items.start;
    const yaml_node_pair_t *pairs = node->data.mapping.pairs.start;
    ptrdiff_t length =
        is_list ? node->data.sequence.items.top - items : node->data.mapping.pairs.top - pairs;
    for (ptrdiff_t i = 0; i < length; i++) {
        const char *key =
            is_list ? "" : bt_document_text(yaml_document_get_node(document, pairs[i].key));
        if (!key || json_object_get(*out, key))
            return BT_FAIL(err, BT_BAD_INPUT, "a mapping's keys are words, and each comes once");
        BT_TRY(err, count(depth + 1, values, key, err));
        json_t *child = NULL;
        const yaml_node_t *source =
            yaml_document_get_node(document, is_list ? items[i] : pairs[i].value);
        bt_status status = read_node(document, source, depth + 1, values, &child, err);
        bool added = (is_list ? json_array_append_new(*out, child)
                              : json_object_set_new(*out, key, child)) == 0;
        BT_TRY(err, status);
        if (!added)
            return BT_OUT_OF_MEMORY(err);
    }
    return BT_OK;
}

bt_status bt_tree_read(yaml_document_t *document, const yaml_node_t *node, json_t **out,
                       bt_error *err)
{
    *out = NULL;
    return read_node(document, node, 0, &(int){0}, out, err);
}

static bt_status check(const json_t *value, const char *name, int depth, int *values, bt_error *err)
{
    BT_TRY(err, count(depth, values, name, err));
    const char *key;
    size_t index;
    const json_t *child;
    json_array_foreach(value, index, child)
        BT_TRY(err, check(child, "", depth + 1, values, err));
    json_object_foreach((json_t *)value, key, child)
        BT_TRY(err, check(child, key, depth + 1, values, err));
    return BT_OK;
}

bt_status bt_tree_check(const json_t *value, bt_error *err)
{
    return check(value, "", 0, &(int){0}, err);
}

void bt_tree_write(const json_t *value, FILE *out)
{
    const char *text = json_string_value(value), *separator = "";
    const json_t *child;
    size_t index;
    if (text) {
        bt_spec_write_text(NULL, &text, out);
    } else if (json_is_integer(value)) {
        fprintf(out, "%lld", json_integer_value(value));
    } else if (json_is_real(value)) {
        /* A whole real keeps its point, since transformers checks the types in a config. */
        double number = json_real_value(value);
        bt_spec_write_number(number, out);
        fputs(number == floor(number) && fabs(number) < 1e15 ? ".0" : "", out);
    } else if (json_is_array(value)) {
        fputc('[', out);
        json_array_foreach(value, index, child) {
            fputs(index ? ", " : "", out);
            bt_tree_write(child, out);
        }
        fputc(']', out);
    } else if (json_is_object(value)) {
        fputc('{', out);
        json_object_foreach((json_t *)value, text, child) {
            fputs(separator, out);
            bt_spec_write_text(NULL, &text, out);
            fputs(": ", out);
            bt_tree_write(child, out);
            separator = ", ";
        }
        fputc('}', out);
    } else {
        fputs(json_is_true(value) ? "true" : json_is_false(value) ? "false" : "null", out);
    }
}

bool bt_trees_equal(const json_t *a, const json_t *b)
{
    if (!a || !b)
        return a == b || json_is_null(a ? a : b);
    if (json_is_number(a) && json_is_number(b))
        return json_number_value(a) == json_number_value(b);
    if (json_typeof(a) != json_typeof(b) || (!json_is_array(a) && !json_is_object(a)))
        return json_equal(a, b);
    bool equal =
        json_array_size(a) == json_array_size(b) && json_object_size(a) == json_object_size(b);
    const char *key;
    size_t index;
    const json_t *child;
    json_array_foreach(a, index, child)
        equal = equal && bt_trees_equal(child, json_array_get(b, index));
    json_object_foreach((json_t *)a, key, child)
        equal = equal && bt_trees_equal(child, json_object_get(b, key));
    return equal;
}
