#include "state/weight_rules.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const char *bt_weight_rule_match(const bt_weight_rule *rule, const char *parameter, long *layer)
{
    for (const char *pattern = rule->parameter; *pattern; pattern++) {
        char *end;
        if (*pattern == '#') {
            *layer = strtol(parameter, &end, 10);
            parameter = end;
        } else if (*pattern != *parameter++) {
            return NULL;
        }
    }
    return *parameter == '.' && !strchr(parameter + 1, '.') ? parameter + 1 : NULL;
}

void bt_weight_rule_spell(const char *pattern, long layer, long expert, const char *word,
                          char *name, size_t size)
{
    for (const char *end = name + size - sizeof "-9223372036854775808"; *pattern && name < end;
         pattern++) {
        if (*pattern == '#' || *pattern == '@')
            name += sprintf(name, "%ld", *pattern == '#' ? layer : expert);
        else if (*pattern == '*')
            name += sprintf(name, "%s", strcmp(word, "bias") == 0 ? word : "weight");
        else
            *name++ = *pattern;
    }
    *name = '\0';
}

bt_range bt_weight_rule_range(const bt_weight_rule *rule, size_t index, int64_t unit,
                              int64_t members)
{
    const bt_range range = rule->ranges[index];
    if (!range.first && !range.end)
        return range;
    return (bt_range){(int)(range.first * unit + (range.first < 0 ? members : 0)),
                      (int)(range.end * unit + (range.end <= 0 ? members : 0))};
}
