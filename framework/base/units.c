#include "base/units.h"

#include <stdio.h>

#include "base/array.h"

static bt_quantity scaled(double value, double step, const char *const *units, size_t unit_count)
{
    size_t unit = 0;
    for (; value >= 999.5 && unit + 1 < unit_count; unit++)
        value /= step;
    bt_quantity quantity;
    snprintf(quantity.text, sizeof quantity.text, "%.3g%s", value, units[unit]);
    return quantity;
}

bt_quantity bt_bytes_text(double bytes)
{
    static const char *const units[] = {" B", " KiB", " MiB", " GiB", " TiB", " PiB"};
    return scaled(bytes, 1024, units, BT_COUNT(units));
}

bt_quantity bt_count_text(double count)
{
    static const char *const units[] = {"", "k", "M", "B", "T"};
    return scaled(count, 1000, units, BT_COUNT(units));
}

bt_quantity bt_seconds_text(double seconds)
{
    bt_quantity quantity;
    int whole = (int)BT_MIN(seconds + 0.5, 2e9);
    if (whole < 60)
        snprintf(quantity.text, sizeof quantity.text, "%ds", whole);
    else if (whole < 3600)
        snprintf(quantity.text, sizeof quantity.text, "%dm%02ds", whole / 60, whole % 60);
    else if (whole < 86400)
        snprintf(quantity.text, sizeof quantity.text, "%dh%02dm", whole / 3600, whole / 60 % 60);
    else
        snprintf(quantity.text, sizeof quantity.text, "%dd%02dh", whole / 86400, whole / 3600 % 24);
    return quantity;
}
