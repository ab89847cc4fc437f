#include "tabular/cell.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/array.h"

#define DIGITS "0123456789"
#define MINUS_SIGN "\u2212"

enum { NUMBER_BYTES_MAX = 400 };

static bool is_missing(const char *cell)
{
    static const char *const words[] = {"", "?", "-", "NA", "N/A", "#N/A", "NaN", "null", "None"};
    for (size_t i = 0; i < BT_COUNT(words); i++)
        if (strcasecmp(cell, words[i]) == 0)
            return true;
    return false;
}

static bool could_group_thousands(const char *cell, const char *mark)
{
    const char *digits = cell + strcspn(cell, DIGITS);
    return digits < mark && mark - digits <= 3 && *digits != '0' && strspn(mark + 1, DIGITS) == 3 &&
           !mark[4];
}

static bool parse(const char *cell, double *number)
{
    char plain[NUMBER_BYTES_MAX], *end;
    bool negative = strncmp(cell, MINUS_SIGN, strlen(MINUS_SIGN)) == 0;
    cell += negative ? strlen(MINUS_SIGN) : 0;
    size_t length = strlen(cell);
    if (length >= sizeof plain)
        return false;
    char *comma = strchr(memcpy(plain, cell, length + 1), ',');
    if (comma)
        *comma = '.';
    *number = strtod(plain, &end) * (negative ? -1 : 1);
    return end > plain && !*end && !isnan(*number);
}

bt_cell_kind bt_cell_read(const char *cell, char mark, double *number)
{
    const char *used = strpbrk(cell, ".,");
    if (parse(cell, number) && (!used || *used == mark || !could_group_thousands(cell, used))) {
        *number = fabs(*number) > FLT_MAX ? copysign(INFINITY, *number) : *number;
        return BT_CELL_NUMBER;
    }
    *number = NAN;
    if (is_missing(cell))
        return BT_CELL_MISSING;
    bool figures =
        strpbrk(cell, DIGITS) && !cell[strspn(cell, DIGITS ".,'’%$€£¥+-/:() \u00a0\u202f")];
    return figures ? BT_CELL_FIGURES : BT_CELL_TEXT;
}

char bt_cell_decimal_mark(const char *cell)
{
    const char *used = strpbrk(cell, ".,");
    if (used && parse(cell, &(double){0}) && !could_group_thousands(cell, used))
        return *used;
    return 0;
}
