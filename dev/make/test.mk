# Tests and checks. docs/testing.md describes them.
.PHONY: check test test-programs test-gpu test-golden test-reference fuzz cross-check lint format

OP_TESTS := $(call unity,dev/test/ops) dev/test/reference.cpp
UNIT_TESTS := $(call unity,dev/test/unit)
GTEST := -lgtest_main -lgtest

build/gtest.found build/openmpi.found build/fuzzer.found build/cross.found: build/%.found: build/compiler.found
	$(call UPDATE_FROM,dev/make/require.sh $* && cat $<)

# Test code knows only the precision, so builds share it. It takes long to optimise and little time to run.
flags_tests-fp32 := -O0
flags_tests-bf16 := -O0 -DLLMC_BF16
$(foreach b,tests-fp32 tests-bf16,$(eval $(call compile_rule,$b,compiler)))
$(foreach b,tests-fp32 tests-bf16,$(call objects,$b,test_gpt2.cu $(OP_TESTS))): | build/gtest.found
build/tests-%/dev/test/reference.cpp.o: private EXTRA_FLAGS := -O2
# These report times, which must be those of the trainer's own code.
$(foreach b,tests-fp32 tests-bf16,$(call objects,$b,profile_gpt2.cu dev/bench/kernels.cpp dev/bench/startup_limits.cpp)): private EXTRA_FLAGS := $(PLAIN_RELEASE)

unoptimised = tests-$(call precision_of,$1)

define test_rules
build/$1/test_gpt2: $(call objects,$(call unoptimised,$1),test_gpt2.cu $(OP_TESTS)) $(objects_$1)
	$$(call SAY,link)
	$$Q$$(call LINK,$1,$(GTEST))
build/$1/startup_limits: $(call objects,$1,dev/bench/startup_limits.cpp) $(objects_$1)
	$$(call SAY,link)
	$$Q$$(call LINK,$1)
build/$1/bench_kernels: $(call objects,$(call unoptimised,$1),dev/bench/kernels.cpp) $(objects_$1)
	$$(call SAY,link)
	$$Q$$(call LINK,$1)
build/$1/profile_gpt2: $(call objects,$(call unoptimised,$1),profile_gpt2.cu) $(objects_$1)
	$$(call SAY,link)
	$$Q$$(call LINK,$1)
endef
$(foreach b,$(BUILDS),$(eval $(call test_rules,$b)))

build/host-checked/unit_tests: $(call objects,host-checked,$(UNIT_TESTS)) $(objects_cpu-checked)
	$(call SAY,link)
	$Q$(call LINK,cpu-checked,$(GTEST))
$(call objects,host-checked,$(UNIT_TESTS)): | build/gtest.found

build/encode: $(call objects,host-checked,dev/test/encode.cpp) $(objects_cpu-checked)
	$(call SAY,link)
	$Q$(call LINK,cpu-checked)

# Programs that put the real CUDA libraries to the test without a GPU.
build/cuda-bf16/cudnn_plans: dev/test/cudnn_plans.cpp build/cuda-bf16/cudnn.o
	$(call SAY,compile)
	$Q$(CXX) -std=c++17 -I. $(WARNINGS) $(call found,cuda-bf16,CUDNN_FLAGS) $^ $(call found,cuda-bf16,LIBRARIES) -lfmt -ldl -o $@
build/cuda-bf16/conversions: dev/test/conversions.cpp build/cuda-bf16.found
	$(call SAY,compile)
	$Q$(CXX) -std=c++17 $(WARNINGS) $(call found,cuda-bf16,CUDNN_FLAGS) $< -o $@
build/emulated-bf16/conversions: dev/test/conversions.cpp $(wildcard dev/test/emulator/include/cuda_*.h) llmc/base/numeric.h
	$(call SAY,compile)
	$Q$(CXX) -std=c++17 -I. $(WARNINGS) $(EMULATED) $< -o $@
test-programs: $(if $(HAVE_NVCC),build/cuda-bf16/cudnn_plans build/cuda-bf16/conversions build/emulated-bf16/conversions)

build/emulated-fp32/fragments: $(call objects,emulated-fp32,dev/test/fragments.cpp $(addprefix dev/test/emulator/,fibres.cpp hopper.cpp runtime.cpp tensor_cores.cpp))
	$(call SAY,link)
	$Q$(CXX) -pthread $^ $(CHECKED_LINK) -o $@
build/%/fragments.cpp.o: private EXTRA_FLAGS := -O0 -fno-sanitize=all
test-programs: build/emulated-fp32/fragments

build/faulty_io.so: dev/test/faulty_io.cpp
	$(call SAY,compile)
	$Q$(CXX) -std=c++17 $(WARNINGS) -shared -fPIC $< -ldl -o $@

# .deps/NAME is a virtual environment with dev/requirements/NAME.txt in it. uv unpacks PyTorch several times as
# fast as pip, which takes over where uv cannot reach an index.
.deps/%/installed: dev/requirements/%.txt dev/tools/pyproject.toml
	@dev/make/require.sh venv
	@echo "installing $< into $(@D)"
	@python3 -m venv $(@D)
	@{ $(@D)/bin/python -m pip install -q uv && $(@D)/bin/uv pip install -q --python $(@D)/bin/python -r $<; } 2>/dev/null || \
	    $(@D)/bin/python -m pip install -q --no-compile -r $<
	@touch $@

TESTED_BUILDS := cpu cpu-bf16 cpu-checked emulated-bf16 emulated-fp32 $(if $(HAVE_NVCC),cuda-bf16 cuda-fp32)
test-programs: build/cpu-checked-bf16/test_gpt2 build/emulated-bf16/profile_gpt2 build/cpu/bench_kernels $(foreach b,$(TESTED_BUILDS),build/$b/train_gpt2 build/$b/train_llama build/$b/test_gpt2) build/host-checked/unit_tests build/faulty_io.so build/encode

# Without bytecode, every start of gpt2tool or PyTorch would compile hundreds of modules again.
unexport PYTHONDONTWRITEBYTECODE
pytest = env -u MAKEFLAGS -u MAKELEVEL .deps/$1/bin/python -m pytest $(PYTEST_FLAGS)
PYTEST = $(call pytest,test)
# One more than the cores, since many tests wait for a disk, a launcher or a time-out.
WORKERS ?= $(shell echo $$(($$(nproc) + 1)))
IN_PARALLEL = -n $(WORKERS) --dist worksteal
suite = '$(subst ','\'',$(PYTEST) $1)'

check: $(foreach b,$(filter-out cuda%,$(TESTED_BUILDS)),build/$b/train_gpt2 build/$b/train_llama) build/cpu/test_gpt2 build/host-checked/unit_tests .deps/test/installed
	$(PYTEST) $(IN_PARALLEL) -m 'quick and not gpu'

test: test-programs .deps/test/installed
	@dev/make/suites.sh $(call suite,$(IN_PARALLEL) -m "not (gpu or slow or reference or release or kit)") \
	    $(call suite,$(IN_PARALLEL) dev/tools) $(if $(GPU),$(call suite,-m gpu))
	@$(if $(GPU),:,echo "no GPU here: the tests of the real CUDA builds were skipped")

test-gpu: test-programs .deps/test/installed
	$(PYTEST) -m gpu

test-golden: build/cpu/train_gpt2 build/cpu-bf16/train_gpt2 .deps/test/installed
	$(PYTEST) -m slow

# Against transformers. REFERENCE=tiny leaves out OpenAI's GPT-2, and gives PyTorch one thread, as suits tiny models.
test-reference: $(foreach b,cpu emulated-fp32,build/$b/train_gpt2 build/$b/train_llama) build/cpu-bf16/train_llama build/encode .deps/reference/installed
	$(if $(filter tiny,$(REFERENCE)),OMP_NUM_THREADS=1) \
	    $(call pytest,reference) -m 'reference$(if $(filter tiny,$(REFERENCE)), and not openai)' dev/test/cli/test_reference*.py
	$(if $(filter tiny,$(REFERENCE)),,$(call pytest,reference) -m reference dev/tools)

FUZZ_SECONDS ?= 120
FUZZ_OBJECTS := $(call objects,fuzz,dev/test/fuzz.cpp $(call unity,$(HOST_UNITS) llmc/model llmc/cpu) $(ONE_RANK))
build/fuzz/%.o: % build/blas.found build/fuzzer.found
	$(call SAY,compile)
	$Qclang++ -std=c++17 -I. -O1 -g1 -D_GLIBCXX_ASSERTIONS $(SANITIZERS) $(BLAS_FLAGS) -fsanitize=fuzzer-no-link -MMD -MP -c $< -o $@
build/fuzz/fuzz: $(FUZZ_OBJECTS)
	clang++ $(SANITIZERS) -fsanitize=fuzzer $^ $(call found,blas,LIBRARIES) -lfmt -lpcre2-8 -lutf8proc -o $@
fuzz: build/fuzz/fuzz
	@mkdir -p build/fuzz/corpus
	$< -max_total_time=$(FUZZ_SECONDS) -max_len=40000 -timeout=10 -close_fd_mask=2 -artifact_prefix=build/fuzz/ \
	    build/fuzz/corpus $(wildcard dev/test/fixtures/*/)

# The portable code, for aarch64. The back end's one file that needs the BLAS is left out.
# It is read as C++20, where fmt checks every format string against its arguments. Only numeric code is worth translating.
CROSS_SOURCES := $(call unity,$(HOST_UNITS) llmc/model) train_gpt2.cu train_llama.cu
CROSS_COMPILE = aarch64-linux-gnu-g++ $(COMMON_FLAGS) -std=c++20 -MMD -MP -MT $@ -MF $@.d -x c++ $<
build/unity/cross.cpp: $(call unity,llmc/cpu llmc/random)
	$(call UPDATE_FROM,cat $^ | grep -v /ops.cpp)
build/aarch64/numeric.o: build/unity/cross.cpp build/compiler.found build/cross.found
	$(call SAY,compile)
	$Q$(CROSS_COMPILE) -O3 -c -o $@
build/aarch64/%.read: % build/compiler.found build/cross.found
	$(call SAY,check)
	$Q$(CROSS_COMPILE) -fsyntax-only && touch $@
cross-check: build/aarch64/numeric.o $(CROSS_SOURCES:%=build/aarch64/%.read)

LINTED_FOLDERS := $(HOST_UNITS) dev/test/ops+unit llmc/cuda llmc/cpu llmc/model dev/test/emulator
lint format: $(call unity,$(LINTED_FOLDERS)) build/blas.found build/openmpi.found build/mpi.found .deps/test/installed
	@dev/make/require.sh linters && dev/make/require.sh gtest
	FOLDERS='$(LINTED_FOLDERS)' dev/make/lint.sh $@ $(BLAS_FLAGS) $(call found,mpi,COMM_FLAGS)

include dev/make/bench.mk
include dev/make/release.mk
include dev/make/kit.mk
