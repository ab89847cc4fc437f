#include "coordinator/cli/command.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/output.h"
#include "coordinator/cli/chain.h"
#include "coordinator/job/process.h"
#include "spec/spelling.h"

typedef enum {
    SET,
    SWEEP,
    WAIT,
    DRY_RUN,
    STOP_AT,
    AFTER,
    ALLOW_CHANGE,
    PROFILE,
    F,
    FOLLOW,
    ALL,
    SORT,
    NAME,
    REFERENCE,
    SLURM,
    OUTPUT,
    GPUS,
    STEPS,
    JSON
} flag_id;

typedef struct {
    const char *name;
    const char *operand, *operand_help;
    const char *summary, *example;
    bt_command_function *run; /* NULL for a command that bt-worker implements */
    unsigned flags;
} command;

#define TAKES(flag) (1u << (flag))
#define SUBMITS                                                                                    \
    (TAKES(SET) | TAKES(WAIT) | TAKES(DRY_RUN) | TAKES(STOP_AT) | TAKES(ALLOW_CHANGE) | TAKES(JSON))
#define NO_OPERAND NULL, NULL
#define A_SPEC "SPEC", "the job spec"
#define A_JOB "ID", "a job, as `bt jobs` lists it"

static const command commands[] = {
    {"init", "[FILE]", "a new file to write, instead of printing",
     "Prints a commented spec to start from.", "bt init job.yaml", bt_command_init,
     TAKES(REFERENCE)},
    {"submit", "SPEC", "the job spec; or last of all, -- and a command of data, eval or export",
     "Queues a job and prints its id. Same as bt-submit.",
     "bt-submit job.yaml --set optimizer.lr=3e-4 --wait", bt_command_submit,
     SUBMITS | TAKES(SWEEP) | TAKES(AFTER)},
    {"jobs", NO_OPERAND, "Lists the jobs, or ranks those of a sweep.",
     "bt jobs --name job-lr --sort validation_loss", bt_command_jobs,
     TAKES(ALL) | TAKES(SORT) | TAKES(NAME) | TAKES(JSON)},
    {"status", A_JOB, "Shows one job.", "bt status 7 --json", bt_command_status, TAKES(JSON)},
    {"logs", A_JOB, "Prints a job's log.", "bt logs 7 -f", bt_command_logs,
     TAKES(F) | TAKES(FOLLOW)},
    {"watch", A_JOB, "Shows a job's progress live, and exits as it did.", "bt watch 7",
     bt_command_watch, TAKES(JSON)},
    {"dashboard", "[RUN]...", "jobs' ids or run folders to open; a folder stays in the list",
     "Prints the address of the live page, and the ssh line that reaches it.",
     "bt dashboard runs/first runs/second", bt_command_dashboard, TAKES(JSON)},
    {"pause", A_JOB, "Checkpoints a job and frees its nodes, cores or GPUs.", "bt pause 7",
     bt_command_pause, TAKES(JSON)},
    {"resume", "ID|RUN", "a stopped job, or a run folder", "Goes on from the newest checkpoint.",
     "bt resume 7 --set resources.ranks=4", bt_command_resume, SUBMITS},
    {"cancel", A_JOB, "Stops a job for good. Its run folder stays.", "bt cancel 7",
     bt_command_cancel, TAKES(JSON)},
    {"train", A_SPEC, "Trains in the foreground, with no coordinator.",
     "bt train job.yaml --stop-at 100", bt_command_train,
     TAKES(SET) | TAKES(STOP_AT) | TAKES(ALLOW_CHANGE) | TAKES(PROFILE) | TAKES(JSON)},
    {"batch", A_SPEC, "Runs and supervises a job inside a batch script of your own.",
     "bt batch job.yaml   # as the script's last line, after exec", bt_command_batch,
     TAKES(SET) | TAKES(ALLOW_CHANGE)},
    {"checkpoint", .summary = "Lists, verifies or pins a run's checkpoints."},
    {"plan", .summary = "Says what a job will need: memory, traffic, disk and time."},
    {"scaling", A_SPEC, "Measures weak scaling with short jobs, and sets it beside the plan.",
     "bt scaling job.yaml --gpus 8,16,64", bt_command_scaling,
     TAKES(GPUS) | TAKES(STEPS) | TAKES(SET) | TAKES(DRY_RUN) | TAKES(JSON)},
    {"compile", .summary = "Makes a job's generated kernels ahead of time, or dumps its graphs."},
    {"eval", .summary = "Measures a model's loss on the validation data."},
    {"generate", .summary = "Samples text from a run, a checkpoint or a Hugging Face model."},
    {"predict", .summary = "Labels the rows of a table with a trained classifier."},
    {"serve", .summary = "Serves a model through an OpenAI-compatible API."},
    {"export", .summary = "Writes a model as a Hugging Face folder."},
    {"data", .summary = "Tokenises text, or inspects token files."},
    {"coordinator", "ACTION", "start, stop or status",
     "Controls the daemon. Jobs go on while it is stopped.", "bt coordinator status",
     bt_command_coordinator, TAKES(JSON)},
    {"doctor", NO_OPERAND, "Says what is found and what is missing, with the fix.",
     "bt doctor --slurm --set resources.partition=debug", bt_command_doctor,
     TAKES(SLURM) | TAKES(OUTPUT) | TAKES(SET) | TAKES(JSON)},
};

static void print_commands(FILE *out)
{
    fputs("usage: bt COMMAND [ARGUMENTS]\n\n", out);
    for (const command *c = commands; c < commands + BT_COUNT(commands); c++)
        fprintf(out, "  %-13s%s\n", c->name, c->summary);
    fputs("\n`bt COMMAND --help` says more.\n\nexample:\n"
          "  bt init job.yaml && bt-submit job.yaml --set data.train=book.txt --wait\n",
          out);
}

static bt_status parse(const command *c, char **arguments, bt_invocation *call, bool *helped,
                       bt_error *err)
{
    const bt_flag known[] = {
        [SET] = {"--set", "KEY=VALUE", "overrides a key of the spec; may be repeated",
                 .words = &call->overrides},
        [SWEEP] = {"--sweep", "KEY=A,B",
                   "submits a job for each value; repeated, for each combination",
                   .words = &call->sweeps},
        [WAIT] = {"--wait", NULL, "follows the job and exits as it did; Ctrl-C only detaches",
                  .present = &call->wait},
        [DRY_RUN] = {"--dry-run", NULL, "checks the spec and shows what would run",
                     .present = &call->dry_run},
        [STOP_AT] = {"--stop-at", "STEP", "checkpoints at that step and ends",
                     .text = &call->stop_at},
        [AFTER] = {"--after", "ID",
                   "starts once that job has succeeded; inputs need not exist until then",
                   .text = &call->after},
        [ALLOW_CHANGE] = {"--allow-change", NULL,
                          "resumes with another seed, data, optimizer or batch",
                          .present = &call->allow_change},
        [PROFILE] = {"--profile", NULL, "times one step op by op", .present = &call->profile},
        [F] = {"-f", NULL, "keeps printing until the job stops", .present = &call->follow},
        [FOLLOW] = {"--follow", NULL, "the same", .present = &call->follow},
        [ALL] = {"--all", NULL, "lists every stopped job, not only the newest",
                 .present = &call->all},
        [SORT] = {"--sort", "KEY", "orders every job by a key of `bt status --json`; -KEY reverses",
                  .text = &call->sort},
        [NAME] = {"--name", "TEXT", "lists every job whose name contains the text",
                  .text = &call->name},
        [REFERENCE] = {"--reference", NULL, "gives the tables of all keys instead, in Markdown",
                       .present = &call->reference},
        [SLURM] = {"--slurm", NULL, "also tests and measures two nodes, below the working folder",
                   .present = &call->slurm},
        [OUTPUT] = {"--output", "FILE", "writes that measurement to a new hardware.yaml",
                    .text = &call->output},
        [GPUS] = {"--gpus", "A,B", "the numbers of GPUs, or of CPU ranks, to run on",
                  .text = &call->gpus},
        [STEPS] = {"--steps", "N", "of each job, 30 by default; the first third warms up",
                   .count = &call->steps},
        [JSON] = {"--json", NULL, "prints one JSON value and nothing else", .present = &call->json},
    };
    bt_flag taken[1 + BT_COUNT(known) + 1] = {0}, *next = taken;
    if (c->operand && strstr(c->operand, "..."))
        *next++ = (bt_flag){c->operand, NULL, c->operand_help, .words = &call->operands};
    else if (c->operand)
        *next++ = (bt_flag){c->operand, NULL, c->operand_help, .text = &call->operand};
    for (size_t i = 0; i < BT_COUNT(known); i++)
        if (c->flags & TAKES(i))
            *next++ = known[i];
    bt_path name = bt_path_format("bt %s", c->name);
    return bt_flags_parse(&(bt_usage_text){name.text, c->summary, c->example, taken}, arguments,
                          helped, err);
}

static bt_status hand_to_worker(const command *c, char **arguments, bt_error *err)
{
    bt_strings line = {0};
    bt_strings_add(&line, "%s", bt_installed_path("bin/bt-worker").text);
    bt_strings_add(&line, "%s", c->name);
    bt_strings_append(&line, (const char *const *)arguments);
    bt_status status = bt_process_exec(&line, err);
    bt_strings_clear(&line);
    return status;
}

/* `bt-submit [FLAG]... -- TOOL ARGUMENT...` queues a tool in place of a spec. */
static const command submit_tool = {"submit",
                                    NO_OPERAND,
                                    "Queues a command of `bt data`, `bt eval` or `bt export`.",
                                    "bt-submit --after 7 -- export runs/job model",
                                    bt_command_submit,
                                    TAKES(SET) | TAKES(AFTER) | TAKES(WAIT) | TAKES(JSON)};

/* Ends the arguments at `--`, if a tool and its own arguments follow. */
static char **split_off_tool(char **arguments)
{
    while (*arguments && strcmp(*arguments, "--") != 0)
        arguments++;
    if (!*arguments || !arguments[1] || !arguments[2])
        return NULL;
    *arguments = NULL;
    return arguments + 1;
}

static bt_status run(const char *name, char **arguments, bt_invocation *call, bt_error *err)
{
    const command *nearest = commands;
    for (const command *c = commands; c < commands + BT_COUNT(commands); c++)
        if (bt_edit_distance(name, c->name) < bt_edit_distance(name, nearest->name))
            nearest = c;
    if (strcmp(name, nearest->name) != 0)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "there is no command '%s'; the nearest is '%s', and `bt --help` lists them",
                       name, nearest->name);
    if (!nearest->run)
        return hand_to_worker(nearest, arguments, err);
    if (nearest->run == bt_command_submit && (call->tool = split_off_tool(arguments)))
        nearest = &submit_tool;
    bool helped;
    BT_TRY(err, parse(nearest, arguments, call, &helped, err));
    return helped ? BT_OK : nearest->run(call, err);
}

int bt_command_main(const char *name, char **arguments)
{
    if (!name || !strcmp(name, "--help") || !strcmp(name, "-h") || !strcmp(name, "help")) {
        print_commands(name ? stdout : stderr);
        return bt_stdout_finish(name ? BT_EXIT_DONE : BT_EXIT_BAD_INPUT);
    }
    bt_invocation call = {.steps = 30};
    bt_error err = {0};
    bt_status status = strcmp(name, BT_RESOLVE_SPEC) == 0 && *arguments
                           ? bt_chain_resolve(*arguments, &err)
                           : run(name, arguments, &call, &err);
    free(call.operands.items);
    free(call.overrides.items);
    free(call.sweeps.items);
    return status == BT_OK ? bt_stdout_finish(call.exit_status) : bt_error_report(&err);
}
