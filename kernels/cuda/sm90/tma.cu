#include "kernels/cuda/sm90/tma.cuh"

namespace bt::sm90
{
namespace
{

using Encoder = decltype(&cuTensorMapEncodeTiled);

/* Asked of the runtime, so that nothing links to the driver's library. */
Encoder find_encoder()
{
    void *function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<Encoder>(function);
}

CUtensorMapDataType data_type(int element_bytes, bool tf32)
{
    if (element_bytes == 1)
        return CU_TENSOR_MAP_DATA_TYPE_UINT8;
    if (element_bytes == 2)
        return CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
    return tf32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
}

CUtensorMapSwizzle swizzle_of(size_t row_bytes)
{
    switch (row_bytes) {
    case 32:
        return CU_TENSOR_MAP_SWIZZLE_32B;
    case 64:
        return CU_TENSOR_MAP_SWIZZLE_64B;
    case 128:
        return CU_TENSOR_MAP_SWIZZLE_128B;
    default:
        return CU_TENSOR_MAP_SWIZZLE_NONE;
    }
}

} // namespace

bt_fault make_tensor_map(CUtensorMap *map, int element_bytes, const void *data,
                         std::initializer_list<Axis> axes, bool tf32)
{
    static const Encoder encode = find_encoder();
    if (!encode)
        return "the driver cannot make tensor maps: update it";

    constexpr int MAX_RANK = 5;
    cuuint64_t sizes[MAX_RANK] = {}, strides[MAX_RANK] = {};
    cuuint32_t box[MAX_RANK] = {}, steps[MAX_RANK] = {1, 1, 1, 1, 1}, rank = 0;
    for (const Axis &axis : axes) {
        sizes[rank] = axis.size;
        strides[rank] = axis.stride * element_bytes;
        box[rank++] = axis.box;
    }
    CUresult status = encode(map, data_type(element_bytes, tf32), rank, const_cast<void *>(data),
                             sizes, strides + 1, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                             swizzle_of(box[0] * element_bytes), CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    return status == CUDA_SUCCESS ? nullptr : "the driver refused a tensor map";
}

} // namespace bt::sm90
