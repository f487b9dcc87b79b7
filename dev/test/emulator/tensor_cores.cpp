// mma, ldmatrix and cp.async, as the PTX manual defines them. dev/test/fragments.cpp checks the layouts against CuTe's.
#include <vector>

#include "dev/test/emulator/emulator.h"

namespace emulator {
namespace {

constexpr unsigned kRowBytes = 16, kBankBytes = 128;

// What the lanes of a warp give to one instruction.
struct Operands {
    float a[16][16], b[16][8], product[16][8];
    bool multiplied;
    uint16_t rows[kWarp][8];
    uintptr_t addresses[kWarp];
};

// There are two, since a lane may begin its next instruction before its neighbour has finished this one.
Operands& next_operands() {
    static Operands operands[2];
    static unsigned instructions[kMostThreads];
    return operands[instructions[threadIdx.x]++ % 2];
}

struct Copy {
    void* to;
    const void* from;
    size_t bytes;
};
std::vector<Copy> copies[kMostThreads];

void require_sm80() {
    static const bool has_them = number_setting("CAPABILITY", 90) >= 80;
    if (!has_them) misuse("an instruction of sm_80 on an older GPU");
}

uintptr_t aligned(const void* memory, size_t bytes) {
    const auto address = reinterpret_cast<uintptr_t>(memory);
    if (address % bytes != 0) misuse("a misaligned address in ldmatrix or cp.async");
    return address;
}

// The element with the lower index is in the lower half of its register.
float element(const uint32_t* registers, unsigned i) { return __uint_as_float(registers[i / 2] >> 16 * (i % 2) << 16); }

}  // namespace

void mma_m16n8k16(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
    static const float gain = setting("TENSOR_CORES", "") == "wrong" ? 1.25F : 1;
    require_sm80();
    Operands& all = next_operands();
    const unsigned group = threadIdx.x % kWarp / 4, pair = threadIdx.x % 4 * 2;
    for (unsigned i = 0; i < 8; i++) all.a[group + (i % 4 < 2 ? 0 : 8)][pair + i % 2 + (i < 4 ? 0 : 8)] = element(a, i);
    for (unsigned i = 0; i < 4; i++) all.b[pair + i % 2 + (i < 2 ? 0 : 8)][group] = element(b, i);
    all.multiplied = false;
    __syncwarp();

    // The first lane to go on does the whole product, which is several times as quick as each doing its part.
    for (unsigned m = 0; m < 16 && !all.multiplied; m++) {
        float sums[8] = {};
        for (unsigned k = 0; k < 16; k++) {
            for (unsigned n = 0; n < 8; n++) sums[n] += all.a[m][k] * all.b[k][n];
        }
        memcpy(all.product[m], sums, sizeof sums);
    }
    all.multiplied = true;
    for (unsigned i = 0; i < 4; i++) c[i] += gain * all.product[group + (i < 2 ? 0 : 8)][pair + i % 2];
}

void ldmatrix_x4(uint32_t (&r)[4], const void* row, bool trans) {
    require_shared_memory(row, kRowBytes);
    Operands& all = next_operands();
    const unsigned lane = threadIdx.x % kWarp, group = lane / 4, pair = lane % 4 * 2;
    all.addresses[lane] = aligned(row, kRowBytes);
    memcpy(all.rows[lane], row, kRowBytes);
    __syncwarp();

    // On a GPU this would only be slow, and so would never be noticed.
    for (unsigned other = lane / 8 * 8; other < lane; other++) {
        if ((all.addresses[other] - all.addresses[lane]) % kBankBytes == 0) misuse("a bank conflict in ldmatrix");
    }
    for (unsigned matrix = 0; matrix < 4; matrix++) {
        const auto* rows = &all.rows[8 * matrix];
        const auto value = [&](unsigned i) -> uint32_t {
            return trans ? rows[pair + i][group] : rows[group][pair + i];
        };
        r[matrix] = value(0) | value(1) << 16;
    }
}

// A copy may land at any time until its thread waits, so until then its destination is NaN.
void cp_async(void* to, const void* from, size_t bytes) {
    require_sm80();
    require_shared_memory(to, bytes);
    aligned(to, bytes), aligned(from, bytes);
    memset(to, 0xff, bytes);
    copies[threadIdx.x].push_back({to, from, bytes});
}

void cp_async_wait_all() {
    for (const Copy& copy : copies[threadIdx.x]) memcpy(copy.to, copy.from, copy.bytes);
    copies[threadIdx.x].clear();
}

bool has_copies_under_way() { return !copies[threadIdx.x].empty(); }

}  // namespace emulator
