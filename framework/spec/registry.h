/* The built-in families, objectives and optimizers, which each folder's registry.def lists. */
#ifndef BT_SPEC_REGISTRY_H
#define BT_SPEC_REGISTRY_H

#include "blutrain/objective.h"
#include "blutrain/optim.h"

/* Each ends with NULL. */
extern const bt_family *const bt_families[];
extern const bt_objective *const bt_objectives[];
extern const bt_optimizer *const bt_optimizers[];

/* NULL for a name that is not built in. */
const bt_family *bt_family_find(const char *name);
const bt_objective *bt_objective_find(const char *name);
const bt_optimizer *bt_optimizer_find(const char *name);
const bt_preset *bt_preset_find(const char *name, const bt_family **family);

/* The names, in order; NULL past the last. */
const char *bt_family_name(size_t index);
const char *bt_objective_name(size_t index);
const char *bt_optimizer_name(size_t index);
const char *bt_preset_name(size_t index);

/* The family that stands for a library's in a spec, and gives it its fields. */
#define BT_LIBRARY_FAMILY "library"

bool bt_family_is_built_in(const char *name);

/* Whether the two are one model under the first release's name and under its own. */
bool bt_families_are_alike(const bt_family *a, const bt_family *b);

#endif
