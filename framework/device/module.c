#include "device/module.h"

#include <dlfcn.h>

#include "base/files.h"

bt_status bt_module_symbol(const char *name, const char *symbol, const void **out, bt_error *err)
{
    bt_path path = bt_installed_path(bt_path_format("lib/blutrain/%s.so", name).text);
    if (!bt_file_exists(path.text))
        return BT_FAIL(err, BT_BAD_INPUT,
                       "this build has no %s back end: install NVIDIA's toolkit and NCCL, put nvcc "
                       "on PATH, and build again",
                       name);
    void *module = dlopen(path.text, RTLD_NOW | RTLD_LOCAL);
    *out = module ? dlsym(module, symbol) : NULL;
    if (!*out)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "cannot load the %s back end (%s): put NVIDIA's libraries on "
                       "LD_LIBRARY_PATH",
                       name, dlerror());
    return BT_OK;
}
