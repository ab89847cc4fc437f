# The messages, the coordinator and its clients.

PROTO_LIBRARY := $(BUILD)/lib/libblutrain-proto.a
PROTO_LIBS = $(call package_libs,libzmq libprotobuf-c)
$(PROTO_LIBRARY): $(call objects,proto/*.c)

SERVICE_PROGRAMS :=
