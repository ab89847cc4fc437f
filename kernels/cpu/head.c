#include "kernels/cpu/isa.h"

bt_fault ISA(head_loss)(const bt_head_loss_args *args, const bt_launch *launch)
{
    bt_head_steps steps = bt_head_steps_of(args, launch, BT_TARGET_CPU);
    return bt_head_steps_run(&steps, ISA(gemm), ISA(cross_entropy));
}
