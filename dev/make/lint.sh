#!/usr/bin/env bash
# lint.sh lint [COMPILER_FLAG...]: checks every source file.   lint.sh format: rewrites them.
set -euo pipefail

mode=$1
shift
tools=.deps/test/bin
mapfile -t sources < <(find ./*.cu llmc dev -name '*.cu' -o -name '*.cpp' | sort)
mapfile -t headers < <(find llmc dev -name '*.h' -o -name '*.cuh')

if [[ $mode == format ]]; then
    clang-format-14 -i "${sources[@]}" "${headers[@]}"
    $tools/ruff check --quiet --fix-only dev
    exec $tools/ruff format --quiet dev
fi

clang-format-14 --dry-run --Werror "${sources[@]}" "${headers[@]}"
shellcheck -x .ci/run dev/kit/run dev/make/*.sh scripts/*
$tools/ruff format --check dev
$tools/ruff check dev
$tools/mypy
$tools/mypy --config-file dev/tools/pyproject.toml

# Each of FOLDERS is read as one source, and the CUDA sources as the emulator compiles them.
units=()
for folder in $FOLDERS; do units+=("build/unity/$folder.cpp"); done
covered=$(cat "${units[@]}")
for file in "${sources[@]}"; do [[ $covered == *"\"$file\""* ]] || units+=("$file"); done
# shellcheck disable=SC2016  # the inner shell expands these
printf '%s\n' "${units[@]}" | xargs -P "$(nproc)" -I{} bash -c '
    file=$1
    shift
    [[ $file == */llmc/cpu.cpp ]] || set -- "$@" -DLLMC_BF16
    findings=$(clang-tidy-14 --quiet "$file" -- -x c++ -std=c++17 -I. -isystem dev/test/emulator/include \
        -fdelayed-template-parsing -Wreserved-identifier "$@" 2>&1) ||
        { echo "$findings"; exit 1; }' tidy {} "$@"
echo "clang-tidy: ${#sources[@]} files are clean"
