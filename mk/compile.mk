# How C is compiled. SANITIZE=1 adds ASan and UBSan; V=1 shows the commands.

# A prefix made from environment.yml. The programs remember where it is.
ifneq ($(DEPENDENCIES),)
DEPENDENCIES_ROOT := $(shell realpath $(DEPENDENCIES))
PKG_CONFIG := PKG_CONFIG_PATH=$(DEPENDENCIES_ROOT)/lib/pkgconfig $(DEPENDENCIES_ROOT)/bin/pkg-config
PROTOC_C   := PATH=$(DEPENDENCIES_ROOT)/bin:$$PATH protoc
override LDFLAGS += -Wl,-rpath,$(DEPENDENCIES_ROOT)/lib
endif
comma := ,
PKG_CONFIG ?= pkg-config
PROTOC_C   ?= protoc-c

PACKAGES := jansson json-c libmicrohttpd libprotobuf-c libpcre2-8 libutf8proc libxxhash libzmq libzstd \
            sqlite3 yaml-0.1 zlib
package_libs = $(shell $(PKG_CONFIG) --libs $(1) 2>/dev/null)
as_system = $(patsubst -I%,-isystem %,$(1))

# The wrappers of Open MPI and of MPICH both print their command for -show. Cray's `cc` adds the
# flags itself, so there CC=cc MPICC=cc needs none. A launcher need not tell ranks where the library is.
MPICC       ?= mpicc
MPI_COMMAND := $(shell $(MPICC) -show 2>/dev/null)
MPI_FOLDERS := $(patsubst -L%,%,$(filter-out -L/usr/lib% -L/lib%,$(filter -L%,$(MPI_COMMAND))))
MPI_CFLAGS  ?= $(call as_system,$(filter -I% -D%,$(MPI_COMMAND)))
MPI_LIBS    ?= $(filter -L% -l% -Wl$(comma)% -pthread,$(subst -Xlinker ,-Wl$(comma),$(MPI_COMMAND))) \
               $(MPI_FOLDERS:%=-Wl$(comma)-rpath$(comma)%)

CFLAGS ?= -O2 -g
INCLUDES := -D_GNU_SOURCE -I. -Iframework -Iframework/include -isystem $(BUILD)/generated \
            $(call as_system,$(shell $(PKG_CONFIG) --cflags $(PACKAGES) 2>/dev/null)) $(MPI_CFLAGS)
WARNINGS := -Wall -Wextra -Werror -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla
SANITIZERS := $(if $(SANITIZE),-fsanitize=address -fsanitize=undefined -fno-sanitize-recover=all)
C_OPTIONS = -std=c11 -fPIC -fopenmp $(INCLUDES) $(WARNINGS) $(SANITIZERS) $(CPPFLAGS) $(CFLAGS)

show = $(if $(V),,@printf '  %-5s %s\n' $(1) $(2);)
objects = $(patsubst %,$(BUILD)/obj/%.o,$(wildcard $(1)))
link = $(call show,LINK,$@) mkdir -p $(@D) && \
       $(CC) $(SANITIZERS) $(LDFLAGS) -fopenmp -Wl,--as-needed -o $@ $^ $(1) -lm -ldl

$(BUILD)/obj/%.c.o: %.c
	$(call show,CC,$<) mkdir -p $(@D) && $(CC) $(C_OPTIONS) $(FILE_OPTIONS) -MMD -MP -c $< -o $@

# Only these include mpi.h, so only they are compiled again for another MPI.
$(call objects,framework/comm/world.c framework/comm/mpi.c): $(BUILD)/generated/mpi-flags
.PHONY: always
$(BUILD)/generated/mpi-flags: always
	@mkdir -p $(@D) && echo '$(MPI_CFLAGS) $(MPI_LIBS)' >$@.new && \
	    if cmp -s $@.new $@; then rm $@.new; else mv $@.new $@; fi

$(BUILD)/lib/%.a:
	$(call show,AR,$@) mkdir -p $(@D) && rm -f $@ && $(AR) rcs $@ $^

include mk/cpu.mk
