#!/usr/bin/env bash
# require.sh NAME: makes sure that one dependency works, installing it if need be, and prints the flags it needs.
set -euo pipefail
source dev/make/probe.sh

compiler() { links 'int main() {}'; }

blas() {
    local flags="" libraries=${BLAS_LIBRARIES:--lopenblas}
    if [[ -z ${BLAS_LIBRARIES:-} ]] && pkg-config --exists openblas 2>/dev/null; then
        flags=$(pkg-config --cflags-only-I openblas | sed 's/-I/-isystem /g')
        libraries=$(pkg-config --libs openblas)
    fi
    # shellcheck disable=SC2086
    links $'#include <cblas.h>\nint main() { return openblas_get_parallel(); }' $flags $libraries &&
        printf 'FLAGS=%s\nLIBRARIES=%s\n' "$flags" "$libraries"
}

xxhash() { links $'#define XXH_INLINE_ALL\n#include <xxhash.h>\nint main() { return XXH3_64bits("", 0) == 0; }'; }

gtest() { links $'#include <gtest/gtest_prod.h>\nint main() {}' -lgtest_main -lgtest -pthread; }

fuzzer() { CXX=clang++ links 'extern "C" int LLVMFuzzerTestOneInput() { return 0; }' -fsanitize=fuzzer,address; }

cross() { CXX=aarch64-linux-gnu-g++ links 'int main() {}'; }

venv() { python3 -c 'import ensurepip, venv' 2>/dev/null; }

linters() { hash clang-format-14 clang-tidy-14 shellcheck 2>/dev/null; }

case $1 in
compiler) what="A C++ compiler" packages=(g++) ;;
blas) what=OpenBLAS packages=(libopenblas-dev) ;;
xxhash) what=xxHash packages=(libxxhash-dev) ;;
gtest) what=GoogleTest packages=(libgtest-dev) ;;
fuzzer) what=libFuzzer packages=(clang libclang-rt-dev) ;;
cross) what="A compiler for aarch64" packages=(g++-aarch64-linux-gnu) ;;
venv) what="Python's venv module" packages=(python3-venv) ;;
linters) what="A linter" packages=(clang-format-14 clang-tidy-14 shellcheck) ;;
*) die "require.sh does not know '$1'" ;;
esac

"$1" && exit
install_packages "$what" "${packages[@]}"
"$1" || die "$what is installed and still does not work; check CXX, CXXFLAGS and LDFLAGS"
