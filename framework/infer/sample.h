/* Choosing a token from logits. */
#ifndef BT_INFER_SAMPLE_H
#define BT_INFER_SAMPLE_H

#include <stdint.h>

typedef struct {
    double temperature; /* 0 always takes the likeliest */
    int64_t top_k;      /* 0 for no limit */
    double top_p;       /* the fewest tokens, of those left, with this much of the probability */
    uint64_t seed;
} bt_sampling;

typedef struct {
    double weight;
    int32_t token;
} bt_candidate;

/* The choice depends on the seed and `draw` alone. `scratch` holds `count` candidates. */
int32_t bt_sample(const float *logits, int64_t count, const bt_sampling *sampling, int64_t draw,
                  bt_candidate *scratch);

#endif
