#include "coordinator/cli/sweep.h"

#include <stdlib.h>
#include <string.h>

#include "coordinator/cli/chain.h"
#include "coordinator/daemon/submissions.h"

/* Commas within brackets or braces belong to the value, as in betas=[0.9,0.95],[0.9,0.99]. */
static size_t value_length(const char *value)
{
    size_t length = 0;
    for (int depth = 0; value[length] && (depth > 0 || value[length] != ','); length++)
        depth += (strchr("[{", value[length]) != NULL) - (strchr("]}", value[length]) != NULL);
    return length;
}

static size_t count_values(const char *sweep)
{
    size_t count = 1;
    for (const char *at = strchr(sweep, '=') + 1; *(at += value_length(at)); at++)
        count++;
    return count;
}

bt_status bt_sweep_count(const bt_words *sweeps, size_t *count, bt_error *err)
{
    *count = 1;
    BT_EACH(sweep, *sweeps) {
        if (!strchr(*sweep, '='))
            return BT_FAIL(err, BT_BAD_INPUT,
                           "--sweep %s: expected KEY=A,B, as in --sweep seed=1,2,3", *sweep);
        if ((*count *= count_values(*sweep)) > BT_SWEEP_JOBS_MAX)
            return BT_FAIL(err, BT_BAD_INPUT, "a sweep may have up to %d jobs; split it",
                           BT_SWEEP_JOBS_MAX);
    }
    return BT_OK;
}

static bt_path assignment_of(const char *sweep, size_t index)
{
    const char *first = strchr(sweep, '=') + 1, *value = first;
    while (index-- > 0)
        value += value_length(value) + 1;
    return bt_path_format("%.*s%.*s", (int)(first - sweep), sweep, (int)value_length(value), value);
}

/* "optimizer.lr=3e-4" gives "-lr=3e-4". A value of resources.env may be a secret, and a name is
 * public, so that one goes by its number. */
static bt_path suffix_of(const char *assignment, size_t index)
{
    if (strncmp(assignment, "resources.env=", strlen("resources.env=")) == 0)
        return bt_path_format("-env=%zu", index + 1);
    const char *dot = memchr(assignment, '.', strcspn(assignment, "="));
    bt_path suffix = bt_path_format("-%s", dot ? dot + 1 : assignment);
    for (char *c = suffix.text; *c; c++)
        if (strchr("/ []{},", *c))
            *c = '_';
    return suffix;
}

static bt_status assign(const bt_invocation *call, const char *path, size_t index,
                        bt_strings *assignments, bt_error *err)
{
    size_t stride;
    BT_TRY(err, bt_sweep_count(&call->sweeps, &stride, err));
    bt_path suffix = {""};
    BT_EACH(sweep, call->sweeps) {
        stride /= count_values(*sweep);
        size_t place = index / stride % count_values(*sweep);
        bt_path assignment = assignment_of(*sweep, place);
        bt_strings_add(assignments, "%s", assignment.text);
        suffix = bt_path_format("%s%s", suffix.text, suffix_of(assignment.text, place).text);
    }
    bt_spec *spec;
    BT_TRY(err, (call->after ? bt_spec_load_outline
                             : bt_spec_load)(path, (const char *const *)assignments->list.items,
                                             assignments->list.count, &spec, err));
    bt_strings_add(assignments, "name=%s%s", spec->name, suffix.text);
    bt_strings_add(assignments, "output=%s%s", spec->output, suffix.text);
    bt_spec_destroy(spec);
    return assignments->incomplete ? BT_OUT_OF_MEMORY(err) : BT_OK;
}

bt_status bt_sweep_load(const bt_invocation *call, const char *path, size_t index,
                        bt_submission *submission, bt_error *err)
{
    __typeof__(bt_submission_load) *load = call->after ? bt_chain_defer : bt_submission_load;
    if (!call->sweeps.count)
        return load(submission, path, &call->overrides, call->allow_change, err);
    bt_strings assignments = {0};
    BT_EACH(assignment, call->overrides)
        bt_strings_add(&assignments, "%s", *assignment);
    bt_status status = assign(call, path, index, &assignments, err);
    const bt_words overrides = {(const char **)assignments.list.items,
                                .count = assignments.list.count};
    if (status == BT_OK)
        status = load(submission, path, &overrides, call->allow_change, err);
    bt_strings_clear(&assignments);
    return status;
}

bt_status bt_sweep_check_outputs(const bt_submission *submissions, size_t count, bt_error *err)
{
    for (size_t i = 0; i < count; i++)
        for (size_t j = 0; j < i; j++)
            if (strcmp(submissions[i].spec->output, submissions[j].spec->output) == 0)
                return BT_FAIL(err, BT_BAD_INPUT,
                               "jobs %zu and %zu of the sweep would both have the run folder %s; "
                               "give each value once, and let values differ in more than "
                               "slashes, spaces, brackets and commas",
                               j + 1, i + 1, submissions[i].spec->output);
    return BT_OK;
}
