/* bt generate --prompts: a JSON Lines file of requests, run through the engine together. */
#ifndef BT_WORKER_TOOLS_GENERATE_MANY_H
#define BT_WORKER_TOOLS_GENERATE_MANY_H

#include "worker/serve/request.h"

/* Checks every line, starts the open engine, and prints the replies in the file's order: a line
 * each, or with `as_list` one JSON array. */
bt_status bt_generate_many(bt_engine *engine, const bt_engine_options *options,
                           const bt_request *defaults, const char *path, bool as_list,
                           bt_error *err);

#endif
