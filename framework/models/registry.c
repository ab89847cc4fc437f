#include <stddef.h>
#include <string.h>

#include "blutrain/model.h"

static const struct {
    const char *name;
    bt_architecture *build;
} architectures[] = {
    {"gpt2", bt_gpt2},
    {"llama", bt_llama},
    {"moe", bt_llama},
};

bt_architecture *bt_architecture_find(const char *name)
{
    for (size_t i = 0; i < sizeof architectures / sizeof *architectures; i++)
        if (strcmp(architectures[i].name, name) == 0)
            return architectures[i].build;
    return NULL;
}
