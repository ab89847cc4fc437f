#include "worker/serve/api_key.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/private.h"
#include "base/text.h"
#include "proto/keys.h"

enum { SHORTEST_KEY = 8, LONGEST_KEY = 256 };

/* Of servers that start together, the first to create the file gives all of them their key. */
static bt_status make_key(const char *path, bt_error *err)
{
    bt_key key;
    BT_TRY(err, bt_key_generate(&key, err));
    bt_path line = bt_path_format("bt-%s\n", key.text);
    if (bt_private_file_create(path, line.text, strlen(line.text), err) != BT_OK &&
        !bt_file_exists(path))
        return BT_FAIL(err, BT_FAILED, "%s; give another --key-file", err->message);
    return BT_OK;
}

static bt_status take_key(const char *path, const bt_text *text, bt_path *key, bt_error *err)
{
    size_t first = 0, end = text->count;
    while (first < end && isspace((unsigned char)text->items[first]))
        first++;
    while (first < end && isspace((unsigned char)text->items[end - 1]))
        end--;
    bool usable = end - first >= SHORTEST_KEY && end - first <= LONGEST_KEY;
    for (size_t i = first; i < end; i++)
        usable &= isgraph((unsigned char)text->items[i]) != 0;
    if (!usable)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s must hold one word of %d to %d ASCII characters: remove it to have a "
                       "new key made",
                       path, SHORTEST_KEY, LONGEST_KEY);
    *key = bt_path_format("%.*s", (int)(end - first), text->items + first);
    return BT_OK;
}

bt_status bt_api_key_load(const char *path, bt_path *key, bt_error *err)
{
    if (access(path, F_OK) != 0)
        BT_TRY(err, make_key(path, err));
    bt_text text = {0};
    bt_status status = bt_text_read_file(path, 1, &text, err);
    if (status == BT_OK)
        status = take_key(path, &text, key, err);
    free(text.items);
    return status;
}
