/* The kernel cache: generated kernels, kept as files that ranks and runs share. bt-compile makes
 * those that are missing. A file's name is a hash of its source, and its flavour: "ptx", or a CPU's
 * instruction set. */
#ifndef BT_RUNTIME_KERNEL_CACHE_H
#define BT_RUNTIME_KERNEL_CACHE_H

#include "base/files.h"
#include "graph/graph.h"

/* $BT_KERNEL_CACHE, or else "kernels" in the user's cache. */
bt_path bt_kernel_folder(void);

const char *bt_kernel_flavour(bt_target target);         /* that this machine runs */
const char *const *bt_kernel_flavours(bt_target target); /* all, ending with NULL */
bt_path bt_kernel_path(const bt_generated *kernel, const char *flavour);

/* Whether bt-compile can be run on this machine. */
bool bt_compiler_runs(void);

/* Whether each of the graph's kernels is cached or can be compiled. If not, it warns once. */
bool bt_kernels_are_obtainable(const bt_graph *g, bt_target target);

/* Compiles those of the graph's kernels that the cache lacks. */
bt_status bt_kernels_build(const bt_graph *g, const char *flavour, bt_error *err);

#endif
