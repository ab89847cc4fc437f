/* The table of keys, for people. */
#ifndef BT_SPEC_REFERENCE_H
#define BT_SPEC_REFERENCE_H

#include <stdio.h>

/* A working spec, with every other key in it as a comment. */
void bt_spec_write_template(FILE *out);

/* The Markdown tables of docs/spec.md. */
void bt_spec_write_reference(FILE *out);

#endif
