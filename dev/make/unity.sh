#!/usr/bin/env bash
# unity.sh FOLDER[+SIBLING...]: prints one source that includes all of those folders'. Most of a small file's compile
# time goes into the standard library's headers and templates, so the builds and the linter read many files at once.
set -euo pipefail
shopt -s nullglob

IFS=+ read -ra names <<<"${1##*/}"
for name in "${names[@]}"; do
    sources=("${1%/*}/$name"/*.cu)
    [[ ${#sources[@]} != 0 ]] || sources=("${1%/*}/$name"/*.cpp)
    # The probes choose between the files that call MPI and their stand-ins.
    printf '#include "%s"  // NOLINT(bugprone-suspicious-include)\n' "${sources[@]}" | grep -Ev '/(no_)?(mpi|comm)\.cpp'
done
