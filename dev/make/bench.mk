# Benchmarks. docs/performance.md describes them.
.PHONY: bench bench-kernels bench-loss bench-cpu bench-d72 bench-startup bench-generate

# CASES names some of the cases; dev/bench/training.py --help lists them.
bench: .deps/reference/installed
	+@$(MAKE) $(if $(GPU),train_gpt2cu,train_gpt2)
	.deps/reference/bin/python dev/bench/training.py ./$(if $(GPU),train_gpt2cu,train_gpt2) $(CASES)

bench-kernels:
	+@$(MAKE) $(BENCH_BUILD)/bench_kernels
	$(BENCH_BUILD)/bench_kernels $(if $(GPU),-b 64,-b 1) $(FLAGS)

# FLAGS=--small takes a smaller model on the CPU.
LOSS_RACE = .deps/test/bin/python dev/bench/loss_race.py $(if $(GPU),,--jobs $(shell nproc)) $(FLAGS)
LOSS_BUILD = build/$(if $(GPU),$(CUDA_BUILD),cpu-bf16)
bench-loss: .deps/test/installed
	+@$(MAKE) $(LOSS_BUILD)/train_gpt2 $(LOSS_BUILD)/train_llama
	$(LOSS_RACE) $(LOSS_BUILD) recipe
	$(LOSS_RACE) $(LOSS_BUILD) precisions

# conda-forge's llama.cpp comes in seconds, and has no AVX. LLAMA_CPP=native builds it for this CPU.
LLAMA_CPP ?= $(if $(shell command -v micromamba),conda,native)
.deps/llama_cpp-%/origin: | .deps/reference/installed
	dev/make/llama_cpp.sh $* .deps/reference/bin/python $(@D)

build/%/cpu_peak: $(call objects,host,dev/bench/cpu_peak.cpp) $(objects_cpu)
	$(call SAY,link)
	$Q$(call LINK,cpu)

# Each has a switch of its own: our products, PyTorch's kernels, those that it compiles, MKL, oneDNN, and the C library.
ONLY_AVX2 := LLMC_MAX_SIMD=avx2 ATEN_CPU_CAPABILITY=avx2 TORCHINDUCTOR_CPP_MARCH=x86-64-v3 MKL_ENABLE_INSTRUCTIONS=AVX2 \
    ONEDNN_MAX_CPU_ISA=AVX2 GLIBC_TUNABLES=glibc.cpu.hwcaps=-AVX512F,-AVX512VL
CPU_STEP := .deps/reference/bin/python dev/bench/cpu_step.py

bench-cpu: train_gpt2 train_gpt2bf16 train_llama train_llamabf16 build/cpu/cpu_peak .deps/reference/installed .deps/llama_cpp-$(LLAMA_CPP)/origin \
    $(addprefix build/cpu-avx2/,train_gpt2 train_llama cpu_peak)
	$(CPU_STEP) --fp32 build/cpu --bf16 build/cpu-bf16
	if grep -q avx512f /proc/cpuinfo; then $(ONLY_AVX2) $(CPU_STEP) --fp32 build/cpu-avx2; fi
	.deps/reference/bin/python dev/bench/cpu_llama.py ./train_llama ./train_llamabf16
	.deps/reference/bin/python dev/bench/cpu_generate.py . .deps/llama_cpp-$(LLAMA_CPP)
	.deps/reference/bin/python dev/bench/cpu_load.py ./train_llama ./train_llamabf16

bench-d72: train_gpt2bf16 .deps/tools/installed
	.deps/tools/bin/python dev/bench/cpu_d72.py ./train_gpt2bf16

bench-generate: .deps/reference/installed
	+@$(MAKE) $(if $(GPU),train_gpt2cu,train_gpt2)
	.deps/reference/bin/python dev/bench/generate.py ./$(if $(GPU),train_gpt2cu,train_gpt2)

# MODEL is d72 on a GPU and d24 on the CPU, unless it is given.
BENCH_BUILD = build/$(if $(GPU),$(CUDA_BUILD),cpu)
bench-startup:
	+@$(MAKE) $(BENCH_BUILD)/train_gpt2 $(BENCH_BUILD)/startup_limits
	python3 dev/bench/startup.py $(BENCH_BUILD) $(MODEL)
