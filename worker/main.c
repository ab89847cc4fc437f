/* bt-worker: one rank of a job, and whatever else `bt` needs the framework for. */
#include <omp.h>
#include <stdio.h>
#include <string.h>

#include "base/output.h"
#include "device/backend.h"
#include "worker/commands.h"

static const struct {
    const char *name;
    int (*run)(char **arguments);
} commands[] = {
    {"train", bt_train_command},
    {"plan", bt_plan_command},
    {"eval", bt_eval_command},
    {"generate", bt_generate_command},
    {"predict", bt_predict_command},
    {"serve", bt_serve_command},
    {"export", bt_export_command},
    {"data", bt_data_command},
    {"checkpoint", bt_checkpoint_command},
    {"compile", bt_compile_command},
    {"preflight", bt_preflight_command},
    {"probe", bt_probe_command},
};

static const char help[] =
    "usage: bt-worker "
    "train|plan|compile|eval|generate|predict|serve|export|data|checkpoint|probe\n\n"
    "One rank of a job. `bt` and the coordinator start it for you.\n"
    "Each command has its own --help.\n\n"
    "example:\n  mpirun -n 2 --bind-to none bt-worker train job.yaml\n";

int main(int argc, char **argv)
{
    /* The tokenizer, like all else, keeps to the cores of the allocation. */
    omp_set_num_threads(BT_MIN(omp_get_max_threads(), bt_cpu_cores()));
    const char *name = argc > 1 ? argv[1] : "";
    for (size_t i = 0; i < BT_COUNT(commands); i++)
        if (strcmp(name, commands[i].name) == 0)
            return bt_stdout_finish(commands[i].run(argv + 2));
    bool asked = strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0;
    fputs(help, asked ? stdout : stderr);
    return bt_stdout_finish(asked ? BT_EXIT_DONE : BT_EXIT_BAD_INPUT);
}
