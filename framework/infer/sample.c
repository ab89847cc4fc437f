#include "infer/sample.h"

#include <math.h>
#include <stdlib.h>

#include "kernels/random.h"

static int likelier_first(const void *left, const void *right)
{
    const bt_candidate *a = left, *b = right;
    if (a->weight != b->weight)
        return a->weight > b->weight ? -1 : 1;
    return a->token - b->token;
}

int32_t bt_sample(const float *logits, int64_t count, const bt_sampling *sampling, int64_t draw,
                  bt_candidate *scratch)
{
    int32_t best = 0;
    for (int32_t token = 1; token < count; token++)
        best = logits[token] > logits[best] ? token : best;
    if (sampling->temperature == 0)
        return best;

    for (int32_t token = 0; token < count; token++)
        scratch[token] =
            (bt_candidate){exp((logits[token] - logits[best]) / sampling->temperature), token};
    bool keeps_k = sampling->top_k > 0 && sampling->top_k < count;
    if (keeps_k || sampling->top_p < 1)
        qsort(scratch, (size_t)count, sizeof *scratch, likelier_first);
    count = keeps_k ? sampling->top_k : count;
    double total = 0;
    for (int64_t i = 0; i < count; i++)
        total += scratch[i].weight;
    double wanted = sampling->top_p * total;
    while (sampling->top_p < 1 && count > 1 && total - scratch[count - 1].weight >= wanted)
        total -= scratch[--count].weight;
    double mark = total * 0x1p-53 * (double)(bt_random_key(sampling->seed, (uint64_t)draw) >> 11);
    for (int64_t i = 0; i < count; i++)
        if ((mark -= scratch[i].weight) < 0)
            return scratch[i].token;
    return best;
}
