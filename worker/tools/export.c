#include <string.h>

#include "base/log.h"
#include "base/printable.h"
#include "base/units.h"
#include "io/checkpoint/history.h"
#include "io/huggingface/export.h"
#include "worker/commands.h"
#include "worker/json_memory.h"

static bt_status export(bt_checkpoint *checkpoint, char **arguments, bt_error *err)
{
    const char *model = NULL, *dtype = NULL, *quantize = NULL;
    double shard_gb = 5;
    bool json = false, helped;
    bt_export request = {.model = checkpoint};
    const bt_flag flags[] = {
        {"MODEL", NULL, "a run folder, a checkpoint or a Hugging Face model", .text = &model},
        {"DIR", NULL, "a new or empty folder", .text = &request.folder},
        {"--dtype", "TYPE", "f32 or bf16 (f32; with --quantize, bf16)", .text = &dtype},
        {"--quantize", "FORMAT", "mxfp4 keeps the layers' matrices in 4 bits", .text = &quantize},
        {"--adapter", NULL, "writes only the LoRA adapters, in PEFT's format",
         .present = &request.adapter},
        {"--shard-gb", "N", "splits the weights into files of up to this size (5)",
         .number = &shard_gb},
        {"--json", NULL, "prints the result as JSON", .present = &json},
        {0},
    };
    const bt_usage_text usage = {"bt export",
                                 "Writes a model and its tokenizer as a Hugging Face folder.",
                                 "bt export runs/job my-model --dtype bf16", flags};
    BT_TRY(err, bt_flags_parse(&usage, arguments, &helped, err));
    if (helped)
        return BT_OK;
    if (quantize && strcmp(quantize, "mxfp4") != 0)
        return BT_FAIL(err, BT_BAD_INPUT, "--quantize takes mxfp4, not '%s'", quantize);
    if (request.adapter && (quantize || (dtype && strcmp(dtype, "f32") != 0)))
        return BT_FAIL(err, BT_BAD_INPUT, "an adapter is written in f32, as by PEFT: leave %s out",
                       quantize ? "--quantize" : "--dtype");
    request.mxfp4 = quantize != NULL;
    dtype = dtype ? dtype : quantize ? "bf16" : "f32";
    if (strcmp(dtype, "f32") != 0 && strcmp(dtype, "bf16") != 0)
        return BT_FAIL(err, BT_BAD_INPUT, "--dtype takes f32 or bf16, not '%s'", dtype);
    request.dtype = strcmp(dtype, "f32") == 0 ? BT_F32 : BT_BF16;
    request.shard_bytes = (int64_t)BT_MIN(shard_gb * 1e9, 1e18);

    bt_export_result result;
    BT_TRY(err, bt_history_open_model(model, NULL, checkpoint, err));
    BT_TRY(err, bt_export_write(&request, &result, err));
    if (!result.has_tokenizer)
        bt_log(BT_LOG_WARNING, "%s keeps no tokenizer: copy the one that made its tokens into %s",
               model, request.folder);
    if (quantize)
        bt_log(BT_LOG_INFO, "%s of the parameters are in MXFP4, and the rest in %s",
               bt_count_text((double)result.packed_parameters).text, dtype);
    if (json)
        return bt_print_json(
            json_pack("{sI sI sI sI}", "step", (json_int_t)checkpoint->position.step, "parameters",
                      (json_int_t)result.parameters, "bytes", (json_int_t)result.bytes, "shards",
                      (json_int_t)result.shards),
            err);
    printf("%s: %s parameters in %s\n", bt_printable(request.folder).text,
           bt_count_text((double)result.parameters).text, bt_bytes_text((double)result.bytes).text);
    return BT_OK;
}

int bt_export_command(char **arguments)
{
    bt_json_exit_without_memory();
    bt_checkpoint checkpoint = {0};
    bt_error err = {0};
    bt_status status = export(&checkpoint, arguments, &err);
    bt_checkpoint_close(&checkpoint);
    return status == BT_OK ? BT_EXIT_DONE : bt_error_report(&err);
}
