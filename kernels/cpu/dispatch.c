/* Sends each CPU kernel to its build for the best instruction set that this processor has. */
#include <stdlib.h>
#include <string.h>

#include "kernels/kernels.h"

/* Both may be lowered by BT_CPU_ISA, so that one machine can test every build. */
static bool has_avx2, has_avx512;

#ifdef __x86_64__
#define CHOOSE(name)                                                                               \
    (has_avx512 ? bt_avx512_##name : has_avx2 ? bt_avx2_##name : bt_portable_##name)

__attribute__((constructor)) static void inspect_processor(void)
{
    const char *limit = getenv("BT_CPU_ISA");
    limit = limit ? limit : "";
    __builtin_cpu_init();
    has_avx2 = strcmp(limit, "portable") != 0 && __builtin_cpu_supports("avx2") &&
               __builtin_cpu_supports("fma");
    has_avx512 = has_avx2 && strcmp(limit, "avx2") != 0 && __builtin_cpu_supports("avx512f") &&
                 __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                 __builtin_cpu_supports("avx512vl");
}
#else
#define CHOOSE(name) bt_portable_##name
#endif

const char *bt_cpu_instruction_set(void)
{
    return has_avx512 ? "avx512" : has_avx2 ? "avx2" : "portable";
}

#define BT_KERNEL(name)                                                                            \
    bt_fault bt_portable_##name(const bt_##name##_args *args, const bt_launch *launch);            \
    bt_fault bt_avx2_##name(const bt_##name##_args *args, const bt_launch *launch);                \
    bt_fault bt_avx512_##name(const bt_##name##_args *args, const bt_launch *launch);              \
    bt_fault bt_cpu_##name(const bt_##name##_args *args, const bt_launch *launch)                  \
    {                                                                                              \
        return CHOOSE(name)(args, launch);                                                         \
    }
#include "kernels/kernels.def"
#undef BT_KERNEL
