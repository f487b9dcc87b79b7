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

bench-cpu: train_gpt2 train_gpt2bf16 train_llama train_llamabf16 .deps/reference/installed .deps/llama_cpp-$(LLAMA_CPP)/origin
	.deps/reference/bin/python dev/bench/cpu_step.py ./train_gpt2 ./train_gpt2bf16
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
