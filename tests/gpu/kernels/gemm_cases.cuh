/* The GEMMs that the benchmark checks and times. */
#ifndef BT_TESTS_GPU_KERNELS_GEMM_CASES_CUH
#define BT_TESTS_GPU_KERNELS_GEMM_CASES_CUH

#include <string>
#include <vector>

#include "kernels/kernels.h"

enum Precision { BF16, TF32, FP32, FP8 };
constexpr const char *PRECISION_NAMES[] = {"bf16", "tf32", "fp32", "fp8"};

enum Layout { FORWARD, DX, DW };
constexpr const char *LAYOUT_NAMES[] = {"forward", "dx", "dw"};

/* IN_PLACE makes the output its own addend, or the saved input of its gradient. */
enum Extra { BIAS = 1, RESIDUAL = 2, ACTIVATION = 4, IN_PLACE = 8, A_SUMS = 16 };

struct Case {
    const char *name;
    Precision precision;
    Layout layout;
    int64_t m, n, k;
    int extras = 0;
    bt_activate function = BT_ACTIVATE_GELU_TANH;
    int workers = 0; /* a limit, which marks the case as one to check only */

    bt_real type() const
    {
        return precision == BF16 || precision == FP8 ? BT_REAL_BF16 : BT_REAL_F32;
    }
};

struct Layer {
    const char *name;
    int64_t tokens, in, out;
    int forward = 0, dx = 0, dw = 0; /* extras */
    bt_activate function = BT_ACTIVATE_GELU_TANH;
};

inline void add_layers(std::vector<Case> &cases, Precision precision, std::vector<Layer> layers)
{
    for (const Layer &l : layers) {
        cases.push_back({l.name, precision, FORWARD, l.tokens, l.out, l.in, l.forward, l.function});
        cases.push_back({l.name, precision, DX, l.tokens, l.in, l.out, l.dx, l.function});
        cases.push_back({l.name, precision, DW, l.out, l.in, l.tokens, l.dw, l.function});
    }
}

inline void add_table(std::vector<Case> &cases, Precision precision)
{
    add_layers(cases, precision,
               {{"table", 32768, 768, 2304},
                {"table", 32768, 768, 768},
                {"table", 32768, 768, 3072},
                {"table", 32768, 3072, 768},
                {"table", 32768, 768, 50304}});
    if (precision == BF16)
        add_layers(cases, precision, {{"table", 16384, 2048, 16384}, {"table", 16384, 8192, 2048}});
}

inline void add_gpt2(std::vector<Case> &cases, Precision precision)
{
    add_layers(cases, precision,
               {{"gpt2 qkv", 32768, 768, 2304, BIAS, 0, IN_PLACE | A_SUMS},
                {"gpt2 out", 32768, 768, 768, BIAS | RESIDUAL, 0, IN_PLACE | A_SUMS},
                {"gpt2 up", 32768, 768, 3072, BIAS | ACTIVATION, 0, IN_PLACE | A_SUMS},
                {"gpt2 down", 32768, 3072, 768, BIAS | RESIDUAL, ACTIVATION, IN_PLACE | A_SUMS},
                {"gpt2 head", 5632, 768, 50257, 0, 0, IN_PLACE}});
}

inline void add_llama(std::vector<Case> &cases, Precision precision)
{
    add_layers(
        cases, precision,
        {{"llama qkv", 8192, 2048, 3072, 0, 0, IN_PLACE},
         {"llama out", 8192, 2048, 2048, RESIDUAL, 0, IN_PLACE},
         {"llama up", 8192, 2048, 16384, ACTIVATION, 0, IN_PLACE, BT_ACTIVATE_SWIGLU},
         {"llama down", 8192, 8192, 2048, RESIDUAL, ACTIVATION, IN_PLACE, BT_ACTIVATE_SWIGLU},
         {"llama head", 4096, 2048, 128256, 0, 0, IN_PLACE}});
}

/* With few workers a cluster takes several tiles. The weight gradients with a long k are split:
 * into slices alone, with spare clusters, and after whole waves. */
inline void add_edges(std::vector<Case> &cases, Precision precision)
{
    auto add = [&](Layout layout, int64_t m, int64_t n, int64_t k, int extras, int workers,
                   bt_activate function = BT_ACTIVATE_GELU_TANH) {
        if (precision == FP32) { /* smaller ones are left to the library */
            m += 256;
            k += 512;
        }
        cases.push_back({"edge", precision, layout, m, n, k, extras, function, workers});
    };
    for (Layout layout : {FORWARD, DX, DW}) {
        int sums = layout == DW ? A_SUMS : 0;
        add(layout, 1, 1, 1, BIAS | sums, 2);
        add(layout, 257, 264, 40, 0, 2);
        add(layout, 300, 517, 333, BIAS | RESIDUAL | sums, 4);
        add(layout, 129, 520, 70, IN_PLACE | sums, 2);
    }
    for (bt_activate function : {BT_ACTIVATE_GELU_TANH, BT_ACTIVATE_SWIGLU}) {
        add(FORWARD, 131, 392, 200, BIAS | ACTIVATION, 2, function);
        add(DX, 131, 392, 200, ACTIVATION | IN_PLACE, 2, function);
    }
    if (precision == BF16) {
        add(FORWARD, 131, 400, 200, BIAS | ACTIVATION, 2, BT_ACTIVATE_GEGLU_TANH);
        add(DX, 131, 400, 200, ACTIVATION | IN_PLACE, 2, BT_ACTIVATE_GEGLU_TANH);
        add(DX, 600, 520, 1300, ACTIVATION, 4, BT_ACTIVATE_SWIGLU);
    }
    add(DW, 700, 132, 4001, IN_PLACE, 10);
    add(DW, 515, 520, 130, IN_PLACE | BIAS, 2);
    add(DW, 77, 40, 2500, A_SUMS, 8);
    add(DW, 700, 132, 4001, IN_PLACE | A_SUMS, 10);
    add(DW, 515, 260, 2200, RESIDUAL | A_SUMS, 10);
}

inline bool add_group(std::vector<Case> &cases, const std::string &name)
{
    size_t before = cases.size();
    for (Precision precision : {BF16, TF32, FP32}) {
        std::string suffix = precision == BF16 ? "" : std::string("-") + PRECISION_NAMES[precision];
        if (name == "edges" + suffix)
            add_edges(cases, precision);
        if (name == "table" + suffix)
            add_table(cases, precision);
        if (name == "gpt2" + suffix)
            add_gpt2(cases, precision);
    }
    if (name == "llama" || name == "llama-fp8")
        add_llama(cases, name == "llama" ? BF16 : FP8);
    return cases.size() > before;
}

#endif
