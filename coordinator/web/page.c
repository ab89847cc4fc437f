#include "coordinator/web/page.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "coordinator/web/assets.h"
#include "coordinator/web/call.h"
#include "proto/http.h"

enum { IDLE_SECONDS = 30 };

struct bt_page {
    bt_server *server;
    bt_curves *curves;
    struct MHD_Daemon *daemon;
    bt_connections connections;
};

typedef enum { READS_RECORDS, READS_FILES, ACTS } reach;

typedef struct {
    const char *path; /* with * for a run's id */
    bt_route *answer;
    reach reach;
} route;

static const route routes[] = {
    {"/metrics", bt_route_metrics, READS_RECORDS},
    {"/api/runs", bt_route_list, READS_RECORDS},
    {"/api/runs/*", bt_route_run, READS_RECORDS},
    {"/api/runs/*/curves", bt_route_curves, READS_FILES},
    {"/api/runs/*/sparkline", bt_route_sparkline, READS_FILES},
    {"/api/runs/*/metrics.csv", bt_route_csv, READS_FILES},
    {"/api/runs/*/log", bt_route_log, READS_FILES},
    {"/api/runs/*/pause", bt_route_pause, ACTS},
    {"/api/runs/*/resume", bt_route_resume, ACTS},
    {"/api/runs/*/cancel", bt_route_cancel, ACTS},
    {"/api/runs/*/hide", bt_route_hide, ACTS},
};

bt_status bt_web_number(const bt_web_call *call, const char *name, int64_t least, int64_t most,
                        int64_t *number, bt_error *err)
{
    const char *text = MHD_lookup_connection_value(call->connection, MHD_GET_ARGUMENT_KIND, name);
    if (!text)
        return BT_OK;
    char *end;
    *number = strtoll(text, &end, 10);
    if (end == text || *end || *number < least || *number > most)
        return BT_FAIL(err, BT_BAD_INPUT, "%s takes a whole number from %" PRId64 " to %" PRId64,
                       name, least, most);
    return BT_OK;
}

bt_status bt_web_send_text(bt_web_call *call, char *text, size_t size, const char *type)
{
    call->type = type;
    if (text &&
        !(call->response = MHD_create_response_from_buffer(size, text, MHD_RESPMEM_MUST_FREE)))
        free(text);
    return BT_OK;
}

bt_status bt_web_send_json(bt_web_call *call, json_t *value)
{
    char *text = json_dumps(value, JSON_COMPACT | JSON_REAL_PRECISION(13));
    json_decref(value);
    return bt_web_send_text(call, text, text ? strlen(text) : 0, "application/json");
}

static unsigned refuse(bt_web_call *call, unsigned status, const char *reason)
{
    bt_web_send_json(call, json_pack("{ss}", "error", bt_printable(reason).text));
    return status;
}

/* A header, unlike a cookie, goes neither to other ports of the host nor with a forged request. */
static bool shows_token(const bt_web_call *call, const char *token)
{
    const char *header = MHD_lookup_connection_value(call->connection, MHD_HEADER_KIND,
                                                     MHD_HTTP_HEADER_AUTHORIZATION);
    return bt_bearer_matches(token, header);
}

static bool matches(const char *pattern, const char *path, bt_path *id)
{
    size_t start = strcspn(pattern, "*");
    if (!pattern[start] || strncmp(pattern, path, start) != 0)
        return strcmp(pattern, path) == 0;
    size_t length = strcspn(path + start, "/");
    *id = bt_path_format("%.*s", (int)length, path + start);
    return strcmp(pattern + start + 1, path + start + length) == 0;
}

static unsigned follow_route(bt_web_call *call, const route *r, const char *method)
{
    bt_error err = {0};
    if (strcmp(method, r->reach == ACTS ? "POST" : "GET") != 0)
        return refuse(call, MHD_HTTP_METHOD_NOT_ALLOWED, "actions take POST, and the rest GET");
    if (strchr(r->path, '*') && bt_web_find_run(call, &err) != BT_OK)
        return refuse(call, MHD_HTTP_NOT_FOUND, err.message);
    if (r->reach != READS_RECORDS && !bt_web_may_open_files(call, call->job))
        return refuse(call, MHD_HTTP_FORBIDDEN, "only a run's owner may read its files or act");
    bt_status status = r->answer(call, &err);
    if (status == BT_OK)
        return MHD_HTTP_OK;
    return refuse(call,
                  status == BT_BAD_INPUT ? MHD_HTTP_BAD_REQUEST : MHD_HTTP_INTERNAL_SERVER_ERROR,
                  err.message);
}

/* The page's own files hold no data, and so need no token. Returns HTTP's status. */
static unsigned answer(bt_web_call *call, const char *method, const char *path, bt_path *id)
{
    const bt_asset *asset = bt_asset_find(path);
    if (asset) {
        call->type = asset->type;
        call->response = MHD_create_response_from_buffer(
            (size_t)(asset->end - asset->start), (void *)asset->start, MHD_RESPMEM_PERSISTENT);
        return MHD_HTTP_OK;
    }
    const Bt__Lease *lease = call->server->lease.record;
    call->is_owner = shows_token(call, call->server->page_token.text);
    if (!call->is_owner && !shows_token(call, lease->metrics_token))
        return refuse(call, MHD_HTTP_UNAUTHORIZED, "this needs the token from `bt dashboard`");
    for (const route *r = routes; r < routes + BT_COUNT(routes); r++)
        if (matches(r->path, path, id))
            return follow_route(call, r, method);
    return refuse(call, MHD_HTTP_NOT_FOUND, "there is no such route");
}

static void add_headers(const bt_web_call *call, unsigned status)
{
    const char *const headers[][2] = {
        {"Content-Type", call->type},
        {"Content-Security-Policy", "default-src 'self'; base-uri 'none'; frame-ancestors 'none'"},
        {"X-Content-Type-Options", "nosniff"},
        {"Cache-Control", "no-store"},
    };
    for (size_t i = 0; i < BT_COUNT(headers); i++)
        MHD_add_response_header(call->response, headers[i][0], headers[i][1]);
    if (status == MHD_HTTP_UNAUTHORIZED)
        MHD_add_response_header(call->response, MHD_HTTP_HEADER_WWW_AUTHENTICATE, "Bearer");
}

static enum MHD_Result serve(void *opaque, struct MHD_Connection *connection, const char *path,
                             const char *method, const char *version, const char *body,
                             size_t *body_size, void **has_begun)
{
    (void)version, (void)body;
    /* An answer before the request's end would close the connection. No route takes a body. */
    if (!*has_begun || *body_size) {
        *has_begun = opaque;
        *body_size = 0;
        return MHD_YES;
    }
    bt_page *page = opaque;
    bt_path id = {""};
    bt_web_call call = {page->server, page->curves, connection, .id = id.text};
    unsigned status = answer(&call, method, path, &id);
    bt_message_free(call.job);
    if (call.is_owner || shows_token(&call, page->server->lease.record->metrics_token))
        bt_http_mark(&page->connections, connection, BT_CONNECTION_AUTHENTICATED);
    if (!call.response)
        return MHD_NO;
    add_headers(&call, status);
    enum MHD_Result result = MHD_queue_response(connection, status, call.response);
    MHD_destroy_response(call.response);
    return result;
}

bt_status bt_page_start(bt_server *server, bt_page **out, bt_error *err)
{
    bt_page *page = *out = calloc(1, sizeof *page);
    if (page && (page->curves = bt_curves_create())) {
        page->server = server;
        bt_connections_init(&page->connections, server->endpoints.page_connections);
        page->daemon =
            MHD_start_daemon(MHD_USE_AUTO_INTERNAL_THREAD | MHD_USE_ITC, 0, NULL, NULL, serve, page,
                             MHD_OPTION_LISTEN_SOCKET, server->endpoints.page.socket,
                             BT_HTTP_TRACKING(&page->connections), MHD_OPTION_CONNECTION_TIMEOUT,
                             IDLE_SECONDS, MHD_OPTION_END);
    }
    if (page && page->daemon) {
        server->endpoints.page.socket = -1;
        return BT_OK;
    }
    bt_page_stop(page);
    *out = NULL;
    return BT_FAIL(err, BT_FAILED, "cannot start the dashboard's server: %m");
}

void bt_page_stop(bt_page *page)
{
    if (!page)
        return;
    if (page->daemon)
        MHD_stop_daemon(page->daemon);
    bt_curves_destroy(page->curves);
    free(page);
}
