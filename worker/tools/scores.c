#include "worker/tools/scores.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/printable.h"
#include "infer/classifier.h"

enum { ROWS_AT_ONCE = 256, PRINTED_CLASSES_MAX = 40 };

typedef struct {
    const bt_row_table *table;
    int64_t classes, step, *confusion;
    double loss, accuracy, macro_f1, f1[BT_CATEGORIES_MAX];
} scores;

/* As in scikit-learn, the mean leaves out classes that are in neither the labels nor the
 * predictions. */
static void summarise(scores *s)
{
    double present = 0;
    for (int64_t i = 0; i < s->classes; i++) {
        double right = (double)s->confusion[i * s->classes + i], involved = 0;
        for (int64_t j = 0; j < s->classes; j++)
            involved +=
                (double)(s->confusion[i * s->classes + j] + s->confusion[j * s->classes + i]);
        s->f1[i] = involved > 0 ? 2 * right / involved : 0;
        s->macro_f1 += s->f1[i];
        s->accuracy += right;
        present += involved > 0;
    }
    s->macro_f1 /= present;
    s->accuracy /= (double)s->table->validation_rows;
}

static json_t *as_json(const scores *s)
{
    json_t *confusion = json_array(), *f1 = json_array();
    for (int64_t i = 0; i < s->classes; i++) {
        json_t *row = json_array();
        for (int64_t j = 0; j < s->classes; j++)
            json_array_append_new(row, json_integer(s->confusion[i * s->classes + j]));
        json_array_append_new(confusion, row);
        json_array_append_new(f1, json_real(s->f1[i]));
    }
    return json_pack("{sI so? sI sI sf sf sO so so}", "step", (json_int_t)s->step, "loss",
                     json_real(s->loss), "rows", (json_int_t)s->table->validation_rows,
                     "rows_left_out", (json_int_t)s->table->left_out, "accuracy", s->accuracy,
                     "macro_f1", s->macro_f1, "classes", s->table->encoding->label.categories, "f1",
                     f1, "confusion", confusion);
}

static bt_path class_label(const scores *s, int64_t index)
{
    return bt_printable(bt_encoding_class(s->table->encoding, index));
}

static void print(const scores *s)
{
    printf("step %lld: loss %.4f, accuracy %.4f, macro-F1 %.4f over %lld rows\n\n",
           (long long)s->step, s->loss, s->accuracy, s->macro_f1,
           (long long)s->table->validation_rows);
    int64_t columns = s->classes <= PRINTED_CLASSES_MAX ? s->classes : 0;
    printf("%-24s %6s", columns ? "true \\ predicted" : "class", "F1");
    for (int64_t j = 0; j < columns; j++)
        printf(" %8s", class_label(s, j).text);
    for (int64_t i = 0; i < s->classes; i++) {
        printf("\n%-24s %6.4f", class_label(s, i).text, s->f1[i]);
        for (int64_t j = 0; j < columns; j++)
            printf(" %*lld", (int)BT_MAX(strlen(class_label(s, j).text), 8),
                   (long long)s->confusion[i * s->classes + j]);
    }
    puts(columns ? "" : "\n\n--json has the confusion matrix.");
}

static bt_status measure(const bt_job *job, bt_classifier *classifier, scores *s, bool json,
                         bt_error *err)
{
    if (!s->confusion)
        return BT_OUT_OF_MEMORY(err);
    BT_TRY(err,
           bt_classifier_open(&job->start, job->device,
                              BT_MIN(ROWS_AT_ONCE, job->spec->train.micro_batch), classifier, err));
    BT_TRY(err, bt_classifier_confusion_matrix(classifier, s->table, s->confusion, err));
    summarise(s);
    if (json)
        return bt_print_json(as_json(s), err);
    print(s);
    return BT_OK;
}

bt_status bt_scores_report(const bt_job *job, double loss, bool json, bt_error *err)
{
    const int64_t classes = job->encoding->classes;
    scores s = {bt_dataset_table(job->dataset), classes, job->start.position.step,
                calloc((size_t)(classes * classes), sizeof *s.confusion), .loss = loss};
    bt_classifier classifier = {0};
    bt_status status = measure(job, &classifier, &s, json, err);
    bt_classifier_close(&classifier);
    free(s.confusion);
    return status;
}
