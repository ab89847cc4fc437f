#include "coordinator/web/files.h"

#include <fcntl.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/metrics.h"
#include "base/nfs.h"
#include "coordinator/job/attempts.h"
#include "coordinator/job/job_folder.h"
#include "coordinator/job/metrics_file.h"
#include "coordinator/job/progress.h"
#include "spec/spec.h"

enum { POINTS = 500, POINTS_MAX = 4096, SPARKLINE_POINTS = 32, SPEC_BYTES_MAX = 1 << 20 };
enum { CSV_BLOCK_BYTES = 64 << 10, CSV_LINE_BYTES_MAX = 32 * BT_METRIC_COUNT };

static bt_path log_path(const Bt__Job *job)
{
    return *job->folder ? bt_job_log_path(job->folder)
                        : bt_latest_log_path(job->output, "attempt", "log");
}

static off_t size_of(const char *path)
{
    struct stat info;
    bt_nfs_revalidate_parent(path);
    return stat(path, &info) == 0 && S_ISREG(info.st_mode) ? info.st_size : 0;
}

/* The run folder's spec shows what `auto` resolved to, but may be an earlier job's until this one
 * has taken a step. */
static json_t *read_spec(const Bt__Job *job)
{
    bt_path path = bt_path_format("%s/spec.yaml", job->output);
    if (*job->folder && (!job->step || job->state == BT__STATE__QUEUED || !size_of(path.text)))
        path = bt_job_spec_path(job->folder);
    /* The spec is formatted afresh, since a job's own file has the values of resources.env. */
    bt_spec *spec = NULL;
    char *text = NULL;
    if (bt_spec_load_stored(path.text, &spec, &(bt_error){0}) == BT_OK)
        bt_spec_format(spec, &text, &(bt_error){0});
    json_t *shown = text ? json_stringn(text, BT_MIN(strlen(text), SPEC_BYTES_MAX)) : NULL;
    free(text);
    bt_spec_destroy(spec);
    return shown;
}

void bt_web_describe_files(const Bt__Job *job, json_t *description)
{
    bt_steps steps = bt_checkpoint_steps(job->output);
    json_t *checkpoints = json_array();
    BT_EACH(step, steps)
        json_array_append_new(checkpoints, json_integer(*step));
    free(steps.items);
    json_t *files =
        json_pack("{so so so? so? sI}", "checkpoints", checkpoints, "history",
                  bt_attempts_to_json(job->output, job->folder), "rank_times",
                  json_load_file(bt_latest_log_path(job->output, "ranks", "json").text, 0, NULL),
                  "spec", read_spec(job), "log_bytes", (json_int_t)size_of(log_path(job).text));
    json_object_update(description, files);
    json_decref(files);
}

/* Counts past the limit, so that too many can be refused. */
static enum MHD_Result add_metric(void *opaque, enum MHD_ValueKind kind, const char *key,
                                  const char *value)
{
    (void)kind;
    bt_curve_query *query = opaque;
    if (value && strcmp(key, "metric") == 0 && query->metric_count++ < BT_SELECTED_METRICS_MAX)
        query->metrics[query->metric_count - 1] = value;
    return MHD_YES;
}

bt_status bt_route_curves(bt_web_call *call, bt_error *err)
{
    bt_curve_query query = {.to = INT64_MAX, .points = POINTS};
    MHD_get_connection_values(call->connection, MHD_GET_ARGUMENT_KIND, add_metric, &query);
    if (query.metric_count > BT_SELECTED_METRICS_MAX)
        return BT_FAIL(err, BT_BAD_INPUT, "metric may be given up to %d times",
                       BT_SELECTED_METRICS_MAX);
    for (size_t i = 0; i < query.metric_count; i++)
        if (strlen(query.metrics[i]) > BT_METRIC_NAME_BYTES_MAX)
            return BT_FAIL(err, BT_BAD_INPUT, "metric takes a name of up to %d bytes",
                           BT_METRIC_NAME_BYTES_MAX);
    BT_TRY(err, bt_web_number(call, "from", 0, INT64_MAX, &query.from, err));
    BT_TRY(err, bt_web_number(call, "to", query.from, INT64_MAX, &query.to, err));
    BT_TRY(err, bt_web_number(call, "points", 1, POINTS_MAX, &query.points, err));
    return bt_web_send_json(call, bt_curves_to_json(call->curves, call->job->output, &query));
}

bt_status bt_route_sparkline(bt_web_call *call, bt_error *err)
{
    (void)err;
    double losses[SPARKLINE_POINTS];
    int count = bt_metrics_sample_loss(call->job->output, losses, SPARKLINE_POINTS);
    json_t *list = json_array();
    for (int i = 0; i < count; i++)
        json_array_append_new(list, json_real(losses[i]));
    return bt_web_send_json(call, list);
}

typedef struct {
    bt_metrics_file *file;
    char line[CSV_LINE_BYTES_MAX];
    size_t sent, length;
} csv_stream;

/* With NULL for the values, formats the header row. */
static void format_row(csv_stream *csv, const double *values)
{
    csv->sent = csv->length = 0;
    for (bt_metric metric = 0; metric < BT_METRIC_COUNT; metric++) {
        char *end = csv->line + csv->length;
        size_t room = sizeof csv->line - csv->length;
        if (!values)
            csv->length += (size_t)snprintf(end, room, "%s", bt_metric_name(metric));
        else if (!isnan(values[metric]))
            csv->length += (size_t)snprintf(end, room, "%.15g", values[metric]);
        csv->line[csv->length++] = metric + 1 < BT_METRIC_COUNT ? ',' : '\n';
    }
}

static ssize_t stream_csv(void *opaque, uint64_t position, char *block, size_t size)
{
    (void)position;
    csv_stream *csv = opaque;
    size_t filled = 0;
    for (bt_metric_line line; filled < size;) {
        if (csv->sent < csv->length)
            block[filled++] = csv->line[csv->sent++];
        else if (bt_metrics_next(csv->file, &line))
            format_row(csv, line.values);
        else
            break;
    }
    return filled ? (ssize_t)filled : MHD_CONTENT_READER_END_OF_STREAM;
}

static void end_csv(void *opaque)
{
    bt_metrics_close(((csv_stream *)opaque)->file);
    free(opaque);
}

bt_status bt_route_csv(bt_web_call *call, bt_error *err)
{
    csv_stream *csv = malloc(sizeof *csv);
    if (!csv)
        return BT_OUT_OF_MEMORY(err);
    csv->file = bt_metrics_open(call->job->output);
    format_row(csv, NULL);
    call->type = "text/csv";
    call->response = MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, CSV_BLOCK_BYTES,
                                                       stream_csv, csv, end_csv);
    if (!call->response)
        end_csv(csv);
    return BT_OK;
}

bt_status bt_route_log(bt_web_call *call, bt_error *err)
{
    int64_t from = 0;
    BT_TRY(err, bt_web_number(call, "from", 0, INT64_MAX, &from, err));
    bt_path path = log_path(call->job);
    int64_t size = size_of(path.text) - from;
    call->type = "text/plain; charset=utf-8";
    if (size <= 0) {
        call->response = MHD_create_response_from_buffer(0, "", MHD_RESPMEM_PERSISTENT);
        return BT_OK;
    }
    int log = open(path.text, O_RDONLY | O_CLOEXEC);
    if (log < 0)
        return BT_FAIL(err, BT_FAILED, "cannot read %s: %m", path.text);
    call->response = MHD_create_response_from_fd_at_offset64((uint64_t)size, log, (uint64_t)from);
    if (!call->response)
        close(log);
    return BT_OK;
}
