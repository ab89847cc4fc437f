#ifndef BT_COMPILER_PACK_H
#define BT_COMPILER_PACK_H

#include "runtime/program.h"

/* Sets the buffers' offsets so that no two that are live together overlap, and the program's
 * arena_bytes and live_bytes. False when memory runs out. */
bool bt_pack_buffers(bt_program *program);

#endif
