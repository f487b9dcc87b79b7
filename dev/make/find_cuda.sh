#!/usr/bin/env bash
# find_cuda.sh bf16|fp32: prints the flags of that CUDA build, and says what it found.
# find_cuda.sh --gpus:    prints the compute capabilities of the GPUs that are here.
set -euo pipefail
source dev/make/probe.sh

FRONTEND_VERSION=1.18.0

gpus() { (nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null || true) | sed -n 's/^\([0-9]*\)\.\([0-9]\)$/\1\2/p'; }

# Those asked for, else those of this machine, else one of each generation that this nvcc knows. Ada (89) could run
# the code for 80, but would then convert to FP8 in software.
architectures() {
    local known wanted=${GPU_COMPUTE_CAPABILITY:-} usable=()
    known=" $("$NVCC" --list-gpu-arch | sed 's/compute_//' | sort -n | xargs) "
    for arch in ${wanted//[,;]/ }; do
        [[ $known == *" $arch "* ]] || die "GPU_COMPUTE_CAPABILITY is '$wanted', and this nvcc knows only:$known"
    done
    [[ -n $wanted ]] || wanted=$(gpus)
    for arch in ${wanted//[,;]/ }; do
        [[ $known != *" $arch "* ]] || usable+=("$arch")
    done
    if [[ ${#usable[@]} == 0 ]]; then
        for arch in $([[ $1 == bf16 ]] || echo 75) 80 89 90 100 120; do
            [[ $known != *" $arch "* ]] || usable+=("$arch")
        done
    fi
    printf '%s\n' "${usable[@]}" | sort -nu
}

# Sets cudnn_flags and cudnn_libraries, or cudnn_problem.
# pip's cuDNN, which PyTorch brings, has no libcudnn.so, hence the full name.
find_cudnn() {
    local program=$'#include <cudnn.h>\n#include <nvrtc.h>\nstatic_assert(CUDNN_MAJOR >= 9);\nint main() { cudnnGetVersion(); }'
    local sound=$'\nstatic_assert(CUDNN_VERSION != 91000 && CUDNN_VERSION != 91001);'
    cudnn_problem="cuDNN 9 does not link; install it, or set CUDNN_PATH"
    local from_pip root
    from_pip=$(python3 -c 'import nvidia.cudnn as m; print(list(m.__path__)[0])' 2>/dev/null || true)
    for root in ${CUDNN_PATH:+"$CUDNN_PATH"} "" ${from_pip:+"$from_pip"}; do
        cudnn_flags=${root:+-isystem $root/include}
        cudnn_libraries="${root:+-L$root/lib -Wl,-rpath,$root/lib }-l:libcudnn.so.9"
        # cuDNN loads its parts and NVRTC by name, and only an old-style rpath reaches such loads.
        cudnn_libraries+=" -Wl,--disable-new-dtags,--push-state,--no-as-needed -lnvrtc -Wl,--pop-state"
        # shellcheck disable=SC2086
        set -- $cuda_flags $cudnn_flags $cudnn_libraries $cuda_libraries
        links "$program$sound" "$@" && return
        ! links "$program" "$@" || cudnn_problem="cuDNN 9.10.0 and 9.10.1 have known faults in attention; install a later one"
    done
    return 1
}

get_pip() { python3 -m pip --version &>/dev/null || echo "sudo apt-get install python3-pip && "; }

# Sets frontend. The headers are the same in every wheel of a version.
find_frontend() {
    frontend=${CUDNN_FRONTEND_PATH:-.deps/cudnn-frontend-$FRONTEND_VERSION/include}
    [[ ! -f $frontend/cudnn_frontend.h ]] || return 0
    [[ -z ${CUDNN_FRONTEND_PATH:-} ]] || die "CUDNN_FRONTEND_PATH is '$frontend', which has no cudnn_frontend.h; name the include folder"
    [[ ${NO_INSTALL:-} != 1 ]] || return 1
    say "fetching NVIDIA's cuDNN frontend headers $FRONTEND_VERSION into .deps/ with pip"
    local target=${frontend%/include}
    rm -rf "$target.partial"
    python3 -m pip install -q --retries 1 --no-deps --only-binary :all: --python-version 3.11 --target "$target.partial" \
        "nvidia-cudnn-frontend==$FRONTEND_VERSION" >/dev/null 2>&1 && mv "$target.partial" "$target"
}

# The compiler in CXX, without a wrapper before it or flags after it: nvcc takes one word.
host_compiler() {
    local word compiler
    for word in ${CXX:-g++}; do
        [[ $word != -* ]] || break
        compiler=$word
    done
    echo "$compiler"
}

if [[ $1 == --gpus ]]; then
    gpus
    exit
fi

command -v "${NVCC:-}" >/dev/null || die "nvcc was not found; install the CUDA toolkit (12.4 or later), or build the CPU trainer: make train_gpt2"
version=$("$NVCC" --version | sed -n 's/.*release \([0-9.]*\),.*/\1/p')
[[ $(printf '%s\n' 12.4 "$version" | sort -V | sed -n 1p) == 12.4 ]] || die "$NVCC is CUDA $version, and 12.4 or later is needed"

# nvcc knows where its toolkit is, however it was installed.
toolkit=$("$NVCC" --dryrun -x cu -c /dev/null 2>&1 | sed -n 's/^#\$ TOP=//p')
toolkit=$(realpath "${toolkit:-/usr}")
cuda_flags="" cuda_libraries=""
for root in "$toolkit" "$toolkit/targets/$(uname -m | sed s/aarch64/sbsa/)-linux"; do
    [[ $root == /usr || ! -d $root/include ]] || cuda_flags+="-isystem $root/include "
    for folder in "$root/lib64" "$root/lib"; do
        [[ ! -e $folder/libcudart.so ]] || cuda_libraries+="-L$folder -Wl,-rpath,$folder "
    done
done
cuda_libraries+="-lcublasLt -lcudart"
# shellcheck disable=SC2086
links $'#include <cublasLt.h>\nint main() { cublasLtGetVersion(); }' $cuda_flags $cuda_libraries ||
    die "cuBLASLt does not link with the toolkit in $toolkit; install its cuBLAS development package"

arches=$(architectures "$1" | xargs)
nvcc_flags="-gencode arch=compute_${arches##* },code=compute_${arches##* }"
for arch in $arches; do nvcc_flags+=" -gencode arch=compute_$arch,code=sm_$arch"; done

nvcc_flags+=" -Xfatbin=-compress-all"
if "$NVCC" -ccbin "$(host_compiler)" -x cu -E /dev/null &>/dev/null; then
    nvcc_flags+=" -ccbin $(host_compiler)"
else
    say "warning: nvcc does not accept $(host_compiler), so it uses its default compiler; if linking fails, run: make CXX=g++"
fi

attention=cuDNN source=llmc/cuda/attention_cudnn.cpp remedy=""
if [[ $1 == fp32 ]]; then
    attention="our own"
elif [[ ${USE_CUDNN:-} == 0 ]]; then
    attention="our own" remedy="make USE_CUDNN=1"
elif ! find_cudnn; then
    attention="our own, slower ($cudnn_problem)"
    remedy="$(get_pip)python3 -m pip install --upgrade nvidia-cudnn-cu${version%%.*} && make"
elif ! find_frontend; then
    attention="our own, slower (cuDNN's frontend headers need pip to fetch, or CUDNN_FRONTEND_PATH)"
    remedy="$(get_pip)make${NO_INSTALL:+ NO_INSTALL=0}"
fi
if [[ $attention == cuDNN ]]; then
    cudnn_flags+=" -isystem $frontend"
else
    source=llmc/cuda/attention_no_cudnn.cpp cudnn_flags="" cudnn_libraries=""
fi

ranks=NCCL comm_source=llmc/cuda/comm.cpp
# shellcheck disable=SC2086
if [[ ${NO_MULTI_GPU:-} == 1 ]]; then
    ranks="one only" comm_source=llmc/cpu/no_comm.cpp
elif links $'#include <nccl.h>\nint main() { ncclGetLastError(nullptr); }' $cuda_flags -lnccl $cuda_libraries; then
    cuda_libraries="-lnccl $cuda_libraries"
else
    ranks="one only (NCCL 2.13 or later does not link; install libnccl-dev)" comm_source=llmc/cpu/no_comm.cpp
fi

say "CUDA $version, ${1^^}, for sm_${arches// /, sm_}; attention: $attention; ranks: $ranks"
[[ -z $remedy ]] || say "WARNING: this build has no cuDNN, so its attention uses no tensor cores. To get it, run: $remedy"
echo "VERSION=$version"
echo "NVCC_FLAGS=$nvcc_flags"
echo "CUDNN_SOURCE=$source"
echo "CUDNN_FLAGS=$cuda_flags$cudnn_flags"
echo "COMM_SOURCE=$comm_source"
echo "COMM_FLAGS=$cuda_flags"
echo "LIBRARIES=$cudnn_libraries $cuda_libraries"
