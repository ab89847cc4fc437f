/* Quantities as people read them. The result is a value: printf("%s", bt_bytes_text(n).text). */
#ifndef BT_BASE_UNITS_H
#define BT_BASE_UNITS_H

typedef struct {
    char text[32];
} bt_quantity;

bt_quantity bt_bytes_text(double bytes);     /* 1.5 GiB */
bt_quantity bt_count_text(double count);     /* 124M */
bt_quantity bt_seconds_text(double seconds); /* 2h05m */

#endif
