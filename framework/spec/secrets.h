/* resources.env may hold secrets, so bt_spec_format() writes only the variables' names. */
#ifndef BT_SPEC_SECRETS_H
#define BT_SPEC_SECRETS_H

#include "spec/spec.h"

/* With the values, for a place that no other account can read. The caller frees *text. */
bt_status bt_spec_format_with_secrets(const bt_spec *spec, char **text, bt_error *err);

#endif
