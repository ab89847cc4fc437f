# The library and the programs.

LIBRARY := $(BUILD)/lib/libblutrain.a
# jansson comes before json-c, as both export json_object_get: see framework/base/json_data.h.
LIBRARY_LIBS = $(call package_libs,jansson json-c libpcre2-8 libutf8proc libxxhash libzstd yaml-0.1 zlib) $(MPI_LIBS) \
    $(shell $(CC) $(INCLUDES) $(CPPFLAGS) -E -include csv.h -x c /dev/null >/dev/null 2>&1 && echo -lcsv)
$(LIBRARY): $(call objects,framework/*/*.c framework/io/*/*.c \
    framework/tokenizer/jinja/*.c framework/codegen/mlir/*.c \
    kernels/*.c kernels/cpu/*.c kernels/cpu/*/*.c)

include mk/service.mk

# It links nothing in C++, so that DuckDB can bring its own libstdc++.
$(BUILD)/bin/bt-parquet: $(call objects,framework/data/parquet_tool/*.c) $(LIBRARY)
	$(call link,$(call package_libs,libutf8proc))

PROGRAMS := $(SERVICE_PROGRAMS) $(BUILD)/bin/bt-parquet $(BUILD)/bin/bt-worker
