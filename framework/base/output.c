#include "base/output.h"
#include "base/log.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static bool holds(const char *folder, const char *name)
{
    return bt_file_exists(bt_path_format("%s/%s", folder, name).text);
}

/* A checkpoint, or the checkpoints/ of a run, which need not exist yet. */
static bool belongs_to_checkpoints(const char *path)
{
    const char *name = strrchr(path, '/');
    bt_path parent = bt_path_format("%.*s", (int)(name - path), path);
    return holds(path, "manifest.xxh3") ||
           (strcmp(name, "/checkpoints") == 0 && holds(parent.text, "spec.yaml") &&
            holds(parent.text, "metrics.jsonl"));
}

static bool is_among_checkpoints(bt_path path)
{
    for (char *slash; (slash = strrchr(path.text, '/')); *slash = '\0')
        if (belongs_to_checkpoints(path.text))
            return true;
    return false;
}

bt_status bt_output_resolve(const char *path, bt_path *resolved, bt_error *err)
{
    bt_path place = {""}, names = bt_path_format("%s", path);
    if (!*path)
        return BT_FAIL(err, BT_BAD_INPUT, "the output's name is empty");
    if (*path != '/' && !getcwd(place.text, sizeof place.text))
        return BT_FAIL_ERRNO(err, "cannot find the working folder: %m");
    /* checkpoints/ may be a link to other storage, so each name is judged before it is followed. */
    bool is_linked_from_run = false;
    for (char *rest, *name = strtok_r(names.text, "/", &rest); name;
         name = strtok_r(NULL, "/", &rest)) {
        if (strcmp(name, "..") == 0) {
            *(*place.text ? strrchr(place.text, '/') : place.text) = '\0';
            is_linked_from_run = false;
        } else if (strcmp(name, ".") != 0) {
            bt_path next = bt_path_format("%s/%s", place.text + !strcmp(place.text, "/"), name);
            is_linked_from_run |= belongs_to_checkpoints(next.text);
            if (!realpath(next.text, place.text))
                place = next;
        }
    }
    *resolved = *place.text ? place : (bt_path){"/"};
    if (is_linked_from_run || is_among_checkpoints(*resolved))
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s is among a run's checkpoints, where only the run may write; choose a "
                       "place outside checkpoints/",
                       path);
    return BT_OK;
}

bt_status bt_stdout_flush(bt_error *err)
{
    if (fflush(stdout) != 0)
        return BT_FAIL(err, BT_FAILED, "cannot write to standard output: %m");
    if (ferror(stdout))
        return BT_FAIL(err, BT_FAILED, "cannot write to standard output: it is full, or closed");
    return BT_OK;
}

int bt_stdout_finish(int exit_status)
{
    bt_error err = {0};
    if (exit_status != BT_EXIT_DONE)
        return exit_status;
    if (bt_stdout_flush(&err) != BT_OK)
        return bt_error_report(&err);
    /* NFS reports a full disk or quota only when a descriptor is closed. */
    int copy = dup(STDOUT_FILENO);
    if (copy < 0 || close(copy) == 0)
        return BT_EXIT_DONE;
    bt_error_set(&err, BT_FAILED, __FILE__, __LINE__, "cannot write to standard output: %m");
    return bt_error_report(&err);
}
