#include "data/fields.h"

#include <xxhash.h>

static const char *const names[BT_FIELD_COUNT] = {"text",
                                                  "prompt",
                                                  "completion",
                                                  "messages",
                                                  "conversations",
                                                  "system",
                                                  "tools",
                                                  "chat_template_kwargs",
                                                  "instruction",
                                                  "input",
                                                  "output",
                                                  "history",
                                                  "input_ids",
                                                  "labels",
                                                  "attention_mask",
                                                  "completion_mask",
                                                  "assistant_masks",
                                                  "chosen",
                                                  "rejected",
                                                  "chosen_messages",
                                                  "rejected_messages",
                                                  "weight"};

bt_status bt_fields_read(const char *const *words, size_t count, bt_fields *fields, bt_error *err)
{
    *fields = (bt_fields){0};
    for (size_t i = 0; i < count; i++) {
        size_t length = strcspn(words[i], "="), field = 0;
        while (field < BT_FIELD_COUNT && !bt_var_is(bt_var_string(words[i], length), names[field]))
            field++;
        if (field == BT_FIELD_COUNT || !words[i][length] || !words[i][length + 1])
            return BT_FAIL(err, BT_BAD_INPUT,
                           "data.fields: '%.100s' gives no column to a part of a row; the parts "
                           "are text, prompt, completion, messages, conversations, system, tools, "
                           "instruction, input, output, input_ids, labels, chosen and rejected",
                           words[i]);
        fields->columns[field] = words[i] + length + 1;
    }
    return BT_OK;
}

const char *bt_fields_column(const bt_fields *fields, bt_row_field field)
{
    if (fields && fields->columns[field])
        return fields->columns[field];
    for (size_t other = 0; fields && other < BT_FIELD_COUNT; other++)
        if (fields->columns[other] && strcmp(fields->columns[other], names[field]) == 0)
            return NULL;
    return names[field];
}

uint64_t bt_fields_identity(const bt_fields *fields)
{
    uint64_t hash = fields && fields->of_prompts;
    for (size_t field = 0; fields && field < BT_FIELD_COUNT; field++) {
        if (!fields->columns[field])
            continue;
        hash = XXH3_64bits_withSeed(names[field], strlen(names[field]), hash);
        hash = XXH3_64bits_withSeed(fields->columns[field], strlen(fields->columns[field]), hash);
    }
    return hash;
}
