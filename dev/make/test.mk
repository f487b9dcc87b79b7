# Tests, checks and benchmarks. docs/testing.md describes them.
.PHONY: test test-programs test-gpu test-golden lint format bench-cpu

OP_TESTS := $(wildcard dev/test/ops/*.cpp)
UNIT_TESTS := $(wildcard dev/test/unit/*.cpp)
GTEST := -lgtest_main -lgtest

build/gtest.found:
	$(call UPDATE_FROM,dev/make/require.sh gtest)

# Test code takes long to optimise and little time to run.
define test_rules
build/$1/test_gpt2: $(call objects,$1,test_gpt2.cu $(OP_TESTS)) $(objects_$1)
	$$(call SAY,link)
	$$Q$$(call LINK,$1,$(GTEST))
$(call objects,$1,test_gpt2.cu $(OP_TESTS)): | build/gtest.found
$(call objects,$1,test_gpt2.cu $(filter %_test.cpp,$(OP_TESTS))): private TEST_FLAGS := -O0
endef
$(foreach b,$(BUILDS),$(eval $(call test_rules,$b)))

build/host-checked/unit_tests: $(call objects,host-checked,$(UNIT_TESTS)) $(objects_cpu-checked)
	$(call SAY,link)
	$Q$(call LINK,cpu-checked,$(GTEST))
$(call objects,host-checked,$(UNIT_TESTS)): | build/gtest.found
$(call objects,host-checked,$(UNIT_TESTS)): private TEST_FLAGS := -O0

# .deps/NAME is a virtual environment with dev/requirements/NAME.txt in it.
.deps/%/installed: dev/requirements/%.txt
	@dev/make/require.sh venv
	@echo "installing $< into $(@D)"
	@python3 -m venv $(@D) && $(@D)/bin/python -m pip install -q -r $< && touch $@

TESTED_BUILDS := cpu cpu-checked emulated-bf16 emulated-fp32 $(if $(HAVE_NVCC),cuda-bf16 cuda-fp32)
test-programs: $(foreach b,$(TESTED_BUILDS),build/$b/train_gpt2 build/$b/test_gpt2) build/host-checked/unit_tests

PYTEST = env -u MAKEFLAGS -u MAKELEVEL .deps/test/bin/python -m pytest $(PYTEST_FLAGS)

test: test-programs .deps/test/installed
	$(PYTEST) -n $(shell nproc) -m 'not gpu and not slow'
	$(if $(GPU),$(PYTEST) -m gpu,@echo "no GPU here: the tests of the real CUDA builds were skipped")

test-gpu: test-programs .deps/test/installed
	$(PYTEST) -m gpu

test-golden: build/cpu/train_gpt2 .deps/test/installed
	$(PYTEST) -m slow

lint format: .deps/lint/installed
	@dev/make/require.sh linters && dev/make/require.sh gtest
	dev/make/lint.sh $@ $(shell dev/make/require.sh blas | sed -n 's/^FLAGS=//p')

bench-cpu: train_gpt2 .deps/bench/installed
	.deps/bench/bin/python dev/bench/cpu_step.py ./train_gpt2
