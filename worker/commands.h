/* The commands of bt-worker. Each takes the words after its name, and returns an exit status. */
#ifndef BT_WORKER_COMMANDS_H
#define BT_WORKER_COMMANDS_H

#include "base/flags.h"
#include "base/json.h"
#include "base/log.h"

int bt_train_command(char **arguments);
int bt_preflight_command(char **arguments);
int bt_plan_command(char **arguments);
int bt_compile_command(char **arguments);
int bt_eval_command(char **arguments);
int bt_generate_command(char **arguments);
int bt_predict_command(char **arguments);
int bt_serve_command(char **arguments);
int bt_export_command(char **arguments);
int bt_data_command(char **arguments);
int bt_checkpoint_command(char **arguments);
int bt_probe_command(char **arguments);

#endif
