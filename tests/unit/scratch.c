#include "tests/unit/scratch.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/array.h"

bt_error test_error;
static bt_path repository, scratch;

int scratch_enter(void **state)
{
    (void)state;
    const char *temporary = getenv("TMPDIR");
    scratch = bt_path_format("%s/bt test [é]-XXXXXX", temporary ? temporary : "/tmp");
    if (!getcwd(repository.text, sizeof repository.text) || !mkdtemp(scratch.text))
        return -1;
    setenv("BT_CACHE", bt_path_format("%s/cache", scratch.text).text, 1);
    setenv("BT_CONFIG_HOME", scratch.text, 1);
    setenv("BT_SITE_CONFIG", bt_path_format("%s/site.yaml", scratch.text).text, 1);
    return chdir(scratch.text);
}

int scratch_leave(void **state)
{
    (void)state;
    return chdir(repository.text) || bt_folder_remove(scratch.text, &test_error);
}

void scratch_write(const char *path, const void *bytes, size_t size)
{
    FILE *file = fopen(path, "w");
    assert_non_null(file);
    assert_int_equal(fwrite(bytes, 1, size, file), size);
    assert_int_equal(fclose(file), 0);
}

void scratch_write_text(const char *path, const char *text)
{
    scratch_write(path, text, strlen(text));
}

bt_path repository_path(const char *relative)
{
    return bt_path_format("%s/%s", repository.text, relative);
}

bt_path test_data_path(const char *relative)
{
    const char *folder = getenv("BT_TEST_DATA");
    bt_path path = bt_path_format("%s/%s", folder ? folder : "../shared/data", relative);
    if (*path.text != '/')
        path = repository_path(path.text);
    if (!bt_file_exists(path.text)) {
        print_message("%s is missing: set BT_TEST_DATA\n", path.text);
        skip();
    }
    return path;
}

void assert_contains(const char *text, const char *words)
{
    if (!strstr(text, words))
        fail_msg("expected \"%s\" in \"%s\"", words, text);
}

char *damaged_copy(const void *bytes, size_t *size, unsigned *seed)
{
    enum { EDITS_MAX = 3, SPAN_MAX = 12 };
    static const char telling[] = "\0\xff\x80[]{}:,'\"&*-\n 019";
    char *copy = malloc(*size + EDITS_MAX * SPAN_MAX);
    assert_non_null(copy);
    memcpy(copy, bytes, *size);
    for (int edits = 1 + rand_r(seed) % EDITS_MAX; edits > 0 && *size > 1; edits--) {
        size_t at = 1 + rand_r(seed) % (*size - 1), span = 1 + rand_r(seed) % SPAN_MAX;
        span = BT_MIN(span, *size - at);
        int edit = rand_r(seed) % 16;
        if (edit == 0) {
            *size = at;
        } else if (edit < 3) {
            *size -= span;
            memmove(copy + at, copy + at + span, *size - at);
        } else if (edit < 5) {
            memmove(copy + at + span, copy + at, *size - at);
            *size += span;
        } else {
            int random = rand_r(seed);
            copy[at - 1] = (char)(edit % 2 ? random : telling[random % (sizeof telling - 1)]);
        }
    }
    char *exact = realloc(copy, *size);
    assert_non_null(exact);
    return exact;
}

int fuzz_rounds(void)
{
    const char *rounds = getenv("BT_FUZZ_ROUNDS");
    return rounds ? (int)strtol(rounds, NULL, 10) : 400;
}
