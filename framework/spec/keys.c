#include "spec/keys.h"

#include <stdint.h>
#include <string.h>

#include "base/array.h"
#include "spec/spelling.h"

static const bt_spec_section sections[] = {
    {"model", "model.preset"},
    {"objective", "objective.name"},
    {"data", NULL},
    {"train", NULL},
    {"optimizer", NULL},
    {"parallel", "parallel.layout"},
    {"checkpoint", NULL},
    {"eval", NULL},
    {"resources", NULL},
    {"recovery", NULL},
};

const bt_spec_key *bt_spec_key_find(const char *name)
{
    for (size_t i = 0; i < bt_spec_key_count; i++)
        if (strcmp(bt_spec_keys[i].name, name) == 0)
            return &bt_spec_keys[i];
    return NULL;
}

const bt_spec_section *bt_spec_section_find(const char *name)
{
    for (size_t i = 0; i < BT_COUNT(sections); i++)
        if (strcmp(sections[i].name, name) == 0)
            return &sections[i];
    return NULL;
}

const char *bt_spec_leaf(const char *name)
{
    const char *dot = strrchr(name, '.');
    return dot ? dot + 1 : name;
}

bool bt_spec_key_opens_section(const bt_spec_key *key)
{
    size_t section_length = bt_spec_leaf(key->name) - key->name;
    return section_length > 0 && strncmp(key->name, key[-1].name, section_length) != 0;
}

/* The right key in the wrong section is as near as one slip of the hand. */
size_t bt_spec_name_distance(const char *typed, const char *known)
{
    size_t moved = 1 + 2 * bt_edit_distance(bt_spec_leaf(typed), bt_spec_leaf(known));
    size_t whole = bt_edit_distance(typed, known);
    return BT_MIN(whole, moved);
}

const char *bt_spec_nearest_name(const char *name, size_t *distance)
{
    const char *nearest = NULL;
    *distance = SIZE_MAX;
    for (size_t i = 0; i < BT_COUNT(sections) + bt_spec_key_count; i++) {
        const char *known =
            i < BT_COUNT(sections) ? sections[i].name : bt_spec_keys[i - BT_COUNT(sections)].name;
        size_t own = bt_spec_name_distance(name, known);
        if (own < *distance) {
            *distance = own;
            nearest = known;
        }
    }
    return nearest;
}
