/* One authenticated HTTP request to the dashboard's server, and its response. */
#ifndef BT_COORDINATOR_WEB_CALL_H
#define BT_COORDINATOR_WEB_CALL_H

#include "coordinator/web/backend.h"
#include "coordinator/web/curves.h"
#include "proto/http.h"

typedef struct {
    const bt_web_backend *backend;
    bt_curves *curves;
    struct MHD_Connection *connection;
    bool is_owner; /* of the coordinator; anyone else sees only what `bt jobs` shows them */

    const char *id; /* of the run that the path names */
    Bt__Job *job;   /* that run's record */

    struct MHD_Response *response; /* NULL after success means that memory ran out */
    const char *type;
} bt_web_call;

typedef bt_status bt_web_route(bt_web_call *call, bt_error *err);

bool bt_web_may_open_files(const bt_web_call *call, const Bt__Job *job);

/* Reads a whole number from the query string, and leaves *number alone if it is absent. */
bt_status bt_web_number(const bt_web_call *call, const char *name, int64_t least, int64_t most,
                        int64_t *number, bt_error *err);

/* Each sets the response, and takes ownership of its argument, which may be NULL. */
bt_status bt_web_send_json(bt_web_call *call, json_t *value);
bt_status bt_web_send_text(bt_web_call *call, char *text, const char *type);

#endif
