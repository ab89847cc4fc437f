#include "coordinator/launchers/slurm/script.h"

#include <ctype.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/array.h"
#include "base/files.h"
#include "coordinator/job/job_folder.h"
#include "coordinator/launchers/slurm/request.h"

#define COMMAND_MARK "{{command}}"

static const char usual_template[] = "#!/bin/bash\n{{directives}}\n{{setup}}\n" COMMAND_MARK "\n";

typedef struct {
    const bt_spec *spec;
    const char *job_folder;
    FILE *out;
} filling;

/* The spec parser allows only plain words as these values, so they need no quoting. */
static void write_option(const filling *f, const char *name, const char *value)
{
    if (value)
        fprintf(f->out, "#SBATCH --%s=%s\n", name, value);
}

static void write_count(const filling *f, const char *name, int64_t count)
{
    if (count)
        fprintf(f->out, "#SBATCH --%s=%" PRId64 "\n", name, count);
}

static bt_path plain_name(const char *name)
{
    bt_path plain = bt_path_format("%s", name);
    for (char *c = plain.text; *c; c++)
        if (!isalnum((unsigned char)*c) && !strchr("._-=", *c))
            *c = '_';
    return plain;
}

/* sbatch refuses conflicting options, so ours give way to the user's. */
static void write_nodes(const filling *f)
{
    const bt_spec_resources *resources = &f->spec->resources;
    int64_t per_node = resources->ranks / resources->nodes, gpus = bt_slurm_gpus_per_node(f->spec);
    int64_t cores = bt_slurm_user_gives(f->spec, "--cpus-per-gpu") ? 0 : resources->cpus_per_rank;
    if (resources->min_nodes) {
        /* From --ntasks-per-node, sbatch would infer a task count that holds the job at its minimum
         * size. */
        fprintf(f->out, "#SBATCH --nodes=%" PRId64 "-%" PRId64 "\n#SBATCH --no-kill\n",
                resources->min_nodes, resources->nodes);
        write_count(f, "mincpus", per_node * BT_MAX(cores, 1));
    } else {
        write_count(f, "nodes", resources->nodes);
        write_count(f, "ntasks-per-node", per_node);
        write_count(f, "cpus-per-task", cores);
    }
    const char *type = resources->gpu_type;
    if (gpus && !bt_slurm_user_gives(f->spec, "--gpus") && !bt_slurm_user_gives(f->spec, "-G"))
        fprintf(f->out, "#SBATCH --gres=gpu:%s%s%" PRId64 "\n", type ? type : "", type ? ":" : "",
                gpus);
    if (!bt_slurm_user_gives(f->spec, "--mem-per-") && !bt_slurm_user_gives(f->spec, "--mem="))
        write_option(f, "mem", resources->memory);
}

static void write_directives(const filling *f)
{
    const bt_spec_resources *resources = &f->spec->resources;
    write_option(f, "job-name", plain_name(f->spec->name).text);
    write_nodes(f);
    write_count(f, "time", (int64_t)ceil(resources->time / 60));
    write_option(f, "partition", resources->partition);
    write_option(f, "account", resources->account);
    write_option(f, "qos", resources->qos);
    write_option(f, "constraint", resources->constraint);
    write_option(f, "mail-user", resources->mail);
    write_option(f, "mail-type", resources->mail ? "END,FAIL" : NULL);
    fputs("#SBATCH --requeue\n#SBATCH --open-mode=append\n#SBATCH --export=ALL", f->out);
}

static void write_setup(const filling *f)
{
    const bt_spec_texts *lines = &f->spec->resources.setup;
    fputs("trap '' USR1 # a warning of the time limit must not kill this shell\nset -e", f->out);
    for (size_t i = 0; i < lines->count; i++)
        fprintf(f->out, "\n%s", lines->items[i]);
}

static void write_quoted(const char *text, FILE *out)
{
    fputc('\'', out);
    for (; *text; text++) {
        if (*text == '\'')
            fputs("'\\'", out);
        fputc(*text, out);
    }
    fputc('\'', out);
}

static void write_command(const filling *f)
{
    fputs("exec ", f->out);
    write_quoted(bt_installed_path("bin/bt-coordinator").text, f->out);
    fputs(" " BT_SUPERVISE_IN_SLURM " ", f->out);
    write_quoted(f->job_folder, f->out);
}

static const struct {
    const char *mark;
    void (*write)(const filling *f);
} parts[] = {
    {"{{directives}}", write_directives},
    {"{{setup}}", write_setup},
    {COMMAND_MARK, write_command},
};

/* Writes what the text starts with, and returns how many of its bytes that took. */
static size_t fill_next(const filling *f, const char *text, size_t length)
{
    for (size_t i = 0; i < BT_COUNT(parts); i++) {
        size_t mark_length = strlen(parts[i].mark);
        if (length >= mark_length && memcmp(text, parts[i].mark, mark_length) == 0) {
            parts[i].write(f);
            return mark_length;
        }
    }
    fputc(*text, f->out);
    return 1;
}

static bt_status fill(filling f, const char *text, size_t length, char **script, bt_error *err)
{
    if (length == 0 || !memmem(text, length, COMMAND_MARK, strlen(COMMAND_MARK)))
        return BT_FAIL(err, BT_BAD_INPUT,
                       "the template %s never trains: end it with a line " COMMAND_MARK,
                       f.spec->resources.template);
    size_t size;
    if (!(f.out = open_memstream(script, &size)))
        return BT_OUT_OF_MEMORY(err);
    for (size_t done = 0; done < length;)
        done += fill_next(&f, text + done, length - done);
    bool failed = ferror(f.out);
    return fclose(f.out) != 0 || failed ? BT_OUT_OF_MEMORY(err) : BT_OK;
}

bt_status bt_slurm_script(const bt_spec *spec, const char *job_folder, char **script, bt_error *err)
{
    const filling f = {.spec = spec, .job_folder = job_folder};
    *script = NULL;
    if (!spec->resources.template)
        return fill(f, usual_template, strlen(usual_template), script, err);
    bt_mapping template;
    if (bt_file_map(spec->resources.template, &template, err) != BT_OK)
        return bt_error_prefix(err, "resources.template");
    bt_status status = fill(f, (const char *)template.bytes, template.size, script, err);
    bt_file_unmap(&template);
    return status;
}
