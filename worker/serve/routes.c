#include "worker/serve/routes.h"

#include <stdlib.h>
#include <string.h>

#include "proto/prometheus.h"
#include "worker/serve/http_request.h"

enum { BODY_MIB = 8, IDLE_SECONDS = 120, SPARE_CONNECTIONS = 1024, SPARE_FILES = 16 };

static bool has_key(const bt_http_request *x)
{
    return !*x->server->key.text || bt_http_has_bearer(x->connection, x->server->key.text);
}

static json_t *model_json(const bt_model_server *server)
{
    return json_pack("{ss ss sI ss sI}", "id", server->name, "object", "model", "created",
                     (json_int_t)server->created, "owned_by", "blutrain", "max_model_len",
                     (json_int_t)server->engine.context);
}

static enum MHD_Result respond_metrics(bt_http_request *x)
{
    char *text = bt_serving_metrics_text(&x->server->metrics, &x->server->engine);
    return bt_http_request_respond(x, MHD_HTTP_OK, BT_PROMETHEUS_CONTENT_TYPE,
                                   bt_http_text_response(text));
}

static enum MHD_Result route(bt_http_request *x, const char *method, const char *path)
{
    static const char one_model[] = "/v1/models/";
    if (!has_key(x))
        return bt_http_request_refuse(
            x, MHD_HTTP_UNAUTHORIZED, "invalid_api_key",
            "give the server's key as 'Authorization: Bearer KEY'; `bt serve` "
            "says where it is kept when it starts");
    if (x->too_large)
        return bt_http_request_refuse(x, MHD_HTTP_CONTENT_TOO_LARGE, "too_large",
                                      "a request may have up to %d MiB: send less at once",
                                      BODY_MIB);
    if (x->displaced)
        return bt_http_request_refuse(x, MHD_HTTP_TOO_MANY_REQUESTS, "overloaded",
                                      "too many large requests were arriving at once: try again");
    if (!x->streamed)
        bt_http_mark(&x->server->connections, x->connection, BT_CONNECTION_AUTHENTICATED);
    bool chat = strcmp(path, "/v1/chat/completions") == 0;
    bool completes = chat || strcmp(path, "/v1/completions") == 0;
    bool metrics = strcmp(path, "/metrics") == 0, list = strcmp(path, "/v1/models") == 0;
    bool model = strncmp(path, one_model, strlen(one_model)) == 0 &&
                 strcmp(path + strlen(one_model), x->server->name) == 0;
    const char *wanted = completes ? MHD_HTTP_METHOD_POST : MHD_HTTP_METHOD_GET;
    if (!completes && !metrics && !list && !model)
        return bt_http_request_refuse(x, MHD_HTTP_NOT_FOUND, "not_found",
                                      "there is nothing at %.200s: the paths are /v1/models, "
                                      "/v1/completions, /v1/chat/completions and /metrics",
                                      path);
    if (strcmp(method, wanted) != 0)
        return bt_http_request_refuse(x, MHD_HTTP_METHOD_NOT_ALLOWED, "wrong_method", "%s takes %s",
                                      path, wanted);
    if (completes)
        return bt_http_request_complete(x, chat);
    if (metrics)
        return respond_metrics(x);
    json_t *entry = model_json(x->server);
    return bt_http_request_respond_json(
        x, MHD_HTTP_OK, list ? json_pack("{ss s[o]}", "object", "list", "data", entry) : entry);
}

/* A body that will be refused is read and dropped, as clients listen only after sending. */
static enum MHD_Result receive(void *opaque, struct MHD_Connection *connection, const char *path,
                               const char *method, const char *version, const char *bytes,
                               size_t *length, void **state)
{
    (void)version;
    bt_model_server *server = opaque;
    bt_http_request *x = *state;
    server->calls++;
    if (!x) {
        if ((*state = x = calloc(1, sizeof *x)))
            *x = (bt_http_request){.server = server, .connection = connection};
        if (x && *server->key.text && has_key(x))
            bt_http_mark(&server->connections, connection, BT_CONNECTION_AUTHENTICATED);
        return x ? MHD_YES : MHD_NO;
    }
    if (*length == 0)
        return route(x, method, path);
    x->too_large |= x->body.count + *length > (size_t)BODY_MIB << 20;
    bool taken =
        x->too_large || x->displaced || !has_key(x) || bt_http_request_receive(x, bytes, *length);
    *length = 0;
    return taken ? MHD_YES : MHD_NO;
}

static void end_request(void *opaque, struct MHD_Connection *connection, void **state,
                        enum MHD_RequestTerminationCode why)
{
    (void)opaque, (void)connection, (void)why;
    if (*state)
        bt_http_request_destroy(*state);
    *state = NULL;
}

static enum MHD_Result note_connection(void *opaque, const struct sockaddr *address, socklen_t size)
{
    (void)address, (void)size;
    ((bt_model_server *)opaque)->calls++;
    return MHD_YES;
}

bt_status bt_routes_start(bt_model_server *server, int listener, bt_error *err)
{
    /* There are more connections than --max-requests, so that further requests can be given 429. */
    size_t open_files = (size_t)BT_MAX(bt_folder_count("/proc/self/fd"), 0);
    bt_connections_init(&server->connections,
                        BT_MIN((size_t)server->max_requests * 4 / 3 + SPARE_CONNECTIONS,
                               bt_descriptors_available(open_files + SPARE_FILES)));
    server->daemon = MHD_start_daemon(
        MHD_USE_EPOLL | MHD_ALLOW_SUSPEND_RESUME, 0, note_connection, server, receive, server,
        MHD_OPTION_LISTEN_SOCKET, listener, BT_HTTP_TRACKING(&server->connections),
        MHD_OPTION_CONNECTION_TIMEOUT, IDLE_SECONDS, MHD_OPTION_NOTIFY_COMPLETED, end_request, NULL,
        MHD_OPTION_END);
    return server->daemon ? BT_OK : BT_FAIL(err, BT_FAILED, "cannot start the HTTP server: %m");
}
