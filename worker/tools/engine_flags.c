#include "worker/tools/engine_flags.h"

#include <string.h>

enum { MOST_STREAMS = 1024 };

/* Its index, or -1. */
static int find(const char *word, const char *const *words, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (words[i] && strcmp(word, words[i]) == 0)
            return (int)i;
    return -1;
}

bt_status bt_engine_flags_settle(bt_engine_flags *flags, bt_error *err)
{
    static const char *const devices[] = {[BT_SPEC_DEVICE_AUTO] = "auto",
                                          [BT_SPEC_DEVICE_CPU] = "cpu",
                                          [BT_SPEC_DEVICE_CUDA] = "cuda"};
    static const char *const precisions[] = {[BT_SPEC_PRECISION_AUTO] = "auto",
                                             [BT_SPEC_PRECISION_FP32] = "fp32",
                                             [BT_SPEC_PRECISION_BF16] = "bf16"};
    static const char *const policies[] = {
        [BT_POLICY_PREDICTED] = "predicted", [BT_POLICY_FCFS] = "fcfs"};
    int device = find(flags->device, devices, BT_COUNT(devices));
    int precision = find(flags->precision, precisions, BT_COUNT(precisions));
    int policy = find(flags->scheduler, policies, BT_COUNT(policies));
    bt_engine_options *options = &flags->options;
    if (device < 0)
        return BT_FAIL(err, BT_BAD_INPUT, "--device takes auto, cpu or cuda, not '%s'",
                       flags->device);
    if (precision < 0)
        return BT_FAIL(err, BT_BAD_INPUT, "--precision takes auto, fp32 or bf16, not '%s'",
                       flags->precision);
    if (policy < 0)
        return BT_FAIL(err, BT_BAD_INPUT, "--scheduler takes predicted or fcfs, not '%s'",
                       flags->scheduler);
    if (options->streams < 1 || options->streams > MOST_STREAMS)
        return BT_FAIL(err, BT_BAD_INPUT, "--streams takes a number from 1 to %d", MOST_STREAMS);
    if (options->cache_tokens > INT32_MAX)
        return BT_FAIL(err, BT_BAD_INPUT, "--cache-tokens takes up to %d", INT32_MAX);
    options->device = (bt_spec_device)device;
    options->precision = (bt_spec_precision)precision;
    options->caches_prefixes = !flags->no_prefix_cache;
    options->policy = (bt_policy)policy;
    return BT_OK;
}
