#include "io/huggingface/folder.h"

#include <stdlib.h>
#include <string.h>

#include "base/json.h"

enum { USUAL_FP8_BLOCK = 128, LEFT_OUT_TEXT_MAX = 300 };

bt_status bt_hf_folder_read(const char *folder, int64_t layers, bt_hf_folder *out, bt_error *err)
{
    json_t *config;
    BT_TRY(err, bt_json_read(bt_path_format("%s/config.json", folder).text, &config, err));
    const json_t *text = json_object_get(config, "text_config");
    *out = (bt_hf_folder){.is_multimodal = json_is_object(text), .layers = layers};
    text = out->is_multimodal ? text : config;
    out->prediction_layers = json_integer_value(json_object_get(text, "num_nextn_predict_layers"));
    const json_t *quantization = json_object_get(config, "quantization_config");
    if (!json_is_object(quantization))
        quantization = json_object_get(text, "quantization_config");
    for (size_t i = 0; i < 2; i++) {
        json_int_t size = json_integer_value(
            json_array_get(json_object_get(quantization, "weight_block_size"), i));
        out->fp8_block[i] = size > 0 ? size : USUAL_FP8_BLOCK;
    }
    json_decref(config);
    return BT_OK;
}

/* NULL unless the name starts so. */
static const char *after(const char *name, const char *start)
{
    return strncmp(name, start, strlen(start)) == 0 ? name + strlen(start) : NULL;
}

static const char *without_model(const char *name)
{
    return after(name, "model.") ? after(name, "model.") : name;
}

static void leave_out(bt_hf_folder *folder, const char *module, size_t length, const char *remark)
{
    const char *known = folder->left_out.text;
    const bt_path words = bt_path_format("%.*s%s", length < 80 ? (int)length : 80, module, remark);
    if (!strstr(known, words.text) && strlen(known) < LEFT_OUT_TEXT_MAX)
        folder->left_out = bt_path_format("%s%s%s", known, *known ? ", " : "", words.text);
}

const char *bt_hf_folder_take(bt_hf_folder *folder, const char *tensor)
{
    static const char predicts[] = " (multi-token prediction)";
    /* transformers keeps this prefix when it saves a multimodal folder's text model alone. */
    const char *within = after(without_model(tensor), "language_model.");
    const char *name = within ? within : tensor, *module = without_model(name);
    char *end = NULL;
    const char *number = after(module, "layers.");
    const long layer = number ? strtol(number, &end, 10) : -1;
    if (layer >= folder->layers && layer - folder->layers < folder->prediction_layers)
        leave_out(folder, module, (size_t)(end - module), predicts);
    else if (after(module, "mtp."))
        leave_out(folder, module, strlen("mtp"), predicts);
    else if (folder->is_multimodal && !within && !after(name, "lm_head."))
        leave_out(folder, module, strcspn(module, "."), "");
    else
        return name;
    return NULL;
}
