#ifndef BT_PASSES_PACK_H
#define BT_PASSES_PACK_H

#include "runtime/program.h"

/* Gives the buffers their arenas and offsets, so that no two that are live together overlap.
 * False when memory runs out. */
bool bt_pack_buffers(bt_program *program);

#endif
