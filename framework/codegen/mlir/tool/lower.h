/* From MLIR text to machine code, through MLIR's and LLVM's C interfaces. */
#ifndef BT_CODEGEN_MLIR_TOOL_LOWER_H
#define BT_CODEGEN_MLIR_TOOL_LOWER_H

#include <stddef.h>

#include "base/error.h"

typedef struct bt_lowering bt_lowering;

/* For "ptx", "avx512", "avx2" or "portable". */
bt_status bt_lowering_create(const char *flavour, bt_lowering **out, bt_error *err);
void bt_lowering_destroy(bt_lowering *lowering); /* accepts NULL */

/* Writes PTX, or an object file. MLIR prints what it finds wrong on standard error. */
bt_status bt_lower(const bt_lowering *lowering, const char *text, size_t length, const char *output,
                   bt_error *err);

#endif
