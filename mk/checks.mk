# Tests, lint and benchmarks.

C_TESTS := $(patsubst tests/%.c,$(BUILD)/tests/%,$(subst /test_,_,$(wildcard tests/*/test_*.c)))

# tests/FOLDER/test_NAME.c becomes $(BUILD)/tests/FOLDER_NAME, with the folder's other C files.
define c_tests_of
$(BUILD)/tests/$(1)_%: $(BUILD)/obj/tests/$(1)/test_%.c.o \
    $(call objects,$(filter-out tests/$(1)/test_%,$(wildcard tests/$(1)/*.c))) $(LIBRARY)
	$$(call link,$$(LIBRARY_LIBS) -lcmocka)
endef
$(foreach folder,unit kernels ops passes,$(eval $(call c_tests_of,$(folder))))

.PHONY: c-tests
c-tests: $(C_TESTS) $(BUILD)/examples/swish.so

python_with = $$(scripts/python-with.sh $(1))
PYTEST = $(call python_with,pytest numpy xxhash yaml $(1)) -m pytest $(PYTEST_OPTIONS)
HAS_GPU = $$($(BUILD)/bin/bt-worker probe | grep -q '"capability"' && echo cuda || echo cpu)

.PHONY: test test-sanitizers test-gpu test-peers test-families
test:
	@scripts/install-dependencies.sh build compiler parquet test dashboards
	@$(BUILD_AGAIN) programs c-tests
	@$(call PYTEST,playwright tensorboard openai) tests --ignore=tests/gpu --ignore=tests/peers

# The C tests and whole runs again, each tensor in memory of its own.
test-sanitizers:
	@scripts/install-dependencies.sh build test
	@$(BUILD_AGAIN) BUILD=$(BUILD)/sanitized SANITIZE=1 CFLAGS='-O1 -g' programs c-tests
	@BUILD=$(BUILD)/sanitized BT_EXACT_MEMORY=1 $(PYTEST) tests/test_c.py tests/models tests/data \
	    tests/serving/test_engine.py tests/serving/test_server.py

# Every family under every layout, and in seeded mixes of features. CI has a sample of each.
test-families:
	@scripts/install-dependencies.sh build test
	@$(BUILD_AGAIN) programs
	@$(PYTEST) -m '' tests/models/test_families.py tests/models/test_routing.py \
	    tests/models/test_combinations.py

test-gpu:
	@scripts/install-dependencies.sh build compiler test
	@$(BUILD_AGAIN) all c-tests $(CUDA_BENCHES)
	@$(PYTEST) --device=cuda tests/gpu tests/models tests/parallel tests/library \
	    tests/serving/test_engine.py

test-peers:
	@scripts/install-dependencies.sh build parquet peers
	@$(BUILD_AGAIN) all c-tests
	@$(call PYTEST,torch transformers trl peft ml_dtypes sklearn pyarrow lm_eval tenacity) \
	    --device=$(HAS_GPU) tests/peers

$(BUILD)/bench/data_loader: $(call objects,bench/data_loader.c) $(LIBRARY)
	$(call link,$(LIBRARY_LIBS))

.PHONY: bench
bench:
	@scripts/install-dependencies.sh build compiler parquet bench
	@$(BUILD_AGAIN) all $(BUILD)/bench/cpu_gemm $(BUILD)/bench/data_loader $(CUDA_BENCHES) \
	    $(BUILD)/bench/generated $(BUILD)/examples/swish.so
	@$(call python_with,torch torchao transformers trl peft pyarrow pytest numpy xxhash yaml) \
	    -m bench.run $(BENCH_OPTIONS)

SOURCE_FOLDERS := bench coordinator examples framework kernels proto tests worker
sources = $(shell find $(SOURCE_FOLDERS) -regex '.*\.\($(1)\)' | sort)
NEEDS_CUDA := framework/device/cuda/% framework/comm/nccl/%
NEEDS_MLIR := framework/codegen/mlir/tool/%
TIDY_SOURCES = $(filter-out $(if $(NCCL_HOME),,$(NEEDS_CUDA)) $(if $(MLIR_HOME),,$(NEEDS_MLIR)),$(call sources,c))

.PHONY: lint format tidy
lint:
	@scripts/install-dependencies.sh build lint
	$(BUILD)/venv/bin/ruff format --check --quiet bench tests
	$(BUILD)/venv/bin/ruff check --quiet bench tests
	@$(BUILD)/venv/bin/mypy --cache-dir=$(BUILD)/mypy $(filter-out tests/%,$(call sources,py))
	@$(BUILD)/venv/bin/clang-format --dry-run --Werror $(call sources,c\|h\|cu\|cuh)
	scripts/check-layers.sh
	python3 -m bench.report --check
	@$(BUILD_AGAIN) --keep-going tidy

format:
	@scripts/install-dependencies.sh lint
	$(BUILD)/venv/bin/ruff format --quiet bench tests
	@$(BUILD)/venv/bin/clang-format -i $(call sources,c\|h\|cu\|cuh)

# A file is checked again when its object is built again, which follows its headers. Threads are
# left out, since clang would need an OpenMP of its own.
tidy: $(TIDY_SOURCES:%=$(BUILD)/tidy/%)
$(BUILD)/tidy/%: $(BUILD)/obj/%.o .clang-tidy
	@clang-tidy --quiet $* -- -std=c11 $(INCLUDES) -idirafter $(shell $(CC) -print-file-name=include) \
	    '-D__malloc__(...)=__malloc__' 2>/dev/null
	@mkdir -p $(@D) && touch $@
