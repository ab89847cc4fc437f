# The library and the programs.

LIBRARY := $(BUILD)/lib/libblutrain.a
LIBRARY_LIBS = $(call package_libs,jansson libpcre2-8 libutf8proc libxxhash libzstd yaml-0.1 zlib) $(MPI_LIBS) \
    $(shell $(CC) $(INCLUDES) $(CPPFLAGS) -E -include csv.h -x c /dev/null >/dev/null 2>&1 && echo -lcsv)
$(LIBRARY): $(call objects,framework/*/*.c framework/io/*/*.c \
    framework/codegen/mlir/*.c \
    kernels/*.c kernels/cpu/*.c kernels/cpu/*/*.c)

include mk/service.mk

PROGRAMS := $(SERVICE_PROGRAMS) $(BUILD)/bin/bt-worker
