/* The tensors of a model's PEFT adapter, and where each lies in our parameters. */
#ifndef BT_IO_HUGGINGFACE_PEFT_TENSORS_H
#define BT_IO_HUGGINGFACE_PEFT_TENSORS_H

#include "io/huggingface/names.h"
#include "state/adapters.h"
#include "state/model.h"

typedef struct {
    char name[192];
    bt_shape shape;
    enum { BT_PEFT_A, BT_PEFT_B, BT_PEFT_TRAINED } kind;
    const bt_graph_io *parameter, *weight; /* ours, and the one that it adapts */
    bt_adapter adapter;                    /* of a trained module, only its path */
    bt_hf_tensor module;                   /* the weight as transformers has it */
    bool is_copy;                          /* the head of a tied model, which files may leave out */
} bt_peft_tensor;

typedef struct {
    bt_model model;
    bt_graph *graph;
    bt_hf_tensors mapped;
    BT_ARRAY(bt_peft_tensor) tensors; /* those of one parameter follow each other */
} bt_peft_layout;

/* The spec is borrowed. The caller closes the layout either way. */
bt_status bt_peft_layout_open(const bt_spec_model *spec, bt_peft_layout *layout, bt_error *err);
void bt_peft_layout_close(bt_peft_layout *layout); /* accepts {0} */

/* The index in our parameter of the tensor's element. */
int64_t bt_peft_element(const bt_peft_tensor *tensor, int64_t index);

#endif
