/* Inference with a trained classifier, on one device. */
#ifndef BT_INFER_CLASSIFIER_H
#define BT_INFER_CLASSIFIER_H

#include "io/checkpoint/checkpoint.h"
#include "tabular/table.h"

typedef struct {
    int64_t rows, features, classes;
    float *inputs;        /* [rows, features], which the caller fills */
    float *probabilities; /* [rows, classes] */

    bt_device *device;
    bt_program *program;
    bt_executable *executable;
    bt_store store;
    void *arenas[BT_ARENA_COUNT];
    bt_tensor device_inputs, logits;
} bt_classifier;

/* Opens it for `rows` at a time, in fp32. The device is borrowed. The caller closes it either
 * way. */
bt_status bt_classifier_open(const bt_checkpoint *checkpoint, bt_device *device, int64_t rows,
                             bt_classifier *classifier, bt_error *err);
void bt_classifier_close(bt_classifier *classifier); /* accepts {0} */

bt_status bt_classifier_run(const bt_classifier *classifier, bt_error *err);

/* The likeliest class of a row that was run. */
int64_t bt_classifier_choice(const bt_classifier *classifier, int64_t row);

/* Adds each validation row to confusion[its class][the predicted class]. */
bt_status bt_classifier_confusion_matrix(const bt_classifier *classifier, const bt_row_table *table,
                                         int64_t *confusion, bt_error *err);

#endif
