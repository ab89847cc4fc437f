#include "spec/spelling.h"

#include <string.h>
#include <strings.h>

#include "base/array.h"

enum { WORD_MAX = 64 };

size_t bt_edit_distance(const char *typed, const char *known)
{
    size_t typed_length = strnlen(typed, WORD_MAX), known_length = strnlen(known, WORD_MAX);
    size_t row[WORD_MAX + 1];
    for (size_t j = 0; j <= known_length; j++)
        row[j] = j;
    for (size_t i = 0; i < typed_length; i++) {
        size_t diagonal = row[0]++;
        for (size_t j = 0; j < known_length; j++) {
            size_t replaced = diagonal + (strncasecmp(typed + i, known + j, 1) != 0);
            size_t inserted = 1 + BT_MIN(row[j], row[j + 1]);
            diagonal = row[j + 1];
            row[j + 1] = BT_MIN(replaced, inserted);
        }
    }
    return row[known_length];
}
