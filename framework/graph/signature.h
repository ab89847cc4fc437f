/* Reads an op's signature and attribute list; graph/op.h gives their syntax. */
#ifndef BT_GRAPH_SIGNATURE_H
#define BT_GRAPH_SIGNATURE_H

#include "graph/graph.h"

/* Which of the signature's dims a tensor's dim is. */
typedef struct {
    char letter;
    unsigned char position; /* within the letter's run */
} bt_label;

typedef struct {
    bt_label operand_labels[BT_MAX_OPERANDS][BT_MAX_RANK],
        output_labels[BT_MAX_OUTPUTS][BT_MAX_RANK];
    int outputs;
    bt_type types[BT_MAX_OUTPUTS];
    unsigned optional; /* outputs that need not be computed */
} bt_inference;

/* Checks the node's operands, fills in its extents, and finds the types of its outputs. */
bt_status bt_signature_infer(const bt_graph *g, bt_node *node, bt_inference *out, bt_error *err);

typedef struct {
    char letters[BT_MAX_RANK + 1];
    bt_dtype dtype;
} bt_term;

/* What the signature says of an operand, or of the output BT_RESIDUAL(output). */
bt_term bt_signature_term(const bt_node *node, int slot);

/* A builder writes a node's own signature a tensor at a time. */
void bt_form_add(bt_form *form, const char *letters, bt_dtype dtype);
void bt_form_begin_outputs(bt_form *form);

typedef struct {
    char name[32], kind[16];
} bt_attribute_field;

/* Reads the field at *cursor, which starts as an op's `attributes`. False at the end. */
bool bt_attribute_next(const char **cursor, bt_attribute_field *field);

#endif
