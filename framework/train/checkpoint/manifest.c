#include "train/checkpoint/manifest.h"

#include <inttypes.h>
#include <stdio.h>
#include <xxhash.h>

#include "base/activity.h"

static const char *const stored_names[BT_SLOT_COUNT] = {
    [BT_SLOT_MASTER] = "weights",
    [BT_SLOT_MEAN] = "adamw.mean",
    [BT_SLOT_SQUARE] = "adamw.square",
};

bool bt_slot_is_stored(const bt_weights *weights, bt_slot slot)
{
    return weights->has_slot[slot] && stored_names[slot];
}

bt_named_tensor bt_stored_tensor(const bt_weights *weights, const bt_parameter *parameter,
                                 bt_slot slot)
{
    bt_named_tensor named = {.tensor = bt_parameter_view(weights, parameter, slot)};
    snprintf(named.name, sizeof named.name, "%s/%s", stored_names[slot], parameter->port.name.text);
    return named;
}

bt_hex bt_hex_of(uint64_t number)
{
    bt_hex hex;
    snprintf(hex.text, sizeof hex.text, "%016" PRIx64, number);
    return hex;
}

bt_status bt_file_digest_of(const char *path, bt_file_digest *digest, bt_error *err)
{
    bt_activity_note("verifying a checkpoint");
    bt_mapping mapping;
    BT_TRY(err, bt_file_map(path, &mapping, err));
    *digest = (bt_file_digest){mapping.size, XXH3_64bits(mapping.bytes, mapping.size)};
    bt_file_unmap(&mapping);
    return BT_OK;
}
