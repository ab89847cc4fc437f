/* The flags that `bt serve` and `bt generate` share. */
#ifndef BT_WORKER_TOOLS_ENGINE_FLAGS_H
#define BT_WORKER_TOOLS_ENGINE_FLAGS_H

#include "base/flags.h"
#include "infer/engine.h"

typedef struct {
    const char *device, *precision, *scheduler;
    bt_engine_options options;
    bool no_prefix_cache;
} bt_engine_flags;

#define BT_ENGINE_DEFAULTS(usual_precision)                                                        \
    {                                                                                              \
        "auto", usual_precision, "predicted", .options = {.streams = 64 }                          \
    }

/* clang-format off */
#define BT_ENGINE_FLAGS(flags, usual_precision)                                                    \
    {"--device", "NAME", "auto, cpu or cuda (auto)", .text = &(flags)->device},                    \
    {"--precision", "NAME", "fp32, bf16, or auto for bf16 on a GPU (" usual_precision ")",         \
     .text = &(flags)->precision},                                                                 \
    {"--streams", "N", "the most sequences decoded at once (64)", .count = &(flags)->options.streams}, \
    {"--cache-tokens", "N", "tokens in the KV cache (all that the streams need, if memory allows)",      \
     .count = &(flags)->options.cache_tokens},                                                     \
    {"--no-prefix-cache", NULL, "never reuse the KV cache of another request's prefix",            \
     .present = &(flags)->no_prefix_cache},                                                        \
    {"--scheduler", "NAME", "predicted, or fcfs for the order of arrival (predicted)",             \
     .text = &(flags)->scheduler}
/* clang-format on */

/* Completes the options, once the flags are parsed. */
bt_status bt_engine_flags_settle(bt_engine_flags *flags, bt_error *err);

#endif
