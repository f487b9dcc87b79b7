// Launches our flash attention, with the tiling that suits each head size.
#include "llmc/cuda/attention_flash.cuh"

#include "llmc/cuda/attention_own.cuh"

namespace llmc {
namespace flash {
namespace {

// Each makes as many products as it can of one read of shared memory, without spilling a register, and within the 99
// KiB of sm_86, 89 and 120. The order is: head size, warps, slabs, streamed rows, step, keeps own rows, blocks at once.
template <int D>
struct Tilings;
template <>
struct Tilings<64> {
    using Forward = Tiling<64, 4, 2, 64, 64, true, 2>;
    using Queries = Tiling<64, 4, 2, 32, 32, true, 2>;
    using Keys = Tiling<64, 4, 1, 64, 64, true, 2>;
};
template <>
struct Tilings<80> {
    using Forward = Tiling<80, 4, 2, 64, 32, true, 2>;
    using Queries = Tiling<80, 4, 1, 64, 64, true, 2>;
    using Keys = Tiling<80, 4, 1, 64, 32, true, 2>;
};
template <>
struct Tilings<96> {
    using Forward = Tiling<96, 4, 2, 32, 32, true, 2>;
    using Queries = Tiling<96, 4, 1, 64, 64, true, 2>;
    using Keys = Tiling<96, 4, 1, 32, 32, true, 2>;
};
template <>
struct Tilings<128> {
    using Forward = Tiling<128, 4, 2, 32, 32, false, 2>;
    using Queries = Tiling<128, 4, 1, 64, 32, true, 2>;
    using Keys = Tiling<128, 4, 1, 32, 32, false, 2>;
};

// Calls run(the tilings for this head size), and says whether there are any.
template <class Run>
bool with_tilings([[maybe_unused]] int64_t D, [[maybe_unused]] Run run) {
    if constexpr (kPrecision == DType::BF16) {
        if (D == 64) return run(Tilings<64>()), true;
        if (D == 80) return run(Tilings<80>()), true;
        if (D == 96) return run(Tilings<96>()), true;
        if (D == 128) return run(Tilings<128>()), true;
    }
    return false;
}

template <class P, int Owned>
Grid grid(const AttentionShape& s, int64_t heads) {
    static_assert(sizeof(Shared<P, Owned>) <= size_t{99} * 1024);
    return {s.B * heads * ceil_div(s.T, P::kBlockRows), P::kThreads, sizeof(Shared<P, Owned>)};
}

// Every block of a head reads the same streamed rows, so only as many heads run together as a usual L2 cache holds.
Problem problem_of(const AttentionShape& s, const Documents& documents, int multiprocessors) {
    constexpr int64_t kCachedBytes = 8 * kMiB;
    const int64_t together =
        std::clamp<int64_t>(kCachedBytes / (2 * s.T * s.D * int64_t{sizeof(bf16)}), 1, multiprocessors);
    const float scale = 1 / std::sqrt(float(s.D));
    return {int(s.B), int(s.T), int(s.H), int(s.K), int(s.H / s.K), int(together), scale, documents.positions, nullptr};
}

// A thread a token: it finds the first document that starts after it.
__global__ void tokens_after_kernel(int32_t* after, Documents documents, int64_t N) {
    const int64_t n = thread_in_grid();
    if (n >= N) return;
    int64_t low = 0, high = documents.count;
    while (high - low > 1) {
        const int64_t middle = (low + high) / 2;
        (documents.starts[middle] <= n ? low : high) = middle;
    }
    after[n] = int32_t(documents.starts[high] - 1 - n);
}

}  // namespace
}  // namespace flash

bool has_flash_attention(int64_t D) {
    return flash::with_tilings(D, [](auto /*tilings*/) {});
}

void flash_attention(const Ops::State& s, const AttentionActivations& a, const AttentionShape& shape) {
    flash::with_tilings(shape.D, [&](auto tilings) {
        using P = typename decltype(tilings)::Forward;
        launch(s.stream, flash::forward_kernel<P>, flash::grid<P, 1>(shape, shape.H), a.y.data, a.lse.data, a.qkv.data,
               flash::problem_of(shape, a.documents, s.multiprocessors));
    });
}

void flash_attention_backward(const Ops::State& s, Out<2> dqkv, In<2> dy, const AttentionActivations& a,
                              const AttentionShape& shape) {
    const int64_t N = shape.B * shape.T;
    flash::Problem problem = flash::problem_of(shape, a.documents, s.multiprocessors);
    auto* terms = s.scratch<float2>();
    if (a.documents) {
        auto* after = reinterpret_cast<int32_t*>(terms + N * shape.H);
        launch(s.stream, flash::tokens_after_kernel, grid_for(N), after, a.documents, N);
        problem.after = after;
    }
    flash::with_tilings(shape.D, [&](auto tilings) {
        using Queries = typename decltype(tilings)::Queries;
        using Keys = typename decltype(tilings)::Keys;
        launch(s.stream, flash::query_gradient_kernel<Queries>, flash::grid<Queries, 2>(shape, shape.H), dqkv.data,
               terms, dy.data, a.y.data, a.lse.data, a.qkv.data, problem);
        launch(s.stream, flash::key_value_gradient_kernel<Keys>, flash::grid<Keys, 2>(shape, shape.K), dqkv.data, terms,
               dy.data, a.qkv.data, problem);
    });
}

}  // namespace llmc
