#!/usr/bin/env bash
# Prints the flags that give the CPU builds oneDNN, after installing it if need be. They also work without it.
set -euo pipefail
source dev/make/probe.sh

# Takes the flags to try. Only oneDNN's OpenMP and sequential builds can be kept to one thread.
found() {
    # shellcheck disable=SC2086
    links '#include <dnnl.h>
           static_assert(DNNL_CPU_RUNTIME == DNNL_RUNTIME_OMP || DNNL_CPU_RUNTIME == DNNL_RUNTIME_SEQ, "");
           int main() { return dnnl_get_effective_cpu_isa(); }' $1 $2 -ldnnl &&
        printf 'FLAGS=-DLLMC_ONEDNN %s\nLIBRARIES=%s -ldnnl\n' "$1" "$2"
}
found_in() { [[ -f $1/include/dnnl.h ]] && found "-isystem $1/include" "-L$1/lib -Wl,-rpath,$1/lib"; }

[[ ${USE_ONEDNN:-} != 0 ]] || exit 0
if [[ -n ${ONEDNN_PATH:-} ]]; then
    found_in "$ONEDNN_PATH" || die "ONEDNN_PATH is '$ONEDNN_PATH', where no OpenMP build of oneDNN links"
    exit
fi
found "" "" && exit
[[ -n ${CONDA_PREFIX:-} ]] && found_in "$CONDA_PREFIX" && exit
(install_packages oneDNN libdnnl-dev) 2> >(sed 's/^error: //' >&2) && found "" "" && exit
say "building without oneDNN: all products run in FP32 (USE_ONEDNN=0 skips this search)"
