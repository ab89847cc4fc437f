/* Writes a model as a Hugging Face folder, a few rows at a time. */
#ifndef BT_IO_HUGGINGFACE_EXPORT_H
#define BT_IO_HUGGINGFACE_EXPORT_H

#include "io/checkpoint/checkpoint.h"

typedef struct {
    const bt_checkpoint *model;
    const char *folder; /* new or empty */
    bt_dtype dtype;     /* BT_F32 or BT_BF16 */
    bool mxfp4;         /* for the matrices of the blocks' dense layers */
    bool adapter;       /* only the LoRA adapters, in PEFT's format */
    int64_t shard_bytes;
} bt_export;

typedef struct {
    int64_t parameters, packed_parameters, bytes, shards;
    bool has_tokenizer;
} bt_export_result;

/* config.json comes last, so a folder that has one is whole. */
bt_status bt_export_write(const bt_export *request, bt_export_result *result, bt_error *err);

#endif
