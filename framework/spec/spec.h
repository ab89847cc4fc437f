/* The job spec, checked and with its defaults filled in. docs/spec.md describes each key. */
#ifndef BT_SPEC_SPEC_H
#define BT_SPEC_SPEC_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/config.h"
#include "blutrain/model.h"

#define BT_SPEC_STEPS_MAX 1e9
enum { BT_SPEC_INTERLEAVE_MAX = 16, BT_SPEC_VALIDATION_SETS_MAX = 256 };
enum { BT_SPEC_AUTO = 0 }; /* a count left to the worker */

typedef enum {
    BT_SPEC_PRECISION_AUTO,
    BT_SPEC_PRECISION_FP32,
    BT_SPEC_PRECISION_TF32,
    BT_SPEC_PRECISION_BF16,
    BT_SPEC_PRECISION_FP8,
} bt_spec_precision;

typedef enum { BT_SPEC_DEVICE_AUTO, BT_SPEC_DEVICE_CPU, BT_SPEC_DEVICE_CUDA } bt_spec_device;

typedef enum {
    BT_SPEC_RECOMPUTE_AUTO,
    BT_SPEC_RECOMPUTE_NONE,
    BT_SPEC_RECOMPUTE_CHEAP,
    BT_SPEC_RECOMPUTE_BLOCK,
} bt_spec_recompute;

typedef enum {
    BT_SPEC_SCHEDULE_CONSTANT,
    BT_SPEC_SCHEDULE_LINEAR,
    BT_SPEC_SCHEDULE_COSINE,
    BT_SPEC_SCHEDULE_WSD,
} bt_spec_schedule;

typedef struct {
    char **items;
    size_t count;
} bt_spec_texts;

typedef bt_spec_texts bt_spec_paths; /* absolute, with globs expanded and sorted */

/* The settings of a family, an objective or an optimizer. Only a worker may run a library's code,
 * so the spec keeps what it has no field for as options, which the worker then checks. */
typedef struct {
    bt_config *fields;
    bt_spec_texts options; /* NAME=VALUE */
} bt_spec_component;

typedef struct {
    char *preset, *arch;
    char *from; /* a run folder, a checkpoint, a Hugging Face folder or its config.json, or NULL */
    char *library; /* a shared object with a user's family, objective or optimizer, or NULL */
    const bt_family *family; /* for a library's own, the built-in one that gives it its fields */
    bt_spec_component config;
    char *imported_config; /* the config.json that the model came from, or NULL */
    int64_t lora_rank;
    double lora_alpha, lora_dropout;
    bt_spec_texts lora_targets, lora_train;
    enum { BT_SPEC_FROZEN_AUTO, BT_SPEC_FROZEN_NF4 } frozen_dtype;
    char *adapter; /* a PEFT adapter's folder, or NULL */
} bt_spec_model;

typedef struct {
    char *name;
    bt_spec_component config;
    char *reference, *teacher; /* each as model.from, or NULL */
    bt_spec_texts reward;      /* a program and its arguments */
    char *reward_folder;       /* where it runs */
    struct bt_spec *frozen; /* of that model, if it could be read; only its model means anything */
    bool starts_with_adapters; /* the starting weights have trained ones; the job finds that out */
} bt_spec_objective;

typedef enum {
    BT_SPEC_FORMAT_AUTO,
    BT_SPEC_FORMAT_UINT16,
    BT_SPEC_FORMAT_UINT32,
} bt_spec_token_format;

typedef struct {
    size_t files; /* the next so many of the training files */
    double weight;
} bt_spec_mixture_source;

typedef struct {
    size_t files; /* the next so many of the validation files */
    char *name;
} bt_spec_validation_set;

typedef struct {
    bt_spec_paths train, validation;
    bt_spec_validation_set *sets; /* NULL unless `validation` has names */
    size_t set_count;
    bt_spec_mixture_source *mix; /* NULL unless `train` has weights */
    size_t mix_count;
    bt_spec_token_format format;
    double validation_fraction; /* of the training data's end; 0 when there are files, or none */
    char *tokenizer;            /* "bytes", "chars", the path of a tokenizer.json, or NULL */
    int64_t sequence;
    bool shuffle;
    bt_spec_texts fields, chat_template_kwargs; /* each NAME=VALUE */
    char *chat_template;                        /* a built-in layout, a path, or NULL */
    char *bos_token, *eos_token, *pad_token;
    bt_spec_texts stop_tokens;
    enum { BT_SPEC_LONG_SPLIT, BT_SPEC_LONG_TRUNCATE, BT_SPEC_LONG_DROP } long_examples;
    bool of_prompts; /* the objective samples completions of its rows */
    bool packed;     /* a sample may hold several documents; the job finds that out */
    char *label;     /* this and the rest are of a table */
    bt_spec_texts ignore, categorical, class_weights;
    enum { BT_SPEC_SCALING_STANDARD, BT_SPEC_SCALING_LOG } scaling;
} bt_spec_data;

typedef struct {
    double at;       /* steps, or below 1 a fraction of the budget */
    int64_t batch;   /* 0 keeps the batch */
    double *weights; /* NULL keeps the mixture's weights */
    size_t weight_count;
    int64_t start; /* the steps before it, as bt_budget_settle() finds them */
} bt_spec_phase;

typedef struct {
    bt_spec_phase *items;
    size_t count;
} bt_spec_phases;

typedef struct {
    int64_t steps;  /* with `epochs`, 0 until the data has been opened */
    int64_t tokens; /* this and `epochs` are 0 unless they give the run's length */
    double epochs;
    int64_t budget_steps; /* what those came to, for readers of a stored spec */
    int64_t first_batch;  /* the key train.batch */
    int64_t batch;        /* of the phase being trained; for planning, the largest */
    bt_spec_phases phases;
    int64_t micro_batch; /* sequences that a rank takes at once, or BT_SPEC_AUTO */
    bt_spec_precision precision;
    bt_spec_device device;
    bt_spec_recompute recompute;
    bool compile, layer_norms;
    char *from; /* the checkpoint or run folder that this run branches from, or NULL */
} bt_spec_train;

/* The parameters whose names match a glob, and that no earlier group has taken. */
typedef struct {
    char *match;
    double weight_decay; /* below 0 where it is not set */
    double lr_scale;
    bool frozen;
} bt_spec_group;

typedef struct {
    bt_spec_group *items;
    size_t count;
} bt_spec_groups;

/* A number of steps, or else a percentage of the run's. */
typedef struct {
    int64_t steps;
    double percent;
} bt_spec_span;

typedef struct {
    char *name;
    bt_spec_component config;
    bt_spec_groups groups;
    enum { BT_SPEC_STATE_FP32, BT_SPEC_STATE_BF16 } state;
    bool offload;
    double prefetch;
    double momentum, lr, min_lr, betas[2], eps, weight_decay;
    double clip; /* 0 for none */
    bt_spec_schedule schedule;
    bt_spec_span warmup, decay_steps;
} bt_spec_optimizer;

typedef struct {
    int64_t data; /* or BT_SPEC_AUTO for the ranks that the other degrees leave */
    int64_t zero, tensor, pipeline, interleave, context, expert;
    int64_t shard; /* 0 for all replicas */
    enum { BT_SPEC_1F1B, BT_SPEC_ZERO_BUBBLE } schedule;
    enum { BT_SPEC_REDUCE_FP32, BT_SPEC_REDUCE_BF16 } reduce_dtype;
    enum { BT_SPEC_DISPATCH_AUTO, BT_SPEC_ALL_TO_ALL, BT_SPEC_ALL_GATHER } dispatch;
    bool overlap;
} bt_spec_parallel;

/* On each pipeline rank. */
int64_t bt_spec_virtual_stages(bt_spec_parallel parallel);

typedef struct {
    int64_t every_steps; /* 0 when by time */
    double every_seconds;
    int64_t keep, keep_every; /* 0 spares none */
} bt_spec_checkpoint;

typedef struct {
    int64_t every;   /* 0 for the last step only */
    int64_t batches; /* 0 (`all`) for the whole validation split */
} bt_spec_eval;

typedef struct {
    char *launcher;
    int64_t ranks;
    int64_t gpus_per_node; /* above 0 the job must run on GPUs */
    int64_t cpus_per_rank; /* or BT_SPEC_AUTO */
    int64_t nodes, min_nodes;
    double time;                                                      /* seconds, or 0 if not set */
    char *memory, *partition, *account, *qos, *constraint, *mail;     /* or NULL */
    char *gpu_type;                                                   /* or NULL */
    double gpu_memory, gpu_tflops, gpu_bandwidth, gpu_link_bandwidth; /* or 0 */
    double gpu_network_bandwidth;
    char *mpi;
    char *template; /* of the batch script, or NULL */
    bt_spec_texts setup, sbatch_args;
    bt_spec_texts env; /* NAME=VALUE */
} bt_spec_resources;

typedef struct {
    int64_t retries;
    double stall, margin; /* seconds */
    enum { BT_SPEC_DIVERGENCE_FAIL, BT_SPEC_DIVERGENCE_SKIP } on_divergence;
} bt_spec_recovery;

typedef struct bt_spec {
    char *name, *output;
    int64_t version, seed;
    bt_spec_model model;
    bt_spec_objective objective;
    bt_spec_data data;
    bt_spec_train train;
    bt_spec_optimizer optimizer;
    bt_spec_parallel parallel;
    enum { BT_SPEC_LAYOUT_GIVEN, BT_SPEC_LAYOUT_AUTO } layout; /* who chooses `parallel` */
    bt_spec_checkpoint checkpoint;
    bt_spec_eval eval;
    bt_spec_resources resources;
    bt_spec_recovery recovery;
} bt_spec;

/* A whole-number field of the model, such as "vocab_size"; 0 if its family has none. */
int64_t bt_model_size(const bt_spec_model *model, const char *field);

/* Gives a field that was left to `auto` its value. */
bt_status bt_model_settle_size(bt_spec_model *model, const char *field, int64_t size,
                               bt_error *err);

bool bt_spec_reads_table(const bt_spec_model *model);

/* Reads a user's spec over the site's and the user's defaults, applies KEY=VALUE overrides, and
 * checks that the files it names exist. On success the caller owns *out. */
bt_status bt_spec_load(const char *path, const char *const *overrides, size_t override_count,
                       bt_spec **out, bt_error *err);

/* The same from a copy of the spec, as if it were still at `path`, whose folder must be absolute.
 */
bt_status bt_spec_load_copy(const char *copy, const char *path, const char *const *overrides,
                            size_t override_count, bt_spec **out, bt_error *err);

/* For a job whose data and starting weights need not exist yet: checks what can be checked without
 * them, and gives a spec in which only the name, the output and train.steps mean anything. */
bt_status bt_spec_load_outline(const char *path, const char *const *overrides,
                               size_t override_count, bt_spec **out, bt_error *err);

/* Like bt_spec_load(), for planning, where the data files need not exist yet. */
bt_status bt_spec_load_without_data(const char *path, const char *const *overrides,
                                    size_t override_count, bt_spec **out, bt_error *err);

/* Whether the degrees can work on that many ranks. If not, `why` says so. */
bool bt_spec_layout_works(const bt_spec *spec, bt_spec_parallel p, int64_t ranks, bt_error *why);

/* Refuses a `parallel` section that cannot work on that many ranks, naming the nearest that can. */
bt_status bt_spec_check_layout(const bt_spec *spec, int64_t ranks, bt_error *err);

/* Reads what bt_spec_format() wrote, with no site defaults and no look at the files it names. */
bt_status bt_spec_load_stored(const char *path, bt_spec **out, bt_error *err);
bt_status bt_spec_parse_stored(const char *text, size_t length, bt_spec **out, bt_error *err);

/* A spec in which only the model means anything: that of a Hugging Face folder, or of the content
 * of a config.json. It is not for training. */
bt_status bt_spec_load_pretrained(const char *folder, bt_spec **out, bt_error *err);
bt_status bt_spec_of_config(const json_t *config, const char *source, bt_spec **out, bt_error *err);

void bt_spec_destroy(bt_spec *spec); /* accepts NULL */

/* YAML with every key, which reads back to the same spec. The caller frees *text. */
bt_status bt_spec_format(const bt_spec *spec, char **text, bt_error *err);

/* May a run stored with `before` go on with `after`? A changed model is refused with the
 * difference; so is a changed seed, sequence, shuffle, optimizer or batch, unless `allow_change`.
 * Data files may move: the trainer compares their content. */
bt_status bt_spec_check_resume(const bt_spec *before, const bt_spec *after, bool allow_change,
                               bt_error *err);

#endif
