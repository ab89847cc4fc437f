/* One HTTP request that has shown a token, and the routes that answer such. */
#ifndef BT_WEB_CALL_H
#define BT_WEB_CALL_H

#include <microhttpd.h>

#include "coordinator/daemon/server.h"
#include "coordinator/web/curves.h"

typedef struct {
    bt_server *server;
    bt_curves *curves;
    struct MHD_Connection *connection;
    bool is_owner; /* of the coordinator; anyone else sees only what `bt jobs` shows them */

    const char *id; /* of the run that the path names, */
    Bt__Job *job;   /* and its record */

    struct MHD_Response *response; /* NULL after success means that memory ran out */
    const char *type;
} bt_web_call;

typedef bt_status bt_route(bt_web_call *call, bt_error *err);

bt_route bt_route_metrics, bt_route_list, bt_route_run;
bt_route bt_route_pause, bt_route_resume, bt_route_cancel, bt_route_hide;
bt_route bt_route_curves, bt_route_sparkline, bt_route_csv, bt_route_log;

/* Sets `job` from `id`. */
bt_status bt_web_find_run(bt_web_call *call, bt_error *err);
bool bt_web_may_open_files(const bt_web_call *call, const Bt__Job *job);

/* Adds what a run's files say to its record. */
void bt_web_describe_files(const Bt__Job *job, json_t *description);

/* A whole number from the query string, if it is there and within the limits. */
bt_status bt_web_number(const bt_web_call *call, const char *name, int64_t least, int64_t most,
                        int64_t *number, bt_error *err);

/* Each uses up what it is given. */
bt_status bt_web_send_json(bt_web_call *call, json_t *value);
bt_status bt_web_send_text(bt_web_call *call, char *text, size_t size, const char *type);

#endif
