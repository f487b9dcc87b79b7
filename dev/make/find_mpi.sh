#!/usr/bin/env bash
# Prints which sources and flags give the builds MPI, or do without it.
set -euo pipefail
source dev/make/probe.sh

# Sets flags and libraries.
find_mpi() {
    local program=$'#define OMPI_SKIP_MPICXX\n#include <mpi.h>\nint main() { MPI_Init(nullptr, nullptr); }' root
    local words word
    # Open MPI's and MPICH's wrappers both answer -show with a compiler and its flags.
    if [[ -z ${OPENMPI_DIR:-} ]] && read -ra words < <(mpicc -show 2>/dev/null); then
        flags="" libraries=""
        for word in "${words[@]:1}"; do
            case $word in
                -I*) flags+=" -isystem ${word#-I}" ;;
                -L*) libraries+=" $word -Wl,-rpath,${word#-L}" ;;
                -l* | -Wl,*) libraries+=" $word" ;;
            esac
        done
        # shellcheck disable=SC2086
        links "$program" $flags $libraries && return
    fi
    root=${OPENMPI_DIR:-/usr/lib/$(uname -m)-linux-gnu/openmpi}
    flags="-isystem $root/include" libraries="-L$root/lib -Wl,-rpath,$root/lib -lmpi"
    # shellcheck disable=SC2086
    links "$program" $flags $libraries
}

if [[ ${NO_USE_MPI:-} != 1 ]] && find_mpi; then
    printf '%s\n' SESSION_SOURCE=llmc/ranks/mpi.cpp COMM_SOURCE=llmc/cpu/comm.cpp \
        "SESSION_FLAGS=$flags" "COMM_FLAGS=$flags" "LIBRARIES=$libraries"
    exit
fi
[[ ${NO_USE_MPI:-} == 1 ]] || say "MPI does not link, so the CPU trainer runs as one rank only (libopenmpi-dev has it)"
printf '%s\n' SESSION_SOURCE=llmc/ranks/no_mpi.cpp COMM_SOURCE=llmc/cpu/no_comm.cpp
