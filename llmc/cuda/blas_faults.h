// The faults in NVIDIA's release notes that our products can reach, by cuBLASLt's version and the GPU. The numbers in
// brackets are those notes' own.
#pragma once
#include <cublasLt.h>

#include <cstring>
#include <string>

#include "llmc/base/error.h"

namespace llmc {

struct BlasFaults {
    explicit BlasFaults(const cudaDeviceProp& gpu) {
        const size_t version = cublasLtGetVersion();
        const auto between = [&](size_t first, size_t mended) { return first <= version && version < mended; };
        concurrent_products =
            (gpu.major == 10 || gpu.major == 11) &&
            (between(120800, 120805) || between(120900, 120902) || between(130000, 130101) || between(130200, 130202));
        uneven_split = gpu.major >= 9 && gpu.major <= 11 && between(120603, 130800);
        // Kernels go by the compute capability, so the workstation cards with a GeForce's 12.0 count too.
        fp8 = (strstr(gpu.name, "GeForce") || (gpu.major == 12 && gpu.minor == 0)) && between(0, 130300);
        bf16 = gpu.major == 12 && gpu.minor == 1 && between(0, 130300);
    }

    bool concurrent_products;  // a product may be wrong while another runs [5807900]
    bool uneven_split;         // algorithm 66 is wrong with some splits of K that leave a remainder [6580689]
    bool fp8, bf16;            // such products may touch illegal memory, on GeForce and on DGX Spark [5846563]
};

inline std::string blas_version() {
    const size_t version = cublasLtGetVersion();
    return fmt::format("cuBLASLt {}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

}  // namespace llmc
