/* A gated activation whose forward pass saves its slopes: see bt_gemm_args. Beside the wgmmas, an
 * epilogue's warp gets about one instruction in four cycles. The forward GEMM has twice the tiles
 * for the same activations, so it has the time for the slopes that the gradient GEMM lacks. */
#ifndef BT_KERNELS_CUDA_SM90_GEMM_SLOPES_CUH
#define BT_KERNELS_CUDA_SM90_GEMM_SLOPES_CUH

#include "kernels/cuda/sm90/gemm/epilogue.cuh"

namespace bt::sm90::gemm
{

/* These two write the N elements that an epilogue makes of each of the PARTS of a vector of r. */
template <bool TRACKS_AMAX>
struct Bf16Writer {
    AmaxTracker<bf16, TRACKS_AMAX> &amax;
    bf16 *to;

    template <int N, int PARTS>
    BT_DEVICE void write(Place place, const Packed<bf16, N> (&parts)[PARTS]) const
    {
        constexpr int ALL = N * PARTS;
        bf16 *first = to + (ALL < WIDE<bf16> ? place.at / 2 : place.at * 2);
        BT_UNROLL
        for (int i = 0; i < PARTS; i++)
            amax.put(first + i * PIECE_COLUMNS<bf16>, half_of<bf16>(place, i), parts[i]);
    }
};

/* A warp's two rows of a piece share a scale: see block_scales.cuh. */
struct Fp8Writer {
    uint32_t &greatest;
    uint8_t *codes, *exponents;
    int all_rows, columns;

    template <int N, int PARTS>
    BT_DEVICE void write(Place place, const Packed<bf16, N> (&parts)[PARTS]) const
    {
        constexpr int ALL = N * PARTS;
        /* The chain must not start from 0: ptxas 13 turns that, after a product, into a ReLU. */
        Magnitude<bf16> magnitude = {parts[0].words[0]};
        BT_UNROLL
        for (int i = 1; i < ALL / 2; i++)
            asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;"
                : "+r"(magnitude.bits)
                : "r"(parts[i / (N / 2)].words[i % (N / 2)]));
        magnitude.bits = place.inside ? magnitude.bits : 0;
        const uint32_t amax = magnitude.of_warp();
        const BlockScale scale(amax);
        greatest = max(greatest, amax);
        uint8_t *first = codes + (ALL < WIDE<bf16> ? place.at / 2 : place.at * 2);
        BT_UNROLL
        for (int i = 0; i < PARTS; i++) {
            Packed<bf16, N / 2> bytes;
            BT_UNROLL
            for (int word = 0; word < N / 4; word++)
                bytes.words[word] = scale.codes_of(parts[i].words + 2 * word);
            put<KEEP>(reinterpret_cast<bf16 *>(first + i * PIECE_COLUMNS<bf16>),
                      half_of<bf16>(place, i), bytes);
        }
        const uint32_t piece = uint32_t(columns - place.columns) / PIECE_COLUMNS<bf16>;
        /* A branch here would keep the compiler from interleaving the steps. */
        asm volatile(
            "{ .reg .pred inside; setp.ne.b32 inside, %2, 0; @inside st.global.u8 [%0], %1; }" ::
                "l"(exponents + piece * all_rows + place.row),
            "r"(scale.exponent), "r"(int{place.inside}));
    }
};

template <bt_activate FUNCTION, typename Writer>
struct GatedWithSlopes : WithoutInput {
    Writer activated;
    bf16 *slopes;

    BT_DEVICE void finish(Place place, Vector<bf16> r, Nothing) const
    {
        const Floats<8> pairs = r.unpack(),
                        own = gated_gradient<bf16, 8>(FUNCTION, 0, pairs, {1, 1, 1, 1});
        put<STREAM>(slopes + place.at, place, pack<bf16>(own));
        const HalfVector<bf16> y[] = {pack<bf16>(gated<bf16>(FUNCTION, 0, pairs))};
        activated.write(place, y);
    }
};

template <typename Writer>
struct GradientFromSlopes {
    static constexpr bool IN_HALVES = true;
    Writer out;
    const bf16 *slopes;

    BT_DEVICE Pairs<bf16> fetch(Place place) const
    {
        return Pairs<bf16>::of(slopes, place);
    }

    BT_DEVICE void finish(Place place, Vector<bf16> r, Pairs<bf16> x) const
    {
        BT_UNROLL
        for (int i = 0; i < WIDE<bf16>; i++) {
            auto &pair = reinterpret_cast<__nv_bfloat162 &>(x.halves[i / 4].words[i % 4]);
            const auto dy = reinterpret_cast<const __nv_bfloat162 &>(r.words[i / 2]);
            pair *= i % 2 ? __high2bfloat162(dy) : __low2bfloat162(dy);
        }
        out.write(place, x.halves);
    }
};

} // namespace bt::sm90::gemm

#endif
