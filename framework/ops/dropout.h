/* What the ops that drop elements share. Their first two attributes are "rate:real site:integer".
 */
#ifndef BT_OPS_DROPOUT_H
#define BT_OPS_DROPOUT_H

#include "ops/ops.h"

enum { BT_DROPOUT_RATE, BT_DROPOUT_SITE };

/* Sets the node's attributes for the dropout `name` in the current scope, and returns the keys
 * that it needs as an operand: BT_NONE if nothing is dropped. */
bt_value bt_dropout_prepare(bt_graph *g, bt_node *node, const char *name, double rate);

/* Offsets a shard's random numbers to those that the whole tensor has from `line` on. */
void bt_dropout_start_at(bt_node *node, uint64_t line);

bt_dropout_mask bt_dropout_mask_of(const bt_call *call, int keys_operand);

#endif
