#include "spec/keys.h"

#include <math.h>
#include <stdint.h>
#include <string.h>

#include "base/array.h"
#include "spec/spec.h"
#include "spec/spelling.h"
#include "spec/types.h"

#define FIELD(field, kind)                                                                         \
    .name = #field, .type = &bt_spec_##kind, .offset = offsetof(bt_spec, field)
#define RANGE(low, high) .least = (low), .most = (high)
#define FRACTION .least = 0, .most = 1, .excludes_most = true
#define ONE_OF(...) .choices = ((const char *const[]){__VA_ARGS__, NULL})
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
     .help = "Decides the first weights, the order of samples and dropout."},

    {FIELD(model.preset, word), .example = "gpt2-tiny",
     ONE_OF("gpt2-tiny", "gpt2-124m", "gpt2-355m", "gpt2-774m", "gpt2-1558m", "llama-1b",
            "llama-8b", "moe-small"),
     .help = "A ready-made set of sizes, which the other model keys override."},
    {FIELD(model.from, model_path), .help = "The run, checkpoint or Hugging Face model to start "
                                            "from; a config.json gives fresh weights."},
    {FIELD(model.arch, word), ONE_OF("gpt2", "llama", "moe", "cnn-bilstm", "library"), FIXED,
     .help = "The architecture; model.library implies library, with llama's defaults."},
    {FIELD(model.library, path), .help = "A shared object with an architecture of your own."},
    {FIELD(model.options, variables), FIXED, .help = "That library's own numbers, by name."},
    {FIELD(model.layers, integer), RANGE(1, 1024), FIXED, .help = "Transformer blocks, or LSTMs."},
    {FIELD(model.width, integer), RANGE(1, 131072), FIXED,
     .help = "The embedding's size, or the convolution's channels."},
    {FIELD(model.heads, integer), RANGE(1, 1024), FIXED, .help = "Query heads."},
    {FIELD(model.kv_heads, integer), RANGE(1, 1024), .derived = "heads", FIXED,
     .help = "Key and value heads, each shared by a group of query heads."},
    {FIELD(model.head_width, integer), RANGE(1, 256), .derived = "width / heads", FIXED,
     .help = "The size of one head."},
    {FIELD(model.hidden, integer), RANGE(1, 1048576), FIXED,
     .derived = "gpt2: 4 x width; llama: 8/3 x width, rounded up to a multiple of 64",
     .help = "The feed-forward layer's size, or that of each direction of an LSTM."},
    {FIELD(model.vocab, integer), RANGE(1, 16777216), .zero_word = "auto", .fallback = "auto",
     FIXED, .help = "The number of token ids; auto takes the tokenizer's."},
    {FIELD(model.context, integer), RANGE(1, 16777216), .derived = "data.sequence, else 1024",
     FIXED, .help = "The longest sequence that the model can read."},
    {FIELD(model.activation, choice), ONE_OF("gelu_tanh", "gelu", "relu", "swiglu"), FIXED,
     .derived = "gpt2: gelu_tanh; llama: swiglu",
     .help = "The feed-forward layer's activation; gelu is the exact form."},
    {FIELD(model.bias, flag), .derived = "gpt2: true; llama: false", FIXED,
     .help = "Whether linear layers and layer norms have biases."},
    {FIELD(model.qkv_bias, flag), .derived = "model.bias", FIXED,
     .help = "Whether queries, keys and values have biases, as in Qwen2."},
    {FIELD(model.qk_norm, flag), .fallback = "false", FIXED,
     .help = "Whether llama and moe norm each query and key, as in Qwen3."},
    {FIELD(model.tied, flag), .derived = "gpt2: true; llama: false", FIXED,
     .help = "Whether the output head shares the embedding's weights."},
    {FIELD(model.dropout, real), FRACTION, .fallback = "0", FIXED,
     .help = "The share of activations dropped in training."},
    {FIELD(model.norm_eps, real), RANGE(1e-30, 1), .fallback = "1e-5", FIXED,
     .help = "Added to the variance in each norm."},
    {FIELD(model.rope_base, real), RANGE(1, INFINITY), .fallback = "10000", FIXED,
     .help = "The base of llama's rotary position frequencies."},
    {FIELD(model.rope_factor, real), RANGE(1, INFINITY), .fallback = "1", FIXED,
     .help = "Stretches the rotary waves, for a longer context."},
    {FIELD(model.rope_context, integer), RANGE(0, 16777216), .fallback = "0", FIXED,
     .help = "The context before Llama 3's stretching; 0 stretches every wave alike."},
    {FIELD(model.rope_low, real), RANGE(1e-3, INFINITY), .fallback = "1", FIXED,
     .help = "Waves that turn fewer times than this in rope_context are fully stretched."},
    {FIELD(model.rope_high, real), RANGE(1e-3, INFINITY), .fallback = "4", FIXED,
     .help = "Waves that turn more times than this in rope_context are not stretched."},
    {FIELD(model.experts, integer), RANGE(0, 256), .derived = "moe: 8; else 0", FIXED,
     .help = "Feed-forward networks in each block of moe, each of size model.hidden."},
    {FIELD(model.top_k, integer), RANGE(1, 8), .fallback = "2", FIXED,
     .help = "The experts that each token goes to."},
    {FIELD(model.router_loss, real), RANGE(0, INFINITY), .fallback = "0.01", GUARDED,
     .help = "The weight of moe's balance loss, which counts in the training loss."},
    {FIELD(model.lora_rank, integer), RANGE(0, 1024), .fallback = "0", FIXED,
     .help =
         "Above 0, only LoRA adapters of this rank are trained, on each block's linear layers."},
    {FIELD(model.lora_alpha, real), RANGE(0, INFINITY), .fallback = "16", FIXED,
     .help = "The adapters count lora_alpha / lora_rank times."},
    {FIELD(model.kernel, integer), RANGE(1, 4096), .fallback = "9", FIXED,
     .help = "The neighbouring features that cnn-bilstm's convolution sees at once."},
    {FIELD(model.pool, integer), RANGE(1, 4096), .fallback = "5", FIXED,
     .help = "The features that cnn-bilstm pools into one step of its LSTM."},
    {FIELD(model.features, integer), RANGE(1, 65536), .zero_word = "auto", .fallback = "auto",
     FIXED, .help = "The numbers that a table's row is encoded as; auto takes the table's."},
    {FIELD(model.classes, integer), RANGE(2, 1000), .zero_word = "auto", .fallback = "auto", FIXED,
     .help = "The different labels of a table; auto takes the table's."},

    {FIELD(data.train, mix), .required = true, .example = "input.txt",
     .help = "Text, JSON Lines, token files or CSV tables to train on."},
    {FIELD(data.validation, split), .example = "0.1",
     .help = "Files to validate on, or the share of the training data's end to hold back."},
    {FIELD(data.tokenizer, tokenizer),
     .derived = "the model's own, else bytes if the vocabulary is 512 or less",
     .help = "Turns text into token ids."},
    {FIELD(data.format, choice), ONE_OF("auto", "uint16", "uint32"), .fallback = "auto",
     .help = "The ids of token files that have no header; auto refuses such files."},
    {FIELD(data.sequence, integer), RANGE(1, 16777216),
     .derived = "model.context, or with model.from at most 2048", GUARDED,
     .help = "Tokens in a sample."},
    {FIELD(data.shuffle, flag), .fallback = "true", GUARDED,
     .help = "Whether each epoch takes the samples in a fresh seeded order."},
    {FIELD(data.label, column), GUARDED,
     .help = "The column of a table that cnn-bilstm learns to predict."},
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
     .help = "What the backward pass computes again to save memory."},
    {FIELD(train.compile, flag), .fallback = "true",
     .help = "Whether the step is optimised before it runs."},
    {FIELD(train.layer_norms, flag), .fallback = "false",
     .help = "Whether each layer's gradient norm and weight norm are recorded as metrics."},
    {FIELD(train.from, path),
     .help = "A checkpoint to branch from, with its optimizer, step and place in the data."},

    {FIELD(optimizer.name, choice), ONE_OF("adamw", "muon", "sgd"), .fallback = "adamw", FIXED,
     .help = "The update rule. muon takes the layers' matrices, and leaves the rest to adamw."},
    {FIELD(optimizer.state, choice), ONE_OF("fp32", "bf16"), .fallback = "fp32",
     .help = "The type of adamw's moments; bf16 halves them, and rounds stochastically."},
    {FIELD(optimizer.lr, real), RANGE(0, INFINITY), .fallback = "6e-4", GUARDED,
     .help = "The peak learning rate."},
    {FIELD(optimizer.betas, pair), FRACTION, .fallback = "[0.9, 0.95]", GUARDED,
     .help = "Decay rates of the first and second moments."},
    {FIELD(optimizer.momentum, real), FRACTION, .fallback = "0.95", GUARDED,
     .help = "The decay rate of muon's and sgd's momentum."},
    {FIELD(optimizer.eps, real), RANGE(1e-30, 1), .fallback = "1e-8", GUARDED,
     .help = "Added to the root of the second moment."},
    {FIELD(optimizer.weight_decay, real), RANGE(0, INFINITY), .fallback = "0.1", GUARDED,
     .help = "Applies to matrices and embeddings, not to biases and gains."},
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
     .help = "Ranks that share the batch; auto takes those that the other degrees leave."},
    {FIELD(parallel.zero, integer), RANGE(0, 3), .fallback = "0",
     .help = "Replicas share the optimizer state (1), the gradients too (2), and the weights (3)."},
    {FIELD(parallel.tensor, integer), DEGREE, .help = "Ranks that share each layer."},
    {FIELD(parallel.pipeline, integer), DEGREE, .help = "Pipeline stages."},
    {FIELD(parallel.interleave, integer), RANGE(1, BT_SPEC_INTERLEAVE_MAX), .fallback = "1",
     .help = "Runs of layers that each stage holds. More of them idle less, and send more."},
    {FIELD(parallel.context, integer), DEGREE, .help = "Ranks that share each sequence."},
    {FIELD(parallel.expert, integer), DEGREE,
     .help = "Of the data and context ranks, how many share the experts out."},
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
             "ranks share out what they get."},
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

static const bt_spec_section sections[] = {
    {"model", "model.preset"},
    {"data", NULL},
    {"train", NULL},
    {"optimizer", NULL},
    {"parallel", "parallel.layout"},
    {"checkpoint", NULL},
    {"eval", NULL},
    {"resources", NULL},
    {"recovery", NULL},
};

const bt_spec_key *bt_spec_key_find(const char *name)
{
    for (size_t i = 0; i < bt_spec_key_count; i++)
        if (strcmp(bt_spec_keys[i].name, name) == 0)
            return &bt_spec_keys[i];
    return NULL;
}

const bt_spec_section *bt_spec_section_find(const char *name)
{
    for (size_t i = 0; i < BT_COUNT(sections); i++)
        if (strcmp(sections[i].name, name) == 0)
            return &sections[i];
    return NULL;
}

const char *bt_spec_leaf(const char *name)
{
    const char *dot = strrchr(name, '.');
    return dot ? dot + 1 : name;
}

bool bt_spec_key_opens_section(const bt_spec_key *key)
{
    size_t section_length = bt_spec_leaf(key->name) - key->name;
    return section_length > 0 && strncmp(key->name, key[-1].name, section_length) != 0;
}

const char *bt_spec_nearest_name(const char *name)
{
    const char *nearest = NULL;
    size_t least = SIZE_MAX;
    for (size_t i = 0; i < BT_COUNT(sections) + bt_spec_key_count; i++) {
        const char *known =
            i < BT_COUNT(sections) ? sections[i].name : bt_spec_keys[i - BT_COUNT(sections)].name;
        /* The right key in the wrong section is as near as one slip of the hand. */
        size_t whole = bt_edit_distance(name, known);
        size_t moved = 1 + 2 * bt_edit_distance(bt_spec_leaf(name), bt_spec_leaf(known));
        if (BT_MIN(whole, moved) < least) {
            least = BT_MIN(whole, moved);
            nearest = known;
        }
    }
    return nearest;
}
