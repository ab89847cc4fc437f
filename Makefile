# make          build into $(BUILD)/bin          make test        all that runs without a GPU
# make demo     train a small model, and sample  make test-gpu    the same checks on a GPU
# make install  under $(DESTDIR)$(PREFIX)        make test-peers  compare live with PyTorch
# make lint     format, static checks, layers    make bench       both sides of every ratio

BUILD      ?= build
PREFIX     ?= /usr/local
CUDA_ARCHS ?= 80 86 89 90a 100 120
JOBS       ?= $(shell nproc)
export BUILD

# A second make reads the flags of what has only just been installed.
BUILD_AGAIN = $(MAKE) --no-print-directory --silent -j$(JOBS)

.DEFAULT_GOAL := all
.DELETE_ON_ERROR:
.SECONDARY:

include mk/compile.mk
include mk/programs.mk
include mk/library.mk
include mk/mlir.mk
include mk/cuda.mk
include mk/checks.mk

.PHONY: all programs clean demo dependencies install
all: programs $(MODULES)
programs: $(PROGRAMS) $(SHARED_LIBRARY)

dependencies:
	@scripts/install-dependencies.sh build compiler parquet

demo:
	@scripts/install-dependencies.sh build
	@$(BUILD_AGAIN) programs
	@examples/demo.sh $(BUILD)

install: all install-library
	install -D -t "$(DESTDIR)$(PREFIX)/bin" $(PROGRAMS)
	$(if $(MODULES),install -D -m 644 -t "$(DESTDIR)$(PREFIX)/lib/blutrain" $(MODULES))
	$(if $(wildcard $(BUILD)/lib/blutrain/duckdb/lib/libduckdb.so),\
	    mkdir -p "$(DESTDIR)$(PREFIX)/lib/blutrain/duckdb" && \
	    cp -a $(BUILD)/lib/blutrain/duckdb/lib "$(DESTDIR)$(PREFIX)/lib/blutrain/duckdb")
	install -D -m 644 -t "$(DESTDIR)$(PREFIX)/share/doc/blutrain" README.md docs/*
	install -D -m 644 -t "$(DESTDIR)$(PREFIX)/share/doc/blutrain/examples" examples/*.yaml \
	    examples/README.md
	install -D -m 644 -t "$(DESTDIR)$(PREFIX)/share/doc/blutrain/examples/library" \
	    examples/library/*.c examples/library/*.yaml
	install -D -m 644 -t "$(DESTDIR)$(PREFIX)/share/blutrain/slurm" slurm/*.sbatch slurm/*.service
	cp -r dashboards/grafana dashboards/prometheus "$(DESTDIR)$(PREFIX)/share/blutrain"

clean:
	rm -rf $(BUILD)

-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)
