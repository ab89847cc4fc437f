/* `parallel: auto` against an exhaustive search, which estimates every layout in full. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "planner/choice.h"
#include "planner/lower_bound.h"
#include "tests/unit/scratch.h"

#define SIZES "hidden_size: 2048, num_attention_heads: 16, vocab_size: 8000"
#define EXPERTS "num_local_experts: 16, num_experts_per_tok: 8, moe_intermediate_size: 1024"
#define PICK(seed, choices) (choices)[(size_t)rand_r(seed) % BT_COUNT(choices)]

static const char *const models[] = {
    "arch: llama, num_key_value_heads: 4, intermediate_size: 8000, " SIZES,
    "arch: gpt2, context: 4096, " SIZES,
    "arch: qwen3_moe, num_key_value_heads: 4, " EXPERTS ", " SIZES,
    "arch: deepseek_v3, num_key_value_heads: 16, first_k_dense_replace: 2, n_group: 1, "
    "topk_group: 1, " EXPERTS ", " SIZES,
    "arch: qwen3_5_moe_text, num_key_value_heads: 2, " EXPERTS ", " SIZES,
};

/* Each is what it adds to the model, to the train section and to the spec. */
static const char *const variants[][3] = {
    {"", "", ""},
    {", lora_rank: 16, lora_targets: all-linear", "", ""},
    {"", "", "objective: {name: dpo}"},
    {"", ", precision: fp8", ""},
    {", lora_rank: 8, lora_targets: all-linear", "", "objective: {name: dpo}"},
    {"", ", micro_batch: 2, recompute: cheap", "optimizer: {name: muon}"},
    {"", ", precision: fp32, compile: false", ""},
};

static char job[1024];

static bt_spec *load(const char *text, bt_machine *machine)
{
    bt_spec *spec;
    scratch_write_text("job.yaml", text);
    assert_ok(bt_spec_load_without_data("job.yaml", NULL, 0, &spec, &test_error));
    assert_ok(bt_machine_choose(spec, machine, &test_error));
    return spec;
}

static double with_handicap(const bt_estimate *estimate)
{
    const bt_mesh *mesh = &estimate->mesh;
    const bool is_plain =
        mesh->sizes[BT_AXIS_DATA] == bt_mesh_ranks(mesh) && mesh->zero < 2 && mesh->expert < 2;
    return estimate->fits ? (is_plain ? 1 : 1.15) * estimate->step_seconds : INFINITY;
}

/* The layout's handicapped step time, or infinity if it does not fit. Checks its bounds on the way.
 */
static double seconds_of(bt_spec spec, const bt_machine *machine, bt_job_profile *profile)
{
    bt_estimate estimate = {.machine = *machine};
    if (!bt_spec_layout_works(&spec, spec.parallel, spec.resources.ranks, &test_error) ||
        bt_estimate_layout(&spec, &estimate, &test_error) != BT_OK)
        return INFINITY;
    const bt_lower_bound bound = bt_lower_bound_of(profile, machine, &spec, &estimate.mesh);
    const double memory = (double)bt_memory_total(estimate.memory);
    if (bound.step_seconds > estimate.step_seconds || bound.memory_bytes > memory)
        fail_msg("%s%s: bounds of %g s and %g bytes, but estimates of %g and %g", job,
                 bt_mesh_text(&estimate.mesh).text, bound.step_seconds, bound.memory_bytes,
                 estimate.step_seconds, memory);
    assert_true(bound.step_seconds > 0);
    return with_handicap(&estimate);
}

static double shortest_of_all(bt_spec spec, const bt_machine *machine)
{
    const int64_t ranks = spec.resources.ranks, node = ranks / spec.resources.nodes;
    bt_job_profile profile = bt_job_profile_start(&spec, spec.train.batch);
    double shortest = INFINITY;
    bt_spec_parallel *p = &spec.parallel;
    for (p->tensor = 1; p->tensor <= node; p->tensor *= 2)
        for (p->context = 1; p->tensor * p->context <= node; p->context *= 2)
            for (p->pipeline = 1; p->tensor * p->context * p->pipeline <= ranks; p->pipeline *= 2)
                for (p->expert = 1; p->tensor * p->expert <= node; p->expert *= 2)
                    for (p->zero = 1; p->zero <= 3; p->zero += 2)
                        shortest = fmin(shortest, seconds_of(spec, machine, &profile));
    bt_job_profile_release(&profile);
    return shortest;
}

/* BT_PLAN_ROUNDS asks for more jobs. */
static void the_choice_is_that_of_an_exhaustive_search(void **state)
{
    (void)state;
    static const int layers[] = {4, 5}, sequences[] = {256, 1024, 4096}, batches[] = {4, 16, 50},
                     nodes[] = {1, 2}, per_node[] = {2, 4}, gib[] = {5, 6, 8, 12, 80};
    const char *asked = getenv("BT_PLAN_ROUNDS");
    const size_t rounds = asked ? strtoul(asked, NULL, 10) : BT_COUNT(variants);
    unsigned seed = 1;
    size_t fitting = 0;
    for (size_t round = 0; round < rounds; round++) {
        const char *const *variant = variants[round % BT_COUNT(variants)];
        const int depth = PICK(&seed, layers), sequence = PICK(&seed, sequences),
                  batch = PICK(&seed, batches), node_count = PICK(&seed, nodes),
                  gpus = PICK(&seed, per_node), memory = PICK(&seed, gib);
        snprintf(job, sizeof job,
                 "model: {%s, num_hidden_layers: %d%s}\n"
                 "data: {train: absent.jsonl, sequence: %d}\n"
                 "train: {steps: 1, batch: %d%s}\n"
                 "resources: {nodes: %d, gpus_per_node: %d, gpu_type: h100, gpu_memory: %d}\n"
                 "parallel: auto\n%s\n",
                 models[round % BT_COUNT(models)], depth, variant[0], sequence, batch, variant[1],
                 node_count, gpus, memory, variant[2]);
        bt_machine machine;
        bt_spec *spec = load(job, &machine);
        bt_choice choice;
        assert_ok(bt_choose_layout(spec, &machine, &choice, &test_error));
        const double chosen = with_handicap(&choice.estimate);
        const double shortest = shortest_of_all(*spec, &machine);
        if (chosen != shortest)
            fail_msg("chose a step of %g s, not %g, for\n%s", chosen, shortest, job);
        fitting += choice.estimate.fits;
        bt_spec_destroy(spec);
    }
    assert_true(2 * fitting > rounds);
}

/* In a shallow model, the scratch memory that bounds leave out would hide a bound's excess. */
static void bounds_hold_where_saved_activations_fill_the_memory(void **state)
{
    (void)state;
    snprintf(job, sizeof job, "%s",
             "model: {arch: qwen3_moe, num_hidden_layers: 32, num_key_value_heads: 4,\n"
             "  " EXPERTS ", " SIZES "}\n"
             "data: {train: absent.npy, sequence: 4096}\n"
             "train: {steps: 1, batch: 16}\n"
             "resources: {gpus_per_node: 2, gpu_type: h100}\n");
    bt_machine machine;
    bt_spec *spec = load(job, &machine);
    assert_true(isfinite(shortest_of_all(*spec, &machine)));
    bt_spec_destroy(spec);
}

/* The stages hold two dense layers, two MoE layers, one, and one with the small head. */
static void a_middle_stage_with_the_most_experts_decides_what_fits(void **state)
{
    (void)state;
    bt_machine machine;
    bt_spec *spec = load("model: {arch: deepseek_v3, num_hidden_layers: 6, num_local_experts: 64,\n"
                         "  first_k_dense_replace: 2, num_key_value_heads: 16, " SIZES "}\n"
                         "data: {train: absent.npy, sequence: 256}\n"
                         "train: {steps: 1, batch: 4}\n"
                         "resources: {gpus_per_node: 4, gpu_type: h100, gpu_memory: 24}\n"
                         "parallel: {pipeline: 4}\n",
                         &machine);
    bt_estimate estimate = {.machine = machine};
    assert_ok(bt_estimate_layout(spec, &estimate, &test_error));
    assert_true(estimate.memory_bytes > bt_machine_room(&machine, spec));
    assert_false(estimate.fits);
    bt_spec_destroy(spec);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(the_choice_is_that_of_an_exhaustive_search),
        SCRATCH_TEST(bounds_hold_where_saved_activations_fill_the_memory),
        SCRATCH_TEST(a_middle_stage_with_the_most_experts_decides_what_fits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
