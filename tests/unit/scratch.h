/* What tests of files share: a folder of their own, checks of errors, and seeded damage. */
#ifndef BT_TESTS_SCRATCH_H
#define BT_TESTS_SCRATCH_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "base/files.h"

/* Runs a test inside an empty folder, which also holds BT_CACHE and the config files. */
#define SCRATCH_TEST(test) cmocka_unit_test_setup_teardown(test, scratch_enter, scratch_leave)
int scratch_enter(void **state);
int scratch_leave(void **state);

void scratch_write(const char *path, const void *bytes, size_t size);
void scratch_write_text(const char *path, const char *text);

/* A file of the repository, from whose root tests start. */
bt_path repository_path(const char *relative);

/* A file under BT_TEST_DATA. Skips the test if it is missing. */
bt_path test_data_path(const char *relative);

/* The calls report to `test_error`. */
extern bt_error test_error;
#define assert_ok(call)                                                                            \
    do {                                                                                           \
        if ((call) != BT_OK)                                                                       \
            fail_msg("%s", test_error.message);                                                    \
    } while (0)
#define assert_refused(call, words)                                                                \
    do {                                                                                           \
        assert_int_equal((call), BT_BAD_INPUT);                                                    \
        assert_contains(test_error.message, (words));                                              \
    } while (0)
void assert_contains(const char *text, const char *words);

/* A copy, which the caller frees, with a few bytes changed, dropped or repeated. It has no room
 * to spare, so a sanitizer sees any read past its end. */
char *damaged_copy(const void *bytes, size_t *size, unsigned *seed);

/* How many damaged copies to try: BT_FUZZ_ROUNDS, or a few hundred. */
int fuzz_rounds(void);

#endif
