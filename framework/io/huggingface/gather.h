/* Rows of a Hugging Face tensor, from a checkpoint of any layout, with LoRA's change merged in. */
#ifndef BT_IO_HUGGINGFACE_GATHER_H
#define BT_IO_HUGGINGFACE_GATHER_H

#include "io/checkpoint/checkpoint.h"
#include "io/huggingface/names.h"
#include "state/adapters.h"

typedef BT_ARRAY(float) bt_floats;

typedef struct {
    bt_checkpoint_reader reader;
    bt_graph *model;
    bt_floats weights;
    const bt_graph_io *adapted; /* the weight whose adapters these are */
    bt_adapters adapters;
    bt_floats lora_a[BT_LORA_MODULES_MAX], lora_b[BT_LORA_MODULES_MAX];
} bt_gatherer;

/* The checkpoint is borrowed. The caller closes the gatherer either way. */
bt_status bt_gatherer_open(const bt_checkpoint *checkpoint, bt_gatherer *gatherer, bt_error *err);
void bt_gatherer_close(bt_gatherer *gatherer); /* accepts {0} */

/* Writes the rows in the order of storing. They are zero if the model lacks the parameter. */
bt_status bt_gather_rows(bt_gatherer *gatherer, const char *parameter, const bt_hf_tensor *tensor,
                         int64_t first, int64_t rows, float *out, bt_error *err);

#endif
