/* Predicts a request's output length from those that have finished: a linear model of the
 * logarithm, over hashed features of the request, trained online. */
#ifndef BT_INFER_PREDICTOR_H
#define BT_INFER_PREDICTOR_H

#include <stdint.h>

enum { BT_FEATURE_TOKENS = 64 };

/* The token bigrams at each end of the prompt, its rough length, and max_tokens. */
typedef struct {
    int count;
    uint16_t indices[2 * BT_FEATURE_TOKENS + 2];
} bt_features;

/* Start it as {0}. */
typedef struct {
    int64_t examples;
    float mean, weights[UINT16_MAX + 1];
} bt_predictor;

bt_features bt_features_of(const int32_t *prompt, int32_t length, int32_t max_tokens);

double bt_predictor_predict(const bt_predictor *predictor, const bt_features *features);
void bt_predictor_train(bt_predictor *predictor, const bt_features *features, int32_t length);

#endif
