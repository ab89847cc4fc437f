#include "coordinator/web/page.h"

#include <stdlib.h>
#include <string.h>

#include "coordinator/web/assets.h"
#include "coordinator/web/files.h"
#include "coordinator/web/records.h"

enum { IDLE_SECONDS = 30 };

struct bt_page {
    bt_web_backend backend;
    bt_curves *curves;
    struct MHD_Daemon *daemon;
    bt_connections connections;
};

typedef enum { READS_RECORDS, READS_FILES, ACTS } reach;

typedef struct {
    const char *path; /* with * for a run's id */
    bt_web_route *answer;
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

static unsigned refuse(bt_web_call *call, unsigned status, const char *reason)
{
    bt_web_send_json(call, json_pack("{ss}", "error", bt_printable(reason).text));
    return status;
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
    /* A header, unlike a cookie, goes neither to other ports of the host nor with a forged request.
     */
    call->is_owner = bt_http_has_bearer(call->connection, call->backend->owner_token);
    if (!call->is_owner && !bt_http_has_bearer(call->connection, call->backend->metrics_token))
        return refuse(call, MHD_HTTP_UNAUTHORIZED, "this needs the token from `bt dashboard`");
    for (const route *r = routes; r < routes + BT_COUNT(routes); r++)
        if (matches(r->path, path, id))
            return follow_route(call, r, method);
    return refuse(call, MHD_HTTP_NOT_FOUND, "there is no such route");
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
    bt_web_call call = {&page->backend, page->curves, connection, .id = id.text};
    unsigned status = answer(&call, method, path, &id);
    bt_message_free(call.job);
    if (call.is_owner || bt_http_has_bearer(connection, page->backend.metrics_token))
        bt_http_mark(&page->connections, connection, BT_CONNECTION_AUTHENTICATED);
    if (!call.response)
        return MHD_NO;
    MHD_add_response_header(call.response, "Content-Security-Policy",
                            "default-src 'self'; base-uri 'none'; frame-ancestors 'none'");
    MHD_add_response_header(call.response, "X-Content-Type-Options", "nosniff");
    return bt_http_respond(connection, status, call.type, call.response);
}

bt_status bt_page_start(bt_web_backend backend, bt_listener *listener, size_t connections,
                        bt_page **out, bt_error *err)
{
    bt_page *page = *out = calloc(1, sizeof *page);
    if (page && (page->curves = bt_curves_create())) {
        page->backend = backend;
        bt_connections_init(&page->connections, connections);
        page->daemon = MHD_start_daemon(
            MHD_USE_AUTO_INTERNAL_THREAD | MHD_USE_ITC, 0, NULL, NULL, serve, page,
            MHD_OPTION_LISTEN_SOCKET, listener->socket, BT_HTTP_TRACKING(&page->connections),
            MHD_OPTION_CONNECTION_TIMEOUT, IDLE_SECONDS, MHD_OPTION_END);
    }
    if (page && page->daemon) {
        listener->socket = -1;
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
