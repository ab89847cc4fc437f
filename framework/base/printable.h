/* Makes users' text safe for a terminal, which would obey the escape sequences in it. */
#ifndef BT_BASE_PRINTABLE_H
#define BT_BASE_PRINTABLE_H

#include <stdint.h>

#include "base/files.h"

/* True for C0 and C1 controls, and for the characters that reorder or break a line. */
bool bt_is_control_character(int32_t character);

/* Replaces those with '?', as it does bytes that are not UTF-8. Line feeds and tabs stay. */
void bt_mask_control_characters(char *text);

/* The same for a copy of up to 4,095 bytes, on one line. */
bt_path bt_printable(const char *text);

#endif
