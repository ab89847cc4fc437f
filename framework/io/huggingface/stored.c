#include "io/huggingface/stored.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/mxfp4.h"

static float widen(const unsigned char *bytes, bt_stored_type type)
{
    union {
        uint32_t bits;
        float value;
    } number;
    if (type == BT_STORED_F32) {
        memcpy(&number, bytes, sizeof number);
        return number.value;
    }
    if (type == BT_STORED_F8) {
        number.bits = (uint32_t)(*bytes & 0x80) << 24 | (*bytes & 0x7f) << 20;
        return (*bytes & 0x7f) == 0x7f ? NAN : number.value * 0x1p120f;
    }
    uint32_t half = bytes[0] | bytes[1] << 8;
    number.bits =
        type == BT_STORED_BF16 ? half << 16 : (half & 0x8000) << 16 | (half & 0x7fff) << 13;
    if (type == BT_STORED_BF16)
        return number.value;
    return (half & 0x7c00) == 0x7c00 ? NAN : number.value * 0x1p112f;
}

/* Most published weights are rows of bf16. */
static void widen_run(const unsigned char *from, int64_t step, bt_stored_type type, int64_t count,
                      float *numbers)
{
    if (type != BT_STORED_BF16 || step != sizeof(uint16_t)) {
        for (int64_t i = 0; i < count; i++)
            numbers[i] = widen(from + i * step, type);
        return;
    }
#pragma omp simd
    for (int64_t i = 0; i < count; i++)
        numbers[i] = bt_bits_float((uint32_t)from[2 * i] << 16 | (uint32_t)from[2 * i + 1] << 24);
}

void bt_stored_copy_rows(const bt_hf_tensor *tensor, const bt_stored_tensor *stored,
                         const bt_piece *wanted, float *numbers)
{
    int64_t width = bt_stored_bytes(stored->type);
    int64_t row_step = width * (tensor->transposed ? 1 : tensor->columns);
    int64_t column_step = width * (tensor->transposed ? tensor->rows : 1);
#pragma omp parallel for if (tensor->rows * tensor->columns > 1 << 20)
    for (int64_t row = 0; row < tensor->rows; row++) {
        int64_t start = bt_hf_tensor_row(tensor, row) * tensor->columns;
        int64_t end = start + tensor->columns;
        for (bt_run_of_elements run = bt_piece_run_from(wanted, start);
             run.count > 0 && run.in_whole < end;
             run = bt_piece_run_from(wanted, run.in_whole + run.count)) {
            const unsigned char *from = stored->numbers + tensor->first_element * width +
                                        row * row_step + (run.in_whole - start) * column_step;
            widen_run(from, column_step, stored->type, BT_MIN(run.count, end - run.in_whole),
                      numbers + run.in_piece);
        }
    }
}

bt_status bt_stored_fill_added_rows(const bt_hf_tensor *tensor, const bt_stored_tensor *stored,
                                    const bt_piece *wanted, float *numbers, bt_error *err)
{
    int64_t width = bt_stored_bytes(stored->type), columns = tensor->columns;
    bt_run_of_elements run = bt_piece_run_from(wanted, tensor->rows * columns);
    if (run.count <= 0)
        return BT_OK;
    double *sums = calloc((size_t)columns, sizeof *sums);
    if (!sums)
        return BT_OUT_OF_MEMORY(err);
    for (int64_t row = 0; row < tensor->rows; row++)
        for (int64_t column = 0; column < columns; column++)
            sums[column] += widen(stored->numbers + (row * columns + column) * width, stored->type);
    for (; run.count > 0; run = bt_piece_run_from(wanted, run.in_whole + run.count))
        for (int64_t i = 0; i < run.count; i++)
            numbers[run.in_piece + i] =
                (float)(sums[(run.in_whole + i) % columns] / (double)tensor->rows);
    free(sums);
    return BT_OK;
}

static void scale_blocks(const int64_t block[2], const bt_hf_tensor *tensor,
                         const bt_stored_tensor parts[2], float *numbers)
{
    const int64_t rows = tensor->transposed ? tensor->columns : tensor->rows;
    const int64_t columns = tensor->transposed ? tensor->rows : tensor->columns;
    const int64_t across = (columns - 1) / block[1] + 1, down = (rows - 1) / block[0] + 1;
    const int64_t first_block = tensor->first_element / (rows * columns) * down * across;
    const unsigned char *codes = parts[0].numbers + tensor->first_element;
    float values[UINT8_MAX + 1];
    for (int code = 0; code <= UINT8_MAX; code++)
        values[code] = widen(&(unsigned char){(unsigned char)code}, BT_STORED_F8);
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t i = 0, column = 0; i < across; i++) {
            const int64_t index = first_block + row / block[0] * across + i;
            const float scale =
                widen(parts[1].numbers + index * bt_stored_bytes(parts[1].type), parts[1].type);
            for (int64_t end = column + BT_MIN(block[1], columns - column); column < end; column++)
                numbers[row * columns + column] = values[codes[row * columns + column]] * scale;
        }
    }
}

bt_status bt_stored_unpack(bt_hf_tensor *tensor, bt_stored_tensor parts[2],
                           const int64_t fp8_block[2], bt_unpacked *room, bt_error *err)
{
    const int64_t count = tensor->rows * tensor->columns, first = tensor->first_element;
    if (!BT_RESERVE(*room, (size_t)count))
        return BT_OUT_OF_MEMORY(err);
    if (parts[0].type == BT_STORED_F8) {
        scale_blocks(fp8_block, tensor, parts, room->items);
    } else {
        bt_mxfp4_unpack(parts[0].numbers + first / 2, parts[1].numbers + first / BT_MXFP4_BLOCK,
                        count / BT_MXFP4_BLOCK, room->items);
        tensor->transposed = false;
    }
    parts[0].numbers = (const unsigned char *)room->items;
    parts[0].type = BT_STORED_F32;
    tensor->first_element = 0;
    return BT_OK;
}
