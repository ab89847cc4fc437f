/* The weights of a Hugging Face folder, read in place and only as far as a rank needs them. */
#ifndef BT_IO_HUGGINGFACE_IMPORT_H
#define BT_IO_HUGGINGFACE_IMPORT_H

#include "spec/spec.h"
#include "tensor/extent.h"

typedef struct bt_pretrained bt_pretrained;

/* Is it a config.json, or a folder that holds nothing else, so that the weights are to be fresh? */
bool bt_pretrained_is_config_alone(const char *path);

/* `config` is the folder's own model, and is borrowed. The caller closes *out either way. */
bt_status bt_pretrained_open(const char *folder, const bt_spec_model *config, bt_pretrained **out,
                             bt_error *err);
void bt_pretrained_close(bt_pretrained *files); /* accepts NULL */

/* Refuses files that lack a tensor of the model, or hold one for which it has no place. */
bt_status bt_pretrained_check(bt_pretrained *files, const bt_spec_model *model, bt_error *err);

/* A piece of one of our parameters, as fp32. */
bt_status bt_pretrained_read(bt_pretrained *files, const char *parameter, const bt_piece *wanted,
                             float *numbers, bt_error *err);

/* Whether `bt export --quantize mxfp4` packed the parameter. Reading unpacks it. */
bool bt_pretrained_is_mxfp4(bt_pretrained *files, const char *parameter, const bt_shape *shape);

#endif
