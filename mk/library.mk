# libblutrain.so, which exports what the public headers declare and nothing else.

PUBLIC_HEADERS := $(wildcard framework/include/blutrain/*.h)
SONAME := libblutrain.so.1
SHARED_LIBRARY := $(BUILD)/lib/$(SONAME)
EXPORTS := $(BUILD)/generated/exports

# One list is a version script, and the other has the linker take those functions from the archive.
$(EXPORTS).map $(EXPORTS).ld &: $(PUBLIC_HEADERS) $(LIBRARY)
	@mkdir -p $(@D) && cat $(PUBLIC_HEADERS) | grep -oE '\bbt_\w+' | sort -u >$(EXPORTS).words
	@names=$$(nm --defined-only $(LIBRARY) | awk '$$2 == "T" { print $$3 }' | grep -Fxf $(EXPORTS).words); \
	    echo "{ global: $$(printf '%s; ' $$names) local: *; };" >$(EXPORTS).map; \
	    echo "EXTERN($$names)" >$(EXPORTS).ld

EXPORTING := -Wl,--version-script=$(EXPORTS).map -Wl,-soname,$(SONAME)
$(SHARED_LIBRARY): $(EXPORTS).ld $(LIBRARY)
	$(call link,-shared -Wl$(comma)-z$(comma)defs $(EXPORTING) $(LIBRARY_LIBS))

# To a model's shared object the worker is that library, so that there is only one of each op.
$(BUILD)/bin/bt-worker: $(call objects,worker/*.c worker/*/*.c) $(EXPORTS).ld $(PROTO_LIBRARY) $(LIBRARY)
	$(call link,-rdynamic $(EXPORTING) $(LIBRARY_LIBS) $(PROTO_LIBS) $(call package_libs,libmicrohttpd))

define PKG_CONFIG_FILE
prefix=$${pcfiledir}/../..

Name: blutrain
Description: Tensors, autograd and layers for the CPU and CUDA
Version: $(VERSION)
Cflags: -I$${prefix}/include
Libs: -L$${prefix}/lib -Wl,-rpath,$${prefix}/lib -lblutrain -lm
endef
export PKG_CONFIG_FILE

.PHONY: install-library
install-library: $(SHARED_LIBRARY)
	install -D -m 644 -t "$(DESTDIR)$(PREFIX)/include/blutrain" $(PUBLIC_HEADERS)
	install -D -m 644 -t "$(DESTDIR)$(PREFIX)/lib" $(SHARED_LIBRARY)
	ln -sf $(SONAME) "$(DESTDIR)$(PREFIX)/lib/libblutrain.so"
	install -d "$(DESTDIR)$(PREFIX)/lib/pkgconfig"
	echo "$$PKG_CONFIG_FILE" >"$(DESTDIR)$(PREFIX)/lib/pkgconfig/blutrain.pc"

# For the tests and benchmarks.
$(BUILD)/examples/%.so: $(BUILD)/obj/examples/library/%.c.o
	$(call link,-shared)
