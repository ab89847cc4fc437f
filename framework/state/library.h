/* The spec's family, objective and optimizer: built in, or from the shared object in model.library.
 * Opening one of the library's adds its options to that section's fields. The object stays loaded.
 */
#ifndef BT_STATE_LIBRARY_H
#define BT_STATE_LIBRARY_H

#include "blutrain/objective.h"
#include "blutrain/optim.h"
#include "spec/spec.h"

/* `options` gets those of a bt_model_library. */
bt_status bt_family_open(const bt_spec_model *spec, bt_family *out,
                         double options[BT_MODEL_OPTIONS_MAX], bt_error *err);
bt_status bt_objective_open(const bt_spec *spec, bt_objective *out, bt_error *err);
bt_data_kind bt_objective_reads(const bt_spec *spec); /* the model's, if that fails */
bt_status bt_optimizer_open(const bt_spec *spec, bt_optimizer *out, bt_error *err);

#endif
