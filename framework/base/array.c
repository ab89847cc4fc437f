#include "base/array.h"

#include <stdlib.h>
#include <string.h>

bool bt_array_reserve(void *items_address, size_t *capacity, size_t needed, size_t item_bytes)
{
    if (needed <= *capacity)
        return true;
    size_t grown = BT_MAX(needed, 2 * *capacity + 8);
    void *items;
    memcpy(&items, items_address, sizeof items);
    items = reallocarray(items, grown, item_bytes);
    if (!items)
        return false;
    memcpy(items_address, &items, sizeof items);
    *capacity = grown;
    return true;
}
