#include "spec/hub.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/array.h"

#define NAME_PART "[A-Za-z0-9_]*([A-Za-z0-9_.-])"

static bool is_model_name(const char *name)
{
    return strlen(name) <= 200 && fnmatch("?(" NAME_PART "/)" NAME_PART, name, FNM_EXTMATCH) == 0 &&
           fnmatch("*.json", name, 0) != 0;
}

/* As the huggingface_hub library finds it. */
static bt_path cache_folder(void)
{
    static const char *const places[][2] = {
        {"HF_HUB_CACHE", ""},
        {"HUGGINGFACE_HUB_CACHE", ""},
        {"HF_HOME", "/hub"},
        {"XDG_CACHE_HOME", "/huggingface/hub"},
        {"HOME", "/.cache/huggingface/hub"},
    };
    for (size_t i = 0; i < BT_COUNT(places); i++) {
        const char *folder = getenv(places[i][0]);
        if (folder && *folder)
            return bt_path_format("%s%s", folder, places[i][1]);
    }
    return bt_path_format(".cache/huggingface/hub");
}

static bool find_snapshot(const char *name, bt_path *snapshot)
{
    const char *slash = strchr(name, '/');
    bt_path model =
        bt_path_format("%s/models--%.*s%s%s", cache_folder().text, slash ? (int)(slash - name) : 0,
                       name, slash ? "--" : "", slash ? slash + 1 : name);
    FILE *reference = fopen(bt_path_format("%s/refs/main", model.text).text, "re");
    if (!reference)
        return false;
    char commit[65];
    bool named = fscanf(reference, "%64[0-9a-f]", commit) == 1;
    fclose(reference);
    return named &&
           realpath(bt_path_format("%s/snapshots/%s", model.text, commit).text, snapshot->text);
}

bt_path bt_hub_resolve(const char *path, const char *name)
{
    bt_path snapshot;
    if (access(path, F_OK) != 0 && errno == ENOENT && is_model_name(name) &&
        find_snapshot(name, &snapshot))
        return snapshot;
    return bt_path_format("%s", path);
}

bt_status bt_hub_check(const char *path, const char *name, bt_error *err)
{
    if (access(path, F_OK) == 0)
        return BT_OK;
    if (errno != ENOENT && errno != ENOTDIR)
        return BT_FAIL_ERRNO(err, "cannot read %s: %m", path);
    if (!is_model_name(name))
        return BT_FAIL(err, BT_BAD_INPUT, "%s does not exist", path);
    return BT_FAIL(err, BT_BAD_INPUT,
                   "%s does not exist, and the Hugging Face cache %s has no such model; if it is "
                   "one, fetch it with `hf download %s`",
                   path, cache_folder().text, name);
}

bt_path bt_hub_name(const char *path)
{
    static const char prefix[] = "/models--";
    const char *start = strstr(path, prefix), *end = start ? strstr(start, "/snapshots/") : NULL;
    if (!end)
        return bt_path_format("%s", path);
    start += strlen(prefix);
    bt_path name = bt_path_format("%.*s", (int)(end - start), start);
    const char *dashes = strstr(name.text, "--");
    return dashes ? bt_path_format("%.*s/%s", (int)(dashes - name.text), name.text, dashes + 2)
                  : name;
}
