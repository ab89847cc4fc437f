/* Reading a component's fields from the open settings, and checking their values. */
#ifndef BT_SPEC_FIELDS_H
#define BT_SPEC_FIELDS_H

#include <stdio.h>

#include "spec/field_list.h"
#include "spec/settings.h"

/* The setting that gives the field its value, or NULL. */
const bt_open_setting *bt_field_setting(const bt_settings *settings, const bt_open_section *section,
                                        const bt_field *field);

/* Fills the section's component in a spec whose table keys have been read. */
bt_status bt_component_read(const bt_settings *settings, const bt_open_section *section,
                            bt_spec *spec, bt_error *err);

/* Adds a library's own fields to a config, from the options that the spec kept as text. */
bt_status bt_fields_read_options(const bt_field_list *fields, bt_spec_texts options,
                                 const char *section, bt_config *config, bt_error *err);

/* Refuses a value, which may be NULL, that BT_FIELD_ONLY_DEFAULT rules out. */
bt_status bt_field_check_implemented(const bt_field *field, const json_t *value, bt_error *err);

/* The field's default, as an open setting would give it; NULL without memory. */
json_t *bt_field_fallback(const bt_field *field);

/* Writes what the field accepts, and its value as a spec has it. */
void bt_field_describe(const bt_field *field, FILE *out);
void bt_field_write(const bt_field *field, const json_t *value, FILE *out);

#endif
