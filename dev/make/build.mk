# How each build is compiled and linked. A build is a folder under build/:
#
#   host, host-checked      all code that knows neither back end nor precision; shared by the others
#   model-fp32, -bf16       llmc/model, which knows the precision; and model-checked-fp32, -bf16
#   cpu, cpu-checked        the CPU back end in FP32
#   cpu-bf16, cpu-checked-bf16  the same in BF16
#   cpu-avx2                cpu without its loops for AVX-512, for benchmarks
#   cuda-bf16, cuda-fp32    the CUDA back end
#   emulated-bf16, -fp32    the same CUDA sources on dev/test/emulator
#   emulated-fast           the same in BF16, optimised, for benchmarks of the loss
#
# The checked and the first two emulated ones run under AddressSanitizer and UndefinedBehaviorSanitizer.

# Folders that are joined by + compile as one unit, and so share their private names. The first has all the code that
# reads JSON. They start in this order, slowest first, so that no core waits for one of them at the end.
PLAIN_UNITS := llmc/checkpoint+hub+tokenizer llmc/train+cli llmc/ranks+jinja
NUMERIC_UNITS := llmc/params+optim+data llmc/base+random+infer
HOST_UNITS := $(PLAIN_UNITS) $(NUMERIC_UNITS)
HOST_UNITS += $(filter-out $(subst +, llmc/,$(HOST_UNITS)) llmc/cpu llmc/cuda llmc/model,$(patsubst %/,%,$(sort $(dir $(wildcard llmc/*/*.cpp)))))
NO_MPI := llmc/ranks/no_mpi.cpp
ONE_RANK := llmc/cpu/no_comm.cpp $(NO_MPI)
EMULATOR_SOURCES := $(wildcard dev/test/emulator/*.cpp) llmc/cuda/attention_cudnn.cpp llmc/cuda/comm.cpp

OPENMP := $(if $(filter 1,$(NO_OMP)),-fopenmp-simd,-fopenmp)
WARNINGS := -Wall -Wextra $(if $(filter 1,$(WERROR)),-Werror)
# No contraction, so that every instruction set gives the same bits. The other two let loops vectorise,
# and change no result.
FLOAT_FLAGS := -ffp-contract=off -fno-math-errno -fno-trapping-math
COMMON_FLAGS := -std=c++17 -I. -pthread $(OPENMP) $(FLOAT_FLAGS) $(WARNINGS)
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all
RELEASE := -O$(FORCE_NVCC_O)
# For code without numeric loops, where -O3 would only take longer to compile.
PLAIN_RELEASE := -O$(FORCE_NVCC_O:3=2)
# A program at a fixed address need not relocate the sanitizers' million pointers each time that a test starts it.
CHECKED := -O1 -g1 -fno-pie -D_GLIBCXX_ASSERTIONS $(SANITIZERS)
CHECKED_LINK := $(SANITIZERS) -no-pie $(if $(shell command -v ld.gold),-fuse-ld=gold)
# Kernels reinterpret memory as CUDA's vector types, and run on stacks that the sanitizer did not make.
EMULATED := -Idev/test/emulator/include -fno-strict-aliasing -Wno-unknown-pragmas --param asan-use-after-return=0

flags_host := $(RELEASE)
flags_host-checked := $(CHECKED)
flags_model-fp32 := $(RELEASE)
flags_model-bf16 := $(RELEASE) -DLLMC_BF16
flags_model-checked-fp32 := $(CHECKED)
flags_model-checked-bf16 := $(CHECKED) -DLLMC_BF16
flags_cpu = $(RELEASE) $(BLAS_FLAGS)
flags_cpu-checked = $(CHECKED) $(BLAS_FLAGS)
flags_cpu-avx2 = $(flags_cpu) -DLLMC_AVX2_LOOPS
flags_cpu-bf16 = $(flags_cpu) -DLLMC_BF16
flags_cpu-checked-bf16 = $(flags_cpu-checked) -DLLMC_BF16
flags_cuda-bf16 = $(RELEASE) -DLLMC_BF16
flags_cuda-fp32 = $(RELEASE)
flags_emulated-bf16 := $(CHECKED) $(EMULATED) -DLLMC_BF16
flags_emulated-fp32 := $(CHECKED) $(EMULATED)
flags_emulated-fast := -O3 -U_FORTIFY_SOURCE $(EMULATED) -DLLMC_BF16

objects = $(patsubst %,build/$1/%.o,$2)
unity = $(patsubst %,build/unity/%.cpp,$1)

$(call objects,host,$(call unity,$(PLAIN_UNITS))): private EXTRA_FLAGS := $(PLAIN_RELEASE)
build/host-checked/%.o: private EXTRA_FLAGS := -O0
$(call objects,host-checked,$(call unity,$(filter llmc/base%,$(HOST_UNITS)))): private EXTRA_FLAGS :=

# Of the emulated products, only the accesses to their operands need checking.
build/%/cublaslt.cpp.o: private EXTRA_FLAGS := -O2 -fno-sanitize=undefined
build/%/tensor_cores.cpp.o build/%/hopper.cpp.o: private EXTRA_FLAGS := -O3 -fno-sanitize=all
# The emulator's scheduler is its hot spot. GCC must not keep values in registers across a switch of stacks.
build/%/fibres.cpp.o: private EXTRA_FLAGS := -O2 -fno-ipa-ra -U_FORTIFY_SOURCE --param asan-instrument-reads=0 --param asan-instrument-writes=0 -fno-sanitize=undefined

HOST_OBJECTS := $(call objects,host,$(call unity,$(HOST_UNITS)) llmc/cuda/telemetry.cpp)
CHECKED_HOST_OBJECTS := $(call objects,host-checked,$(call unity,$(HOST_UNITS)) llmc/cuda/telemetry.cpp)
EMULATOR_OBJECTS := $(call objects,emulated-fp32,$(EMULATOR_SOURCES)) $(call objects,host-checked,$(NO_MPI))
kernels = $(call objects,$1,$(call unity,llmc/$(if $(filter cpu%,$1),cpu,cuda)))

$(foreach b,cpu cpu-avx2 cpu-bf16,$(eval objects_$b := $(HOST_OBJECTS) $(call kernels,$b) build/cpu/comm.o build/host/mpi.o))
$(foreach b,cpu-checked cpu-checked-bf16,$(eval objects_$b := $(CHECKED_HOST_OBJECTS) $(call kernels,$b) $(call objects,host-checked,$(ONE_RANK))))
$(foreach b,cuda-bf16 cuda-fp32,$(eval objects_$b := build/$b/cudnn.o $(call kernels,$b) $(HOST_OBJECTS) build/$b/comm.o build/host/mpi.o))
$(foreach b,emulated-bf16 emulated-fp32,$(eval objects_$b := $(call kernels,$b) $(CHECKED_HOST_OBJECTS) $(EMULATOR_OBJECTS)))
objects_emulated-fast := $(call kernels,emulated-fast) $(HOST_OBJECTS) $(call objects,emulated-fast,$(EMULATOR_SOURCES) $(NO_MPI))

HOPPER := llmc/cuda/hopper/fused_products.cu
$(foreach b,cuda-bf16 emulated-bf16 emulated-fast,$(eval objects_$b += $(call objects,$b,$(HOPPER))))

# Stories and llmc/model know no back end, so builds share their objects.
checked = $(if $(filter cpu-checked% emulated-bf16 emulated-fp32,$1),-checked)
precision_of = $(if $(filter %bf16 %fast,$1),bf16,fp32)
story = $(call objects,host$(call checked,$1),$2.cu)
BUILDS := cpu cpu-avx2 cpu-bf16 cpu-checked cpu-checked-bf16 cuda-bf16 cuda-fp32 emulated-bf16 emulated-fp32 emulated-fast
$(foreach b,$(BUILDS),$(eval objects_$b += $(call objects,model$(call checked,$b)-$(call precision_of,$b),$(call unity,llmc/model))))

# The probes' findings are read when a recipe runs, so a build probes only for what it uses.
found = $(shell sed -n 's/^$2=//p' build/$1.found)
BLAS_FLAGS = $(call found,blas,FLAGS)
libraries_cpu = $(call found,blas,LIBRARIES) $(call found,mpi,LIBRARIES)
libraries_cpu-checked = $(call found,blas,LIBRARIES) $(CHECKED_LINK)
libraries_cpu-avx2 = $(libraries_cpu)
libraries_cpu-bf16 = $(libraries_cpu)
libraries_cpu-checked-bf16 = $(libraries_cpu-checked)
libraries_cuda-bf16 = $(call found,cuda-bf16,LIBRARIES) $(call found,mpi,LIBRARIES)
libraries_cuda-fp32 = $(call found,cuda-fp32,LIBRARIES) $(call found,mpi,LIBRARIES)
libraries_emulated-bf16 := $(CHECKED_LINK)
libraries_emulated-fp32 := $(CHECKED_LINK)

# Replaces the target only if its content changes, so that only a real change rebuilds anything.
UPDATE_FROM = @mkdir -p $(@D) && new=$@.$$$$ && trap 'rm -f $$new' EXIT && { $1; } >$$new && { cmp -s $$new $@ || mv $$new $@; }

build/unity/%.cpp: FORCE
	$(call UPDATE_FROM,dev/make/unity.sh $*)
build/compiler.found: FORCE
	$(call UPDATE_FROM,dev/make/require.sh compiler && dev/make/require.sh common && $(CXX) --version && echo '$(COMMON_FLAGS) $(RELEASE) $(CXXFLAGS) $(LDFLAGS)')
build/blas.found: build/compiler.found FORCE
	$(call UPDATE_FROM,dev/make/require.sh blas && $(if $(filter 1,$(NO_OMP)),:,dev/make/find_onednn.sh))
# MPI is optional, but the tests of several ranks need it.
TESTS_RANKS := $(if $(filter 1,$(NO_USE_MPI)),,$(filter check test test-programs lint format,$(MAKECMDGOALS)))
build/mpi.found: build/compiler.found $(if $(TESTS_RANKS),build/openmpi.found) FORCE
	$(call UPDATE_FROM,dev/make/find_mpi.sh)
build/cuda-%.found: build/compiler.found FORCE
	$(call UPDATE_FROM,dev/make/find_cuda.sh $*)

SAY = @mkdir -p $(@D) && echo "  $1 $(patsubst build/%,%,$@)"
COMPILE = $(CXX) $(COMMON_FLAGS) $(flags_$1) $(EXTRA_FLAGS) $(CXXFLAGS) -MMD -MP -x c++ -c $< -o $@
Q := $(if $(V),,@)

# The probes choose each of these objects' source: the one that calls the library, or its stand-in.
COMPILE_FOUND = $(CXX) $(COMMON_FLAGS) $(PLAIN_RELEASE) $(call found,$1,$2_FLAGS) $(CXXFLAGS) -MMD -MP -c $(call found,$1,$2_SOURCE) -o $@
build/host/mpi.o: build/mpi.found
	$(call SAY,compile)
	$Q$(call COMPILE_FOUND,mpi,SESSION)
build/cpu/comm.o: build/mpi.found
	$(call SAY,compile)
	$Q$(call COMPILE_FOUND,mpi,COMM)
build/cuda-%/comm.o: build/cuda-%.found
	$(call SAY,compile)
	$Q$(call COMPILE_FOUND,cuda-$*,COMM)

# $1: the build. $2: what it has probed for.
define compile_rule
build/$1/%.o: % build/$2.found
	$$(call SAY,compile)
	$$Q$$(call COMPILE,$1)
endef

define link_rule
build/$1/train_gpt2 build/$1/train_llama: build/$1/%: $(call story,$1,%) $(objects_$1)
	$$(call SAY,link)
	$$Q$$(call LINK,$1)
endef
LINK = $(CXX) -pthread $(OPENMP) $(LDFLAGS) $(filter %.o,$^) $2 $(libraries_$1) -lfmt -lpcre2-8 -lutf8proc -ldl -o $@

# nvcc sees the kernels only. The host compiler builds the rest, and the cuDNN frontend. $2: the probe's flags.
COMPILE_CUDA = $(NVCC) -std=c++17 -I. $(flags_$1) $2 $(if $(filter 1,$(WERROR)),-Werror all-warnings) \
    $(addprefix -Xcompiler ,$(WARNINGS)) --threads 0 -MMD -MP -x cu -c $< -o $@
$(call objects,cuda-bf16,$(HOPPER)): $(HOPPER) build/cuda-bf16.found
	$(call SAY,compile)
	$Q$(call COMPILE_CUDA,cuda-bf16,$(filter-out -gencode arch=%,$(call found,cuda-bf16,NVCC_FLAGS)) $(HOPPER_ONLY))
HOPPER_ONLY := -gencode arch=compute_90a,code=sm_90a

define cuda_rules
$(call kernels,$1): $(call unity,llmc/cuda) build/$1.found
	$$(call SAY,compile)
	$$Q$$(call COMPILE_CUDA,$1,$$(call found,$1,NVCC_FLAGS))
build/$1/cudnn.o: $(wildcard llmc/cuda/attention*cudnn.*) build/$1.found
	$$(call SAY,compile)
	$$Q$$(CXX) -std=c++17 -I. $(PLAIN_RELEASE) $(WARNINGS) $$(call found,$1,CUDNN_FLAGS) -c $$(call found,$1,CUDNN_SOURCE) -o $$@
endef

$(foreach b,host host-checked model-fp32 model-bf16 model-checked-fp32 model-checked-bf16 emulated-bf16 emulated-fp32 emulated-fast,$(eval $(call compile_rule,$b,compiler)))
$(foreach b,cpu cpu-avx2 cpu-bf16 cpu-checked cpu-checked-bf16,$(eval $(call compile_rule,$b,blas)))
$(foreach b,cuda-bf16 cuda-fp32,$(eval $(call compile_rule,$b,$b))$(eval $(call cuda_rules,$b)))
$(foreach b,$(BUILDS),$(eval $(call link_rule,$b)))

-include $(shell find build -name '*.d' 2>/dev/null)
