// Muon on a batch of matrices: three small kernels around fifteen batched products.
#include "llmc/cuda/state.cuh"

namespace llmc {
namespace {

constexpr int64_t kMostBlocksPerMatrix = 256;

// Each matrix has `blocks_each` blocks, which stride through it.
struct Matrices {
    const ParameterRange* ranges;
    int64_t count, blocks_each;  // count is of one matrix's elements

    __device__ __forceinline__ int64_t mine() const { return block_in_grid() / blocks_each; }
    __device__ __forceinline__ int64_t first() const {
        return (block_in_grid() % blocks_each * kThreads + thread_in_block()) * kPack;
    }
    __device__ __forceinline__ int64_t stride() const { return blocks_each * kThreads * kPack; }
};

template <class State>
__global__ void momentum_kernel(floatX* x, float* partial_squares, State* m, State* v, const State* grads,
                                Matrices matrices, OptimizerStep step) {
    const ParameterRange range = matrices.ranges[matrices.mine()];
    float squares = 0;
    for (int64_t j = matrices.first(); j < matrices.count; j += matrices.stride()) {
        const int64_t at = range.state_offset + j, index = range.first_index + j;
        Pack ahead = load(grads + range.grad_offset + j), first = load(m + at), second = load(v + at);
        for (int i = 0; i < kPack; i++) ahead[i] = muon_element(first[i], second[i], ahead[i], step);
        store_stochastically(m + at, first, step.key.with(RoundedBuffer::FirstMoment), index);
        store_stochastically(v + at, second, step.key.with(RoundedBuffer::SecondMoment), index);
        ahead = store(x + matrices.mine() * matrices.count + j, ahead);
        for (int i = 0; i < kPack; i++) squares += ahead[i] * ahead[i];
    }
    squares = block_reduce<Sum>(squares);
    if (thread_in_block() == 0) partial_squares[block_in_grid()] = squares;
}

__global__ void normalize_kernel(floatX* x, const float* partial_squares, Matrices matrices) {
    static_assert(kMostBlocksPerMatrix <= kThreads);
    const float* partials = partial_squares + matrices.mine() * matrices.blocks_each;
    const float squares =
        block_reduce<Sum>(thread_in_block() < matrices.blocks_each ? partials[thread_in_block()] : 0.F);
    const float shrink = 1 / fmaxf(sqrtf(squares), kMuonEpsilon);
    x += matrices.mine() * matrices.count;
    for (int64_t j = matrices.first(); j < matrices.count; j += matrices.stride()) {
        Pack values = load(x + j);
        for (int i = 0; i < kPack; i++) values[i] *= shrink;
        store(x + j, values);
    }
}

__global__ void apply_kernel(floatX* weights, float* master, const floatX* directions, Matrices matrices, float scale,
                             OptimizerStep step) {
    const ParameterRange range = matrices.ranges[matrices.mine()];
    const float decay = range.decay ? step.weight_decay : 0;
    for (int64_t j = matrices.first(); j < matrices.count; j += matrices.stride()) {
        const Pack direction = load(directions + matrices.mine() * matrices.count + j);
        Pack w = master ? load(master + range.state_offset + j) : load(weights + range.offset + j);
        for (int i = 0; i < kPack; i++) w[i] = descend(w[i], scale * direction[i], decay, step);
        if (master) store(master + range.state_offset + j, w);
        store_stochastically(weights + range.offset + j, w, range.noise, range.first_index + j);
    }
}

// `x` is the start of the batch's workspace. Returns where the results lie. The library sees each X as its
// transpose. G and the polynomial are symmetric, so that only moves them to the other side of X.
const floatX* orthogonalize(Blas& blas, floatX* x, const MatrixBatch& batch) {
    const int64_t rows = batch.rows, columns = batch.columns, side = std::min(rows, columns);
    const auto matrices = int32_t(batch.matrices.size());
    const bool tall = rows > columns;  // then X^T X is the smaller Gram matrix
    floatX *next = x + matrices * rows * columns, *gram = next + matrices * rows * columns;
    floatX* polynomial = gram + matrices * side * side;
    const auto multiply = [&](const Gemm& g, float alpha, float beta, const floatX* c) {
        blas.run({g.m, g.n, g.k, g.a, g.b, g.d, kPrecision, alpha, beta, c, matrices});
    };
    for (int i = 0; i < kNewtonSchulzSteps; i++) {
        multiply({side, side, std::max(rows, columns), {x, !tall}, {x, tall}, gram}, 1, 0, gram);
        multiply({side, side, side, {gram}, {gram}, polynomial}, kNewtonSchulzC, kNewtonSchulzB, gram);
        multiply({columns, rows, side, {tall ? polynomial : x}, {tall ? x : polynomial}, next}, 1, kNewtonSchulzA, x);
        std::swap(x, next);
    }
    return x;
}

}  // namespace

void Ops::muon(const OptimizerArrays& arrays, const MatrixBatch& batch, const OptimizerStep& step) {
    State& s = *state_;
    const int64_t count = batch.rows * batch.columns, size = int64_t(batch.matrices.size());
    Arena arena(s.scratch<std::byte>());
    const Span<ParameterRange> ranges = arena.take<ParameterRange>(size);
    float* partials = arena.take<float>(size * kMostBlocksPerMatrix).data;
    floatX* x = arena.take<floatX>(size * batch.workspace_elements()).data;
    s.device.upload(ranges.data, batch.matrices.data(), ranges.bytes());

    const Matrices matrices{ranges.data, count, std::min(grid_for(count / kPack).blocks, kMostBlocksPerMatrix)};
    const Grid grid{size * matrices.blocks_each};
    with_type(arrays.m.dtype, [&](auto state) {
        using T = decltype(state);
        launch(s.stream, momentum_kernel<T>, grid, x, partials, elements<T>(arrays.m), elements<T>(arrays.v),
               elements<T>(arrays.grads), matrices, step);
    });
    launch(s.stream, normalize_kernel, grid, x, partials, matrices);
    const floatX* directions = orthogonalize(s.blas(), x, batch);
    launch(s.stream, apply_kernel, grid, elements<floatX>(arrays.weights), elements<float>(arrays.master), directions,
           matrices, muon_scale(batch), step);
}

}  // namespace llmc
