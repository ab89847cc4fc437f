/* Growable arrays. Start one as {0} and free its `items`. */
#ifndef BT_BASE_ARRAY_H
#define BT_BASE_ARRAY_H

#include <stdbool.h>
#include <stddef.h>

/* NOLINTBEGIN(bugprone-macro-parentheses): arguments are types and declared names. */
#define BT_ARRAY(type)                                                                             \
    struct {                                                                                       \
        type *items;                                                                               \
        size_t count, capacity;                                                                    \
    }

#define BT_EACH(item, array)                                                                       \
    for (__typeof__(*(array).items) *item = (array).items;                                         \
         item && item < (array).items + (array).count; item++)
/* NOLINTEND(bugprone-macro-parentheses) */

/* Both are false when memory runs out, and then leave the array as it was. */
#define BT_RESERVE(array, needed)                                                                  \
    bt_array_reserve(&(array).items, &(array).capacity, (needed), sizeof *(array).items)
#define BT_PUSH(array, ...)                                                                        \
    (BT_RESERVE(array, (array).count + 1) && ((array).items[(array).count++] = __VA_ARGS__, true))

#define BT_COUNT(fixed_array) (sizeof(fixed_array) / sizeof *(fixed_array))
#define BT_MIN(a, b) ((a) < (b) ? (a) : (b))
#define BT_MAX(a, b) ((a) > (b) ? (a) : (b))

bool bt_array_reserve(void *items_address, size_t *capacity, size_t needed, size_t item_bytes);

#endif
