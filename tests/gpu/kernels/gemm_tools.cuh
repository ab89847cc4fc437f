/* What the GEMM benchmarks share: a device, random arrays and a clock. */
#ifndef BT_TESTS_GPU_KERNELS_GEMM_TOOLS_CUH
#define BT_TESTS_GPU_KERNELS_GEMM_TOOLS_CUH

#include <algorithm>
#include <cstdio>
#include <vector>

#include "kernels/cuda/common.cuh"

inline void require(bt_fault fault)
{
    if (!fault)
        return;
    fprintf(stderr, "error: %s\n", fault);
    exit(1);
}

inline void require(cudaError_t status)
{
    require(bt::fault_of(status));
}

/* Arrays of seeded random numbers, carved from one allocation. */
struct Arena {
    const bt_launch *launch;
    char *next, *end;
    uint64_t key = 1;

    void *random(bt_real type, int64_t count, float std = 1.0f)
    {
        bt_fill_args fill = {type, count, 0, 0.0f, std, key++, next};
        next += bt_round_up(count * bt_real_bytes(type), 256);
        require(next <= end ? bt_cuda_fill(&fill, launch) : "a case is too large for the arena");
        return fill.y;
    }
};

/* Returns whether the only argument is `edges`, which asks for the checks without the timings. */
inline bool wants_edges_only(int count, char **words)
{
    bool edges = count == 2 && strcmp(words[1], "edges") == 0;
    require(count == 1 || edges ? nullptr : "the only argument is an optional `edges`");
    return edges;
}

inline bt_launch open_device()
{
    cudaDeviceProp device;
    require(cudaGetDeviceProperties(&device, 0));
    require(device.major == 9 ? nullptr : "this benchmark needs a Hopper GPU");
    bt_launch launch = {};
    launch.workers = device.multiProcessorCount;
    require(cudaMalloc(&launch.scratch, bt_scratch_bytes(BT_TARGET_CUDA, launch.workers)));
    require(cudaMemset(launch.scratch, 0, bt_scratch_bytes(BT_TARGET_CUDA, launch.workers)));
    require(bt_cuda_library_open(&launch));
    return launch;
}

inline Arena open_arena(const bt_launch *launch, size_t bytes)
{
    char *memory;
    require(cudaMalloc(&memory, bytes));
    return {launch, memory, memory + bytes};
}

/* The mean time of `work`, after one run that is not counted. */
template <typename Work>
double seconds_of(int repeats, Work work)
{
    cudaEvent_t start, stop;
    require(cudaEventCreate(&start));
    require(cudaEventCreate(&stop));
    work();
    require(cudaEventRecord(start));
    for (int i = 0; i < repeats; i++)
        work();
    require(cudaEventRecord(stop));
    require(cudaEventSynchronize(stop));
    float milliseconds;
    require(cudaEventElapsedTime(&milliseconds, start, stop));
    require(cudaEventDestroy(start));
    require(cudaEventDestroy(stop));
    return 1e-3 * milliseconds / repeats;
}

/* A JSON member with the minimum, median and maximum. */
inline void print_range(const char *name, std::vector<double> values)
{
    std::sort(values.begin(), values.end());
    printf(", \"%s\": [%.0f, %.0f, %.0f]", name, values.front(), values[values.size() / 2],
           values.back());
}

/* Ends a line of JSON with the microseconds of `work`, and its rate in 10^12 units a second. */
template <typename Work>
void print_timing(const char *unit, double amount, int repeats, Work work)
{
    std::vector<double> times;
    for (int round = 0; round < 3; round++)
        times.push_back(1e6 * seconds_of(repeats, work));
    std::sort(times.begin(), times.end());
    print_range("microseconds", times);
    printf(", \"%s\": %.3g}\n", unit, 1e-6 * amount / times[1]);
    fflush(stdout);
}

#endif
