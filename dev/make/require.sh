#!/usr/bin/env bash
# require.sh NAME: makes sure that one dependency works, installing it if need be, and prints the flags it needs.
set -euo pipefail
source dev/make/probe.sh

compiler() { links 'int main() {}'; }

# Fedora keeps cblas.h in a folder of its own, which pkg-config may not name.
blas() {
    local flags="" libraries=${BLAS_LIBRARIES:--lopenblas} program extra
    if [[ -z ${BLAS_LIBRARIES:-} ]] && pkg-config --exists openblas 2>/dev/null; then
        flags=$(pkg-config --cflags-only-I openblas | sed 's/-I/-isystem /g')
        libraries=$(pkg-config --libs openblas)
    fi
    program=$'#include <cblas.h>\nint main() { return openblas_get_parallel(); }'
    for extra in "" "-isystem /usr/include/openblas"; do
        # shellcheck disable=SC2086
        links "$program" $flags $extra $libraries || continue
        printf 'FLAGS=%s\nLIBRARIES=%s\n' "$flags $extra" "$libraries"
        return
    done
    return 1
}

xxhash() { links $'#define XXH_INLINE_ALL\n#include <xxhash.h>\nint main() { return XXH3_64bits("", 0) == 0; }'; }

pcre2() { links $'#define PCRE2_CODE_UNIT_WIDTH 8\n#include <pcre2.h>\nint main() { pcre2_code_free(0); }' -lpcre2-8; }

utf8proc() { links $'#include <utf8proc.h>\nint main() { return !utf8proc_version(); }' -lutf8proc; }

json() { links $'#if !__has_include(<nlohmann/json.hpp>)\n#error\n#endif\nint main() {}'; }

fmt() { links $'#include <fmt/core.h>\nstatic_assert(FMT_VERSION >= 80000);\nint main() { fmt::print("{}", 1); }' -lfmt; }

# What every build needs, in one installation.
common() { fmt && xxhash && pcre2 && utf8proc && json; }

gtest() { links $'#include <gtest/gtest_prod.h>\nint main() {}' -lgtest_main -lgtest -pthread; }

openmpi() { hash mpirun 2>/dev/null && [[ $(dev/make/find_mpi.sh 2>/dev/null) == *LIBRARIES=* ]]; }

fuzzer() { CXX=clang++ links 'extern "C" int LLVMFuzzerTestOneInput() { return 0; }' -fsanitize=fuzzer,address; }

cross() { CXX=aarch64-linux-gnu-g++ links 'int main() {}'; }

cmake() { type -P cmake >/dev/null; }

venv() { python3 -c 'import ensurepip, venv' 2>/dev/null; }

linters() { hash clang-format-14 clang-tidy-14 shellcheck 2>/dev/null; }

case $1 in
compiler) what="A C++ compiler" packages=(g++) ;;
blas) what=OpenBLAS packages=(libopenblas-dev) ;;
common) what="fmt, xxHash, PCRE2, utf8proc or nlohmann/json" packages=(libfmt-dev libxxhash-dev libpcre2-dev libutf8proc-dev nlohmann-json3-dev) ;;
gtest) what=GoogleTest packages=(libgtest-dev) ;;
openmpi) what="Open MPI" packages=(libopenmpi-dev openmpi-bin) ;;
fuzzer) what=libFuzzer packages=(clang libclang-rt-dev) ;;
cross) what="A compiler for aarch64" packages=(g++-aarch64-linux-gnu) ;;
cmake) what=CMake packages=(cmake) ;;
venv) what="Python's venv module" packages=(python3-venv) ;;
linters) what="A linter" packages=(clang-format-14 clang-tidy-14 shellcheck) ;;
*) die "require.sh does not know '$1'" ;;
esac

"$1" && exit
install_packages "$what" "${packages[@]}"
"$1" || die "$what is installed and still does not work; check CXX, CXXFLAGS and LDFLAGS"
