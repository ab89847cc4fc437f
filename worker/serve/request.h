/* A request in the JSON of OpenAI's completions and chat completions. */
#ifndef BT_WORKER_SERVE_REQUEST_H
#define BT_WORKER_SERVE_REQUEST_H

#include <jansson.h>

#include "infer/engine.h"
#include "worker/serve/tool_calls.h"

enum { BT_MAX_CHOICES = 128 };

/* Start it with `chat` and the defaults of the two lines after. */
typedef struct {
    bool chat;
    bt_sampling sampling;
    int64_t max_tokens; /* as a default, it gives way to the end of the context */

    json_t *body; /* once parsed, only the parts in which the stop strings and the tools lie */
    const json_t *tools, *template_arguments; /* the second only while it is parsed */
    const bt_tool_syntax *tool_syntax;        /* NULL unless the reply may call tools */
    bool streams, streams_usage, returns_ids;
    bool too_long;                       /* set when that is why it is refused */
    int64_t choices;                     /* for each prompt */
    BT_ARRAY(bt_completion) completions; /* ready to submit */
} bt_request;

/* Takes the body. Refuses a field that it would otherwise ignore to the user's cost. The caller
 * releases the request either way, which cancels what is still under way. */
bt_status bt_request_parse(bt_request *request, const bt_engine *engine, json_t *body,
                           bt_error *err);
void bt_request_release(bt_request *request, bt_engine *engine);

bt_status bt_request_submit(bt_request *request, bt_engine *engine, bt_error *err);
bool bt_request_is_finished(const bt_request *request);

/* Refuses a JSON text whose items or nesting would take too much memory to parse. */
bt_status bt_request_check_size(const char *text, size_t length, bt_error *err);

#endif
