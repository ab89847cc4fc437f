/* The JSON of OpenAI's replies. Each is NULL when memory runs out. */
#ifndef BT_WORKER_SERVE_REPLY_H
#define BT_WORKER_SERVE_REPLY_H

#include "worker/serve/request.h"

/* How much of a completion has been streamed. Start it as {0}. */
typedef struct {
    size_t bytes, tokens, characters;
    bool begun, ended;
} bt_stream_position;

/* The first says whether a completion has output that has not been streamed. The second gives that
 * output as a choice of the next chunk, and advances the position. */
bool bt_reply_has_delta(const bt_request *request, size_t index,
                        const bt_stream_position *streamed);
json_t *bt_reply_delta(const bt_engine *engine, const bt_request *request, size_t index,
                       bt_stream_position *streamed);

/* Of a finished request. */
json_t *bt_reply_choices(const bt_engine *engine, const bt_request *request);
json_t *bt_reply_usage(const bt_request *request);

/* Any bytes as a string, with U+FFFD for those that form no character. */
json_t *bt_reply_text(const char *bytes, size_t length);

#endif
