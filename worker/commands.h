/* The commands of bt-worker. Each takes the words after its name, and returns an exit status. */
#ifndef BT_WORKER_COMMANDS_H
#define BT_WORKER_COMMANDS_H

#include <jansson.h>

#include "base/flags.h"

int bt_train_command(char **arguments);
int bt_eval_command(char **arguments);
int bt_generate_command(char **arguments);
int bt_probe_command(char **arguments);

/* Prints the value as one line of standard output, and takes it. */
bt_status bt_print_json(json_t *value, bt_error *err);

#endif
