// Runs the emulator's mma and ldmatrix on operands that are laid out as standard input says, and prints how many
// results are right. The input is fixtures/cute_layouts.txt, so our kernels and the emulator cannot share a misreading
// of PTX.
#include <iostream>
#include <map>
#include <random>
#include <vector>

#include "dev/test/emulator/emulator.h"
#include "llmc/cuda/tensor_cores.cuh"

namespace llmc {

extern __shared__ float4 dynamic_shared_memory[];

namespace {

// By name: for each lane in turn, the index in the matrix of each of its elements.
std::map<std::string, std::vector<int>> layouts;

int index_of(const std::string& name, int element) {
    const std::vector<int>& layout = layouts.at(name);
    return layout.at(threadIdx.x * layout.size() / 32 + element);
}

// Small integers, whose products and sums are exact.
std::vector<float> draw(size_t count) {
    static std::mt19937 rng(1);
    std::vector<float> values(count);
    for (float& value : values) value = float(int(rng() % 255) - 127);
    return values;
}

// Matrices are column-major here: A is (m, k), B is (n, k) and C is (m, n).
int right_sums(const std::vector<float>& a, const std::vector<float>& b, const std::vector<float>& c) {
    const auto word = [](const std::vector<float>& matrix, const char* name, int i) {
        return __float_as_uint(matrix[index_of(name, 2 * i)]) >> 16 |
               __float_as_uint(matrix[index_of(name, 2 * i + 1)]);
    };
    float sums[4];
    for (int i = 0; i < 4; i++) sums[i] = c[index_of("C", i)];
    multiply_add(sums, {{word(a, "A", 0), word(a, "A", 1), word(a, "A", 2), word(a, "A", 3)}}, word(b, "B", 0),
                 word(b, "B", 1));
    int right = 0;
    for (int i = 0; i < 4; i++) {
        const int at = index_of("C", i);
        float want = c[at];
        for (int k = 0; k < 16; k++) want += a[at % 16 + 16 * k] * b[at / 16 + 8 * k];
        right += int(sums[i] == want);
    }
    return right;
}

// Each element in shared memory holds its own index.
template <bool Transposes>
int right_elements(const std::string& name) {
    auto* row = reinterpret_cast<uint16_t*>(&dynamic_shared_memory[threadIdx.x]);
    for (int i = 0; i < 8; i++) row[i] = uint16_t(index_of(name + ".from", i));
    const Fragment got = load_blocks<Transposes>(row);
    int right = 0;
    for (int i = 0; i < 8; i++) right += int(uint16_t(got.words[i / 2] >> 16 * (i % 2)) == index_of(name + ".to", i));
    return right;
}

}  // namespace
}  // namespace llmc

int main() {
    using namespace llmc;
    std::string name;
    for (std::string word; std::cin >> word;) {
        if (isdigit(word[0])) {
            layouts[name].push_back(std::stoi(word));
        } else {
            name = word;
        }
    }
    const std::vector<float> a = draw(256), b = draw(128), c = draw(128);
    int sums = 0, plain = 0, transposed = 0;
    emulator::run_grid({1, 32, 32 * sizeof(float4), nullptr, nullptr, 0}, [&] {
        sums += right_sums(a, b, c);
        plain += right_elements<false>("ldmatrix");
        transposed += right_elements<true>("ldmatrix.trans");
    });
    std::cout << "mma " << sums << ", ldmatrix " << plain << ", ldmatrix.trans " << transposed << "\n";
}
