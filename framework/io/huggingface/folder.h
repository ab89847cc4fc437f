/* What a Hugging Face folder's config.json says of its files, beyond the model that is read. */
#ifndef BT_IO_HUGGINGFACE_FOLDER_H
#define BT_IO_HUGGINGFACE_FOLDER_H

#include <stdbool.h>
#include <stdint.h>

#include "base/files.h"

typedef struct {
    bool is_multimodal;
    int64_t layers, prediction_layers; /* the second, of multi-token prediction, follow the first */
    int64_t fp8_block[2];              /* the rows and columns that share a scale */
    bt_path left_out; /* the modules that bt_hf_folder_take has refused, in words */
} bt_hf_folder;

bt_status bt_hf_folder_read(const char *folder, int64_t layers, bt_hf_folder *out, bt_error *err);

/* The tensor's name within the text model. NULL for one of a vision tower, a multi-token-prediction
 * head or the like, which do not affect the text model's logits. */
const char *bt_hf_folder_take(bt_hf_folder *folder, const char *tensor);

#endif
