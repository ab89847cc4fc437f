/* The fields that a family, an objective or an optimizer adds to its section of the spec. */
#ifndef BT_SPEC_FIELD_LIST_H
#define BT_SPEC_FIELD_LIST_H

#include "spec/keys.h"
#include "spec/spec.h"

enum { BT_FIELDS_MAX = 96 };

/* A component's tables as one, with each name once. */
typedef struct {
    bt_field items[BT_FIELDS_MAX];
    size_t count;
} bt_field_list;

/* Adds a table, which may be NULL, beneath the earlier ones. False if there are too many fields. */
bool bt_field_list_add(bt_field_list *list, const bt_field *table);
void bt_field_list_of_family(const bt_family *family, bt_field_list *list);

/* By any of its names, of which `length` bytes are given. */
const bt_field *bt_field_find(const bt_field_list *list, const char *name, size_t length);

const char *bt_field_spec_key(const bt_field *field);
const char *bt_field_config_key(const bt_field *field); /* NULL if config.json does not have it */

/* A section with such fields. */
typedef struct {
    const char *name, *selector; /* the second is the key that names the component */
    size_t offset;               /* of its bt_spec_component in a bt_spec */
    bt_spec_change change;       /* of a field with no flag that says otherwise */
} bt_open_section;

enum { BT_OPEN_SECTIONS = 3 };
extern const bt_open_section bt_open_sections[BT_OPEN_SECTIONS];

/* That of a key such as "model.hidden_size", or NULL. */
const bt_open_section *bt_open_section_of(const char *key);

/* The fields of the component of that name. False if it is not built in. */
bool bt_open_section_fields(const bt_open_section *section, const char *name, bt_field_list *list);
bool bt_spec_section_fields(const bt_spec *spec, const bt_open_section *section,
                            bt_field_list *list);
bt_spec_component *bt_spec_section_component(const bt_spec *spec, const bt_open_section *section);

bt_spec_change bt_field_change(const bt_open_section *section, const bt_field *field);

/* Fails with the nearest key, among the table's and the section's fields. Both may be NULL. */
bt_status bt_refuse_unknown_key(const char *name, const char *origin,
                                const bt_open_section *section, const bt_field_list *fields,
                                bt_error *err);

#endif
