#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/output.h"
#include "base/printable.h"
#include "infer/classifier.h"
#include "io/checkpoint/history.h"
#include "state/hardware.h"
#include "tabular/rows.h"
#include "train/tables.h"
#include "worker/commands.h"

enum { BATCH_MAX = 65536 };

typedef struct {
    const char *model, *file;
    int64_t batch;
    bt_spec_device wanted_device;
    json_t *results; /* with --json */
    bt_checkpoint checkpoint;
    bt_encoding *encoding;
    bt_device *device;
    bt_classifier classifier;
    bt_rows rows;
    float *values;
    int64_t *lines, done; /* the lines of a batch's rows */
    bool changed_labels;
} command;

static bt_status parse(command *c, char **arguments, bool *helped, bt_error *err)
{
    static const char *const devices[] = {"auto", "cpu", "cuda"};
    const char *device = "auto";
    bool json = false;
    const bt_flag flags[] = {
        {"MODEL", NULL, "the run folder or checkpoint of a classifier", .text = &c->model},
        {"FILE", NULL, "a CSV file with the columns that it was trained on", .text = &c->file},
        {"--batch", "N", "rows to take at once (256)", .count = &c->batch},
        {"--device", "NAME", "auto, cpu or cuda (auto)", .text = &device},
        {"--json", NULL, "prints every class's probability, as JSON", .present = &json},
        {0},
    };
    const bt_usage_text usage = {
        "bt predict",
        "Prints the line, the label and its probability for each row of a table, as CSV.",
        "bt predict runs/flows new.csv > labels.csv", flags};
    BT_TRY(err, bt_flags_parse(&usage, arguments, helped, err));
    if (json && !(c->results = json_array()))
        return BT_OUT_OF_MEMORY(err);
    if (c->batch < 1 || c->batch > BATCH_MAX)
        return BT_FAIL(err, BT_BAD_INPUT, "--batch takes a number from 1 to %d", BATCH_MAX);
    for (c->wanted_device = 0; c->wanted_device < BT_COUNT(devices); c->wanted_device++)
        if (strcmp(device, devices[c->wanted_device]) == 0)
            return BT_OK;
    return BT_FAIL(err, BT_BAD_INPUT, "--device takes auto, cpu or cuda, not '%s'", device);
}

static bt_status open_model(command *c, bt_error *err)
{
    BT_TRY(err, bt_history_open_model(c->model, NULL, &c->checkpoint, err));
    bt_spec *spec = c->checkpoint.spec;
    BT_TRY(err, bt_tables_open_encoding(spec, c->checkpoint.folder.text, &c->encoding, err));
    spec->train.device = c->wanted_device;
    spec->train.precision = BT_SPEC_PRECISION_FP32;
    spec->resources.gpus_per_node = spec->resources.cpus_per_rank = 0;
    bt_world alone = BT_WORLD_OF_ONE;
    BT_TRY(err, bt_hardware_open(spec, &alone, &c->device, err));
    BT_TRY(err, bt_classifier_open(&c->checkpoint, c->device, c->batch, &c->classifier, err));
    c->values = calloc(c->encoding->columns.count, sizeof *c->values);
    c->lines = calloc((size_t)c->batch, sizeof *c->lines);
    return c->values && c->lines ? BT_OK : BT_OUT_OF_MEMORY(err);
}

/* A spreadsheet computes a cell that starts with a sign, unless it is a number or the sign alone.
 */
static bool is_formula(const char *text)
{
    text += strspn(text, " \t\n");
    if (!*text || !strchr("=+-@", *text) || !text[1])
        return false;
    char *end;
    return !isfinite(strtod(text, &end)) || *end;
}

/* Returns whether the cell differs from the text. Semicolons and tabs are quoted too, since a
 * spreadsheet may split at those, and so start a cell with what follows. */
static bool print_cell(const char *text)
{
    const char *quote = strpbrk(text, "\",;\t\n") ? "\"" : "";
    bool changed = is_formula(text);
    printf("%s%s", quote, changed ? "'" : "");
    for (size_t left = strlen(text), length; left; text += length, left -= length) {
        int32_t character;
        length = BT_MAX(bt_utf8_next(text, left, &character), 1);
        bool is_escaped = bt_is_control_character(character) && *text != '\n' && *text != '\t';
        if (is_escaped)
            printf("\\u%04x", (unsigned)character);
        else
            printf("%s%.*s", *text == '"' ? quote : "", (int)length, text);
        changed |= is_escaped;
    }
    fputs(quote, stdout);
    return changed;
}

static bt_status show(command *c, int64_t row, bt_error *err)
{
    const float *probabilities = c->classifier.probabilities + row * c->classifier.classes;
    const int64_t choice = bt_classifier_choice(&c->classifier, row);
    const char *label = bt_encoding_class(c->encoding, choice);
    if (!c->results) {
        printf("%s%lld,", c->done ? "" : "line,label,probability\n", (long long)c->lines[row]);
        c->changed_labels |= print_cell(label);
        printf(",%.6f\n", probabilities[choice]);
        return BT_OK;
    }
    json_t *all = json_array();
    for (int64_t i = 0; i < c->classifier.classes; i++)
        json_array_append_new(all, json_real(probabilities[i]));
    json_t *result = json_pack("{sI ss so}", "line", (json_int_t)c->lines[row], "label", label,
                               "probabilities", all);
    return json_array_append_new(c->results, result) == 0 ? BT_OK : BT_OUT_OF_MEMORY(err);
}

static bt_status label_batch(command *c, bt_error *err)
{
    int64_t count = 0;
    for (; count < c->batch; count++) {
        BT_TRY(err, bt_rows_next(&c->rows, err));
        if (c->rows.ended)
            break;
        BT_TRY(err, bt_rows_encode(&c->rows, c->values, &(uint64_t){0}, err));
        bt_encoding_expand(c->encoding, c->values,
                           c->classifier.inputs + count * c->encoding->features);
        c->lines[count] = c->rows.csv.records.line;
    }
    BT_TRY(err, count ? bt_classifier_run(&c->classifier, err) : BT_OK);
    for (int64_t row = 0; row < count; row++, c->done++)
        BT_TRY(err, show(c, row, err));
    return ferror(stdout) ? bt_stdout_flush(err) : BT_OK;
}

static bt_status predict(command *c, char **arguments, bt_error *err)
{
    bool helped;
    BT_TRY(err, parse(c, arguments, &helped, err));
    if (helped)
        return BT_OK;
    BT_TRY(err, open_model(c, err));
    c->rows = (bt_rows){c->encoding, &c->file, .path_count = 1};
    BT_TRY(err, label_batch(c, err));
    double warm = bt_clock_seconds();
    while (!c->rows.ended)
        BT_TRY(err, label_batch(c, err));
    bt_rows_report(&c->rows);
    if (!c->done)
        return BT_FAIL(err, BT_BAD_INPUT, "%s has a header, but no rows to label", c->file);
    if (c->done > c->batch)
        bt_log(BT_LOG_INFO, "%lld rows, %.1f microseconds each after the first batch",
               (long long)c->done,
               1e6 * (bt_clock_seconds() - warm) / (double)(c->done - c->batch));
    if (c->changed_labels)
        bt_log(BT_LOG_WARNING, "labels that a spreadsheet would compute start with ', and control "
                               "characters are written as \\uXXXX; --json gives labels unchanged");
    if (c->results)
        return bt_print_json(
            json_pack("{sO sO}", "classes", c->encoding->label.categories, "rows", c->results),
            err);
    return BT_OK;
}

int bt_predict_command(char **arguments)
{
    command c = {.batch = 256};
    bt_error err = {0};
    bt_status status = predict(&c, arguments, &err);
    bt_rows_close(&c.rows);
    bt_classifier_close(&c.classifier);
    bt_device_close(c.device);
    bt_encoding_destroy(c.encoding);
    bt_checkpoint_close(&c.checkpoint);
    json_decref(c.results);
    free(c.values);
    free(c.lines);
    return status == BT_OK ? BT_EXIT_DONE : bt_error_report(&err);
}
