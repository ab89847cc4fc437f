#include "base/data_folder.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#define COMPRESSED "?(.gz|.zst|.zstd)"

static const char *const kinds[] = {"*.npy", "*.parquet", "*.@(jsonl|ndjson|json)" COMPRESSED,
                                    "*.txt" COMPRESSED, "*.@(bin|idx)"};
static const char not_data[] = "@(.*|progress-*.json|dataset_info?(s).json|README*|LICEN[CS]E*)";

static bool matches(const char *pattern, const char *name)
{
    return fnmatch(pattern, name, FNM_EXTMATCH | FNM_CASEFOLD) == 0;
}

static int by_name(const void *a, const void *b)
{
    return strcmp(*(char *const *)a, *(char *const *)b);
}

static bt_status choose_files(const char *folder, bt_names_list *names, bt_names_list *paths,
                              bt_error *err)
{
    if (names->count)
        qsort(names->items, names->count, sizeof *names->items, by_name);
    bool has_shards = false;
    BT_EACH(name, *names)
        has_shards |= matches("progress-[0-9]*.json", *name);
    const char *first = NULL, *kind = NULL;
    BT_EACH(name, *names) {
        size_t own = 0;
        while (own < BT_COUNT(kinds) && !matches(kinds[own], *name))
            own++;
        if (own == BT_COUNT(kinds) || matches(not_data, *name) ||
            (has_shards && !matches("shard-*.npy", *name)))
            continue;
        if (kind && kind != kinds[own])
            return BT_FAIL(err, BT_BAD_INPUT,
                           "%s holds files of several kinds, such as %s and %s; name those of one "
                           "with a pattern, as in *.parquet",
                           folder, first, *name);
        first = first ? first : *name;
        kind = kinds[own];
        char *path = strdup(
            bt_path_format("%s%s%s", folder, folder[strlen(folder) - 1] == '/' ? "" : "/", *name)
                .text);
        if (!path || !BT_PUSH(*paths, path)) {
            free(path);
            return BT_OUT_OF_MEMORY(err);
        }
    }
    return kind ? BT_OK
                : BT_FAIL(err, BT_BAD_INPUT,
                          "%s is a folder with no data file (.npy, .parquet, .jsonl, .json, .txt "
                          "or .bin); name the files, or the folder that holds them",
                          folder);
}

bt_status bt_data_folder_list(const char *folder, bt_names_list *paths, bt_error *err)
{
    bt_names_list names = {0};
    bt_status status = bt_folder_list(folder, &names, err);
    if (status == BT_OK)
        status = choose_files(folder, &names, paths, err);
    bt_names_list_release(&names);
    return status;
}
