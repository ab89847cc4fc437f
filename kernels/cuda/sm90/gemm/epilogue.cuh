/* The epilogues, each a pointwise kernel over 16-byte vectors of r: `fetch` reads what it needs
 * from memory, and `finish` combines that with r and writes. */
#ifndef BT_KERNELS_CUDA_SM90_GEMM_EPILOGUE_CUH
#define BT_KERNELS_CUDA_SM90_GEMM_EPILOGUE_CUH

#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/maximum.cuh"

namespace bt::sm90::gemm
{

template <typename T>
using Vector = Packed<T, WIDE<T>>;

/* An epilogue's arrays start at the corner of a block's tile, and places count from there. */
struct Place {
    uint32_t at; /* in elements of r */
    int row;
    int columns; /* to the end of the row */
    bool inside;
};

/* Wide activations are far larger than the cache. STREAM lets them leave it first, so that they
 * do not push the operands out. */
enum Caching { KEEP, STREAM };

template <size_t BYTES>
using Access =
    std::conditional_t<BYTES == 4, uint32_t, std::conditional_t<BYTES == 8, uint2, uint4>>;

template <int N, Caching CACHING, typename T>
BT_DEVICE Packed<T, N> get(const T *from, Place place)
{
    using Unit = Access<sizeof(Packed<T, N>)>;
    Packed<T, N> value = {};
    BT_UNROLL
    for (size_t i = 0; i < sizeof value / sizeof(Unit) && place.inside; i++) {
        const Unit *unit = reinterpret_cast<const Unit *>(from) + i;
        reinterpret_cast<Unit *>(&value)[i] = CACHING == STREAM ? __ldcs(unit) : *unit;
    }
    return value;
}

/* The value is made whether it is stored or not. A branch around it would keep the compiler from
 * interleaving the work on several vectors. */
template <Caching CACHING, typename T, int N>
BT_DEVICE void put(T *to, Place place, Packed<T, N> value)
{
    using Unit = Access<sizeof value>;
    BT_UNROLL
    for (auto &word : value.words)
        asm volatile("" : "+r"(reinterpret_cast<uint32_t &>(word)));
    BT_UNROLL
    for (size_t i = 0; i < sizeof value / sizeof(Unit) && place.inside; i++) {
        if constexpr (CACHING == STREAM)
            __stcs(reinterpret_cast<Unit *>(to) + i, reinterpret_cast<Unit *>(&value)[i]);
        else
            reinterpret_cast<Unit *>(to)[i] = reinterpret_cast<Unit *>(&value)[i];
    }
}

/* Stores what a GEMM may take the maximum of. */
template <typename T, bool TRACKS_AMAX>
struct AmaxTracker {
    Magnitude<T> magnitude;

    template <int N>
    BT_DEVICE void put(T *to, Place place, Packed<T, N> value)
    {
        gemm::put<STREAM>(to, place, value);
        if constexpr (TRACKS_AMAX) {
            Magnitude<T> with_value = magnitude;
            with_value.see(value);
            magnitude.bits = place.inside ? with_value.bits : magnitude.bits;
        }
    }
};

struct Nothing {
};

struct WithoutInput {
    BT_DEVICE Nothing fetch(Place) const
    {
        return {};
    }
};

template <typename T>
struct Store : WithoutInput {
    T *out;

    BT_DEVICE void finish(Place place, Vector<T> r, Nothing) const
    {
        put<KEEP>(out + place.at, place, r);
    }
};

/* The cache does the addition, so nothing waits for the old value. Each element gets one addition
 * from one thread: there is no order that could vary. */
struct Accumulate : WithoutInput {
    float *out;

    BT_DEVICE void finish(Place place, Vector<float> r, Nothing) const
    {
        if (place.inside)
            asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(out + place.at),
                         "f"(r.words[0]), "f"(r.words[1]), "f"(r.words[2]), "f"(r.words[3]));
    }
};

template <typename T>
struct Add {
    T *out;
    const T *addend;

    BT_DEVICE Vector<T> fetch(Place place) const
    {
        return get<WIDE<T>, KEEP>(addend + place.at, place);
    }

    BT_DEVICE void finish(Place place, Vector<T> r, Vector<T> added) const
    {
        auto total = r.unpack();
        total += added.unpack();
        put<KEEP>(out + place.at, place, pack<T>(total));
    }
};

/* Stores or adds in a tile where the rows end within a vector. */
template <typename T>
struct Ragged : WithoutInput {
    T *out;
    const T *addend;

    BT_DEVICE void finish(Place place, Vector<T> r, Nothing) const
    {
        if (!place.inside)
            return;
        auto values = r.unpack();
        if (place.columns >= WIDE<T>) {
            values += load_addend<T, WIDE<T>>(addend, place.at);
            return store<T>(out, place.at, values);
        }
#pragma unroll 1
        for (uint32_t at = place.at; at < place.at + place.columns; at++) {
            store<T, 1>(out, at, {values[0] + load_addend<T, 1>(addend, at)[0]});
            BT_UNROLL
            for (int i = 1; i < WIDE<T>; i++)
                values[i - 1] = values[i];
        }
    }
};

template <typename T, bool TRACKS_AMAX>
struct Gelu : WithoutInput {
    AmaxTracker<T, TRACKS_AMAX> &amax;
    T *out, *activated;

    BT_DEVICE void finish(Place place, Vector<T> r, Nothing) const
    {
        put<STREAM>(out + place.at, place, r);
        amax.put(activated + place.at, place,
                 pack<T>(activate<T>(BT_ACTIVATE_GELU_TANH, r.unpack())));
    }
};

template <typename T, bool TRACKS_AMAX>
struct GeluGradient {
    AmaxTracker<T, TRACKS_AMAX> &amax;
    T *out;
    const T *saved;

    BT_DEVICE Vector<T> fetch(Place place) const
    {
        return get<WIDE<T>, STREAM>(saved + place.at, place);
    }

    BT_DEVICE void finish(Place place, Vector<T> r, Vector<T> x) const
    {
        amax.put(out + place.at, place,
                 pack<T>(gradient<T>(BT_ACTIVATE_GELU_TANH, x.unpack(), r.unpack())));
    }
};

template <typename T, bool TRACKS_AMAX, bt_activate FUNCTION>
struct Gated : WithoutInput {
    AmaxTracker<T, TRACKS_AMAX> &amax;
    T *out, *activated;

    BT_DEVICE void finish(Place place, Vector<T> r, Nothing) const
    {
        put<STREAM>(out + place.at, place, r);
        amax.put(activated + place.at / 2, place, pack<T>(gated<T>(FUNCTION, 0, r.unpack())));
    }
};

template <typename T, bool TRACKS_AMAX>
struct SwigluGradient {
    using Pairs = Packed<T, 2 * WIDE<T>>;
    AmaxTracker<T, TRACKS_AMAX> &amax;
    T *out;
    const T *saved;

    BT_DEVICE Pairs fetch(Place place) const
    {
        return get<2 * WIDE<T>, STREAM>(saved + 2 * place.at, place);
    }

    BT_DEVICE void finish(Place place, Vector<T> r, Pairs x) const
    {
        amax.put(out + 2 * place.at, place, pack<T>(swiglu_gradient<T>(x.unpack(), r.unpack())));
    }
};

/* The same where rows end on a pair of vectors. A thread's 32 bytes would take two accesses of half
 * a sector each, so neighbouring threads swap halves of r, and each access fills whole sectors. */
template <typename T, bool TRACKS_AMAX, bt_activate FUNCTION>
struct PairedGatedGradient {
    static constexpr int N = WIDE<T>;
    using Pairs = Packed<T, 2 * N>;
    AmaxTracker<T, TRACKS_AMAX> &amax;
    T *out;
    const T *saved;

    BT_DEVICE static uint32_t first_of(Place place)
    {
        return 2 * place.at - threadIdx.x % 2 * N;
    }

    BT_DEVICE Pairs fetch(Place place) const
    {
        Pairs x;
        BT_UNROLL
        for (int i = 0; i < 2; i++)
            reinterpret_cast<Vector<T> *>(&x)[i] =
                get<N, STREAM>(saved + first_of(place) + 2 * N * i, place);
        return x;
    }

    BT_DEVICE void finish(Place place, Vector<T> r, Pairs x) const
    {
        const bool odd = threadIdx.x % 2;
        BT_UNROLL
        for (int i = 0; i < 2; i++) {
            const auto other = __shfl_xor_sync(ALL_LANES, odd ? r.words[i] : r.words[2 + i], 1);
            r.words[i] = odd ? other : r.words[i];
            r.words[2 + i] = odd ? r.words[2 + i] : other;
        }
        const Pairs gradient = pack<T>(gated_gradient<T>(FUNCTION, 0, x.unpack(), r.unpack()));
        BT_UNROLL
        for (int i = 0; i < 2; i++)
            amax.put(out + first_of(place) + 2 * N * i, place,
                     reinterpret_cast<const Vector<T> *>(&gradient)[i]);
    }
};

template <typename T>
struct Exponentiate {
    T *out;
    const float *shifts;

    BT_DEVICE float fetch(Place place) const
    {
        return get<1, KEEP>(shifts + place.row, place).words[0];
    }

    BT_DEVICE void finish(Place place, Vector<T> r, float shift) const
    {
        auto values = r.unpack();
        BT_UNROLL
        for (int i = 0; i < WIDE<T>; i++)
            values[i] = fast_exp2(fmaf(values[i], LOG2_E, -shift));
        put<STREAM>(out + place.at, place, pack<T>(values));
    }
};

} // namespace bt::sm90::gemm

#endif
