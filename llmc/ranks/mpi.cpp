#include "llmc/ranks/mpi.h"
#include "llmc/ranks/mpi_library.h"

namespace llmc::mpi {

bool is_linked() { return true; }

void start(int64_t rank, int64_t size) {
    int threads = 0, its_rank = 0, its_size = 0;
    check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &threads), "start");
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_rank(MPI_COMM_WORLD, &its_rank);
    MPI_Comm_size(MPI_COMM_WORLD, &its_size);
    if (threads < MPI_THREAD_SERIALIZED) fail("this MPI cannot be called from a second thread; use Open MPI");
    if (its_rank == rank && its_size == size) return;
    fail(
        "this is rank {} of {}, and MPI calls it {} of {}; leave out -pn and -pr, and use the mpirun of the MPI that "
        "this program was built with",
        rank, size, its_rank, its_size);
}

std::string from_rank_0(const std::string& text) {
    int length = int(text.size());
    check(MPI_Bcast(&length, 1, MPI_INT, 0, MPI_COMM_WORLD), "broadcast");
    std::string copy = text;
    copy.resize(length);
    check(MPI_Bcast(copy.data(), length, MPI_CHAR, 0, MPI_COMM_WORLD), "broadcast");
    return copy;
}

void finish() { MPI_Finalize(); }

}  // namespace llmc::mpi
