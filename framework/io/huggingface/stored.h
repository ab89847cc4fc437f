/* The numbers of a tensor in a Hugging Face file, read as fp32 into a piece of our parameter. */
#ifndef BT_IO_HUGGINGFACE_STORED_H
#define BT_IO_HUGGINGFACE_STORED_H

#include "io/huggingface/names.h"
#include "io/safetensors.h"
#include "tensor/extent.h"

/* The last two are the codes of block-scaled fp8, and the codes or scales of MXFP4. */
typedef enum {
    BT_STORED_F32,
    BT_STORED_F16,
    BT_STORED_BF16,
    BT_STORED_F8,
    BT_STORED_U8
} bt_stored_type;

static inline int64_t bt_stored_bytes(bt_stored_type type)
{
    return type == BT_STORED_F32 ? 4 : type < BT_STORED_F8 ? 2 : 1;
}

typedef struct {
    const bt_safetensors *file;
    json_t *entry;
    const unsigned char *numbers;
    size_t bytes;
    bt_stored_type type;
} bt_stored_tensor;

typedef BT_ARRAY(float) bt_unpacked;

/* Dequantises the tensor's matrix from its codes and its scales into `room`, and makes the first
 * part stand for those numbers. */
bt_status bt_stored_unpack(bt_hf_tensor *tensor, bt_stored_tensor parts[2],
                           const int64_t fp8_block[2], bt_unpacked *room, bt_error *err);

void bt_stored_copy_rows(const bt_hf_tensor *tensor, const bt_stored_tensor *stored,
                         const bt_piece *wanted, float *numbers);

/* Each added token starts as the mean of the stored rows, as with transformers'
 * resize_token_embeddings. */
bt_status bt_stored_fill_added_rows(const bt_hf_tensor *tensor, const bt_stored_tensor *stored,
                                    const bt_piece *wanted, float *numbers, bt_error *err);

#endif
