#include "spec/field_list.h"

#include <string.h>

#include "base/array.h"
#include "base/files.h"
#include "spec/registry.h"

bool bt_field_list_add(bt_field_list *list, const bt_field *table)
{
    for (const bt_field *row = table; row && row->name; row++) {
        bt_field *earlier = list->items;
        while (earlier < list->items + list->count && strcmp(earlier->name, row->name) != 0)
            earlier++;
        if (earlier == list->items + BT_FIELDS_MAX)
            return false;
        if (earlier == list->items + list->count) {
            list->items[list->count++] = *row;
        } else if (!earlier->help) {
            bt_field merged = *row;
            merged.fallback = earlier->fallback ? earlier->fallback : row->fallback;
            merged.config_key = earlier->config_key ? earlier->config_key : row->config_key;
            merged.flags |= earlier->flags;
            *earlier = merged;
        }
    }
    return true;
}

void bt_field_list_of_family(const bt_family *family, bt_field_list *list)
{
    list->count = 0;
    for (int i = 0; i < BT_FAMILY_TABLES; i++)
        bt_field_list_add(list, family->fields[i]);
}

const bt_field *bt_field_find(const bt_field_list *list, const char *name, size_t length)
{
    for (const bt_field *field = list->items; field < list->items + list->count; field++) {
        const char *names[] = {field->name, field->spec_key, field->config_key, field->alias};
        for (size_t i = 0; i < BT_COUNT(names); i++)
            if (names[i] && strncmp(names[i], name, length) == 0 && !names[i][length])
                return field;
    }
    return NULL;
}

const char *bt_field_spec_key(const bt_field *field)
{
    return field->spec_key ? field->spec_key : field->name;
}

const char *bt_field_config_key(const bt_field *field)
{
    return field->config_key                       ? field->config_key
           : field->flags & BT_FIELD_NOT_IN_CONFIG ? NULL
                                                   : field->name;
}

enum { MODEL, OBJECTIVE, OPTIMIZER };

const bt_open_section bt_open_sections[BT_OPEN_SECTIONS] = {
    [MODEL] = {"model", "model.arch", offsetof(bt_spec, model.config), BT_CHANGE_REFUSED},
    [OBJECTIVE] = {"objective", "objective.name", offsetof(bt_spec, objective.config),
                   BT_CHANGE_NEEDS_LEAVE},
    [OPTIMIZER] = {"optimizer", "optimizer.name", offsetof(bt_spec, optimizer.config),
                   BT_CHANGE_NEEDS_LEAVE},
};

const bt_open_section *bt_open_section_of(const char *key)
{
    for (const bt_open_section *s = bt_open_sections; s < bt_open_sections + BT_OPEN_SECTIONS; s++)
        if (strncmp(key, s->name, strlen(s->name)) == 0 && key[strlen(s->name)] == '.')
            return s;
    return NULL;
}

bool bt_open_section_fields(const bt_open_section *section, const char *name, bt_field_list *list)
{
    list->count = 0;
    if (section == &bt_open_sections[OBJECTIVE])
        return bt_objective_find(name) && bt_field_list_add(list, bt_objective_find(name)->fields);
    if (section == &bt_open_sections[OPTIMIZER])
        return bt_optimizer_find(name) && bt_field_list_add(list, bt_optimizer_find(name)->fields);
    const bt_family *family = bt_family_find(name), *library = bt_family_find(BT_LIBRARY_FAMILY);
    bt_field_list_of_family(family ? family : library, list);
    return family && family != library;
}

bool bt_spec_section_fields(const bt_spec *spec, const bt_open_section *section,
                            bt_field_list *list)
{
    size_t name = bt_spec_key_find(section->selector)->offset;
    return bt_open_section_fields(section, *(char *const *)((const char *)spec + name), list);
}

bt_spec_component *bt_spec_section_component(const bt_spec *spec, const bt_open_section *section)
{
    return (bt_spec_component *)((const char *)spec + section->offset);
}

bt_spec_change bt_field_change(const bt_open_section *section, const bt_field *field)
{
    return field->flags & BT_FIELD_FREE      ? BT_CHANGE_FREE
           : field->flags & BT_FIELD_GUARDED ? BT_CHANGE_NEEDS_LEAVE
                                             : section->change;
}

bt_status bt_refuse_unknown_key(const char *name, const char *origin,
                                const bt_open_section *section, const bt_field_list *fields,
                                bt_error *err)
{
    bt_field_list usual;
    if (!fields) {
        bt_field_list_of_family(bt_families[0], &usual);
        fields = &usual;
        section = &bt_open_sections[MODEL];
    }
    size_t least;
    bt_path nearest = bt_path_format("%s", bt_spec_nearest_name(name, &least));
    for (size_t i = 0; i < 2 * fields->count; i++) {
        const bt_field *field = &fields->items[i / 2];
        bt_path known =
            bt_path_format("%s.%s", section->name, i % 2 ? field->name : bt_field_spec_key(field));
        size_t distance = bt_spec_name_distance(name, known.text);
        if (distance < least) {
            least = distance;
            nearest = known;
        }
    }
    return BT_FAIL(err, BT_BAD_INPUT, "%s: unknown key '%.80s'; the nearest known key is '%s'",
                   origin, name, nearest.text);
}
