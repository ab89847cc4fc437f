/* bt-worker: one rank of a job, and whatever else `bt` needs the framework for. */
#include <omp.h>
#include <stdio.h>
#include <string.h>

#include "base/output.h"
#include "device/backend.h"
#include "worker/commands.h"

/* `bt` passes its commands of the same names on. It alone calls those without a summary. */
static const struct {
    const char *name;
    int (*run)(char **arguments);
    const char *summary;
} commands[] = {
    {"train", bt_train_command, "Trains as one rank of a job."},
    {"plan", bt_plan_command, "Estimates a job's memory, traffic, disk and time."},
    {"compile", bt_compile_command, "Compiles a job's generated kernels ahead of time."},
    {"eval", bt_eval_command, "Measures a model's loss on the validation data."},
    {"generate", bt_generate_command, "Samples text from a model."},
    {"predict", bt_predict_command, "Labels the rows of a table."},
    {"serve", bt_serve_command, "Serves a model through OpenAI's API."},
    {"export", bt_export_command, "Writes a model as a Hugging Face folder."},
    {"data", bt_data_command, "Tokenises text, or inspects data files."},
    {"checkpoint", bt_checkpoint_command, "Lists, verifies or pins checkpoints."},
    {"probe", bt_probe_command, "Reports the CPU, GPUs, NCCL and MPI of this machine."},
    {"preflight", bt_preflight_command, NULL},
};

static void print_help(FILE *out)
{
    fputs("usage: bt-worker COMMAND [ARGUMENTS]\n\n"
          "Does the work that needs the framework. `bt` and the coordinator start it for you.\n\n",
          out);
    for (size_t i = 0; i < BT_COUNT(commands); i++)
        if (commands[i].summary)
            fprintf(out, "  %-13s%s\n", commands[i].name, commands[i].summary);
    fputs("\nEach command has its own --help.\n\n"
          "example:\n  mpirun -n 2 --bind-to none bt-worker train job.yaml\n",
          out);
}

int main(int argc, char **argv)
{
    /* The tokenizer, like all else, keeps to the cores of the allocation. */
    omp_set_num_threads(BT_MIN(omp_get_max_threads(), bt_cpu_cores()));
    const char *name = argc > 1 ? argv[1] : "";
    for (size_t i = 0; i < BT_COUNT(commands); i++)
        if (strcmp(name, commands[i].name) == 0)
            return bt_stdout_finish(commands[i].run(argv + 2));
    bool asked = strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0;
    print_help(asked ? stdout : stderr);
    return bt_stdout_finish(asked ? BT_EXIT_DONE : BT_EXIT_BAD_INPUT);
}
