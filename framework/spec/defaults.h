/* The layers of settings that lie beneath a user's own. */
#ifndef BT_SPEC_DEFAULTS_H
#define BT_SPEC_DEFAULTS_H

#include "base/files.h"
#include "spec/settings.h"

/* Files of defaults, in the order of reading. One of their sections is not part of a spec. */
typedef enum { BT_CONFIG_SITE, BT_CONFIG_USER, BT_CONFIG_COUNT } bt_defaults_file;
#define BT_CONFIG_COORDINATOR_SECTION "coordinator"
bt_path bt_defaults_path(bt_defaults_file config);

/* Reads the site's config.yaml and then the user's, where they exist. */
bt_status bt_defaults_read_configs(bt_settings *settings, bt_error *err);

/* Fills unset model keys from the spec that a run folder or checkpoint keeps, or a config.json. */
bt_status bt_defaults_inherit_model(bt_settings *settings, const char *folder, bt_error *err);

/* Fills unset keys from the preset, and then from the table of keys. */
bt_status bt_defaults_fill(bt_settings *settings, bt_error *err);

/* Names the run after its spec file, and puts its folder beside that file, where they are unset. */
bt_status bt_defaults_name_run(bt_settings *settings, const char *spec_path, bt_error *err);

#endif
