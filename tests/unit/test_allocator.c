#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#include <cmocka.h>

#include "device/allocator.h"
#include "kernels/random.h"

#define MIB ((size_t)1 << 20)

static int segments_out, segment_limit;

static void *take_segment(size_t bytes)
{
    if (segments_out == segment_limit)
        return NULL;
    segments_out++;
    return aligned_alloc(256, bytes);
}

static void return_segment(void *segment)
{
    segments_out--;
    free(segment);
}

static bt_allocator with_limit(int segments)
{
    segment_limit = segments;
    return (bt_allocator){.take_segment = take_segment, .return_segment = return_segment};
}

static void freed_blocks_are_split_merged_and_reused(void **state)
{
    (void)state;
    bt_allocator allocator = with_limit(9);
    char *whole = bt_allocator_take(&allocator, 6 * MIB), *thirds[3];
    bt_allocator_free(&allocator, whole);
    for (int i = 0; i < 3; i++)
        assert_ptr_equal(thirds[i] = bt_allocator_take(&allocator, 2 * MIB), whole + 2 * MIB * i);
    for (int i = 0; i < 3; i++)
        bt_allocator_free(&allocator, thirds[2 * i % 3]);
    assert_ptr_equal(bt_allocator_take(&allocator, 6 * MIB), whole);
    assert_int_equal(allocator.statistics.segments_taken, 1);
    bt_allocator_destroy(&allocator);
    assert_int_equal(segments_out, 0);
}

static void the_cache_is_given_back_before_failing(void **state)
{
    (void)state;
    bt_allocator allocator = with_limit(1);
    void *first = bt_allocator_take(&allocator, 2 * MIB);
    assert_null(bt_allocator_take(&allocator, 4 * MIB));
    bt_allocator_free(&allocator, first);
    assert_non_null(bt_allocator_take(&allocator, 4 * MIB));
    assert_int_equal(allocator.statistics.reserved, 4 * MIB);
    assert_null(bt_allocator_take(&allocator, SIZE_MAX));
    bt_allocator_destroy(&allocator);
}

static void random_blocks_never_overlap(void **state)
{
    (void)state;
    enum { HELD = 40 };
    bt_allocator allocator = with_limit(1000);
    uintptr_t starts[HELD] = {0};
    void *blocks[HELD] = {0};
    size_t sizes[HELD] = {0};
    for (uint64_t round = 0; round < 3000; round++) {
        size_t i = bt_random_key(1, round) % HELD;
        bt_allocator_free(&allocator, blocks[i]);
        sizes[i] = 1 + bt_random_key(2, round) % ((size_t)64 << bt_random_key(3, round) % 17);
        blocks[i] = bt_allocator_take(&allocator, sizes[i]);
        starts[i] = (uintptr_t)blocks[i];
        assert_true(starts[i] && starts[i] % 256 == 0);
        for (size_t j = 0; j < HELD; j++)
            assert_true(i == j || starts[j] + sizes[j] <= starts[i] ||
                        starts[i] + sizes[i] <= starts[j]);
    }
    for (size_t i = 0; i < HELD; i++)
        bt_allocator_free(&allocator, blocks[i]);
    bt_allocator_trim(&allocator);
    assert_int_equal(allocator.statistics.used + allocator.statistics.reserved, 0);
    assert_int_equal(segments_out, 0);
    bt_allocator_destroy(&allocator);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(freed_blocks_are_split_merged_and_reused),
        cmocka_unit_test(the_cache_is_given_back_before_failing),
        cmocka_unit_test(random_blocks_never_overlap),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
