/* The patterns and ranges of a family's weight rules. */
#ifndef BT_STATE_WEIGHT_RULES_H
#define BT_STATE_WEIGHT_RULES_H

#include "blutrain/model.h"

/* If the rule is for that parameter, sets its layer and returns its name's last word; else NULL. */
const char *bt_weight_rule_match(const bt_weight_rule *rule, const char *parameter, long *layer);

/* Writes the name that a rule's `tensor` stands for. `word` is the parameter's last. */
void bt_weight_rule_spell(const char *pattern, long layer, long expert, const char *word,
                          char *name, size_t size);

/* That range of the rule, which counts in units, in a dim of `members`, with neither end negative.
 * It is empty if the rule has no more. */
bt_range bt_weight_rule_range(const bt_weight_rule *rule, size_t index, int64_t unit,
                              int64_t members);

#endif
