/* Small graphs that between them use every op, at friendly sizes and at awkward ones. */
#ifndef BT_TESTS_OPS_CASES_H
#define BT_TESTS_OPS_CASES_H

#include "graph/graph.h"

typedef struct {
    const char *name;
    /* Returns the value to differentiate, or BT_NONE after declaring results of its own. */
    bt_value (*build)(bt_graph *g, const int64_t *n);
    int64_t n[7];
    bool large; /* too slow for finite differences, or for a race checker */
    bool forward_only;
} op_case;

enum { MOST_OP_CASES = 1024 };

extern op_case op_cases[MOST_OP_CASES];
extern size_t op_case_count;

#endif
