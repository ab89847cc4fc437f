/* The products that the benchmark checks and times. */
#ifndef BT_TESTS_BENCH_GEMM_CASES_CUH
#define BT_TESTS_BENCH_GEMM_CASES_CUH

#include <string>
#include <vector>

#include "kernels/kernels.h"

enum Layout { FORWARD, DX, DW };
constexpr const char *LAYOUT_NAMES[] = {"forward", "dx", "dw"};

/* IN_PLACE makes the output its own addend, or the saved input of its gradient. */
enum Extra { BIAS = 1, RESIDUAL = 2, ACTIVATION = 4, IN_PLACE = 8, A_SUMS = 16 };

struct Case {
    const char *name;
    bt_real type;
    Layout layout;
    int64_t m, n, k;
    int extras = 0;
    bt_activate function = BT_ACTIVATE_GELU_TANH;
    int workers = 0; /* a limit, which marks the case as one to check only */
};

struct Layer {
    const char *name;
    int64_t tokens, in, out;
    int forward = 0, dx = 0, dw = 0; /* extras */
    bt_activate function = BT_ACTIVATE_GELU_TANH;
};

inline void add_layers(std::vector<Case> &cases, bt_real type, std::vector<Layer> layers)
{
    for (const Layer &l : layers) {
        cases.push_back({l.name, type, FORWARD, l.tokens, l.out, l.in, l.forward, l.function});
        cases.push_back({l.name, type, DX, l.tokens, l.in, l.out, l.dx, l.function});
        cases.push_back({l.name, type, DW, l.out, l.in, l.tokens, l.dw, l.function});
    }
}

inline void add_table(std::vector<Case> &cases, bt_real type)
{
    add_layers(cases, type,
               {{"table", 32768, 768, 2304},
                {"table", 32768, 768, 768},
                {"table", 32768, 768, 3072},
                {"table", 32768, 3072, 768},
                {"table", 32768, 768, 50304}});
    if (type == BT_REAL_BF16)
        add_layers(cases, type, {{"table", 16384, 2048, 16384}, {"table", 16384, 8192, 2048}});
}

inline void add_gpt2(std::vector<Case> &cases, bt_real type)
{
    add_layers(cases, type,
               {{"gpt2 qkv", 32768, 768, 2304, BIAS, 0, IN_PLACE | A_SUMS},
                {"gpt2 out", 32768, 768, 768, BIAS | RESIDUAL, 0, IN_PLACE | A_SUMS},
                {"gpt2 up", 32768, 768, 3072, BIAS | ACTIVATION, 0, IN_PLACE | A_SUMS},
                {"gpt2 down", 32768, 3072, 768, BIAS | RESIDUAL, ACTIVATION, IN_PLACE | A_SUMS},
                {"gpt2 head", 5632, 768, 50257, 0, 0, IN_PLACE}});
}

inline void add_llama(std::vector<Case> &cases)
{
    add_layers(
        cases, BT_REAL_BF16,
        {{"llama qkv", 8192, 2048, 3072, 0, 0, IN_PLACE},
         {"llama out", 8192, 2048, 2048, RESIDUAL, 0, IN_PLACE},
         {"llama up", 8192, 2048, 16384, ACTIVATION, 0, IN_PLACE, BT_ACTIVATE_SWIGLU},
         {"llama down", 8192, 8192, 2048, RESIDUAL, ACTIVATION, IN_PLACE, BT_ACTIVATE_SWIGLU},
         {"llama head", 4096, 2048, 128256, 0, 0, IN_PLACE}});
}

/* With few workers a cluster takes several tiles. The weight gradients with a long k are split:
 * into slices alone, with spare clusters, and after whole waves. */
inline void add_edges(std::vector<Case> &cases, bt_real type)
{
    auto add = [&](Layout layout, int64_t m, int64_t n, int64_t k, int extras, int workers,
                   bt_activate function = BT_ACTIVATE_GELU_TANH) {
        cases.push_back({"edge", type, layout, m, n, k, extras, function, workers});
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
    add(DW, 77, 40, 2500, A_SUMS, 8);
    add(DW, 700, 132, 4001, IN_PLACE | A_SUMS, 10);
    add(DW, 515, 260, 2200, RESIDUAL | A_SUMS, 10);
}

inline bool add_group(std::vector<Case> &cases, const std::string &name)
{
    size_t before = cases.size();
    if (name == "edges")
        add_edges(cases, BT_REAL_BF16);
    if (name == "edges-tf32")
        add_edges(cases, BT_REAL_F32);
    if (name == "table-tf32")
        add_table(cases, BT_REAL_F32);
    if (name == "gpt2-tf32")
        add_gpt2(cases, BT_REAL_F32);
    if (name == "table")
        add_table(cases, BT_REAL_BF16);
    if (name == "gpt2")
        add_gpt2(cases, BT_REAL_BF16);
    if (name == "llama")
        add_llama(cases);
    return cases.size() > before;
}

#endif
