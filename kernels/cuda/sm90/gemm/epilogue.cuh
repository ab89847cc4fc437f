/* The epilogues, each a pointwise kernel over 16-byte vectors of r: `fetch` reads what it needs
 * from memory, and `finish` combines that with r and writes. */
#ifndef BT_KERNELS_CUDA_SM90_GEMM_EPILOGUE_CUH
#define BT_KERNELS_CUDA_SM90_GEMM_EPILOGUE_CUH

#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/maximum.cuh"
#include "kernels/cuda/rope.cuh"
#include "kernels/cuda/sm90/gemm/problem.cuh"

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

/* Whether a thread's vector is two halves, which lie half a piece or half a head apart. */
template <typename Epilogue, typename = void>
constexpr bool TAKES_HALVES = false;

template <typename Epilogue>
constexpr bool TAKES_HALVES<Epilogue, std::enable_if_t<Epilogue::IN_HALVES>> = true;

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

/* The two halves of a vector that an epilogue takes IN_HALVES. */
template <typename T>
using HalfVector = Packed<T, WIDE<T> / 2>;

template <typename T>
BT_DEVICE Place half_of(Place place, int half)
{
    const int further = half * PIECE_COLUMNS<T> / 2;
    return {place.at + further, place.row, place.columns - further,
            place.inside && place.columns > further};
}

/* Half a vector of r goes with a whole one of pairs, so a warp's accesses are contiguous. */
template <typename T>
struct Pairs {
    Vector<T> halves[2];

    BT_DEVICE static Pairs of(const T *saved, Place place)
    {
        return {
            get<WIDE<T>, STREAM>(saved + 2 * place.at, place),
            get<WIDE<T>, STREAM>(saved + 2 * place.at + PIECE_COLUMNS<T>, half_of<T>(place, 1))};
    }
};

template <typename T, bool TRACKS_AMAX, bt_activate FUNCTION>
struct GatedGradient {
    static constexpr bool IN_HALVES = true;
    AmaxTracker<T, TRACKS_AMAX> &amax;
    T *out;
    const T *saved;

    BT_DEVICE Pairs<T> fetch(Place place) const
    {
        return Pairs<T>::of(saved, place);
    }

    BT_DEVICE void finish(Place place, Vector<T> r, Pairs<T> x) const
    {
        BT_UNROLL
        for (int i = 0; i < 2; i++) {
            const auto dy = reinterpret_cast<const HalfVector<T> *>(&r)[i].unpack();
            amax.put(out + 2 * place.at + i * PIECE_COLUMNS<T>, half_of<T>(place, i),
                     pack<T>(gated_gradient<T>(FUNCTION, 0, x.halves[i].unpack(), dy)));
        }
    }
};

/* SwiGLU's gradient for rows that a gate weights. A row past `filled` only pads its expert, and
 * gets zeros. */
template <bool TRACKS_AMAX>
struct ExpertGradient {
    using T = bf16;
    using Ungated = GatedGradient<T, TRACKS_AMAX, BT_ACTIVATE_SWIGLU>;
    static constexpr bool IN_HALVES = true;
    struct Input {
        Pairs<T> pairs;
        float gate;
    };
    Ungated ungated;
    AmaxTracker<T, TRACKS_AMAX> &hidden_amax;
    T *hidden;
    const float *gates;
    float *partials;
    int filled, partials_stride, columns;

    BT_DEVICE Input fetch(Place place) const
    {
        place.inside &= place.row < filled;
        return {ungated.fetch(place), get<1, KEEP>(gates + place.row, place).words[0]};
    }

    BT_DEVICE void finish(Place place, Vector<T> r, Input input) const
    {
        constexpr int N = WIDE<T> / 2;
        float dots[2] = {};
        BT_UNROLL
        for (int half = 0; half < 2; half++) {
            const Place own = half_of<T>(place, half);
            const Floats<2 *N> pairs = input.pairs.halves[half].unpack();
            Floats<N> g = reinterpret_cast<const HalfVector<T> *>(&r)[half].unpack(),
                      h = swiglu<T>(pairs);
            BT_UNROLL
            for (int i = 0; i < N; i++) {
                dots[half] = fmaf(g[i], h[i], dots[half]);
                g[i] *= input.gate;
                h[i] *= input.gate;
            }
            hidden_amax.put(hidden + own.at, own, pack<T>(h));
            ungated.amax.put(ungated.out + 2 * own.at, own, pack<T>(swiglu_gradient<T>(pairs, g)));
        }
        const int piece = (columns - place.columns) / PIECE_COLUMNS<T>;
        put<KEEP>(partials + place.row * partials_stride + piece * PIECE_VECTORS +
                      threadIdx.x % PIECE_VECTORS,
                  place,
                  Packed<float, 1>{dots[0] + (half_of<T>(place, 1).inside ? dots[1] : 0.0f)});
    }
};

/* RoPE, after QK norm if it NORMS. The two halves of a vector are the pairs that rotate, and a
 * thread has the same pairs of every head. */
template <bool NORMS>
struct Rope {
    using T = bf16;
    static constexpr bool IN_HALVES = true;
    static constexpr int N = WIDE<T> / 2;
    const Rotation &rotation;
    T *out, *unnormed;
    const int32_t *positions;
    Floats<N> frequencies = {};
    Floats<2 * N> weights[2] = {};

    BT_DEVICE Rope &load_constants()
    {
        const int first = threadIdx.x * N & rotation.pairs - 1;
        BT_UNROLL
        for (int i = 0; i < N; i++)
            frequencies[i] = rotation.frequencies[first + i];
        BT_UNROLL
        for (int i = 0; i < 4 * N && NORMS; i++)
            weights[i / (2 * N)][i % (2 * N)] =
                rotation.weight_offset +
                __ldg(rotation.weights[i / (2 * N)] + first + i / N % 2 * rotation.pairs + i % N);
        return *this;
    }

    BT_DEVICE int32_t fetch(Place place) const
    {
        return get<1, KEEP>(positions + place.row, place).words[0];
    }

    BT_DEVICE void finish(Place place, Vector<T> r, int32_t position) const
    {
        /* A row ends with a whole head, so the members are counted from there. */
        const int later = uint32_t(place.columns - 1) >> __ffs(rotation.pairs);
        const int member = rotation.members - 1 - later % uint32_t(rotation.members);
        Floats<2 *N> x = r.unpack();
        float factor = rotation.magnitude;
        if constexpr (NORMS) {
            put_halves<STREAM>(unnormed, place, r);
            factor *= rsqrtf(mean_square(x) + rotation.epsilon);
            BT_UNROLL
            for (int i = 0; i < 2 * N; i++)
                x[i] *= factor * (member + 1 == rotation.rotated ? weights[1][i] : weights[0][i]);
        }
        BT_UNROLL
        for (int i = 0; i < N; i++) {
            float sine, cosine;
            sine_and_cosine<T>(position * frequencies[i], &sine, &cosine);
            if (!NORMS)
                sine *= factor, cosine *= factor;
            const float low = x[i] * cosine - x[N + i] * sine;
            x[N + i] = x[N + i] * cosine + x[i] * sine;
            x[i] = low;
        }
        const Vector<T> rotated = pack<T>(x);
        BT_UNROLL
        for (int i = 0; i < N; i++)
            r.words[i] = member < rotation.rotated ? rotated.words[i] : r.words[i];
        put_halves<KEEP>(out, place, r);
    }

    /* A head has 8 or 16 lanes. */
    BT_DEVICE float mean_square(const Floats<2 * N> &x) const
    {
        float sum = 0.0f;
        BT_UNROLL
        for (int i = 0; i < 2 * N; i++)
            sum = fmaf(x[i], x[i], sum);
        sum = warp_sum<8>(sum);
        const float other = __shfl_xor_sync(ALL_LANES, sum, 8);
        return rotation.pairs == 16 * N ? (sum + other) * (1.0f / 128) : sum * (1.0f / 64);
    }

    template <Caching CACHING>
    BT_DEVICE void put_halves(T *to, Place place, Vector<T> x) const
    {
        put<CACHING>(to + place.at, place, HalfVector<T>{x.words[0], x.words[1]});
        put<CACHING>(to + rotation.pairs + place.at, place, HalfVector<T>{x.words[2], x.words[3]});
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
