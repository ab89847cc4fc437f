/* Times the CPU product against OpenBLAS on the same threads, alternating. Prints JSON lines of the
 * least, median and greatest GFLOP/s.
 *
 *     cpu_gemm [LIBRARY]      default: libopenblas.so.0; threads: OMP_NUM_THREADS
 *
 * Use OpenBLAS's OpenMP build: the idle threads of the other spin while ours work. */
#include <dlfcn.h>
#include <math.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/kernels.h"

enum { ROW_MAJOR = 101, PLAIN = 111, TRANSPOSED = 112, ROUNDS = 7 };

typedef void peer_gemm(int order, int a_form, int b_form, int m, int n, int k, float alpha,
                       const float *a, int a_stride, const float *b, int b_stride, float beta,
                       float *c, int c_stride);

static const struct {
    int tokens, inputs, outputs;
} LAYERS[] = {
    {768, 128, 384}, {768, 512, 128}, {2048, 384, 1536}, {1024, 768, 2304}, {1024, 3072, 768}};

static float *random_floats(int64_t count, const bt_launch *launch)
{
    float *data = aligned_alloc(64, bt_round_up(count, 16) * sizeof(float));
    bt_cpu_fill(&(bt_fill_args){.count = count, .std = 1, .key = count, .y = data}, launch);
    return data;
}

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double print_rates(const char *name, double rates[ROUNDS])
{
    qsort(rates, ROUNDS, sizeof *rates, ascending);
    printf(", \"%s\": [%.1f, %.1f, %.1f]", name, rates[0], rates[ROUNDS / 2], rates[ROUNDS - 1]);
    return rates[ROUNDS / 2];
}

/* Returns whether the two agree. */
static bool compare(const char *pass, int m, int n, int k, bool a_k_major, bool b_k_major,
                    peer_gemm *peer, const bt_launch *launch)
{
    float *a = random_floats(m * k, launch), *b = random_floats(n * k, launch);
    float *ours = random_floats(m * n, launch), *theirs = random_floats(m * n, launch);
    const bt_gemm_args args = {.m = m,
                               .n = n,
                               .k = k,
                               .a = {a, a_k_major ? k : m, a_k_major},
                               .b = {b, b_k_major ? k : n, b_k_major},
                               .out = ours,
                               .out_stride = n};
    const double billions = 2e-9 * m * n * k;
    const int repeats = 1 + (int)(launch->workers * 0.5 / billions);
    double our_rates[ROUNDS], their_rates[ROUNDS], difference = 0;
    for (int round = 0; round < ROUNDS; round++) {
        const double start = omp_get_wtime();
        for (int i = 0; i < repeats; i++)
            bt_cpu_gemm(&args, launch);
        const double middle = omp_get_wtime();
        for (int i = 0; i < repeats; i++)
            peer(ROW_MAJOR, a_k_major ? PLAIN : TRANSPOSED, b_k_major ? TRANSPOSED : PLAIN, m, n, k,
                 1, a, args.a.stride, b, args.b.stride, 0, theirs, n);
        their_rates[round] = repeats * billions / (omp_get_wtime() - middle);
        our_rates[round] = repeats * billions / (middle - start);
    }
    for (int i = 0; i < m * n; i++)
        difference += fabsf(ours[i] - theirs[i]) / (m * n * sqrt(k));

    printf("{\"isa\": \"%s\", \"threads\": %d, \"pass\": \"%s\", \"mnk\": [%d, %d, %d]",
           bt_cpu_instruction_set(), launch->workers, pass, m, n, k);
    const double median = print_rates("blutrain", our_rates);
    printf(", \"ratio\": %.2f}\n", median / print_rates("openblas", their_rates));
    free(a);
    free(b);
    free(ours);
    free(theirs);
    return difference < 1e-5;
}

int main(int count, char **words)
{
    /* A new processor, or a site's setting, could leave OpenBLAS narrower vectors than ours. */
    if (strcmp(bt_cpu_instruction_set(), "avx512") == 0)
        setenv("OPENBLAS_CORETYPE", "SkylakeX", 1);
    void *library = dlopen(count > 1 ? words[1] : "libopenblas.so.0", RTLD_NOW);
    peer_gemm *peer = library ? (peer_gemm *)dlsym(library, "cblas_sgemm") : NULL;
    if (!peer) {
        fprintf(stderr, "cpu_gemm: %s\nInstall libopenblas0-openmp, or name the library.\n",
                dlerror());
        return 2;
    }
    bt_launch launch = {.workers = omp_get_max_threads()};
    launch.scratch = aligned_alloc(256, bt_scratch_bytes(BT_TARGET_CPU, launch.workers));
    bool agree = true;
    for (size_t i = 0; i < sizeof LAYERS / sizeof *LAYERS; i++) {
        const int tokens = LAYERS[i].tokens, inputs = LAYERS[i].inputs, outputs = LAYERS[i].outputs;
        agree &= compare("forward", tokens, outputs, inputs, true, true, peer, &launch);
        agree &= compare("dx", tokens, inputs, outputs, true, false, peer, &launch);
        agree &= compare("dw", outputs, inputs, tokens, false, false, peer, &launch);
    }
    free(launch.scratch);
    if (!agree)
        fputs("cpu_gemm: the two products differ\n", stderr);
    return !agree;
}
