/* Finds at submission what would fail a job in its first seconds, perhaps days later. */
#ifndef BT_WORKER_TOOLS_INPUTS_H
#define BT_WORKER_TOOLS_INPUTS_H

#include "spec/spec.h"

/* Opens the files that the spec names, and reads their starts. A run that `resumes` from its own
 * checkpoints needs neither the model nor the tokenizer that it began with. */
bt_status bt_inputs_check(const bt_spec *spec, bool resumes, bt_error *err);

#endif
