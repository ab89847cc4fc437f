#include "coordinator/web/call.h"

#include <inttypes.h>
#include <stdlib.h>

#include "coordinator/job/active_job.h"

bool bt_web_may_open_files(const bt_web_call *call, const Bt__Job *job)
{
    return call->is_owner && bt_job_is_own(job);
}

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

bt_status bt_web_send_text(bt_web_call *call, char *text, const char *type)
{
    call->type = type;
    call->response = bt_http_text_response(text);
    return BT_OK;
}

bt_status bt_web_send_json(bt_web_call *call, json_t *value)
{
    char *text = json_dumps(value, JSON_COMPACT | JSON_REAL_PRECISION(13));
    json_decref(value);
    return bt_web_send_text(call, text, "application/json");
}
