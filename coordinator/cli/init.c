/* bt init: prints or writes a commented example spec. */
#include <errno.h>

#include "base/log.h"
#include "base/output.h"
#include "coordinator/cli/command.h"
#include "spec/reference.h"

bt_status bt_command_init(bt_invocation *call, bt_error *err)
{
    const char *path = call->operand;
    if (path)
        BT_TRY(err, bt_output_resolve(path, &(bt_path){""}, err));
    FILE *out = path ? fopen(path, "wxe") : stdout;
    if (!out && errno == EEXIST)
        return BT_FAIL(err, BT_BAD_INPUT, "%s exists already; choose another name", path);
    if (!out)
        return BT_FAIL(err, BT_BAD_INPUT, "cannot write %s: %m", path);
    if (call->reference)
        bt_spec_write_reference(out);
    else
        bt_spec_write_template(out);
    if (!path)
        return BT_OK;
    bool failed = ferror(out);
    if (fclose(out) != 0 || failed) {
        bt_status status = BT_FAIL(err, BT_FAILED, "cannot write %s: %m", path);
        remove(path);
        return status;
    }
    bt_log(BT_LOG_INFO, "wrote %s", path);
    return BT_OK;
}
