#ifndef BT_PASSES_PACK_H
#define BT_PASSES_PACK_H

#include "runtime/program.h"

/* Gives the buffers their arenas and offsets, so that no two that are live together overlap.
 * False when memory runs out. */
bool bt_pack_buffers(bt_program *program);

/* The bytes by which what waits for the weight gradients enlarges a pipeline's stash. */
size_t bt_stash_growth(const bt_program *program);

#endif
