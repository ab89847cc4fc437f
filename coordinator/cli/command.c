#include "coordinator/cli/command.h"

#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "coordinator/process.h"
#include "spec/spelling.h"

typedef struct {
    const char *name, *value, *help;
} flag;

static const flag flags[BT_FLAG_COUNT] = {
    [BT_FLAG_SET] = {"set", "KEY=VALUE", "override a key of the spec; may be repeated"},
    [BT_FLAG_WAIT] = {"wait", NULL, "follow the job and exit as it did; Ctrl-C only detaches"},
    [BT_FLAG_DRY_RUN] = {"dry-run", NULL, "check the spec and show what would run"},
    [BT_FLAG_ALLOW_CHANGE] = {"allow-change", NULL,
                              "go on with another seed, data, optimizer or batch"},
    [BT_FLAG_STOP_AT] = {"stop-at", "STEP", "checkpoint at this step and exit"},
    [BT_FLAG_PROFILE] = {"profile", NULL, "show where the time of a step goes"},
    [BT_FLAG_FOLLOW] = {"follow", NULL, "or -f: keep printing until the job stops"},
    [BT_FLAG_ALL] = {"all", NULL, "list every stopped job, not only the newest"},
    [BT_FLAG_REFERENCE] = {"reference", NULL, "print the tables of all keys instead, in Markdown"},
    [BT_FLAG_JSON] = {"json", NULL, "print one JSON value and nothing else"},
    [BT_FLAG_HELP] = {"help", NULL, "print this"},
};

typedef struct {
    const char *name;
    const char *operand; /* in brackets if it is optional */
    const char *summary, *example;
    bt_command_function *run; /* NULL for a command that the worker carries out */
    unsigned flags;
} command;

#define TAKES(flag) (1u << BT_FLAG_##flag)
#define SUBMITS (TAKES(SET) | TAKES(WAIT) | TAKES(DRY_RUN) | TAKES(ALLOW_CHANGE) | TAKES(JSON))

static const command commands[] = {
    {"init", "[FILE]", "Print a commented spec, or write it to a new file.", "bt init job.yaml",
     bt_command_init, TAKES(REFERENCE)},
    {"submit", "SPEC", "Queue a job and print its id. Same as bt-submit.",
     "bt-submit job.yaml --set optimizer.lr=3e-4 --wait", bt_command_submit, SUBMITS},
    {"jobs", NULL, "List the jobs.", "bt jobs --all", bt_command_jobs, TAKES(ALL) | TAKES(JSON)},
    {"status", "ID", "Show one job.", "bt status 7 --json", bt_command_status, TAKES(JSON)},
    {"logs", "ID", "Print a job's log.", "bt logs 7 -f", bt_command_logs, TAKES(FOLLOW)},
    {"watch", "ID", "Show a job's progress live, and exit as it did.", "bt watch 7",
     bt_command_watch, TAKES(JSON)},
    {"pause", "ID", "Checkpoint a job and free its cores or GPUs.", "bt pause 7", bt_command_pause,
     TAKES(JSON)},
    {"resume", "ID|RUN", "Go on with a stopped job, or with a run folder.",
     "bt resume 7 --set resources.ranks=4", bt_command_resume, SUBMITS},
    {"cancel", "ID", "Stop a job for good. Its run folder stays.", "bt cancel 7", bt_command_cancel,
     TAKES(JSON)},
    {"train", "SPEC", "Train in the foreground, with no coordinator.",
     "bt train job.yaml --stop-at 100", bt_command_train,
     TAKES(SET) | TAKES(STOP_AT) | TAKES(ALLOW_CHANGE) | TAKES(PROFILE) | TAKES(JSON)},
    {"eval", "SPEC", .summary = "Measure a model's loss on the validation data."},
    {"generate", "MODEL", .summary = "Sample text from a run folder or checkpoint."},
    {"coordinator", "start|stop|status", "Control the daemon. Jobs go on while it is stopped.",
     "bt coordinator status", bt_command_coordinator, TAKES(JSON)},
    {"doctor", NULL, "Say what is found and what is missing, with the fix.", "bt doctor",
     bt_command_doctor, TAKES(JSON)},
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

static void print_help(const command *c)
{
    printf("usage: bt %s%s%s [FLAGS]\n\n%s\n\n", c->name, c->operand ? " " : "",
           c->operand ? c->operand : "", c->summary);
    for (int i = 0; i < BT_FLAG_COUNT; i++)
        if ((c->flags | TAKES(HELP)) & 1u << i)
            printf("  --%s %-*s%s\n", flags[i].name, 16 - (int)strlen(flags[i].name),
                   flags[i].value ? flags[i].value : "", flags[i].help);
    printf("\nexample:\n  %s\n", c->example);
}

static bt_status take_operand(const command *c, int count, char **operands, bt_invocation *call,
                              bt_error *err)
{
    int most = c->operand != NULL;
    if (count > most)
        return BT_FAIL(err, BT_BAD_INPUT, "'%s' is one argument too many; see `bt %s --help`",
                       operands[most], c->name);
    if (count < most && *c->operand != '[')
        return BT_FAIL(err, BT_BAD_INPUT, "%s is missing, as in `%s`", c->operand, c->example);
    call->operand = count ? operands[0] : NULL;
    return BT_OK;
}

static bt_status parse(const command *c, int argc, char **argv, bt_invocation *call, bt_error *err)
{
    struct option options[BT_FLAG_COUNT + 1] = {0}, *next = options;
    for (int i = 0; i < BT_FLAG_COUNT; i++)
        if ((c->flags | TAKES(HELP)) & 1u << i)
            *next++ = (struct option){flags[i].name, flags[i].value != NULL, NULL, i};
    const char *letters = c->flags & TAKES(FOLLOW) ? ":hf" : ":h";
    for (int found; (found = getopt_long(argc, argv, letters, options, NULL)) != -1;) {
        if (found == ':' || found == '?')
            return BT_FAIL(err, BT_BAD_INPUT, "%s %s; see `bt %s --help`", argv[optind - 1],
                           found == ':' ? "needs a value" : "is not a flag of this command",
                           c->name);
        found = found == 'h' ? BT_FLAG_HELP : found == 'f' ? BT_FLAG_FOLLOW : found;
        call->flags[found] = optarg ? optarg : "";
        if (found == BT_FLAG_SET && !BT_PUSH(call->overrides, optarg))
            return BT_OUT_OF_MEMORY(err);
    }
    return call->flags[BT_FLAG_HELP] ? BT_OK
                                     : take_operand(c, argc - optind, argv + optind, call, err);
}

static bt_status hand_to_worker(const command *c, int argc, char **argv, bt_error *err)
{
    bt_words arguments = {0};
    bt_words_add(&arguments, "%s", bt_installed_path("bin/bt-worker").text);
    for (int i = 0; i < argc; i++)
        bt_words_add(&arguments, "%s", i ? argv[i] : c->name);
    bt_status status = bt_process_become(&arguments, err);
    bt_words_clear(&arguments);
    return status;
}

static bt_status run(const char *name, int argc, char **argv, bt_invocation *call, bt_error *err)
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
        return hand_to_worker(nearest, argc, argv, err);
    BT_TRY(err, parse(nearest, argc, argv, call, err));
    if (call->flags[BT_FLAG_HELP])
        print_help(nearest);
    else
        BT_TRY(err, nearest->run(call, err));
    if (fflush(stdout) != 0 || ferror(stdout))
        return BT_FAIL(err, BT_FAILED, "cannot write the output: %m");
    return BT_OK;
}

int bt_command_main(const char *name, int argc, char **argv)
{
    if (!name || !strcmp(name, "--help") || !strcmp(name, "-h") || !strcmp(name, "help")) {
        print_commands(name ? stdout : stderr);
        return name ? BT_EXIT_DONE : BT_EXIT_BAD_INPUT;
    }
    bt_invocation call = {0};
    bt_error err = {0};
    bt_status status = run(name, argc, argv, &call, &err);
    free(call.overrides.items);
    return status == BT_OK ? call.exit_status : bt_error_report(&err);
}

bt_status bt_print_json(json_t *value, bt_error *err)
{
    if (!value)
        return BT_FAIL(err, BT_FAILED, "cannot make JSON: a name is not UTF-8, or memory ran out");
    json_dumpf(value, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(15));
    putchar('\n');
    json_decref(value);
    return BT_OK;
}
