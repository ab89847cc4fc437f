/* A device's roofline: its peak FLOP/s and memory bandwidth, measured with our own kernels. */
#ifndef BT_RUNTIME_ROOFLINE_H
#define BT_RUNTIME_ROOFLINE_H

#include "graph/graph.h"
#include "tensor/tensor.h"

typedef struct {
    double flops_per_second; /* of a large square GEMM */
    double bytes_per_second; /* read plus written, by a large copy */
} bt_roofline;

bt_status bt_roofline_measure(bt_device *device, bt_precision precision, bt_roofline *out,
                              bt_error *err);

#endif
