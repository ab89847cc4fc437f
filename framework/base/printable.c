#include "base/printable.h"

#include <string.h>
#include <utf8proc.h>

bool bt_is_control_character(int32_t character)
{
    return character < ' ' || (character >= 0x7f && character <= 0x9f) ||
           (character >= 0x2028 && character <= 0x202e) ||
           (character >= 0x2066 && character <= 0x2069);
}

void bt_mask_control_characters(char *text)
{
    for (char *at = text; *at;) {
        int32_t character;
        ssize_t length = utf8proc_iterate((const uint8_t *)at, -1, &character);
        if (length > 0 && (*at == '\n' || *at == '\t' || !bt_is_control_character(character)))
            at += length;
        else
            *at++ = '?';
    }
}

bt_path bt_printable(const char *text)
{
    bt_path line = bt_path_format("%.*s", BT_PATH_MAX - 1, text);
    bt_mask_control_characters(line.text);
    for (char *at = line.text; (at = strpbrk(at, "\n\t"));)
        *at = ' ';
    return line;
}
