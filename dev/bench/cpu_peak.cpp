// Prints the FP32 operations a second that the trainer's threads reach on values in registers, with the instructions of
// its products. It prints 0 where a library does those.
#include <algorithm>

#include "llmc/base/error.h"
#include "llmc/base/host.h"
#include "llmc/base/parallel.h"
#include "llmc/base/simd.h"

namespace llmc {
namespace {

constexpr int64_t kRepeats = 200'000, kChains = 12;  // enough independent sums to hide an operation's latency

// In assembly, since a compiler would see that nothing needs the sums.
#define LLMC_MULTIPLY(vector)                                                                                        \
    asm volatile("vzeroall\n1:\n.irp sum,0,1,2,3,4,5,6,7,8,9,10,11\nvfmadd231ps %%" vector "12, %%" vector           \
                 "12, %%" vector "\\sum\n.endr\ndec %0\njnz 1b"                                                      \
                 : "+r"(left)                                                                                        \
                 :                                                                                                   \
                 : "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", \
                   "xmm12", "xmm13", "xmm14", "xmm15")

void multiply([[maybe_unused]] int64_t left) {
#ifdef __x86_64__
    if (widest_simd() == Simd::Avx512) LLMC_MULTIPLY("zmm");
    if (widest_simd() == Simd::Avx2) LLMC_MULTIPLY("ymm");
#endif
}

// The best of several trials, each of which lasts some hundredths of a second.
double peak_flops() {
    if (widest_simd() == Simd::Portable) return 0;
    const int64_t tasks = 100 * thread_count(), lanes = widest_simd() == Simd::Avx512 ? 16 : 8;
    double seconds = 1e9;
    for (int trial = 0; trial < 8; trial++) {
        const double start = now();
        parallel_for(tasks, [](int64_t /*task*/) { multiply(kRepeats); });
        seconds = std::min(seconds, now() - start);
    }
    return double(2 * tasks * kRepeats * kChains * lanes) / seconds;
}

}  // namespace
}  // namespace llmc

int main() {
    llmc::share_threads();
    llmc::say("{:.4g}\n", llmc::peak_flops());
}
