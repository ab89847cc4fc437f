/* bt-compile: the only program that links LLVM. */
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/files.h"
#include "base/flags.h"
#include "base/log.h"
#include "base/output.h"
#include "codegen/mlir/tool/lower.h"

typedef struct {
    const char *flavour;
    bt_words sources;
    bt_lowering *lowering;
    bt_mapping source;
    bt_new_file code, object;
} command;

static bt_status link_shared(command *c, bt_error *err)
{
    char *arguments[] = {"ld", "-shared", "-o", c->code.own_path.text, c->object.own_path.text,
                         NULL};
    pid_t child;
    int status = -1;
    if (posix_spawnp(&child, arguments[0], NULL, NULL, arguments, environ) == 0)
        waitpid(child, &status, 0);
    return status == 0 ? BT_OK
                       : BT_FAIL(err, BT_FAILED, "ld failed or is missing: install binutils");
}

/* Ranks may compile one kernel at once, so it appears under its name only when it is whole. */
static bt_status compile(command *c, const char *path, bt_error *err)
{
    const char *suffix = strrchr(path, '.');
    if (!suffix || strcmp(suffix, ".mlir") != 0)
        return BT_FAIL(err, BT_BAD_INPUT, "its name must end in .mlir");
    bt_path output = bt_path_format("%.*s", (int)(suffix - path), path);
    bool links = strcmp(c->flavour, "ptx") != 0;
    BT_TRY(err, bt_file_map(path, &c->source, err));
    BT_TRY(err, bt_new_file_open(output.text, &c->code, err));
    if (links)
        BT_TRY(err, bt_new_file_open(bt_path_format("%s.o", output.text).text, &c->object, err));
    BT_TRY(err, bt_lower(c->lowering, (const char *)c->source.bytes, c->source.size,
                         (links ? &c->object : &c->code)->own_path.text, err));
    if (links)
        BT_TRY(err, link_shared(c, err));
    return bt_new_file_publish(&c->code, err);
}

static bt_status run(command *c, char **arguments, bt_error *err)
{
    const bt_flag flags[] = {
        {"FILE", NULL, "kernels: NAME.mlir becomes NAME", .words = &c->sources},
        {"--target", "TARGET", "ptx, avx512, avx2 or portable", .text = &c->flavour},
        {0},
    };
    const bt_usage_text usage = {
        "bt-compile",
        "Turns generated kernels into PTX or shared objects. Runs and `bt compile` call it.",
        "bt-compile --target ptx kernel.ptx.mlir", flags};
    bool helped;
    BT_TRY(err, bt_flags_parse(&usage, arguments, &helped, err));
    if (helped)
        return BT_OK;
    BT_TRY(err, bt_lowering_create(c->flavour, &c->lowering, err));
    BT_EACH(path, c->sources) {
        bt_status status = compile(c, *path, err);
        bt_file_unmap(&c->source);
        bt_new_file_close(&c->code);
        bt_new_file_close(&c->object);
        if (status != BT_OK)
            return bt_error_prefix(err, "%s", *path);
    }
    return BT_OK;
}

int main(int argc, char **argv)
{
    (void)argc;
    command c = {.flavour = "portable"};
    bt_error err = {0};
    bt_status status = run(&c, argv + 1, &err);
    bt_lowering_destroy(c.lowering);
    free(c.sources.items);
    return status == BT_OK ? bt_stdout_finish(BT_EXIT_DONE) : bt_error_report(&err);
}
