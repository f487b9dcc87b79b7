# `make gpu-kit` packs a folder that tests and measures a GPU host. docs/gpu-kit.md describes it.
.PHONY: gpu-kit test-kit

# The kit's programs are linked again, without MPI, which a host may lack, and without this machine's library paths,
# which would win over the ones that the kit chooses on the host.
COMMA := ,
libraries_kit-cuda-bf16 = $(filter-out -Wl$(COMMA)-rpath%,$(call found,cuda-bf16,LIBRARIES))
libraries_kit-cuda-fp32 = $(filter-out -Wl$(COMMA)-rpath%,$(call found,cuda-fp32,LIBRARIES))
libraries_kit-emulated-bf16 = $(libraries_emulated-bf16)
libraries_kit-emulated-fp32 = $(libraries_emulated-fp32)

# $1: the program's name. $2: its build. $3: its own objects.
define kit_program
build/kit-$(firstword $(subst -, ,$2))/$1: $3 $(patsubst build/host/mpi.o,$(call objects,host,$(NO_MPI)),$(objects_$2))
	$$(call SAY,link)
	$$Q$$(call LINK,kit-$2,-s $(if $(filter test_%,$1),$(GTEST)))
endef

define kit_programs
$(call kit_program,train_gpt2cu,$1-bf16,$(call story,$1-bf16,train_gpt2))
$(call kit_program,train_gpt2fp32cu,$1-fp32,$(call story,$1-fp32,train_gpt2))
$(call kit_program,train_llamacu,$1-bf16,$(call story,$1-bf16,train_llama))
$(call kit_program,test_gpt2cu,$1-bf16,$(call objects,tests-bf16,test_gpt2.cu $(OP_TESTS)))
$(call kit_program,test_gpt2fp32cu,$1-fp32,$(call objects,tests-fp32,test_gpt2.cu $(OP_TESTS)))
$(call kit_program,profile_gpt2cu,$1-bf16,$(call objects,tests-bf16,profile_gpt2.cu))
$(call kit_program,startup_limits,$1-bf16,$(call objects,tests-bf16,dev/bench/startup_limits.cpp))
endef
$(foreach kind,cuda emulated,$(eval $(call kit_programs,$(kind))))
$(eval $(call kit_program,bench_kernels,cuda-bf16,$(call objects,tests-bf16,dev/bench/kernels.cpp)))

KIT_PROGRAMS := train_gpt2cu train_gpt2fp32cu train_llamacu test_gpt2cu test_gpt2fp32cu profile_gpt2cu startup_limits

build/kit-text.gz: dev/kit/source_text.py
	@mkdir -p $(@D) && python3 $< $@

gpu-kit: build/kit-text.gz $(addprefix build/kit-cuda/,$(KIT_PROGRAMS) bench_kernels)
	@python3 -B dev/kit/pack.py build/gpu-kit --cuda $(call found,cuda-bf16,VERSION) --text $^

# The same kit for the emulator. The kernel benchmark streams a gibibyte, which only the CPU build does in seconds.
build/gpu-kit-emulated: build/kit-text.gz $(addprefix build/kit-emulated/,$(KIT_PROGRAMS)) build/cpu/bench_kernels FORCE
	@python3 -B dev/kit/pack.py $@ --text $(filter-out FORCE,$^)

test-kit: build/gpu-kit-emulated $(if $(HAVE_NVCC),gpu-kit) .deps/test/installed .deps/reference/installed
	$(PYTEST) -n $(shell nproc) -m kit dev/test/cli/test_kit.py
