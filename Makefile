# make              the CPU trainer, and the CUDA one if nvcc is here
# make train_gpt2bf16  the CPU trainer in BF16
# make train_llama  the Llama family's trainer; also train_llamabf16 and train_llamacu
# make run          train a small model on this checkout's own text, on the GPU if there is one
# make starter      GPT-2's weights, its tokenizer and Tiny Shakespeare, where the trainer looks by default
# make install      into PREFIX
# make check        the quick tests, for use while working
# make test         every test that this machine can run
# make lint         the formatters and linters;  make format  rewrites the files
#
# Variables, as arguments or from the environment (docs/building.md has them all):
#   PRECISION=BF16|FP32   USE_CUDNN=0|1   GPU_COMPUTE_CAPABILITY="80 90"   NO_OMP=1

MAKEFLAGS += --no-builtin-rules --no-print-directory
# All cores, unless `clean` must come first or a calling make has its own jobs. A -j argument wins.
MAKEFLAGS += $(if $(filter clean,$(MAKECMDGOALS))$(filter-out 0,$(MAKELEVEL)),,-j$(shell nproc))
.DELETE_ON_ERROR:
.SECONDARY:
.DEFAULT_GOAL := all
.PHONY: all run clean FORCE

PRECISION ?= BF16
FORCE_NVCC_O ?= 3
# llm.c takes its compiler from CC.
ifeq ($(origin CXX) $(origin CC),default command line)
CXX := $(patsubst cc,c++,$(subst clang,clang++,$(subst gcc,g++,$(CC))))
endif
NVCC ?= $(firstword $(shell command -v nvcc) $(wildcard $(CUDA_HOME)/bin/nvcc /usr/local/cuda/bin/nvcc))
HAVE_NVCC := $(shell command -v '$(NVCC)')
export CXX NVCC USE_CUDNN CUDNN_PATH CUDNN_FRONTEND_PATH GPU_COMPUTE_CAPABILITY NO_MULTI_GPU NO_USE_MPI OPENMPI_DIR USE_ONEDNN ONEDNN_PATH

ifeq ($(filter BF16 FP32,$(PRECISION)),)
$(error PRECISION is '$(PRECISION)'; use BF16 or FP32 (model files cannot hold FP16))
endif

include dev/make/build.mk
include dev/make/test.mk
include dev/make/install.mk

all: train_gpt2 train_llama $(if $(HAVE_NVCC),train_gpt2cu train_llamacu)
	@$(if $(HAVE_NVCC),:,echo "nvcc was not found, so only the CPU trainer is built: ./train_gpt2")

# llm.c's `all` builds its test programs too. Ours need GoogleTest, which a plain `make` should not install.
ifneq ($(filter all,$(MAKECMDGOALS)),)
all: test_gpt2 $(if $(HAVE_NVCC),test_gpt2cu)
endif

# Each build keeps its own objects, and the program in the root is a copy, so switching PRECISION is quick.
CUDA_BUILD := cuda-$(if $(filter BF16,$(PRECISION)),bf16,fp32)
COPY_PROGRAM = @cmp -s $< $@ || cp -f $< $@
train_gpt2 train_llama test_gpt2: %: build/cpu/% FORCE; $(COPY_PROGRAM)
train_gpt2bf16 train_llamabf16 test_gpt2bf16: %bf16: build/cpu-bf16/% FORCE; $(COPY_PROGRAM)
train_gpt2cu train_llamacu test_gpt2cu profile_gpt2cu: %cu: build/$(CUDA_BUILD)/% FORCE; $(COPY_PROGRAM)
train_gpt2fp32cu train_llamafp32cu test_gpt2fp32cu: %fp32cu: build/cuda-fp32/% FORCE; $(COPY_PROGRAM)

# The first GPU's compute capability, as 90; empty without a GPU or without nvcc.
GPU = $(if $(HAVE_NVCC),$(firstword $(shell dev/make/find_cuda.sh --gpus)))
DEMO_PROGRAM = $(if $(GPU),$(if $(filter 7%,$(GPU)),train_gpt2fp32cu,train_gpt2cu),train_gpt2)
DEMO_FLAGS = -e gpt2:l2,c96,h4,t64,v257 -i 'llmc/*/*' -b 16 -x 600 -l 0.005 -u 50 -q 0.05 -c 0.1 -v 200 -s 200 -g 400

run:
	+@$(MAKE) $(DEMO_PROGRAM)
	./$(DEMO_PROGRAM) $(DEMO_FLAGS)

clean:
	rm -rf build profile_gpt2cu $(foreach p,train_gpt2 train_llama test_gpt2,$p $pbf16 $pcu $pfp32cu)
