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
c-tests: $(C_TESTS)
