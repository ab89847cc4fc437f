#include "graph/signature.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

enum { OPEN = -1 };

/* One tensor of a signature. */
typedef struct {
    const char *letters;
    int length;
    int dtype; /* OPEN for the shared real one */
    bool optional;
} term;

typedef struct {
    char letter;
    bool known;    /* an attribute may give the rank before an operand gives the dims */
    bt_shape dims; /* of rank OPEN until then */
} binding;

typedef struct {
    binding letters[BT_MAX_LETTERS]; /* only the first `count` are initialised */
    int count;
    int shared_dtype;
    bool any_dtype;
} bindings;

/* A hand-written split, since every pass parses every node's attributes and sscanf would take a
 * third of a plan's time. */
static void take_word(const char **cursor, char end, char *word, size_t room)
{
    size_t length = (size_t)(strchrnul(*cursor, end) - *cursor), kept = BT_MIN(length, room - 1);
    memcpy(word, *cursor, kept);
    word[kept] = '\0';
    *cursor += length + ((*cursor)[length] == end);
}

bool bt_attribute_next(const char **cursor, bt_attribute_field *field)
{
    if (!*cursor || !**cursor)
        return false;
    take_word(cursor, ':', field->name, sizeof field->name);
    take_word(cursor, ' ', field->kind, sizeof field->kind);
    return true;
}

static bool ends_term(char c)
{
    return c == '?' || c == ',' || c == ' ' || c == '\0';
}

/* False at the arrow, and at the end. Terms are a few characters long, so plain loops beat the
 * library's searches. */
static bool next_term(const char **cursor, term *out)
{
    const char *text = *cursor;
    while (*text == ',' || *text == ' ')
        text++;
    if (*text == '-' || *text == '\0')
        return false;
    *out = (term){text, 0, OPEN, false};
    while (*text != ':' && !ends_term(*text))
        text++;
    out->length = (int)(text - out->letters);
    if (*text == ':') {
        const char *name = ++text;
        while (!ends_term(*text))
            text++;
        for (int dtype = BT_F8; dtype >= BT_F32 && out->dtype == OPEN; dtype--) {
            const char *known = bt_dtype_name((bt_dtype)dtype);
            if (name[0] == known[0] && name[1] == known[1] &&
                strncmp(name, known, (size_t)(text - name)) == 0)
                out->dtype = dtype;
        }
    }
    out->optional = *text == '?';
    *cursor = text + out->optional;
    return true;
}

static binding *new_binding(bindings *bound, char letter)
{
    bound->count = BT_MIN(bound->count + 1, BT_MAX_LETTERS);
    binding *entry = &bound->letters[bound->count - 1];
    entry->letter = letter;
    entry->known = isdigit(letter);
    entry->dims = (bt_shape){.rank = isupper(letter) ? OPEN : 1};
    if (entry->known)
        entry->dims.dims[0] = (bt_dim){letter - '0', BT_ROLE_NONE};
    return entry;
}

static inline binding *binding_of(bindings *bound, char letter)
{
    for (int i = 0; i < bound->count; i++)
        if (bound->letters[i].letter == letter)
            return &bound->letters[i];
    return new_binding(bound, letter);
}

static void bind_attributes(bindings *bound, const bt_node *node)
{
    const bt_attribute *value = node->attributes;
    const char *name = node->op->attributes;
    for (const char *c = name; c && *c; c++) {
        if (*c == ' ')
            name = c + 1, value++;
        else if (*c == ':' && strncmp(c, ":rank", 5) == 0)
            binding_of(bound, *name)->dims.rank = (int)value->integer;
        else if (*c == ':' && strncmp(c, ":dim", 4) == 0)
            *binding_of(bound, *name) = (binding){*name, true, BT_DIMS(value->dim)};
    }
}

static bool bind_dtype(bindings *bound, const term *expected, bt_dtype dtype)
{
    if (expected->dtype != OPEN)
        return expected->dtype == (int)dtype;
    if (bound->shared_dtype == OPEN && (bound->any_dtype || bt_dtype_is_native(dtype)))
        bound->shared_dtype = (int)dtype;
    return bound->shared_dtype == (int)dtype;
}

/* At most one of the term's runs is still open: it takes the dims that the others leave. */
static bool bind_shape(bindings *bound, const term *expected, const bt_shape *shape)
{
    int spare = shape->rank, next = 0;
    for (int i = 0; i < expected->length; i++)
        spare -= BT_MAX(binding_of(bound, expected->letters[i])->dims.rank, 0);
    if (spare < 0)
        return false;
    for (int i = 0; i < expected->length; i++) {
        binding *entry = binding_of(bound, expected->letters[i]);
        const int rank = entry->dims.rank == OPEN ? spare : entry->dims.rank;
        if (rank < 0 || next + rank > shape->rank)
            return false;
        for (int dim = 0; dim < rank; dim++, next++) {
            const bt_dim *given = &shape->dims[next];
            bt_dim *own = &entry->dims.dims[dim];
            if (entry->known && (own->size != given->size || own->role != given->role))
                return false;
            *own = *given;
        }
        entry->known = true;
        entry->dims.rank = rank;
    }
    return next == shape->rank;
}

static void label_dims(bindings *bound, const term *tensor, bt_label *labels)
{
    for (int i = 0; i < tensor->length; i++) {
        const int rank = binding_of(bound, tensor->letters[i])->dims.rank;
        for (int dim = 0; dim < rank; dim++)
            *labels++ = (bt_label){tensor->letters[i], (unsigned char)dim};
    }
}

static bool bind_operands(bindings *bound, const bt_graph *g, const bt_node *node,
                          bt_inference *out)
{
    const char *cursor = bt_node_signature(node);
    term expected;
    for (int i = 0; next_term(&cursor, &expected); i++) {
        const bt_type *type = bt_type_of(g, node->in[i]);
        if (node->in[i] == BT_NONE && expected.optional)
            continue;
        if (node->in[i] == BT_NONE || node->in[i] >= g->types.count ||
            !bind_dtype(bound, &expected, type->dtype) ||
            !bind_shape(bound, &expected, &type->shape))
            return false;
        label_dims(bound, &expected, out->operand_labels[i]);
    }
    return true;
}

static bool infer_outputs(bindings *bound, const bt_graph *g, const bt_node *node,
                          bt_inference *out)
{
    const char *cursor = strstr(bt_node_signature(node), "->") + 2;
    for (term made; next_term(&cursor, &made); out->outputs++) {
        bt_type *type = &out->types[out->outputs];
        type->dtype = (bt_dtype)(made.dtype == OPEN ? bound->shared_dtype : made.dtype);
        out->optional |= made.optional ? BT_BIT(out->outputs) : 0;
        for (int i = 0; i < made.length; i++) {
            const binding *entry = binding_of(bound, made.letters[i]);
            if (!entry->known &&
                !bind_shape(bound, &made, &bt_type_of(g, node->out[out->outputs])->shape))
                return false;
            if (type->shape.rank + entry->dims.rank > BT_MAX_RANK)
                return false;
            for (int dim = 0; dim < entry->dims.rank; dim++)
                type->shape.dims[type->shape.rank++] = entry->dims.dims[dim];
        }
        label_dims(bound, &made, out->output_labels[out->outputs]);
    }
    return true;
}

bt_term bt_signature_term(const bt_node *node, int slot)
{
    const char *cursor = bt_node_signature(node);
    if (slot >= BT_MAX_OPERANDS)
        cursor = strstr(cursor, "->") + 2;
    term found = {.letters = ""};
    for (int i = slot < BT_MAX_OPERANDS ? 0 : BT_MAX_OPERANDS; i <= slot; i++)
        if (!next_term(&cursor, &found))
            found = (term){.letters = ""};
    bt_term out = {.dtype = found.dtype == OPEN ? node->shared_dtype : (bt_dtype)found.dtype};
    memcpy(out.letters, found.letters, (size_t)found.length);
    return out;
}

void bt_form_add(bt_form *form, const char *letters, bt_dtype dtype)
{
    size_t length = strlen(form->signature);
    bool first = length == 0 || form->signature[length - 1] == '>';
    snprintf(form->signature + length, sizeof form->signature - length, "%s%s%s:%s",
             first ? "" : ",", length ? " " : "", letters, bt_dtype_name(dtype));
}

void bt_form_begin_outputs(bt_form *form)
{
    size_t length = strlen(form->signature);
    snprintf(form->signature + length, sizeof form->signature - length, "%s->", length ? " " : "");
}

static bt_status mismatch(const bt_graph *g, const bt_node *node, bt_error *err)
{
    char given[BT_MAX_OPERANDS * (sizeof(bt_type_name) + 2)] = "", *end = given;
    const char *cursor = bt_node_signature(node);
    term expected;
    for (const bt_value *operand = node->in; next_term(&cursor, &expected); operand++) {
        bt_type_name type = bt_type_text(bt_type_of(g, *operand));
        end += sprintf(end, "%s%s", end > given ? ", " : "", *operand ? type.text : "nothing");
    }
    return BT_FAIL(err, BT_BAD_INPUT, "%s (%s) cannot take %s", node->op->name,
                   bt_node_signature(node), given);
}

bt_status bt_signature_infer(const bt_graph *g, bt_node *node, bt_inference *out, bt_error *err)
{
    bindings bound;
    bound.count = 0;
    bound.shared_dtype = OPEN;
    bound.any_dtype = node->op->any_dtype;
    *out = (bt_inference){0};
    bind_attributes(&bound, node);
    if (!bind_operands(&bound, g, node, out) || !infer_outputs(&bound, g, node, out))
        return mismatch(g, node, err);
    for (int i = 0; i < BT_MAX_LETTERS; i++) {
        const binding *entry = &bound.letters[i];
        node->extents[i] = i < bound.count
                               ? (bt_extent){entry->letter, bt_shape_elements(&entry->dims)}
                               : (bt_extent){0, 1};
    }
    node->shared_dtype = bound.shared_dtype == OPEN ? BT_F32 : (bt_dtype)bound.shared_dtype;
    return BT_OK;
}
