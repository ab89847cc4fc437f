/* The values of resources.env may be secrets, so a run folder holds only their names. The values
 * are kept in BT_HOME, keyed by the run folder's path, for a later resume. */
#ifndef BT_COORDINATOR_CLI_SECRETS_H
#define BT_COORDINATOR_CLI_SECRETS_H

#include "spec/spec.h"

/* Call it once a run has been started. A failure gives only a warning, as the run does not need it.
 */
void bt_secrets_save(const bt_spec *spec);

/* Gives each bare name its value: the saved one, else that of config.yaml, else this process's.
 * `path` is the file that the spec was read from. */
bt_status bt_secrets_restore(bt_spec *spec, const char *path, bt_error *err);

#endif
