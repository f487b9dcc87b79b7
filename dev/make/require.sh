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

gtest() { links $'#include <gtest/gtest_prod.h>\nint main() {}' -lgtest_main -lgtest -pthread; }

venv() { python3 -c 'import ensurepip, venv' 2>/dev/null; }

linters() { hash clang-format-14 clang-tidy-14 shellcheck 2>/dev/null; }

case $1 in
compiler) what="A C++ compiler" packages=(g++) ;;
blas) what=OpenBLAS packages=(libopenblas-dev) ;;
gtest) what=GoogleTest packages=(libgtest-dev) ;;
venv) what="Python's venv module" packages=(python3-venv) ;;
linters) what="A linter" packages=(clang-format-14 clang-tidy-14 shellcheck) ;;
*) die "require.sh does not know '$1'" ;;
esac

"$1" && exit
install_packages "$what" "${packages[@]}"
"$1" || die "$what is installed and still does not work; check CXX, CXXFLAGS and LDFLAGS"
