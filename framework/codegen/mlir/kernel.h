/* Writes a region as one function in MLIR 19's upstream dialects. */
#ifndef BT_CODEGEN_MLIR_KERNEL_H
#define BT_CODEGEN_MLIR_KERNEL_H

#include "codegen/region.h"

/* The source is NULL if memory ran out. It does not depend on the number of rows. */
bt_generated bt_kernel_write(const bt_region *region, bt_target target);

#endif
