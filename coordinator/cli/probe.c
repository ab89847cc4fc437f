#include "coordinator/cli/probe.h"

#include <stdlib.h>
#include <string.h>

enum { PROBE_BYTES_MAX = 32 << 10 };

static bt_status run_probe(const char *flag, json_t **probe, bt_error *err)
{
    char output[PROBE_BYTES_MAX];
    bt_path worker = bt_installed_path("bin/bt-worker");
    BT_TRY(err,
           bt_process_read(BT_WORDS(worker.text, "probe", flag), NULL, output, sizeof output, err));
    *probe = json_loads(output, 0, NULL);
    return *probe ? BT_OK : BT_FAIL(err, BT_FAILED, "`%s probe` printed no JSON", worker.text);
}

bt_status bt_probe_machine(json_t **probe, bt_error *err)
{
    return run_probe("--kernel", probe, err);
}

bt_status bt_probe_gpus(bt_strings *gpus, bt_error *err)
{
    json_t *probe;
    BT_TRY(err, run_probe(NULL, &probe, err));
    size_t count = json_array_size(json_object_get(json_object_get(probe, "cuda"), "devices"));
    json_decref(probe);
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    for (size_t i = 0; i < count; i++) {
        if (!visible) {
            bt_strings_add(gpus, "%zu", i);
            continue;
        }
        visible += strspn(visible, ", ");
        int length = (int)strcspn(visible, ", ");
        bt_strings_add(gpus, "%.*s", length, visible);
        visible += length;
    }
    return gpus->incomplete ? BT_OUT_OF_MEMORY(err) : BT_OK;
}
