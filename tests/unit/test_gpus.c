/* Which GPU a rank takes, and what a GPU's name means. */
#include <stdio.h>
#include <string.h>

#include "base/array.h"
#include "spec/gpus.h"
#include "state/gpu_choice.h"
#include "tests/unit/scratch.h"

enum { RANKS_MAX = 4 };

/* `views` has a word for each rank, with a letter for each GPU that it sees. `taken` gets a letter
 * for each rank. */
static bt_status choose(const char *views, bool may_share, char taken[RANKS_MAX + 1])
{
    bt_visible_gpus by_rank[RANKS_MAX] = {0};
    int ranks = 1, choices[RANKS_MAX];
    for (const char *c = views; *c; c++) {
        bt_visible_gpus *visible = &by_rank[ranks - 1];
        if (*c == ' ')
            ranks++;
        else
            snprintf(visible->uuids[visible->count++], BT_UUID_BYTES, "GPU-%c", *c);
    }
    memset(taken, 0, RANKS_MAX + 1);
    BT_TRY(&test_error, bt_gpus_choose(by_rank, ranks, may_share, choices, &test_error));
    for (int rank = 0; rank < ranks; rank++)
        taken[rank] = by_rank[rank].uuids[choices[rank]][strlen("GPU-")];
    return BT_OK;
}

static void each_way_of_binding_gives_each_rank_its_own_gpu(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"abcd abcd abcd", "abc"}, /* --gres */
        {"c a b", "cab"},          /* --gpus-per-task=1 */
        {"ab cd ab cd", "acbd"},   /* --gpu-bind=closest */
        {"ab a", "ba"},
        {"ab bc a", "bca"},
    };
    char taken[RANKS_MAX + 1];
    for (size_t i = 0; i < BT_COUNT(cases); i++)
        for (int may_share = 0; may_share <= 1; may_share++) {
            assert_ok(choose(cases[i][0], may_share, taken));
            assert_string_equal(taken, cases[i][1]);
        }
}

static void one_gpu_for_two_ranks_is_refused_unless_they_may_share(void **state)
{
    (void)state;
    char taken[RANKS_MAX + 1];
    assert_refused(choose("a bc a", false, taken),
                   "2 ranks on this machine need a GPU each, and it has 1 for them (GPU-a)");
    assert_refused(choose("ab ab ab", false, taken), "3 ranks");
    assert_ok(choose("ab ab ab ab", true, taken));
    assert_string_equal(taken, "abab");
}

/* The oracle is Hall's theorem: a choice exists if every set of ranks sees as many GPUs. */
static void every_view_of_three_gpus_by_three_ranks_is_judged_rightly(void **state)
{
    (void)state;
    static const char *const sets[] = {"", "a", "b", "ab", "c", "ac", "bc", "abc"};
    for (int code = 0; code < 7 * 7 * 7; code++) {
        int x = code % 7 + 1, y = code / 7 % 7 + 1, z = code / 49 + 1;
        bool exists = __builtin_popcount(x | y) >= 2 && __builtin_popcount(x | z) >= 2 &&
                      __builtin_popcount(y | z) >= 2 && (x | y | z) == 7;
        char taken[RANKS_MAX + 1];
        bt_path views = bt_path_format("%s %s %s", sets[x], sets[y], sets[z]);
        assert_int_equal(choose(views.text, false, taken) == BT_OK, exists);
        assert_true(!exists || (strchr(taken, 'a') && strchr(taken, 'b') && strchr(taken, 'c')));
    }
}

static void names_of_gpus_are_matched_whole(void **state)
{
    (void)state;
    static const char *const known[][2] = {
        {"NVIDIA H100 80GB HBM3", "h100"},
        {"NVIDIA H100 PCIe", "h100-pcie"},
        {"gh200", "gh200"},
        {"nvidia_a100-sxm4-40gb", "a100-40"},
        {"A100", "a100"},
        {"NVIDIA GeForce RTX 4090", "4090"},
    };
    for (size_t i = 0; i < BT_COUNT(known); i++)
        assert_string_equal(bt_gpu_named(known[i][0])->name, known[i][1]);
    static const char *const unknown[] = {
        "a100_1g.10gb", "NVIDIA H100 80GB HBM3 MIG 3g.40gb", "rtx_a1000", "l40", "nvidia", ""};
    for (size_t i = 0; i < BT_COUNT(unknown); i++)
        assert_null(bt_gpu_named(unknown[i]));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_way_of_binding_gives_each_rank_its_own_gpu),
        cmocka_unit_test(one_gpu_for_two_ranks_is_refused_unless_they_may_share),
        cmocka_unit_test(every_view_of_three_gpus_by_three_ranks_is_judged_rightly),
        cmocka_unit_test(names_of_gpus_are_matched_whole),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
