/* What stands for a family of model.library in a spec. It has llama's fields and defaults. */
#include <string.h>

#include "models/released.h"

const bt_family bt_family_library = {sizeof(bt_family), "library", .fields = {bt_released_fields},
                                     .settle = bt_llama_settle};

bt_architecture *bt_architecture_find(const char *name)
{
    if (strcmp(name, "gpt2") == 0)
        return bt_gpt2;
    return strcmp(name, "llama") == 0 || strcmp(name, "moe") == 0 ? bt_llama : NULL;
}
