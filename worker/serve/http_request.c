#include "worker/serve/http_request.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "base/clock.h"

enum { USUAL_MAX_TOKENS = 16, EVENT_BLOCK_BYTES = 4096, DIGITS = 9 };
enum { UPLOADS_BYTES_MAX = 64 << 20 };

static const size_t json_style = JSON_COMPACT | JSON_REAL_PRECISION(DIGITS);

enum MHD_Result bt_http_request_respond(bt_http_request *x, unsigned status, const char *type,
                                        struct MHD_Response *response)
{
    x->server->metrics.responses[status] += response != NULL;
    return bt_http_respond(x->connection, status, type, response);
}

enum MHD_Result bt_http_request_respond_json(bt_http_request *x, unsigned status, json_t *value)
{
    char *text = json_dumps(value, json_style);
    json_decref(value);
    return bt_http_request_respond(x, status, "application/json", bt_http_text_response(text));
}

enum MHD_Result bt_http_request_refuse(bt_http_request *x, unsigned status, const char *code,
                                       const char *format, ...)
{
    bt_error err;
    va_list arguments;
    va_start(arguments, format);
    bt_error_set_list(&err, BT_BAD_INPUT, format, arguments);
    va_end(arguments);
    const char *type = status >= MHD_HTTP_INTERNAL_SERVER_ERROR ? "server_error"
                       : status == MHD_HTTP_TOO_MANY_REQUESTS   ? "rate_limit_error"
                                                                : "invalid_request_error";
    json_t *message = bt_reply_text(err.message, strlen(err.message));
    return bt_http_request_respond_json(x, status,
                                        json_pack("{s{so ss sn ss}}", "error", "message", message,
                                                  "type", type, "param", "code", code));
}

/* The response object. It takes ownership of the choices and of the usage, which may be NULL. */
static json_t *envelope(const bt_http_request *x, json_t *choices, json_t *usage)
{
    const char *object = !x->request.chat     ? "text_completion"
                         : x->request.streams ? "chat.completion.chunk"
                                              : "chat.completion";
    return json_pack("{ss ss sI ss so so*}", "id", x->id, "object", object, "created",
                     (json_int_t)x->created, "model", x->server->name, "choices", choices, "usage",
                     usage);
}

static int add_to_events(const char *bytes, size_t length, void *events)
{
    return bt_text_append(events, bytes, length) ? 0 : -1;
}

static bool add_event(bt_http_request *x, json_t *value)
{
    bool added = value && bt_text_append(&x->events, "data: ", 6) &&
                 json_dump_callback(value, add_to_events, &x->events, json_style) == 0 &&
                 bt_text_append(&x->events, "\n\n", 2);
    json_decref(value);
    return added;
}

/* Server-sent events are built only when the client can take them, so a slow client gets fewer and
 * longer chunks. */
static bool gather_events(bt_http_request *x)
{
    static const char done[] = "data: [DONE]\n\n";
    const bt_request *request = &x->request;
    x->sent = x->events.count = 0;
    for (size_t i = 0; i < request->completions.count; i++) {
        if (!bt_reply_has_delta(request, i, &x->streamed[i]))
            continue;
        json_t *choice = bt_reply_delta(&x->server->engine, request, i, &x->streamed[i]);
        if (!add_event(x, envelope(x, json_pack("[o]", choice), NULL)))
            return false;
    }
    x->ended = bt_request_is_finished(request);
    if (x->ended && request->streams_usage &&
        !add_event(x, envelope(x, json_array(), bt_reply_usage(request))))
        return false;
    return !x->ended || bt_text_append(&x->events, done, strlen(done));
}

static void set_suspended(bt_http_request *x, bool suspended)
{
    if (suspended != x->suspended)
        (suspended ? MHD_suspend_connection : MHD_resume_connection)(x->connection);
    x->suspended = suspended;
}

static ssize_t read_events(void *opaque, uint64_t position, char *buffer, size_t room)
{
    (void)position;
    bt_http_request *x = opaque;
    if (x->sent == x->events.count && x->ended)
        return MHD_CONTENT_READER_END_OF_STREAM;
    if (x->abandoned || (x->sent == x->events.count && !gather_events(x)))
        return MHD_CONTENT_READER_END_WITH_ERROR;
    size_t length = BT_MIN(room, x->events.count - x->sent);
    if (length > 0)
        memcpy(buffer, x->events.items + x->sent, length);
    x->sent += length;
    x->server->calls += length > 0;
    set_suspended(x, length == 0);
    return (ssize_t)length;
}

static enum MHD_Result submit(bt_http_request *x, uint64_t id)
{
    bt_model_server *server = x->server;
    size_t count = x->request.completions.count, most = (size_t)server->max_requests;
    if (count > most)
        return bt_http_request_refuse(x, MHD_HTTP_BAD_REQUEST, "invalid_request",
                                      "this server holds up to %zu choices: ask for fewer", most);
    /* A quarter of the connections stay free, so that further clients can be given 429. */
    size_t places = server->connections.capacity - server->connections.capacity / 4;
    if (bt_engine_load(&server->engine) + count > most || server->requests.count >= places)
        return bt_http_request_refuse(x, MHD_HTTP_TOO_MANY_REQUESTS, "overloaded",
                                      "the server is full, with %zu requests: try again later",
                                      bt_engine_load(&server->engine));
    bt_error err = {0};
    if (!(x->streamed = calloc(count, sizeof *x->streamed)) || !BT_PUSH(server->requests, x) ||
        bt_request_submit(&x->request, &server->engine, &err) != BT_OK)
        return MHD_NO;
    bt_http_mark(&server->connections, x->connection, BT_CONNECTION_BUSY);
    snprintf(x->id, sizeof x->id, "%scmpl-%016llx", x->request.chat ? "chat" : "",
             (unsigned long long)id);
    x->created = (int64_t)bt_clock_date();
    x->start = bt_clock_seconds();
    if (x->request.streams)
        return bt_http_request_respond(x, MHD_HTTP_OK, "text/event-stream",
                                       MHD_create_response_from_callback(MHD_SIZE_UNKNOWN,
                                                                         EVENT_BLOCK_BYTES,
                                                                         read_events, x, NULL));
    set_suspended(x, true);
    return MHD_YES;
}

static void drop_body(bt_http_request *x)
{
    bt_model_server *server = x->server;
    size_t kept = 0;
    BT_EACH(upload, server->uploads)
        if (*upload != x)
            server->uploads.items[kept++] = *upload;
    server->uploads.count = kept;
    server->upload_bytes -= x->body.count;
    free(x->body.items);
    x->body = (bt_text){0};
}

bool bt_http_request_receive(bt_http_request *x, const char *bytes, size_t length)
{
    bt_model_server *server = x->server;
    if ((!x->body.count && !BT_PUSH(server->uploads, x)) ||
        !bt_text_append(&x->body, bytes, length))
        return false;
    server->upload_bytes += length;
    while (server->upload_bytes > UPLOADS_BYTES_MAX) {
        bt_http_request *oldest = server->uploads.items[server->uploads.items[0] == x];
        oldest->displaced = true;
        drop_body(oldest);
    }
    return true;
}

static enum MHD_Result begin(bt_http_request *x, bool chat)
{
    bt_error err = {0};
    if (bt_request_check_size(x->body.items, x->body.count, &err) != BT_OK) {
        drop_body(x);
        return bt_http_request_refuse(x, MHD_HTTP_BAD_REQUEST, "invalid_json", "%s", err.message);
    }
    json_error_t problem;
    json_t *body =
        json_loadb(x->body.count ? x->body.items : "", x->body.count, JSON_ALLOW_NUL, &problem);
    drop_body(x);
    if (!body)
        return bt_http_request_refuse(x, MHD_HTTP_BAD_REQUEST, "invalid_json",
                                      "the body is not valid JSON: %s, at byte %d", problem.text,
                                      problem.position);
    uint64_t random[2] = {0};
    bool seeded = getrandom(random, sizeof random, 0) == sizeof random;
    x->request = (bt_request){chat,
                              {.temperature = 1, .top_p = 1, .seed = random[0]},
                              chat ? INT32_MAX : USUAL_MAX_TOKENS,
                              .body = body};
    const char *model = json_string_value(json_object_get(body, "model"));
    if (model && strcmp(model, x->server->name) != 0)
        return bt_http_request_refuse(x, MHD_HTTP_NOT_FOUND, "model_not_found",
                                      "this server has only the model '%s'", x->server->name);
    if (bt_request_parse(&x->request, &x->server->engine, body, &err) == BT_OK)
        return seeded ? submit(x, random[1]) : MHD_NO;
    if (err.status != BT_BAD_INPUT)
        return bt_http_request_refuse(x, MHD_HTTP_INTERNAL_SERVER_ERROR, "failed", "%s",
                                      err.message);
    return bt_http_request_refuse(
        x, MHD_HTTP_BAD_REQUEST,
        x->request.too_long ? "context_length_exceeded" : "invalid_request", "%s", err.message);
}

enum MHD_Result bt_http_request_complete(bt_http_request *x, bool chat)
{
    if (x->streamed && bt_request_is_finished(&x->request))
        return bt_http_request_respond_json(
            x, MHD_HTTP_OK,
            envelope(x, bt_reply_choices(&x->server->engine, &x->request),
                     bt_reply_usage(&x->request)));
    if (x->server->stopping)
        return bt_http_request_refuse(x, MHD_HTTP_SERVICE_UNAVAILABLE, "stopping",
                                      "the server is stopping");
    return x->streamed ? MHD_NO : begin(x, chat);
}

void bt_http_request_advance(bt_http_request *x)
{
    bt_serving_metrics *metrics = &x->server->metrics;
    const bt_request *request = &x->request;
    bool finished = bt_request_is_finished(request), has_delta = finished, has_token = x->has_token;
    for (size_t i = 0; i < request->completions.count; i++) {
        has_delta |= request->streams && bt_reply_has_delta(request, i, &x->streamed[i]);
        x->has_token |= bt_decode_sequence_generated(&request->completions.items[i].sequence) > 0;
    }
    if (x->has_token && !has_token)
        bt_histogram_add(&metrics->first_token, bt_clock_seconds() - x->start);
    if (has_delta)
        set_suspended(x, false);
}

/* libmicrohttpd does not notice that a suspended connection has closed, so it is polled here. */
void bt_http_request_watch(bt_http_request *x)
{
    struct pollfd socket = {
        MHD_get_connection_info(x->connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd,
        POLLRDHUP, 0};
    if (x->server->stopping || (x->suspended && poll(&socket, 1, 0) > 0)) {
        x->abandoned = true;
        set_suspended(x, false);
    }
}

void bt_http_request_destroy(bt_http_request *x)
{
    bt_model_server *server = x->server;
    for (size_t i = 0; i < server->requests.count; i++)
        if (server->requests.items[i] == x)
            server->requests.items[i] = server->requests.items[--server->requests.count];
    if (x->streamed)
        bt_http_mark(&server->connections, x->connection, BT_CONNECTION_AUTHENTICATED);
    if (x->streamed && bt_request_is_finished(&x->request))
        bt_histogram_add(&server->metrics.completion, bt_clock_seconds() - x->start);
    else if (x->streamed)
        server->metrics.cancelled++;
    bt_request_release(&x->request, &server->engine);
    free(x->streamed);
    drop_body(x);
    free(x->events.items);
    free(x);
}
