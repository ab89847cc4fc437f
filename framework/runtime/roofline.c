#include "runtime/roofline.h"

#include "base/clock.h"

enum { REPEATS = 8, MATRICES = 8 };

typedef struct {
    bt_device *device;
    bt_tensor source, target; /* each holds MATRICES square matrices, to overflow the caches */
    bt_gemm_args gemm;
    void *workspace;
} bench;

static bt_status multiply(const bench *b, bt_error *err)
{
    bt_launch launch = b->device->launch;
    launch.workspace = b->workspace;
    return bt_device_check(b->device, b->device->backend->kernels.gemm(&b->gemm, &launch), err);
}

static bt_status copy(const bench *b, bt_error *err)
{
    return bt_tensor_convert(&b->target, &b->source, err);
}

/* The first round warms up. Reading a result waits for the device. */
static bt_status time_work(const bench *b, bt_status (*work)(const bench *, bt_error *),
                           double *seconds, bt_error *err)
{
    for (int round = 0; round < 2; round++) {
        double started = bt_clock_seconds();
        for (int i = 0; i < REPEATS; i++)
            BT_TRY(err, work(b, err));
        char byte;
        BT_TRY(err, bt_device_download(b->device, &byte, b->target.data, 1, err));
        *seconds = (bt_clock_seconds() - started) / REPEATS;
    }
    return BT_OK;
}

static bt_status measure(bench *b, bt_precision precision, bt_roofline *out, bt_error *err)
{
    bt_target target = b->device->backend->target;
    int64_t side = target == BT_TARGET_CUDA ? 4096 : 1024;
    bt_type type = {bt_precision_dtype(precision), BT_DIMS({MATRICES * side * side, BT_ROLE_NONE})};
    BT_TRY(err, bt_tensor_create(b->device, type, &b->source, err));
    BT_TRY(err, bt_tensor_create(b->device, type, &b->target, err));
    BT_TRY(err, bt_tensor_fill(&b->source, 0, 1, 1, 0, err));
    b->gemm = (bt_gemm_args){
        .type = bt_real_of(type.dtype),
        .out_type = bt_real_of(type.dtype),
        .tf32 = precision == BT_PRECISION_TF32,
        .m = side,
        .n = side,
        .k = side,
        .a = {b->source.data, side, true},
        .b = {b->source.data, side, true},
        .out = b->target.data,
        .out_stride = side,
    };
    size_t workspace_bytes = bt_gemm_workspace(&b->gemm, target);
    BT_TRY(err, bt_device_allocate(b->device, workspace_bytes, &b->workspace, err));

    double gemm_seconds, copy_seconds;
    BT_TRY(err, time_work(b, multiply, &gemm_seconds, err));
    BT_TRY(err, time_work(b, copy, &copy_seconds, err));
    out->flops_per_second = 2.0 * (double)(side * side * side) / gemm_seconds;
    out->bytes_per_second = 2.0 * (double)bt_type_bytes(&type) / copy_seconds;
    return BT_OK;
}

bt_status bt_roofline_measure(bt_device *device, bt_precision precision, bt_roofline *out,
                              bt_error *err)
{
    bench b = {.device = device};
    bt_status status = measure(&b, precision, out, err);
    bt_tensor_release(&b.source);
    bt_tensor_release(&b.target);
    bt_device_free(device, b.workspace);
    bt_allocator_trim(&device->allocator);
    return status;
}
