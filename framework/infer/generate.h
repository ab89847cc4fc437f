/* Continuing a text with a stored model. */
#ifndef BT_INFER_GENERATE_H
#define BT_INFER_GENERATE_H

#include "base/error.h"
#include "infer/sample.h"
#include "spec/spec.h"

typedef struct {
    const char *model; /* as bt_history_open_model() takes it */
    const char *prompt;
    bool chat;          /* the prompt is the user's turn, */
    const char *system; /* after this one, unless it is NULL */
    int64_t max_tokens;
    bt_sampling sampling;
    bt_spec_device device;

    /* Gets each new token as it is chosen. Its bytes need not end on a whole character. */
    bt_status (*on_token)(void *listener, int32_t token, const char *bytes, size_t length,
                          bt_error *err);
    void *listener;
} bt_generation;

/* Stops after max_tokens, or at the end of a document or a turn. When the text outgrows the length
 * that the model was trained on, it goes on from the later half. */
bt_status bt_generate(const bt_generation *request, bt_error *err);

#endif
