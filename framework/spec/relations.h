/* What keys mean for one another. */
#ifndef BT_SPEC_RELATIONS_H
#define BT_SPEC_RELATIONS_H

#include "spec/settings.h"
#include "spec/spec.h"

/* Derives the defaults that follow from other keys, and refuses keys that contradict each other.
 * `source` names the spec in a message about a key that it lacks. */
bt_status bt_spec_relate(bt_spec *spec, const bt_settings *settings, const char *source,
                         bt_error *err);

#endif
