# The messages, the coordinator and its clients. None of them needs MPI.

PROTO_HEADERS := $(patsubst proto/%.proto,$(BUILD)/generated/%.pb-c.h,$(wildcard proto/*.proto))
$(BUILD)/generated/%.pb-c.c $(BUILD)/generated/%.pb-c.h: proto/%.proto
	$(call show,PROTO,$<) mkdir -p $(@D) && $(PROTOC_C) --proto_path=proto --c_out=$(@D) $<

PROTO_LIBRARY := $(BUILD)/lib/libblutrain-proto.a
PROTO_LIBS = $(call package_libs,libzmq libprotobuf-c)
$(PROTO_LIBRARY): $(call objects,proto/*.c) $(PROTO_HEADERS:%.h=$(BUILD)/obj/%.c.o)

SERVICE_MAINS := coordinator/daemon/main.c coordinator/cli/bt.c coordinator/cli/bt_submit.c
SERVICE_SOURCES := $(filter-out $(SERVICE_MAINS),$(wildcard coordinator/*/*.c coordinator/*/*/*.c))
SERVICE_LIBRARY := $(BUILD)/lib/libblutrain-service.a
SERVICE_LIBS = $(call package_libs,jansson libmicrohttpd libpcre2-8 libutf8proc libxxhash sqlite3 yaml-0.1) $(PROTO_LIBS)
$(SERVICE_LIBRARY): $(call objects,$(SERVICE_SOURCES) framework/base/*.c framework/spec/*.c)

# The compiler lists no system header as a dependency, and generated ones count as such.
$(call objects,proto/*.c worker/*.c worker/*/*.c $(SERVICE_MAINS) $(SERVICE_SOURCES) tests/unit/test_wire.c tests/unit/test_verdicts.c): $(PROTO_HEADERS)

# The page is built into the coordinator. Without Chart.js it has all but its charts.
CHART_JS ?= $(wildcard /usr/share/javascript/chart.js/chart.min.js)
$(call objects,coordinator/web/assets.c): $(wildcard dashboards/page/*) $(CHART_JS)
$(call objects,coordinator/web/assets.c): FILE_OPTIONS = $(if $(CHART_JS),-DCHART_JS='"$(CHART_JS)"')

SERVICE_PROGRAMS := $(addprefix $(BUILD)/bin/,bt bt-submit bt-coordinator)
$(BUILD)/bin/bt: $(call objects,coordinator/cli/bt.c)
$(BUILD)/bin/bt-submit: $(call objects,coordinator/cli/bt_submit.c)
$(BUILD)/bin/bt-coordinator: $(call objects,coordinator/daemon/main.c)
# From the framework they take only the families' and objectives' descriptors, to check specs.
$(SERVICE_PROGRAMS): $(SERVICE_LIBRARY) $(PROTO_LIBRARY) $(LIBRARY)
	$(call link,$(SERVICE_LIBRARY) $(PROTO_LIBRARY) $(LIBRARY) $(SERVICE_LIBRARY) $(SERVICE_LIBS))

$(BUILD)/tests/unit_verdicts: $(call objects,coordinator/supervisor/heartbeats.c)
$(BUILD)/tests/unit_wire $(BUILD)/tests/unit_verdicts: $(PROTO_LIBRARY)
$(BUILD)/tests/unit_wire $(BUILD)/tests/unit_verdicts: LIBRARY_LIBS += $(LIBRARY) $(PROTO_LIBS)

# Stand-ins for what the test cluster lacks.
$(BUILD)/tools/nfs-client: $(call objects,tests/slurm/nfs_client.c)
	$(call link,$(call package_libs,fuse3))
$(BUILD)/tools/stand-in-cuda.so: $(call objects,tests/slurm/stand_in_cuda.c)
	$(call link,-shared)

.PHONY: test-tools
test-tools: $(BUILD)/tools/nfs-client $(BUILD)/tools/stand-in-cuda.so
c-tests: test-tools

FAULTS ?= 300
SEED   ?= 1
LANES  ?= 4

.PHONY: soak test-mpi test-exhaustive
soak:
	@scripts/install-dependencies.sh build test
	@$(BUILD_AGAIN) programs test-tools
	@$(call python_with,numpy xxhash) -m tests.slurm.faults --faults $(FAULTS) --seed $(SEED) \
	    --lanes $(LANES)

test-exhaustive:
	@scripts/install-dependencies.sh build test
	@$(BUILD_AGAIN) programs test-tools
	@$(PYTEST) -m exhaustive $$(grep -rl --include='test_*.py' mark.exhaustive tests)

test-mpi:
	@scripts/install-dependencies.sh build test
	@$(BUILD_AGAIN) programs test-tools
	@scripts/test-other-mpis.sh

VERSION    ?= 0.1.0
DEB_FOLDER ?= $(BUILD)

.PHONY: deb
deb:
	@rm -rf $(BUILD)/deb
	@$(BUILD_AGAIN) install DESTDIR=$(BUILD)/deb PREFIX=/usr
	@scripts/make-deb.sh $(BUILD)/deb $(VERSION) $(DEB_FOLDER)
