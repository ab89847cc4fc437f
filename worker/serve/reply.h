/* The JSON of OpenAI's replies. Each is NULL when memory runs out. */
#ifndef BT_WORKER_SERVE_REPLY_H
#define BT_WORKER_SERVE_REPLY_H

#include "worker/serve/request.h"

/* How much of a completion has been told. Start it as {0}. */
typedef struct {
    size_t bytes, tokens, characters;
    bool begun, ended;
} bt_told;

/* A choice of a stream's next chunk, if the completion has news, which then count as told. */
bool bt_reply_has_news(const bt_request *request, size_t index, const bt_told *told);
json_t *bt_reply_news(const bt_engine *engine, const bt_request *request, size_t index,
                      bt_told *told);

/* Of a finished request. */
json_t *bt_reply_choices(const bt_engine *engine, const bt_request *request);
json_t *bt_reply_usage(const bt_request *request);

/* Any bytes as a string, with U+FFFD for those that form no character. */
json_t *bt_reply_text(const char *bytes, size_t length);

#endif
