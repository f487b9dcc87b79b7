// What a job needs of MPI to start. llmc/mpi has it twice: with the library, and without.
#pragma once
#include <string>

namespace llmc::mpi {

bool is_linked();

// Waits for every rank, without limit. Fails unless MPI counts `size` of them.
void start(int64_t rank, int64_t size);
std::string from_rank_0(const std::string& text);
void finish();

}  // namespace llmc::mpi
