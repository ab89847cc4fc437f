# The CUDA and NCCL back ends, as modules loaded when first needed. Built where nvcc is found;
# NVCC= leaves them out, and CUDA_ARCHS=90a builds for one kind of GPU.

NVCC ?= $(firstword $(shell command -v nvcc) $(wildcard /usr/local/cuda/bin/nvcc))
MODULES :=

ifneq ($(NVCC),)
CUDA_HOME ?= $(abspath $(dir $(realpath $(NVCC)))..)
# A site's `module load nccl` sets one of these variables, or only the compiler's search path.
NCCL_PLACES := $(NCCL_ROOT) $(NCCL_DIR) $(EBROOTNCCL) $(CUDA_HOME) /usr /usr/local \
               $(patsubst %/include,%,$(subst :, ,$(CPATH):$(C_INCLUDE_PATH)))
NCCL_HOME ?= $(firstword $(patsubst %/include/nccl.h,%,$(wildcard $(NCCL_PLACES:%=%/include/nccl.h))))
INCLUDES += -isystem $(CUDA_HOME)/include
CUDA_LIBS := -L$(CUDA_HOME)/lib64 -Wl,-rpath,$(CUDA_HOME)/lib64 -lcudart -lstdc++

machine_code = $(foreach arch,$(1),-gencode arch=compute_$(arch),code=sm_$(arch))
# Ampere, Ada and Blackwell run the same portable kernels, assembled from the PTX of sm_80. That
# PTX is kept too, for GPUs that are newer still.
PORTABLE_ARCHS := $(filter 80 86 89 100 120,$(CUDA_ARCHS))
CUDA_TARGETS = $(call machine_code,$(filter-out $(PORTABLE_ARCHS),$(CUDA_ARCHS))) \
               $(foreach arch,$(PORTABLE_ARCHS),-gencode arch=compute_80,code=sm_$(arch)) \
               $(if $(PORTABLE_ARCHS),-gencode arch=compute_80$(comma)code=compute_80)
$(BUILD)/obj/kernels/cuda/sm90/%.o: CUDA_TARGETS = $(call machine_code,90a)

NVCCFLAGS ?= -O3 -lineinfo
$(BUILD)/obj/%.cu.o: %.cu
	$(call show,NVCC,$<) mkdir -p $(@D) && $(NVCC) -std=c++17 -I. $(CUDA_TARGETS) $(NVCCFLAGS) \
	    -Werror all-warnings -Xcompiler -fPIC,-Wall,-Wextra,-Werror -Xfatbin -compress-all \
	    -MMD -MP -c $< -o $@

CUDA_KERNELS := $(BUILD)/lib/libblutrain-cuda-kernels.a
$(CUDA_KERNELS): $(call objects,kernels/*.c kernels/cuda/*.cu kernels/cuda/*/*.cu)

MODULE_LINK := -shared -Wl,-z,defs -Wl,--exclude-libs,ALL
MODULES += $(BUILD)/lib/blutrain/cuda.so
$(BUILD)/lib/blutrain/cuda.so: $(call objects,framework/device/cuda/*.c) $(CUDA_KERNELS)
	$(call link,$(MODULE_LINK) $(CUDA_LIBS) -lcublasLt)

ifneq ($(NCCL_HOME),)
MODULES += $(BUILD)/lib/blutrain/nccl.so
NCCL_LIBS := $(foreach folder,$(wildcard $(NCCL_HOME)/lib $(NCCL_HOME)/lib64), \
                 -L$(folder) -Wl,-rpath,$(folder)) -lnccl
$(BUILD)/obj/framework/comm/nccl/%.o: FILE_OPTIONS += -idirafter $(NCCL_HOME)/include
$(BUILD)/lib/blutrain/nccl.so: $(call objects,framework/comm/nccl/*.c)
	$(call link,$(MODULE_LINK) $(CUDA_LIBS) $(NCCL_LIBS))
else
.PHONY: nccl-missing
all: nccl-missing
nccl-missing:
	@echo "warning: nccl.h was not found, so jobs can use only one GPU: set NCCL_HOME" >&2
endif

# Benchmarks and checks of single kernels.
CUDA_BENCHES := $(patsubst tests/gpu/kernels/%.cu,$(BUILD)/bench/%,$(wildcard tests/gpu/kernels/*.cu))
$(CUDA_BENCHES): $(BUILD)/bench/%: $(BUILD)/obj/tests/gpu/kernels/%.cu.o $(CUDA_KERNELS) $(LIBRARY)
	$(call link,$(CUDA_LIBS) -lcublasLt)
endif
