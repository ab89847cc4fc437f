#include "kernels/cpu/functions.h"

bt_fault ISA(pad)(const bt_pad_args *args, const bt_launch *launch)
{
    const int64_t count = bt_pad_count(args);
#pragma omp parallel for num_threads(threads_for(launch, count))
    for (int64_t index = 0; index < count; index++)
        bt_pad_element(args, index);
    return NULL;
}
