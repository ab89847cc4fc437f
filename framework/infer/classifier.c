#include "infer/classifier.h"

#include <math.h>
#include <stdlib.h>

#include "passes/compile.h"
#include "state/model.h"

static bt_status compile(bt_classifier *c, const bt_spec *spec, bt_error *err)
{
    bt_model model;
    bt_graph *g;
    BT_TRY(err, bt_model_from_spec(&spec->model, &model, err));
    BT_TRY(err, bt_graph_create(BT_PRECISION_FP32, &g, err));
    bt_output(g, "logits", bt_model_trace(&model, g, bt_token_shape(c->rows, 1)).hidden);
    bt_compile_options options = {"classify", c->device->backend->target, .fuse = true};
    return bt_compile(g, &options, &c->program, err);
}

static bt_status allocate_io(bt_classifier *c, const char *name, bt_tensor *tensor, float **host,
                             bt_error *err)
{
    const bt_graph *g = c->program->graph;
    const bt_type *type = bt_graph_io_type(g, bt_graph_io_find(g, name, BT_IO_DATA));
    if (!(*host = calloc(1, bt_type_bytes(type))))
        return BT_OUT_OF_MEMORY(err);
    BT_TRY(err, bt_tensor_create(c->device, *type, tensor, err));
    return bt_executable_bind(c->executable, name, BT_IO_DATA, tensor, err);
}

bt_status bt_classifier_open(const bt_checkpoint *checkpoint, bt_device *device, int64_t rows,
                             bt_classifier *classifier, bt_error *err)
{
    const bt_spec_model *model = &checkpoint->spec->model;
    bt_classifier *c = classifier;
    *c = (bt_classifier){rows, bt_model_size(model, "features"), bt_model_size(model, "classes"),
                         .device = device,
                         .store = bt_store_start(BT_MESH_OF_ONE, BT_PRECISION_FP32)};
    BT_TRY(err, compile(c, checkpoint->spec, err));
    BT_TRY(err, bt_store_add(&c->store, c->program->graph, err));
    bt_store_lay_out(&c->store);
    BT_TRY(err, bt_store_allocate(&c->store, device, err));
    BT_TRY(err, bt_checkpoint_load(checkpoint, &c->store, false, err));
    BT_TRY(err, bt_device_allocate(device, c->program->arena_bytes[BT_ARENA_SCRATCH],
                                   &c->arenas[BT_ARENA_SCRATCH], err));
    BT_TRY(err, bt_executable_create(c->program, device, NULL, c->arenas, &c->executable, err));
    BT_TRY(err, bt_store_bind(&c->store, c->executable, err));
    BT_TRY(err, allocate_io(c, "features", &c->device_inputs, &c->inputs, err));
    return allocate_io(c, "logits", &c->logits, &c->probabilities, err);
}

void bt_classifier_close(bt_classifier *classifier)
{
    bt_executable_destroy(classifier->executable);
    bt_tensor_release(&classifier->device_inputs);
    bt_tensor_release(&classifier->logits);
    if (classifier->arenas[BT_ARENA_SCRATCH])
        bt_device_free(classifier->device, classifier->arenas[BT_ARENA_SCRATCH]);
    bt_store_release(&classifier->store);
    bt_program_destroy(classifier->program);
    free(classifier->inputs);
    free(classifier->probabilities);
    *classifier = (bt_classifier){0};
}

int64_t bt_classifier_choice(const bt_classifier *classifier, int64_t row)
{
    const float *scores = classifier->probabilities + row * classifier->classes;
    int64_t best = 0;
    for (int64_t i = 1; i < classifier->classes; i++)
        best = scores[i] > scores[best] ? i : best;
    return best;
}

bt_status bt_classifier_run(const bt_classifier *classifier, bt_error *err)
{
    BT_TRY(err, bt_tensor_write(&classifier->device_inputs, classifier->inputs, err));
    BT_TRY(err, bt_executable_run(classifier->executable, BT_SEGMENT_FORWARD, err));
    BT_TRY(err, bt_tensor_read(&classifier->logits, classifier->probabilities, err));
    for (int64_t row = 0; row < classifier->rows; row++) {
        float *scores = classifier->probabilities + row * classifier->classes;
        float top = scores[bt_classifier_choice(classifier, row)], sum = 0;
        for (int64_t i = 0; i < classifier->classes; i++)
            sum += scores[i] = expf(scores[i] - top);
        for (int64_t i = 0; i < classifier->classes; i++)
            scores[i] /= sum;
    }
    return BT_OK;
}

bt_status bt_classifier_confusion_matrix(const bt_classifier *classifier, const bt_row_table *table,
                                         int64_t *confusion, bt_error *err)
{
    const bt_classifier *c = classifier;
    for (int64_t first = table->train_rows, end = first + table->validation_rows; first < end;
         first += c->rows) {
        int64_t rows = BT_MIN(c->rows, end - first);
        for (int64_t row = 0; row < rows; row++)
            bt_row_table_get(table, first + row, c->inputs + row * c->features);
        BT_TRY(err, bt_classifier_run(c, err));
        for (int64_t row = 0; row < rows; row++)
            confusion[table->rows.items[first + row].class * c->classes +
                      bt_classifier_choice(c, row)]++;
    }
    return BT_OK;
}
