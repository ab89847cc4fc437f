/* Every key of the spec, apart from the fields of families, objectives and optimizers. */
#include <math.h>

#include "base/array.h"
#include "spec/keys.h"
#include "spec/registry.h"
#include "spec/spec.h"
#include "spec/types.h"

#define FIELD(field, kind)                                                                         \
    .name = #field, .type = &bt_spec_##kind, .offset = offsetof(bt_spec, field)
#define OPTIONS(section)                                                                           \
    .name = #section ".options", .type = &bt_spec_variables,                                       \
    .offset = offsetof(bt_spec, section.config.options) /* NOLINT(bugprone-macro-parentheses) */
#define RANGE(low, high) .least = (low), .most = (high)
#define FRACTION .least = 0, .most = 1, .excludes_most = true
#define ONE_OF(...) .choices = BT_ONE_OF(__VA_ARGS__)
#define FIXED .change = BT_CHANGE_REFUSED
#define GUARDED .change = BT_CHANGE_NEEDS_LEAVE
#define DEGREE RANGE(1, 65536), .fallback = "1"

#define STEPS_MAX 1e9

/* Choices that fill an enum are in the enum's order. */
const bt_spec_key bt_spec_keys[] = {
    {FIELD(version, integer), RANGE(1, 1), .fallback = "1",
     .limit = "a later version needs a newer BluTrain", .help = "The version of the spec format."},
    {FIELD(name, name), .derived = "the file's name", .help = "What lists of jobs call the run."},
    {FIELD(output, path), .derived = "runs/NAME beside the file",
     .help = "The run folder: checkpoints, metrics and logs."},
    {FIELD(seed, integer), RANGE(0, 9007199254740991.0), .fallback = "1", GUARDED,
     .help = "Decides the initialisation, the order of samples and dropout."},

    {FIELD(model.preset, word), .example = "", .names = bt_preset_name,
     .help = "A ready-made set of sizes, which the other model keys override."},
    {FIELD(model.from, model_path), .help = "The run, checkpoint or Hugging Face model to start "
                                            "from; a config.json gives fresh weights."},
    {FIELD(model.arch, component_name), .names = bt_family_name, FIXED,
     .help = "The model family: a Hugging Face model_type, or a family in model.library."},
    {FIELD(model.library, path),
     .help = "A shared object with a family, an objective or an optimizer of your own."},
    {OPTIONS(model), FIXED, .help = "The options of that library's family, by name."},
    {FIELD(model.lora_rank, integer), RANGE(0, 1024), .fallback = "0", FIXED,
     .help =
         "Above 0, only LoRA adapters of this rank are trained, on each block's linear layers."},
    {FIELD(model.lora_alpha, real), RANGE(0, INFINITY), .fallback = "16", FIXED,
     .help = "The adapters are scaled by lora_alpha / lora_rank."},
    {FIELD(model.imported_config, json_text), .hidden = true,
     .help = "Set by model.from: the config.json that `bt export` writes back."},

    {FIELD(objective.name, component_name), .names = bt_objective_name, GUARDED,
     .derived = "the family's own",
     .help = "What training minimises: a built-in objective, or one in model.library."},
    {OPTIONS(objective), GUARDED, .help = "The options of that library's objective, by name."},

    {FIELD(data.train, mix), .required = true, .example = "input.txt",
     .help = "Text, JSON, Parquet, token files or CSV tables to train on, or their folder."},
    {FIELD(data.validation, split), .example = "0.1",
     .help = "Files to validate on, or the share of the training data's end to hold back."},
    {FIELD(data.tokenizer, tokenizer),
     .derived = "the model's own, else bytes if the vocabulary is 512 or less",
     .help = "Turns text into token ids."},
    {FIELD(data.fields, variables), GUARDED,
     .help = "Which column plays which part of a row, as in {text: content}."},
    {FIELD(data.chat_template, chat_template), .derived = "the tokenizer's own", GUARDED,
     .help = "Turns messages into text, in training and in generation."},
    {FIELD(data.chat_template_kwargs, variables), GUARDED,
     .help = "Variables for the chat template. A value that is not JSON is a string."},
    {FIELD(data.bos_token, token), .derived = "the model's own", GUARDED,
     .help = "The BOS, which starts each document and prompt."},
    {FIELD(data.eos_token, token), .derived = "the model's own", GUARDED,
     .help = "The EOS, which ends each document and completion."},
    {FIELD(data.pad_token, token), .derived = "the model's own",
     .help = "The pad token that an export names."},
    {FIELD(data.stop_tokens, lines), .help = "Tokens that end generation, beside the model's own."},
    {FIELD(data.long_examples, choice), ONE_OF("split", "truncate", "drop"), .fallback = "split",
     GUARDED, .help = "What becomes of an example that is longer than data.sequence."},
    {FIELD(data.format, choice), ONE_OF("auto", "uint16", "uint32"), .fallback = "auto",
     .help = "The ids of token files that have no header; auto refuses such files."},
    {FIELD(data.sequence, integer), RANGE(1, 16777216),
     .derived = "model.context, or with model.from at most 2048", GUARDED,
     .help = "Tokens in a sample."},
    {FIELD(data.shuffle, flag), .fallback = "true", GUARDED,
     .help = "Whether each epoch takes the samples in a fresh seeded order."},
    {FIELD(data.label, column), GUARDED,
     .help = "The column of a table that the model learns to predict."},
    {FIELD(data.ignore, lines), GUARDED, .help = "Columns that are no features."},
    {FIELD(data.categorical, lines), GUARDED,
     .help = "Columns whose numbers are names, such as ports."},
    {FIELD(data.scaling, choice), ONE_OF("standard", "log"), .fallback = "standard", GUARDED,
     .help = "Numbers are standardised; log first compresses them, for counts with long tails."},
    {FIELD(data.class_weights, class_weights), GUARDED,
     .help =
         "How much each class's rows count in the loss; balanced makes all classes count alike."},

    {FIELD(train.steps, integer), RANGE(1, STEPS_MAX), .required = true, .example = "1000",
     .help = "Optimizer steps. Raising it extends a finished run."},
    {FIELD(train.batch, integer), RANGE(1, 16777216), .fallback = "32", GUARDED,
     .help = "Sequences in a step, over all ranks."},
    {FIELD(train.micro_batch, integer), RANGE(1, 16777216), .zero_word = "auto", .fallback = "auto",
     .help = "Sequences that a rank takes at once; gradients accumulate over them."},
    {FIELD(train.precision, choice), ONE_OF("auto", "fp32", "tf32", "bf16", "fp8"),
     .fallback = "auto", .help = "Of the arithmetic; auto is bf16 on a GPU and fp32 on a CPU."},
    {FIELD(train.device, choice), ONE_OF("auto", "cpu", "cuda"), .fallback = "auto",
     .help = "Where to train; auto takes a GPU if there is one."},
    {FIELD(train.recompute, choice), ONE_OF("auto", "none", "cheap", "block"), .fallback = "auto",
     .help = "Activation checkpointing: what the backward pass recomputes to save memory."},
    {FIELD(train.compile, flag), .fallback = "true",
     .help = "Whether the step is optimised before it runs."},
    {FIELD(train.layer_norms, flag), .fallback = "false",
     .help = "Whether each layer's gradient norm and weight norm are recorded as metrics."},
    {FIELD(train.from, path),
     .help = "A checkpoint to branch from, with its optimizer, step and place in the data."},

    {FIELD(optimizer.name, component_name), .names = bt_optimizer_name, .fallback = "adamw", FIXED,
     .help = "A built-in optimizer, or one in model.library. muon takes the linear layers' "
             "matrices, and leaves the rest to adamw."},
    {OPTIONS(optimizer), GUARDED, .help = "The options of that library's optimizer, by name."},
    {FIELD(optimizer.groups, parameter_groups), GUARDED,
     .help = "Parameter groups. A parameter belongs to the first whose glob matches its name."},
    {FIELD(optimizer.state, choice), ONE_OF("fp32", "bf16"), .fallback = "fp32",
     .help = "The dtype of adamw's exp_avg and exp_avg_sq; bf16 halves them, and rounds "
             "stochastically."},
    {FIELD(optimizer.lr, real), RANGE(0, INFINITY), .fallback = "6e-4", GUARDED,
     .help = "The peak learning rate."},
    {FIELD(optimizer.betas, pair), FRACTION, .fallback = "[0.9, 0.95]", GUARDED,
     .help = "Decay rates of the first and second moments."},
    {FIELD(optimizer.momentum, real), FRACTION, .fallback = "0.95", GUARDED,
     .help = "The decay rate of muon's and sgd's momentum."},
    {FIELD(optimizer.eps, real), RANGE(1e-30, 1), .fallback = "1e-8", GUARDED,
     .help = "Added to the root of the second moment."},
    {FIELD(optimizer.weight_decay, real), RANGE(0, INFINITY), .fallback = "0.1", GUARDED,
     .help = "Applies to matrices and embeddings, not to biases and norm weights."},
    {FIELD(optimizer.clip, real), RANGE(0, INFINITY), .fallback = "1", GUARDED,
     .help = "The largest gradient norm; 0 turns clipping off."},
    {FIELD(optimizer.schedule, choice), ONE_OF("constant", "linear", "cosine", "wsd"),
     .fallback = "cosine", GUARDED, .help = "How the learning rate falls after the warm-up."},
    {FIELD(optimizer.warmup, integer), RANGE(0, STEPS_MAX), .fallback = "0", GUARDED,
     .help = "Steps over which the learning rate rises."},
    {FIELD(optimizer.decay_steps, integer), RANGE(0, STEPS_MAX), .fallback = "0", GUARDED,
     .help = "The last steps, over which wsd decays; wsd needs it."},
    {FIELD(optimizer.min_lr, real), RANGE(0, INFINITY), .fallback = "0", GUARDED,
     .help = "The learning rate at which the schedule ends."},

    {.name = "parallel.layout",
     .type = &bt_spec_choice,
     .offset = offsetof(bt_spec, layout),
     ONE_OF("given", "auto"),
     .fallback = "given",
     .help = "With auto, the planner chooses the rest of this section for resources.ranks."},
    {FIELD(parallel.data, integer), RANGE(1, 65536), .zero_word = "auto", .fallback = "auto",
     .help = "Data-parallel degree; auto takes the ranks that the other degrees leave."},
    {FIELD(parallel.zero, integer), RANGE(0, 3), .fallback = "0",
     .help = "ZeRO stage: shards the optimizer state (1), the gradients too (2), and the "
             "weights (3, as FSDP does)."},
    {FIELD(parallel.tensor, integer), DEGREE,
     .help = "Tensor-parallel degree, with sequence parallelism."},
    {FIELD(parallel.pipeline, integer), DEGREE,
     .help = "Pipeline-parallel degree, with a 1F1B schedule."},
    {FIELD(parallel.interleave, integer), RANGE(1, BT_SPEC_INTERLEAVE_MAX), .fallback = "1",
     .help =
         "Virtual stages on each pipeline rank. More of them shrink the bubble, and send more."},
    {FIELD(parallel.context, integer), DEGREE,
     .help = "Context-parallel degree, by Ulysses all-to-alls."},
    {FIELD(parallel.expert, integer), DEGREE,
     .help = "Expert-parallel degree. It must divide data x context."},
    {.name = "checkpoint.every",
     .type = &bt_spec_interval,
     .offset = offsetof(bt_spec, checkpoint),
     RANGE(1, STEPS_MAX),
     .fallback = "500",
     .help = "How often to save. The last step is always saved."},
    {FIELD(checkpoint.keep, integer), RANGE(1, STEPS_MAX), .fallback = "3",
     .help = "How many of the newest checkpoints stay."},
    {FIELD(checkpoint.keep_every, integer), RANGE(0, STEPS_MAX), .fallback = "0",
     .help = "Checkpoints at multiples of this step stay for good; 0 spares none."},

    {FIELD(eval.every, integer), RANGE(0, STEPS_MAX), .fallback = "250",
     .help = "Steps between validations; 0 validates at the last step only."},
    {FIELD(eval.batches, integer), RANGE(1, STEPS_MAX), .zero_word = "all", .fallback = "20",
     .help = "Batches in each validation."},

    {FIELD(resources.launcher, word), ONE_OF("auto", "local", "slurm"), .fallback = "auto",
     .help = "What starts the ranks; auto is slurm where Slurm is set up."},
    {FIELD(resources.nodes, integer), RANGE(1, 65536), .fallback = "1",
     .help = "Slurm nodes, each with as many ranks."},
    {FIELD(resources.min_nodes, integer), RANGE(1, 65536), .zero_word = "all", .fallback = "all",
     .help = "The fewest nodes with which the job may start or go on."},
    {FIELD(resources.ranks, integer), RANGE(1, 65536),
     .derived = "the parallel degrees' product, else nodes x gpus_per_node, else nodes",
     .help = "Worker processes. On GPUs each has its own."},
    {FIELD(resources.gpus_per_node, integer), RANGE(0, 64), .fallback = "0",
     .help = "GPUs to use. Above 0, the job is refused where it cannot have them."},
    {FIELD(resources.gpu_type, label), .example = "h100",
     .help = "The kind of GPU, by the cluster's name for it: what sbatch asks for, and "
             "`bt plan` plans for."},
    {FIELD(resources.gpu_memory, real), RANGE(0, 1e5), .fallback = "0",
     .help = "GiB of each GPU, to describe one that `bt plan` does not know; 0 takes gpu_type's."},
    {FIELD(resources.gpu_tflops, real), RANGE(0, 1e7), .fallback = "0",
     .help = "That GPU's dense bf16 TFLOP/s."},
    {FIELD(resources.gpu_bandwidth, real), RANGE(0, 1e7), .fallback = "0",
     .help = "Its memory bandwidth in GB/s."},
    {FIELD(resources.gpu_link_bandwidth, real), RANGE(0, 1e7), .fallback = "0",
     .help = "GB/s between the GPUs of a node, one way."},
    {FIELD(resources.cpus_per_rank, integer), RANGE(1, 4096), .zero_word = "auto",
     .fallback = "auto",
     .help = "Cores of each rank. With auto, Slurm is asked for what the plan needs, and "
             "ranks divide what they get."},
    {FIELD(resources.memory, label),
     .help = "Host memory on each node, such as 64G. Without it, Slurm is asked for what the "
             "plan needs."},
    {FIELD(resources.time, duration), .derived = "the partition's",
     .help = "The time limit of one allocation. A longer job goes on in the next."},
    {FIELD(resources.partition, label), .help = "Slurm's partition."},
    {FIELD(resources.account, label), .help = "The account that Slurm charges."},
    {FIELD(resources.qos, label), .help = "Slurm's quality of service."},
    {FIELD(resources.constraint, label), .help = "Features that the nodes must have."},
    {FIELD(resources.mail, label), .help = "An address that Slurm tells when an allocation ends."},
    {FIELD(resources.mpi, word), ONE_OF("auto", "pmix", "pmi2", "mpirun"), .fallback = "auto",
     .help = "How ranks start under Slurm; auto goes by the MPI library and by what srun has."},
    {FIELD(resources.setup, lines),
     .help = "Shell lines for the batch script, such as module load."},
    {FIELD(resources.env, variables),
     .help = "Variables for the ranks of a submitted job. Run folders and checkpoints hold only "
             "their names."},
    {FIELD(resources.template, path),
     .help = "A batch script to fill in, instead of the usual one."},
    {FIELD(resources.sbatch_args, options), .help = "More options for sbatch, which prevail."},

    {FIELD(recovery.retries, integer), RANGE(0, 1000), .fallback = "3",
     .help = "Attempts in a row without a new checkpoint, after which the job fails."},
    {FIELD(recovery.stall, duration), .fallback = "10m",
     .help = "How long every rank may stand still before that counts as a hang."},
    {FIELD(recovery.margin, duration), .fallback = "3m",
     .help = "Time kept for a checkpoint before the time limit, up to a quarter of that."},
    {FIELD(recovery.on_divergence, choice), ONE_OF("fail", "skip"), .fallback = "fail",
     .help = "When a replay repeats a loss that is not finite: stop, or pass over that batch."},
};

const size_t bt_spec_key_count = BT_COUNT(bt_spec_keys);
_Static_assert(BT_COUNT(bt_spec_keys) <= BT_SPEC_KEYS_MAX, "raise BT_SPEC_KEYS_MAX");
