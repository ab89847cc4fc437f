/* Runs of adjacent elements that a thread moves in one access. A memory-bound kernel is written
 * once over N: 16 bytes' worth where sizes and pointers allow, and otherwise 1. */
#ifndef BT_KERNELS_CUDA_VECTOR_CUH
#define BT_KERNELS_CUDA_VECTOR_CUH

#include "kernels/cuda/common.cuh"

#define BT_UNROLL _Pragma("unroll")

namespace bt
{

template <typename T>
constexpr int WIDE = 16 / sizeof(T);

template <int N>
struct Floats {
    float items[N];

    BT_DEVICE float &operator[](int i)
    {
        return items[i];
    }

    BT_DEVICE float operator[](int i) const
    {
        return items[i];
    }

    BT_DEVICE void operator+=(const Floats &other)
    {
        BT_UNROLL
        for (int i = 0; i < N; i++)
            items[i] += other[i];
    }

    BT_DEVICE float sum() const
    {
        float total = items[0];
        BT_UNROLL
        for (int i = 1; i < N; i++)
            total += items[i];
        return total;
    }
};

/* N elements as they lie in memory. Whole words keep bf16 pairs in one register each. */
template <typename T, int N>
struct alignas(N < WIDE<T> ? N * sizeof(T) : 16) Packed {
    static constexpr bool PAIRS = std::is_same_v<T, bf16> && N % 2 == 0;
    std::conditional_t<PAIRS, uint32_t, T> words[PAIRS ? N / 2 : N];

    BT_DEVICE Floats<N> unpack() const
    {
        Floats<N> x;
        BT_UNROLL
        for (int i = 0; i < N; i++) {
            if constexpr (PAIRS)
                x[i] = i % 2 ? unpack_bf16(words[i / 2]).y : unpack_bf16(words[i / 2]).x;
            else
                x[i] = words[i];
        }
        return x;
    }
};

template <typename T, int N>
BT_DEVICE Packed<T, N> pack(const Floats<N> &x)
{
    Packed<T, N> packed;
    BT_UNROLL
    for (int i = 0; i < N; i += Packed<T, N>::PAIRS ? 2 : 1) {
        if constexpr (Packed<T, N>::PAIRS)
            packed.words[i / 2] = pack_bf16(x[i], x[i + 1]);
        else
            packed.words[i] = x[i];
    }
    return packed;
}

/* `at` counts elements of T. */
template <typename T, int N>
BT_DEVICE Packed<T, N> load_packed(const void *array, int64_t at)
{
    return *reinterpret_cast<const Packed<T, N> *>(static_cast<const T *>(array) + at);
}

template <typename T, int N>
BT_DEVICE Floats<N> load(const void *array, int64_t at)
{
    return load_packed<T, N>(array, at).unpack();
}

/* An addend that is NULL reads as zeros. */
template <typename T, int N>
BT_DEVICE Floats<N> load_addend(const void *array, int64_t at)
{
    return array ? load<T, N>(array, at) : Floats<N>{};
}

template <typename T, int N>
BT_DEVICE void store(void *array, int64_t at, const Floats<N> &x)
{
    *reinterpret_cast<Packed<T, N> *>(static_cast<T *>(array) + at) = pack<T>(x);
}

/* Calls `body` with N as a compile-time constant, or with 1 unless N divides `sizes` (several
 * may be joined with |) and the pointers are aligned. Returns the fault of its launches. */
template <int N, typename Body>
bt_fault with_width(int64_t sizes, bool pointers_aligned, Body body)
{
    if (pointers_aligned && sizes % N == 0)
        body(std::integral_constant<int, N>{});
    else
        body(std::integral_constant<int, 1>{});
    return launch_fault();
}

/* The same for 16-byte vectors of `type`: `body` takes an element, then the width. */
template <typename Body>
bt_fault with_vector(bt_real type, int64_t sizes, bool pointers_aligned, Body body)
{
    return with_real(type, [&](auto element) {
        return with_width<WIDE<decltype(element)>>(sizes, pointers_aligned,
                                                   [&](auto width) { body(element, width); });
    });
}

/* A flat launch has a thread for each vector. */
constexpr int FLAT_THREADS = 256;

template <typename Args>
void launch_flat(void (*kernel)(Args), int64_t threads, const Args *args, const bt_launch *launch)
{
    kernel<<<bt_ceil_div(threads, FLAT_THREADS), FLAT_THREADS, 0, stream_of(launch)>>>(*args);
}

template <typename Args>
void launch_flat_early(void (*kernel)(Args), int64_t threads, const Args *args,
                       const bt_launch *launch)
{
    launch_early(kernel, bt_ceil_div(threads, FLAT_THREADS), FLAT_THREADS, 0, launch, *args);
}

BT_DEVICE int64_t flat_index()
{
    return int64_t{blockIdx.x} * FLAT_THREADS + threadIdx.x;
}

} // namespace bt

#endif
