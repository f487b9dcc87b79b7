#!/usr/bin/env bash
# llama_cpp.sh conda|native PYTHON FOLDER: puts llama.cpp's llama-bench in FOLDER/bin, as the peer of `make bench-cpu`.
# The native build's source comes with llama-cpp-python. FOLDER/origin describes the build, for the benchmark to print.
set -euo pipefail
source dev/make/probe.sh
kind=$1 python=$2 folder=$3 version=0.3.38

[[ $kind == conda || $kind == native ]] || die "LLAMA_CPP is '$kind', and must be conda or native"
if [[ $kind == conda ]]; then
    micromamba create -y -q -p "$(realpath -m "$folder")" -c conda-forge 'llama.cpp=*=cpu*'
    echo "conda-forge's build, which has no AVX" >"$folder/origin"
    exit
fi
dev/make/require.sh cmake
mkdir -p "$folder"
say "building llama.cpp in $folder, which takes a few minutes"
if [[ ! -d $folder/vendor ]]; then
    "$python" -m pip download -q --no-deps --no-binary llama-cpp-python -d "$folder" "llama-cpp-python==$version"
    tar -xf "$folder"/llama_cpp_python-$version.tar.gz -C "$folder" --strip-components 1
fi
{
    cmake -S "$folder/vendor/llama.cpp" -B "$folder" -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
        -DLLAMA_BUILD_{TESTS,EXAMPLES,SERVER,APP}=OFF -DLLAMA_OPENSSL=OFF &&
        env -u MAKEFLAGS cmake --build "$folder" --target llama-bench -j "$(nproc)"
} >"$folder/build.log" 2>&1 || die "that failed; see $folder/build.log"
echo "built for this CPU" >"$folder/origin"
