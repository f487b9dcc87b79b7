// MPI's C interface, with its failures as errors.
#pragma once
#define OMPI_SKIP_MPICXX
#define MPICH_SKIP_MPICXX
#include <mpi.h>

#include "llmc/base/error.h"

namespace llmc::mpi {

inline void check(int status, const char* doing) {
    if (status == MPI_SUCCESS) return;
    char text[MPI_MAX_ERROR_STRING] = "";
    int length = 0;
    MPI_Error_string(status, text, &length);
    fail("MPI failed to {}: {}; check the other ranks and the network", doing, text);
}

}  // namespace llmc::mpi
