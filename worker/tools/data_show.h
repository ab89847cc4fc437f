/* `bt data inspect --show`: a file's first examples as they are trained on. */
#ifndef BT_WORKER_TOOLS_DATA_SHOW_H
#define BT_WORKER_TOOLS_DATA_SHOW_H

#include "data/corpus.h"

/* Sets "shown" in the description of the one file: for each example its "line", "ids", "labels"
 * (-100 where masked), and its text in "parts", each with "text" and "unmasked". */
bt_status bt_examples_describe(bt_documents file, bt_bare_format bare, size_t count,
                               json_t *description, bt_error *err);

/* Prints what that has set, if anything. */
void bt_examples_print(const json_t *description);

#endif
