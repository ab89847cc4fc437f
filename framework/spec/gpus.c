#include "spec/gpus.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "base/array.h"
#include "base/files.h"

#define GIB 0x1p30

static const struct {
    bt_machine gpu;
    const char *aliases; /* between spaces */
} models[] = {
    {{"h100", 79.1 * GIB, 989e12, 3.35e12, .link_rate = 450e9},
     "h100-80 h100-80gb h100-80gb-hbm3 h100-sxm h100-sxm5 h100-sxm-80gb h100-sxm5-80gb"},
    {{"h100-pcie", 79.1 * GIB, 756e12, 2.0e12, .link_rate = 64e9}, "h100-pcie-80gb h100-80gb-pcie"},
    {{"h100-nvl", 93.1 * GIB, 835e12, 3.9e12, .link_rate = 64e9}, "h100-94gb"},
    {{"h200", 139.8 * GIB, 989e12, 4.8e12, .link_rate = 450e9},
     "h200-141gb h200-sxm h200-sxm-141gb"},
    {{"gh200", 94.5 * GIB, 989e12, 4.0e12, .link_rate = 450e9},
     "gh200-96gb gh200-120gb gh200-480gb"},
    {{"a100", 79.1 * GIB, 312e12, 2.0e12, .link_rate = 300e9},
     "a100-80 a100-80g a100-80gb a100-sxm4-80gb"},
    {{"a100-pcie-80gb", 79.1 * GIB, 312e12, 1.93e12, .link_rate = 32e9}, "a100-80gb-pcie"},
    {{"a100-40", 39.4 * GIB, 312e12, 1.55e12, .link_rate = 300e9},
     "a100-40g a100-40gb a100-sxm4-40gb"},
    {{"a100-pcie-40gb", 39.4 * GIB, 312e12, 1.55e12, .link_rate = 32e9}, "a100-40gb-pcie"},
    {{"l40s", 44.4 * GIB, 362e12, 0.86e12, .link_rate = 32e9}, ""},
    {{"4090", 23.5 * GIB, 165e12, 1.0e12, .link_rate = 32e9}, "rtx4090 rtx-4090"},
};

bt_gpu_name bt_gpu_plain_name(const char *type)
{
    bt_path words = bt_path_format("%s", type), name = {""};
    for (char *c = words.text; *c; c++)
        *c = (char)tolower((unsigned char)*c);
    for (char *rest, *word = strtok_r(words.text, " _-", &rest); word;
         word = strtok_r(NULL, " _-", &rest))
        if (strcmp(word, "nvidia") != 0 && strcmp(word, "geforce") != 0 &&
            strcmp(word, "tesla") != 0)
            name = bt_path_format("%s%s%s", name.text, *name.text ? "-" : "", word);
    bt_gpu_name plain;
    snprintf(plain.text, sizeof plain.text, "%.255s", name.text);
    return plain;
}

const bt_machine *bt_gpu_named(const char *type)
{
    const bt_gpu_name name = bt_gpu_plain_name(type);
    const bt_path wanted = bt_path_format(" %s ", name.text);
    for (size_t i = 0; i < BT_COUNT(models) && *name.text; i++)
        if (strstr(bt_path_format(" %s %s ", models[i].gpu.name, models[i].aliases).text,
                   wanted.text))
            return &models[i].gpu;
    return NULL;
}

bt_gpu_name bt_gpu_names(void)
{
    bt_gpu_name list = {""};
    for (size_t i = 0, length = 0; i < BT_COUNT(models); i++, length = strlen(list.text))
        snprintf(list.text + length, sizeof list.text - length, "%s%s", i ? ", " : "",
                 models[i].gpu.name);
    return list;
}
