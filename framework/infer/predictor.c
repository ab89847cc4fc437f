#include "infer/predictor.h"

#include <math.h>

#include "base/array.h"
#include "kernels/random.h"

/* The learning rate, and the number of examples in the running mean. */
static const float rate = 0.4f, memory = 200;
static const float first_guess = 32;

static void add(bt_features *features, uint64_t kind, uint64_t value)
{
    uint16_t index = (uint16_t)bt_random_key(bt_random_key(0, kind), value);
    for (int i = 0; i < features->count; i++)
        if (features->indices[i] == index)
            return;
    features->indices[features->count++] = index;
}

bt_features bt_features_of(const int32_t *prompt, int32_t length, int32_t max_tokens)
{
    enum { LIMIT, LENGTH, PAIR };
    bt_features features = {0};
    add(&features, LIMIT, (uint64_t)max_tokens);
    add(&features, LENGTH, (uint64_t)(2 * log2(length)));
    for (int32_t i = 0; i < length; i++)
        if (i < BT_FEATURE_TOKENS || i >= length - BT_FEATURE_TOKENS)
            add(&features, PAIR + (uint64_t)(i > 0 ? prompt[i - 1] + 1 : 0), (uint64_t)prompt[i]);
    return features;
}

static float logarithm_for(const bt_predictor *predictor, const bt_features *features)
{
    float sum = predictor->examples > 0 ? predictor->mean : logf(first_guess);
    for (int i = 0; i < features->count; i++)
        sum += predictor->weights[features->indices[i]];
    return sum;
}

double bt_predictor_predict(const bt_predictor *predictor, const bt_features *features)
{
    return exp((double)logarithm_for(predictor, features));
}

void bt_predictor_train(bt_predictor *predictor, const bt_features *features, int32_t length)
{
    float logarithm = logf((float)BT_MAX(length, 1));
    predictor->examples++;
    predictor->mean += (logarithm - predictor->mean) / fminf((float)predictor->examples, memory);
    float change = rate * (logarithm - logarithm_for(predictor, features)) / (float)features->count;
    for (int i = 0; i < features->count; i++)
        predictor->weights[features->indices[i]] += change;
}
