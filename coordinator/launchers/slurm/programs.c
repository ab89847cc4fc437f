#include "coordinator/launchers/slurm/programs.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* --clusters goes through slurmdbd, which a job need not reach to ask about its own cluster. */
static void add_program(bt_strings *command, const char *program, bt_slurm_id id)
{
    const char *cluster = bt_slurm_id_cluster(id.text), *here = getenv("SLURM_CLUSTER_NAME");
    bt_strings_add(command, "%s", program);
    if (*cluster && !(here && strcmp(here, cluster) == 0))
        bt_strings_add(command, "--clusters=%s", cluster);
}

static void add_environment(bt_strings *environment)
{
    static const char *const dropped[] = {
        "SQUEUE_",         "SCANCEL_",           "SCONTROL_",   "SINFO_",
        "SLURM_CLUSTERS=", "SLURM_TIME_FORMAT=", "SLURM_JSON=", "SLURM_YAML="};
    for (char **variable = environ; *variable; variable++) {
        bool is_kept = true;
        for (size_t i = 0; i < BT_COUNT(dropped); i++)
            is_kept &= strncmp(*variable, dropped[i], strlen(dropped[i])) != 0;
        if (is_kept)
            bt_strings_add(environment, "%s", *variable);
    }
}

typedef struct {
    bt_strings command, environment;
} call;

static call call_create(bt_slurm_id id, const char *const *words)
{
    call c = {0};
    add_program(&c.command, words[0], id);
    bt_strings_append(&c.command, words + 1);
    add_environment(&c.environment);
    return c;
}

static void call_destroy(call *c)
{
    bt_strings_clear(&c->command);
    bt_strings_clear(&c->environment);
}

bt_status bt_slurm_run(bt_slurm_id id, const char *const *words, char *output, size_t size,
                       bt_error *err)
{
    call c = call_create(id, words);
    *output = '\0';
    bt_status status = c.command.incomplete
                           ? BT_OUT_OF_MEMORY(err)
                           : bt_process_read((const char *const *)c.command.list.items,
                                             &c.environment, output, size, err);
    call_destroy(&c);
    if (strncmp(output, "CLUSTER: ", strlen("CLUSTER: ")) == 0) {
        const char *rest = output + strcspn(output, "\n");
        rest += *rest == '\n';
        memmove(output, rest, strlen(rest) + 1);
    }
    return status;
}

bt_status bt_slurm_start(bt_slurm_id id, const char *const *words, int output, pid_t *pid,
                         bt_error *err)
{
    call c = call_create(id, words);
    bt_status status =
        bt_process_start(&(bt_process){&c.command, &c.environment, .output = output}, pid, err);
    call_destroy(&c);
    return status;
}

void bt_slurm_cancel_pending(bt_slurm_id id)
{
    bt_path ignored;
    bt_slurm_run(id, BT_WORDS("scancel", "--state=PENDING", bt_slurm_id_number(id).text),
                 ignored.text, sizeof ignored.text, &(bt_error){0});
}
