/* The page's files, which are built into the program. */
#ifndef BT_COORDINATOR_WEB_ASSETS_H
#define BT_COORDINATOR_WEB_ASSETS_H

typedef struct {
    const char *path, *type;
    const char *start, *end;
} bt_asset;

const bt_asset *bt_asset_find(const char *path); /* or NULL */

#endif
