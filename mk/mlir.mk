# bt-compile, built where MLIR 19 is found. MLIR_HOME= leaves it out.

MLIR_HOME ?= $(patsubst %/lib/libMLIRCAPIIR.a,%,$(wildcard /usr/lib/llvm-19/lib/libMLIRCAPIIR.a))

ifneq ($(MLIR_HOME),)
INCLUDES += -isystem $(MLIR_HOME)/include
PROGRAMS += $(BUILD)/bin/bt-compile
$(BUILD)/bin/bt-compile: $(call objects,framework/codegen/mlir/tool/*.c) $(LIBRARY)
	$(call link,$(call package_libs,libutf8proc) -L$(MLIR_HOME)/lib -Wl$(comma)-rpath$(comma)$(MLIR_HOME)/lib \
	    -lMLIRCAPIRegisterEverything -lMLIRCAPITarget -lMLIRCAPIIR -lMLIR -lLLVM -lstdc++)
endif

$(BUILD)/bench/generated: $(BUILD)/obj/bench/generated.c.o $(LIBRARY)
	$(call link,$(LIBRARY_LIBS))
