#include "device/device.h"

enum { SIDE = 64, ELEMENTS = SIDE * SIDE };

/* The operands are small integers, so every path of the GEMM gives exact sums. */
static bt_status multiply_and_check(bt_device *device, float *memory, bt_error *err)
{
    float a[ELEMENTS], result[ELEMENTS];
    for (int i = 0; i < ELEMENTS; i++)
        a[i] = (float)(i * 7 % 11 - 5);
    BT_TRY(err, bt_device_upload(device, memory, a, sizeof a, err));
    bt_gemm_args args = {
        .m = SIDE, .n = SIDE, .k = SIDE, .out = memory + ELEMENTS, .out_stride = SIDE};
    args.a = args.b = (bt_gemm_operand){memory, SIDE, true};
    bt_launch launch = device->launch;
    BT_TRY(err, bt_device_allocate(device, bt_gemm_workspace(&args, device->backend->target) + 1,
                                   &launch.workspace, err));
    bt_fault fault = device->backend->kernels.gemm(&args, &launch);
    if (!fault)
        fault = device->backend->download(&launch, result, args.out, sizeof result);
    bt_device_free(device, launch.workspace);
    for (int i = 0; i < ELEMENTS && !fault; i++) {
        float expected = 0;
        for (int p = 0; p < SIDE; p++)
            expected += a[i / SIDE * SIDE + p] * a[i % SIDE * SIDE + p];
        fault = result[i] == expected ? NULL : "a test GEMM gave a wrong result";
    }
    return bt_device_check(device, fault, err);
}

bt_status bt_device_self_test(bt_device *device, bt_error *err)
{
    void *memory;
    BT_TRY(err, bt_device_allocate(device, sizeof(float[2][ELEMENTS]), &memory, err));
    bt_status status = multiply_and_check(device, memory, err);
    bt_device_free(device, memory);
    return status;
}
