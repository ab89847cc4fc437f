#include "spec/registry.h"

#include <string.h>
#include <strings.h>

#define BT_FAMILY(name) extern const bt_family bt_family_##name;
#include "models/registry.def"
#undef BT_FAMILY

#define BT_FAMILY(name) &bt_family_##name,
const bt_family *const bt_families[] = {
#include "models/registry.def"
    NULL};
#undef BT_FAMILY

#define BT_OBJECTIVE(name) extern const bt_objective bt_objective_##name;
#include "objectives/registry.def"
#undef BT_OBJECTIVE

#define BT_OBJECTIVE(name) &bt_objective_##name,
const bt_objective *const bt_objectives[] = {
#include "objectives/registry.def"
    NULL};
#undef BT_OBJECTIVE

#define BT_OPTIMIZER(name) extern const bt_optimizer bt_optimizer_##name;
#include "optim/registry.def"
#undef BT_OPTIMIZER

#define BT_OPTIMIZER(name) &bt_optimizer_##name,
const bt_optimizer *const bt_optimizers[] = {
#include "optim/registry.def"
    NULL};
#undef BT_OPTIMIZER

const char *bt_family_name(size_t index)
{
    return bt_families[index] ? bt_families[index]->name : NULL;
}

const char *bt_objective_name(size_t index)
{
    return bt_objectives[index] ? bt_objectives[index]->name : NULL;
}

const char *bt_optimizer_name(size_t index)
{
    return bt_optimizers[index] ? bt_optimizers[index]->name : NULL;
}

static const bt_preset *preset_at(size_t index, const bt_family **family)
{
    for (size_t i = 0; (*family = bt_families[i]); i++)
        for (const bt_preset *preset = (*family)->presets; preset && preset->name; preset++)
            if (index-- == 0)
                return preset;
    return NULL;
}

const char *bt_preset_name(size_t index)
{
    const bt_family *family;
    const bt_preset *preset = preset_at(index, &family);
    return preset ? preset->name : NULL;
}

/* Of that name, or of the NULL that ends the names. */
static size_t index_of(const char *name, const char *(*names)(size_t))
{
    size_t index = 0;
    while (names(index) && (!name || strcasecmp(names(index), name) != 0))
        index++;
    return index;
}

const bt_family *bt_family_find(const char *name)
{
    return bt_families[index_of(name, bt_family_name)];
}

const bt_objective *bt_objective_find(const char *name)
{
    return bt_objectives[index_of(name, bt_objective_name)];
}

const bt_optimizer *bt_optimizer_find(const char *name)
{
    return bt_optimizers[index_of(name, bt_optimizer_name)];
}

const bt_preset *bt_preset_find(const char *name, const bt_family **family)
{
    return preset_at(index_of(name, bt_preset_name), family);
}

bool bt_family_is_built_in(const char *name)
{
    return bt_family_find(name) && strcasecmp(name, BT_LIBRARY_FAMILY) != 0;
}

bool bt_families_are_alike(const bt_family *a, const bt_family *b)
{
    return strcmp(a->released_as ? a->released_as : a->name,
                  b->released_as ? b->released_as : b->name) == 0;
}
