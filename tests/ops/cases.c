#include "tests/ops/cases.h"

#include <stdlib.h>

#include "tests/ops/case_builders.h"

op_case op_cases[MOST_OP_CASES];
size_t op_case_count;

__attribute__((constructor)) static void join_cases(void)
{
    const op_case_list lists[] = {tensors_cases, layers_cases,     token_mixers_cases,
                                  losses_cases,  optimizers_cases, signals_cases};
    for (size_t i = 0; i < BT_COUNT(lists); i++)
        for (size_t j = 0; j < lists[i].count; j++) {
            if (op_case_count == MOST_OP_CASES)
                abort();
            op_cases[op_case_count++] = lists[i].items[j];
        }
}
