/* For back ends: attention's arrays, each with its own sizes. The arguments are resolved ones. */
#ifndef BT_KERNELS_ATTENTION_OPERANDS_H
#define BT_KERNELS_ATTENTION_OPERANDS_H

#include "kernels/kernels.h"

typedef struct {
    bt_heads heads;
    int64_t tokens, width; /* of a sample, and of a head */
} bt_attention_operand;

/* Each describes an operand, or its gradient. */
BT_INLINE bt_attention_operand bt_like_q(const bt_attention_args *args, bt_heads heads)
{
    const bt_attention_operand operand = {heads, args->sequence, args->width};
    return operand;
}

BT_INLINE bt_attention_operand bt_like_k(const bt_attention_args *args, bt_heads heads)
{
    const bt_attention_operand operand = {heads, args->key_sequence, args->width};
    return operand;
}

BT_INLINE bt_attention_operand bt_like_v(const bt_attention_args *args, bt_heads heads)
{
    const bt_attention_operand operand = {heads, args->key_sequence, args->value_width};
    return operand;
}

BT_INLINE bt_attention_operand bt_like_out(const bt_attention_args *args, const void *data)
{
    const int64_t head_stride = args->group * args->value_width;
    const bt_attention_operand operand = {
        {(void *)data, args->heads * head_stride, head_stride}, args->sequence, args->value_width};
    return operand;
}

#endif
