/* Pads a block with zeros to the size of a larger tensor. */
#ifndef BT_KERNELS_PAD_H
#define BT_KERNELS_PAD_H

#include "kernels/elements.h"

/* The part of a dim that the block covers. */
typedef struct {
    int64_t whole, first, count;
} bt_pad_range;

/* x is [outer, rows.count, inner, columns.count], and y has the whole sizes. */
typedef struct {
    bt_element type;
    int64_t outer, inner;
    bt_pad_range rows, columns;
    const void *x, *addend; /* that is NULL, or like y, and may be y */
    void *y;
} bt_pad_args;

BT_INLINE int64_t bt_pad_count(const bt_pad_args *args)
{
    return args->outer * args->rows.whole * args->inner * args->columns.whole;
}

BT_INLINE void bt_pad_element(const bt_pad_args *args, int64_t index)
{
    const int64_t column = index % args->columns.whole - args->columns.first;
    const int64_t line = index / args->columns.whole, lines = args->rows.whole * args->inner;
    const int64_t own_line = line % lines - args->rows.first * args->inner;
    const int64_t own_lines = args->rows.count * args->inner;
    float sum = args->addend ? bt_load_real(args->addend, args->type, index) : 0;
    if (column >= 0 && column < args->columns.count && own_line >= 0 && own_line < own_lines)
        sum += bt_load_real(args->x, args->type,
                            (line / lines * own_lines + own_line) * args->columns.count + column);
    bt_store_real(args->y, args->type, index, sum);
}

#endif
