#ifndef BT_SPEC_SPELLING_H
#define BT_SPEC_SPELLING_H

#include <stddef.h>

/* Levenshtein's distance over the first 64 bytes of each word, ignoring case. */
size_t bt_edit_distance(const char *typed, const char *known);

#endif
