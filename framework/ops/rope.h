/* What the ops that have RoPE fused in share with RoPE's own. */
#ifndef BT_OPS_ROPE_H
#define BT_OPS_ROPE_H

#include "ops/ops.h"

enum { BT_ROPE_QKV, BT_ROPE_POSITIONS, BT_ROPE_QUERY_WEIGHT, BT_ROPE_KEY_WEIGHT };
enum { BT_ROPE_INVERSE, BT_ROPE_EPSILON = BT_ROPE_INVERSE, BT_ROPE_TABLE, BT_ROPE_ROTATED };

/* All but the pointers and the direction. `settings` are a node's attributes for the table and for
 * the members that rotate, and `tokens` the letters of its rows. Its heads are "hmd". */
bt_rope_args bt_rope_args_of(const bt_call *call, const bt_attribute *settings, const char *tokens);

#endif
