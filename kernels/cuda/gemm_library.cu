/* cuBLASLt. It is column-major, so it is asked for the transposed GEMM: b times a. */
#include <array>
#include <cublasLt.h>
#include <map>
#include <new>

#include "kernels/cuda/gemm.cuh"

namespace bt
{
namespace
{

bt_fault library_fault(cublasStatus_t status)
{
    return status == CUBLAS_STATUS_SUCCESS ? nullptr : cublasLtGetStatusString(status);
}

#define BT_LT(call) BT_PASS_FAULT(library_fault(cublasLt##call))

struct Plan {
    cublasLtMatmulDescOpaque_t matmul;
    cublasLtMatrixLayoutOpaque_t a, b, out;
    cublasLtMatmulAlgo_t algorithm;
};

/* Everything that the choice of an algorithm may depend on. */
using PlanKey = std::array<int64_t, 17>;

struct Library {
    cublasLtHandle_t handle = nullptr;
    std::map<PlanKey, Plan> plans;
};

/* No kernel gains from more than 16 bytes, and a result should not vary with the rest. */
uint32_t alignment_of(const void *first, const void *second = nullptr)
{
    uintptr_t bits = reinterpret_cast<uintptr_t>(first) | reinterpret_cast<uintptr_t>(second) | 16;
    return bits & -bits;
}

PlanKey key_of(const bt_gemm_args &args, int workers)
{
    return {args.type,
            args.out_type,
            args.tf32,
            bt_gemm_is_fp8(&args),
            args.m,
            args.n,
            args.k,
            args.a.stride,
            args.a.k_major,
            args.b.stride,
            args.b.k_major,
            args.out_stride,
            args.bias != nullptr,
            alignment_of(args.a.data),
            alignment_of(args.b.data),
            alignment_of(args.out, args.addend),
            workers};
}

cudaDataType data_type(bt_real type)
{
    return type == BT_REAL_F32 ? CUDA_R_32F : CUDA_R_16BF;
}

template <typename Value>
bt_fault set(cublasLtMatmulDesc_t matmul, cublasLtMatmulDescAttributes_t attribute, Value value)
{
    return library_fault(cublasLtMatmulDescSetAttribute(matmul, attribute, &value, sizeof value));
}

template <typename Value>
bt_fault set(cublasLtMatmulPreference_t preference, cublasLtMatmulPreferenceAttributes_t attribute,
             Value value)
{
    return library_fault(
        cublasLtMatmulPreferenceSetAttribute(preference, attribute, &value, sizeof value));
}

bt_fault describe_operand(cublasLtMatrixLayout_t layout, const bt_gemm_args &args,
                          const bt_gemm_operand &operand, int64_t size)
{
    int64_t inner = operand.k_major ? args.k : size, outer = operand.k_major ? size : args.k;
    cudaDataType type = bt_gemm_is_fp8(&args) ? CUDA_R_8F_E4M3 : data_type(args.type);
    return library_fault(cublasLtMatrixLayoutInit(layout, type, inner, outer, operand.stride));
}

bt_fault describe(Plan *plan, const bt_gemm_args &args, int workers)
{
    bool tf32 = args.tf32 && bt_gemm_operand_bytes(&args) == sizeof(float);
    cublasLtMatmulDesc_t matmul = &plan->matmul;
    BT_LT(MatmulDescInit(matmul, tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F,
                         CUDA_R_32F));
    BT_PASS_FAULT(
        set(matmul, CUBLASLT_MATMUL_DESC_TRANSA, args.b.k_major ? CUBLAS_OP_T : CUBLAS_OP_N));
    BT_PASS_FAULT(
        set(matmul, CUBLASLT_MATMUL_DESC_TRANSB, args.a.k_major ? CUBLAS_OP_N : CUBLAS_OP_T));
    BT_PASS_FAULT(set(matmul, CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, workers));
    if (args.bias)
        BT_PASS_FAULT(set(matmul, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS));
    if (bt_gemm_is_fp8(&args))
        BT_PASS_FAULT(set(matmul, CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t{1}));
    BT_PASS_FAULT(describe_operand(&plan->a, args, args.a, args.m));
    BT_PASS_FAULT(describe_operand(&plan->b, args, args.b, args.n));
    BT_LT(MatrixLayoutInit(&plan->out, data_type(args.out_type), args.n, args.m, args.out_stride));
    return nullptr;
}

/* Takes the library's first guess, which involves no timing. Split-K sums must stay in fp32. */
bt_fault choose(Plan *plan, const bt_gemm_args &args, cublasLtHandle_t handle)
{
    cublasLtMatmulPreferenceOpaque_t prefetch_run;
    uint32_t out_alignment = alignment_of(args.out, args.addend);
    BT_LT(MatmulPreferenceInit(&prefetch_run));
    BT_PASS_FAULT(
        set(&prefetch_run, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, sizeof(Scratch::library)));
    BT_PASS_FAULT(set(&prefetch_run, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                      CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE));
    BT_PASS_FAULT(
        set(&prefetch_run, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(args.b.data)));
    BT_PASS_FAULT(
        set(&prefetch_run, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(args.a.data)));
    BT_PASS_FAULT(set(&prefetch_run, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, out_alignment));
    BT_PASS_FAULT(set(&prefetch_run, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, out_alignment));
    cublasLtMatmulHeuristicResult_t best;
    int found = 0;
    BT_LT(MatmulAlgoGetHeuristic(handle, &plan->matmul, &plan->b, &plan->a, &plan->out, &plan->out,
                                 &prefetch_run, 1, &best, &found));
    plan->algorithm = best.algo;
    return found ? nullptr : "cuBLASLt has no algorithm for this GEMM";
}

bt_fault find_plan(Plan **found, Library *library, const bt_gemm_args &args, int workers)
try {
    PlanKey key = key_of(args, workers);
    if (!library->plans.count(key)) {
        Plan plan;
        BT_PASS_FAULT(describe(&plan, args, workers));
        BT_PASS_FAULT(choose(&plan, args, library->handle));
        library->plans[key] = plan;
    }
    *found = &library->plans[key];
    return nullptr;
} catch (const std::bad_alloc &) {
    return "out of host memory";
}

/* The library wants the bias aligned, and in the output's type. */
bt_fault attach_bias(Plan *plan, const bt_gemm_args &args, const bt_launch *launch)
{
    const void *bias = args.bias;
    if (args.out_type != BT_REAL_F32 || !aligned(bias)) {
        if (args.n * bt_real_bytes(args.out_type) > sizeof(Scratch::bias))
            return "a GEMM's bias may take at most 3 MiB";
        bt_scale_args cast = {BT_REAL_F32, args.out_type, args.n,  bias,
                              1.0f,        nullptr,       nullptr, scratch_of(launch)->bias};
        BT_PASS_FAULT(bt_cuda_scale(&cast, launch));
        bias = cast.y;
    }
    return set(&plan->matmul, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
}

} // namespace

/* In fp8 it wants everything aligned to 16 bytes, and has no fp32 bias. */
bool library_has_gemm(const bt_gemm_args &args, const bt_launch *launch)
{
    Plan *plan;
    return (args.n | args.k | args.a.stride | args.b.stride | args.out_stride) % 16 == 0 &&
           aligned(args.a.data, args.b.data, args.out, args.addend, args.a_scale, args.b_scale) &&
           !(args.bias && args.out_type == BT_REAL_F32) &&
           !find_plan(&plan, static_cast<Library *>(launch->library), args, launch->workers);
}

bt_fault library_gemm(const bt_gemm_args &args, const bt_launch *launch)
{
    Library *library = static_cast<Library *>(launch->library);
    Plan *plan;
    BT_PASS_FAULT(find_plan(&plan, library, args, launch->workers));
    if (args.bias)
        BT_PASS_FAULT(attach_bias(plan, args, launch));
    if (bt_gemm_is_fp8(&args)) {
        BT_PASS_FAULT(set(&plan->matmul, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, args.b_scale));
        BT_PASS_FAULT(set(&plan->matmul, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, args.a_scale));
    }
    const float alpha = 1.0f, beta = args.addend ? 1.0f : 0.0f;
    BT_LT(Matmul(library->handle, &plan->matmul, &alpha, args.b.data, &plan->b, args.a.data,
                 &plan->a, &beta, args.addend ? args.addend : args.out, &plan->out, args.out,
                 &plan->out, &plan->algorithm, scratch_of(launch)->library,
                 sizeof(Scratch::library), stream_of(launch)));
    return nullptr;
}

} // namespace bt

using namespace bt;

bt_fault bt_cuda_library_open(bt_launch *launch)
{
    Library *library = new (std::nothrow) Library;
    if (!library)
        return "out of host memory";
    launch->library = library;
    bt_fault fault = library_fault(cublasLtCreate(&library->handle));
    if (fault)
        bt_cuda_library_close(launch);
    return fault;
}

void bt_cuda_library_close(bt_launch *launch)
{
    Library *library = static_cast<Library *>(launch->library);
    if (library && library->handle)
        cublasLtDestroy(library->handle);
    delete library;
    launch->library = nullptr;
}
