/* The parts that a row's columns can play, and data.fields, which says which column plays which. */
#ifndef BT_DATA_FIELDS_H
#define BT_DATA_FIELDS_H

#include "base/error.h"
#include "base/variant.h"

typedef enum {
    BT_FIELD_TEXT,
    BT_FIELD_PROMPT,
    BT_FIELD_COMPLETION,
    BT_FIELD_MESSAGES,
    BT_FIELD_CONVERSATIONS,
    BT_FIELD_SYSTEM,
    BT_FIELD_TOOLS,
    BT_FIELD_TEMPLATE_KWARGS,
    BT_FIELD_INSTRUCTION,
    BT_FIELD_INPUT,
    BT_FIELD_OUTPUT,
    BT_FIELD_HISTORY,
    BT_FIELD_INPUT_IDS,
    BT_FIELD_LABELS,
    BT_FIELD_ATTENTION_MASK,
    BT_FIELD_COMPLETION_MASK,
    BT_FIELD_ASSISTANT_MASKS,
    BT_FIELD_CHOSEN,
    BT_FIELD_REJECTED,
    BT_FIELD_CHOSEN_MESSAGES,
    BT_FIELD_REJECTED_MESSAGES,
    BT_FIELD_WEIGHT,
    BT_FIELD_COUNT,
} bt_row_field;

/* As {0}, each part is in the column of its own name. The strings are borrowed. */
typedef struct {
    const char *columns[BT_FIELD_COUNT];
    bool of_prompts; /* each row gives a prompt to complete, and is kept whole for the reward */
} bt_fields;

/* Each word is PART=COLUMN. */
bt_status bt_fields_read(const char *const *words, size_t count, bt_fields *fields, bt_error *err);

/* NULL for a part whose usual column has been given to another. `fields` may be NULL in all of
 * these. */
const char *bt_fields_column(const bt_fields *fields, bt_row_field field);

/* 0 where no column was chosen, and the rows are no prompts. */
uint64_t bt_fields_identity(const bt_fields *fields);

#endif
