# The CPU kernels, compiled once for each instruction set; kernels/cpu/dispatch.c picks one.

$(BUILD)/obj/kernels/cpu/%.o: FILE_OPTIONS += -O3 -fno-math-errno -ffp-contract=fast

CPU_KERNELS := $(filter-out %/dispatch.c,$(wildcard kernels/cpu/*.c))
AVX2_OPTIONS := -mavx2 -mfma
AVX512_OPTIONS := -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma

define instruction_set
$(BUILD)/obj/%.$(1).o: %.c
	$$(call show,CC,"$$< ($(1))") mkdir -p $$(@D) && \
	    $$(CC) $$(C_OPTIONS) $$(FILE_OPTIONS) $(2) -DBT_ISA=$(1) -MMD -MP -c $$< -o $$@
$(BUILD)/lib/libblutrain.a: $(CPU_KERNELS:%.c=$(BUILD)/obj/%.$(1).o)
endef

ifneq ($(filter x86_64-%,$(shell $(CC) -dumpmachine)),)
$(eval $(call instruction_set,avx2,$(AVX2_OPTIONS)))
$(eval $(call instruction_set,avx512,$(AVX512_OPTIONS)))
endif

# It loads its peer, OpenBLAS, when it runs.
$(BUILD)/bench/cpu_gemm: $(BUILD)/obj/bench/cpu_gemm.c.o $(BUILD)/lib/libblutrain.a
	$(call link)
