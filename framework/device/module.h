/* Parts that need NVIDIA's libraries are modules, loaded when first needed, so that every program
 * starts on a machine without those libraries. */
#ifndef BT_DEVICE_MODULE_H
#define BT_DEVICE_MODULE_H

#include "base/error.h"

/* Finds `symbol` in lib/blutrain/NAME.so, which then stays loaded. */
bt_status bt_module_symbol(const char *name, const char *symbol, const void **out, bt_error *err);

#endif
