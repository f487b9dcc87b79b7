// The MPI calls that start a job. mpi.cpp makes them, and no_mpi.cpp stands in where the library is missing.
#pragma once
#include <string>

namespace llmc::mpi {

bool is_linked();

// Waits for every rank, without limit. Fails unless MPI counts `size` of them.
void start(int64_t rank, int64_t size);
std::string from_rank_0(const std::string& text);
void finish();

}  // namespace llmc::mpi
