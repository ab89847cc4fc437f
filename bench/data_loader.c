/* Prints the tokens a second that one thread reads from the given token files, in each round. */
#include <stdio.h>

#include "base/clock.h"
#include "base/log.h"
#include "data/dataset.h"

enum { SEQUENCE = 1024, ROUNDS = 5, ROUND_SAMPLES = 50000 };

static bt_status measure(const bt_dataset *dataset, bt_error *err)
{
    int32_t inputs[SEQUENCE], targets[SEQUENCE], positions[SEQUENCE];
    for (int64_t round = 0, sample_index = 0; round < ROUNDS; round++) {
        double started = bt_clock_seconds();
        for (int i = 0; i < ROUND_SAMPLES; i++)
            BT_TRY(err, bt_dataset_read_train(
                            dataset, sample_index++,
                            (bt_sequence){inputs, targets, .positions = positions}, err));
        printf("%.0f\n", ROUND_SAMPLES * SEQUENCE / (bt_clock_seconds() - started));
    }
    return BT_OK;
}

int main(int argc, char **argv)
{
    const bt_dataset_source source = {(const char *const *)argv + 1, .train_count = argc - 1,
                                      .vocab = 50257, .sequence = SEQUENCE, .shuffle = true};
    bt_error err = {0};
    bt_dataset *dataset;
    bt_status status = bt_dataset_open(&source, &dataset, &err);
    if (status == BT_OK)
        status = measure(dataset, &err);
    bt_dataset_close(dataset);
    return status == BT_OK ? BT_EXIT_DONE : bt_error_report(&err);
}
