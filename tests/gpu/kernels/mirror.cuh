/* Runs kernels on the CPU and on the GPU, over copies of the same arrays, and compares them. */
#ifndef BT_TESTS_GPU_KERNELS_MIRROR_CUH
#define BT_TESTS_GPU_KERNELS_MIRROR_CUH

#include <string>

#include "tests/gpu/kernels/gemm_tools.cuh"

/* An array, as its place in either copy. Its tolerance is relative to its greatest element. */
struct Array {
    const char *name;
    bt_real type;
    size_t offset;
    int64_t count;
    double tolerance;
};

constexpr double EXACT = 0, UNCHECKED = -1;

/* Converts to whatever pointer an argument needs. */
struct Pointer {
    void *address;

    template <typename T>
    operator T *() const
    {
        return static_cast<T *>(address);
    }
};

struct Copy {
    char *memory;
    bt_launch launch;
    bool on_gpu;

    Pointer operator()(const Array &array, bool present = true) const
    {
        return {present ? memory + array.offset : nullptr};
    }
};

#define RUN(copy, name, args)                                                                      \
    require(((copy).on_gpu ? bt_cuda_##name : bt_cpu_##name)(&(args), &(copy).launch))

class Mirror
{
    static constexpr size_t BYTES = 64 << 20, WORKSPACE_BYTES = 128 << 20, THREADS = 8;

    std::vector<char> start, expected;
    std::vector<Array> arrays;
    Copy cpu, gpu;

    static double element(const std::vector<char> &memory, const Array &array, int64_t i)
    {
        return bt::with_real(array.type, [&](auto t) -> double {
            return float(reinterpret_cast<const decltype(t) *>(&memory[array.offset])[i]);
        });
    }

    /* Returns the largest error as a share of its tolerance. */
    double compare(std::vector<char> found, const std::string &title) const
    {
        double worst = 0;
        for (const Array &array : arrays) {
            const size_t bytes = array.count * bt_real_bytes(array.type);
            double greatest = 0;
            int64_t wrong = 0, first = 0;
            for (int64_t i = 0; i < array.count; i++)
                greatest = std::max(greatest, fabs(element(expected, array, i)));
            for (int64_t i = 0; i < array.count && array.tolerance != UNCHECKED; i++) {
                const size_t size = bt_real_bytes(array.type), at = array.offset + i * size;
                if (memcmp(&found[at], &expected[at], size) == 0)
                    continue;
                double error = fabs(element(found, array, i) - element(expected, array, i)) /
                               (array.tolerance * greatest + 1e-300);
                error = array.tolerance == EXACT || error != error ? INFINITY : error;
                first = error > 1 && wrong++ == 0 ? i : first;
                worst = std::max(worst, error);
            }
            if (wrong)
                printf("%s: %ld of %ld elements of %s differ; element %ld is %g, not %g\n",
                       title.c_str(), wrong, array.count, array.name, first,
                       element(found, array, first), element(expected, array, first));
            memcpy(&found[array.offset], &expected[array.offset], bytes);
        }
        if (found != expected)
            printf("%s: wrote between the arrays\n", title.c_str());
        return found == expected ? worst : INFINITY;
    }

    template <typename Work>
    std::vector<char> result_on_gpu(Work work, int poison)
    {
        std::vector<char> found(start.size());
        require(cudaMemset(gpu.launch.workspace, poison, WORKSPACE_BYTES));
        require(cudaMemcpy(gpu.memory, start.data(), start.size(), cudaMemcpyHostToDevice));
        work(gpu);
        require(cudaMemcpy(found.data(), gpu.memory, found.size(), cudaMemcpyDeviceToHost));
        return found;
    }

  public:
    int checks = 0, cases = 0, failures = 0;
    double nearest_miss = 0;

    explicit Mirror(const bt_launch &launch) : cpu{}, gpu{nullptr, launch, true}
    {
        start.reserve(BYTES);
        cpu.launch.workers = THREADS;
        cpu.launch.scratch = aligned_alloc(256, bt_scratch_bytes(BT_TARGET_CPU, THREADS));
        cpu.launch.workspace = aligned_alloc(256, WORKSPACE_BYTES);
        require(cudaMalloc(&gpu.memory, BYTES));
        require(cudaMalloc(&gpu.launch.workspace, WORKSPACE_BYTES));
    }

    /* Normal numbers. */
    Array add(const char *name, bt_real type, int64_t count, double tolerance = EXACT,
              float std = 1.0f, float mean = 0.0f)
    {
        arrays.push_back({name, type, start.size(), count, tolerance});
        start.resize(start.size() + bt_round_up(count * bt_real_bytes(type) + 1, 256), -1);
        require(start.size() <= BYTES ? nullptr : "a case is too large for the mirror");
        bt_fill_args fill = {type, count, 0, mean, std, arrays.size(), initial(arrays.back())};
        require(bt_cpu_fill(&fill, &cpu.launch));
        return arrays.back();
    }

    Array add_bytes(const char *name, int64_t count)
    {
        return add(name, BT_REAL_BF16, bt_ceil_div(count, 2));
    }

    Pointer initial(const Array &array)
    {
        return {&start[array.offset]};
    }

    /* Checks the Hopper kernels, also on few multiprocessors, and the portable ones. Each runs
     * twice, and must give the same bits. Then the arrays are dropped. */
    template <typename Work>
    void check(const std::string &title, Work work)
    {
        if (is_of_this_shard(checks++))
            check_modes(title, work);
        start.clear();
        arrays.clear();
    }

    /* BT_TEST_SHARD=I/N takes every Nth check. Racecheck is slow and uses one core. */
    static bool is_of_this_shard(int check)
    {
        char *rest = getenv("BT_TEST_SHARD");
        const long shard = rest ? strtol(rest, &rest, 10) : 0;
        return !rest || check % strtol(rest + 1, nullptr, 10) == shard;
    }

    template <typename Work>
    void check_modes(const std::string &title, Work work)
    {
        expected = start;
        cpu.memory = expected.data();
        work(cpu);
        const int all = gpu.launch.workers;
        for (int mode = 0; mode < 3; mode++) {
            gpu.launch.hopper = mode < 2;
            gpu.launch.workers = mode == 1 ? 6 : all;
            const std::string name = title + (mode == 0 ? "" : mode == 1 ? ", few" : ", portable");
            const std::vector<char> found = result_on_gpu(work, 0xff);
            const bool same = found == result_on_gpu(work, 0x3c);
            const double error = compare(found, name);
            if (!same)
                printf("%s: two runs differ\n", name.c_str());
            cases++;
            failures += !same || error > 1;
            nearest_miss = error <= 1 ? std::max(nearest_miss, error) : nearest_miss;
            fflush(stdout);
            fprintf(stderr, "checked %s\n", name.c_str());
        }
    }

    /* Returns the program's exit status. */
    int report() const
    {
        printf("{\"cases\": %d, \"wrong\": %d, \"share_of_tolerance\": %.2f}\n", cases, failures,
               nearest_miss);
        fflush(stdout);
        return failures ? 1 : 0;
    }
};

inline std::string title_of(const char *name, std::initializer_list<int64_t> numbers)
{
    std::string title = name;
    for (int64_t number : numbers)
        title += " " + std::to_string(number);
    return title;
}

#endif
