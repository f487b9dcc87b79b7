// Takes the place of mpi.cpp in a build without MPI.
#include "llmc/base/error.h"
#include "llmc/ranks/mpi.h"

namespace llmc::mpi {

bool is_linked() { return false; }
void start(int64_t /*rank*/, int64_t /*size*/) { fail("this build has no MPI"); }
std::string from_rank_0(const std::string& /*text*/) { fail("this build has no MPI"); }
void finish() {}

}  // namespace llmc::mpi
