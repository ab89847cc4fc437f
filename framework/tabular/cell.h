/* What a cell of a table holds. */
#ifndef BT_TABULAR_CELL_H
#define BT_TABULAR_CELL_H

#include <stdbool.h>

typedef enum {
    BT_CELL_NUMBER,  /* perhaps an infinite one */
    BT_CELL_MISSING, /* empty, or a word such as NA; its number is NaN */
    BT_CELL_FIGURES, /* digits and signs that are no plain number, as in 1,234.5 or 12% */
    BT_CELL_TEXT,
} bt_cell_kind;

/* Either mark may be the decimal one. Where it could also group thousands, as in 1,234, it has to
 * be the file's own `mark`. */
bt_cell_kind bt_cell_read(const char *cell, char mark, double *number);

/* The mark that the cell shows to be a decimal one, or 0. */
char bt_cell_decimal_mark(const char *cell);

#endif
