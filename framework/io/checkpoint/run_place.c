#include "io/checkpoint/run_place.h"

#include <inttypes.h>

bt_path bt_fence_folder(const bt_run_place *place, int attempt)
{
    return bt_path_format("%s/checkpoints/.attempt-%d", place->path.text, attempt);
}

bt_path bt_private_folder(const bt_run_place *place)
{
    return bt_path_format("%s/%016" PRIx64, bt_fence_folder(place, place->attempt).text,
                          place->nonce);
}

bt_path bt_attempt_path(const bt_run_place *place, const char *name)
{
    return bt_path_format("%s/%s", bt_private_folder(place).text, name);
}
