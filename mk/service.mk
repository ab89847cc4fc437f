# The messages, the coordinator and its clients. None of them needs MPI or the framework.

PROTO_HEADER := $(BUILD)/generated/service.pb-c.h
$(BUILD)/generated/%.pb-c.c $(BUILD)/generated/%.pb-c.h: proto/%.proto
	$(call show,PROTO,$<) mkdir -p $(@D) && $(PROTOC_C) --proto_path=proto --c_out=$(@D) $<

PROTO_LIBRARY := $(BUILD)/lib/libblutrain-proto.a
PROTO_LIBS = $(call package_libs,libzmq libprotobuf-c)
$(PROTO_LIBRARY): $(call objects,proto/*.c) $(BUILD)/obj/$(PROTO_HEADER:.h=.c.o)

SERVICE_MAINS := coordinator/main.c coordinator/cli/bt.c coordinator/cli/bt_submit.c
SERVICE_SOURCES := $(filter-out $(SERVICE_MAINS),$(wildcard coordinator/*.c coordinator/*/*.c))
SERVICE_LIBRARY := $(BUILD)/lib/libblutrain-service.a
SERVICE_LIBS = $(call package_libs,jansson libutf8proc libxxhash sqlite3 yaml-0.1) $(PROTO_LIBS)
$(SERVICE_LIBRARY): $(call objects,$(SERVICE_SOURCES) framework/base/*.c framework/spec/*.c)

# The compiler lists no system header as a dependency, and generated ones count as such.
$(call objects,proto/*.c worker/*.c $(SERVICE_MAINS) $(SERVICE_SOURCES) tests/unit/test_wire.c): $(PROTO_HEADER)

SERVICE_PROGRAMS := $(addprefix $(BUILD)/bin/,bt bt-submit bt-coordinator)
$(BUILD)/bin/bt: $(call objects,coordinator/cli/bt.c)
$(BUILD)/bin/bt-submit: $(call objects,coordinator/cli/bt_submit.c)
$(BUILD)/bin/bt-coordinator: $(call objects,coordinator/main.c)
$(SERVICE_PROGRAMS): $(SERVICE_LIBRARY) $(PROTO_LIBRARY)
	$(call link,$(SERVICE_LIBRARY) $(PROTO_LIBRARY) $(SERVICE_LIBS))

$(BUILD)/tests/unit_wire: $(PROTO_LIBRARY)
$(BUILD)/tests/unit_wire: LIBRARY_LIBS += $(LIBRARY) $(PROTO_LIBS)

FAULTS ?= 100
SEED   ?= 1

.PHONY: soak
soak:
	@scripts/install-dependencies.sh build test
	@$(BUILD_AGAIN) programs
	@$(call python_with,numpy xxhash) -m tests.slurm.faults --faults $(FAULTS) --seed $(SEED)

VERSION    ?= 0.1.0
DEB_FOLDER ?= $(BUILD)

.PHONY: deb
deb:
	@rm -rf $(BUILD)/deb
	@$(BUILD_AGAIN) install DESTDIR=$(BUILD)/deb PREFIX=/usr
	@scripts/make-deb.sh $(BUILD)/deb $(VERSION) $(DEB_FOLDER)
