# Flags of the CPU kernels.

$(BUILD)/obj/kernels/cpu/%.o: FILE_OPTIONS += -O3 -fno-math-errno -ffp-contract=fast
