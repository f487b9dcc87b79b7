// The building blocks of our kernels: one launch helper, packs of eight values, and reductions.
// dev/test/emulator provides the CUDA names used here, and so runs the same kernels on a CPU.
#pragma once
#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include "llmc/cuda/runtime.cuh"
#include "llmc/formulas.h"

namespace llmc {

constexpr int kWarp = 32;
constexpr int kThreads = 256;                        // in a block, unless a kernel says otherwise
constexpr int64_t kThreadsPerMultiprocessor = 1024;  // enough to keep its memory pipeline full

// Grids are one-dimensional: that axis alone is long enough for every shape.
struct Grid {
    int64_t blocks;
    int threads = kThreads;
    size_t shared_bytes = 0;
    unsigned cluster = 1;  // this many neighbouring blocks run together, and can reach each other's shared memory
};

inline Grid grid_for(int64_t threads) { return {ceil_div(threads, kThreads)}; }

template <class... Parameters, class... Arguments>
void launch(cudaStream_t stream, void (*kernel)(Parameters...), Grid grid, Arguments... arguments) {
    constexpr size_t kSharedWithoutAsking = size_t{47} * 1024;  // 48 KiB, less what block_reduce takes
    if (grid.shared_bytes > kSharedWithoutAsking) {
        check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, int(grid.shared_bytes)),
              "reserve shared memory");
    }
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(unsigned(grid.blocks));
    config.blockDim = dim3(unsigned(grid.threads));
    config.dynamicSmemBytes = grid.shared_bytes;
    config.stream = stream;
    cudaLaunchAttribute cluster{};
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {grid.cluster, 1, 1};
    if (grid.cluster > 1) config.attrs = &cluster, config.numAttrs = 1;
    check(cudaLaunchKernelEx(&config, kernel, arguments...), "launch a kernel");
}

__device__ __forceinline__ int thread_in_block() { return int(threadIdx.x); }
__device__ __forceinline__ int threads_in_block() { return int(blockDim.x); }
__device__ __forceinline__ int64_t block_in_grid() { return blockIdx.x; }
__device__ __forceinline__ int64_t blocks_in_grid() { return gridDim.x; }
__device__ __forceinline__ int64_t thread_in_grid() { return block_in_grid() * threads_in_block() + thread_in_block(); }

extern __shared__ float4 dynamic_shared_memory[];

// The block's Grid::shared_bytes.
template <class T>
__device__ __forceinline__ T& shared_memory() {
    void* memory = dynamic_shared_memory;
    return *static_cast<T*>(memory);
}

template <class T>
T* elements(const Array& array) {
    return reinterpret_cast<T*>(array.data);
}

// Calls run(a value of the type that `dtype` names).
template <class Run>
void with_type(DType dtype, Run run) {
    if (dtype == DType::FP32) return run(float{});
    run(floatX{});
}

// ---- Packs: eight neighbours of a row, in registers. Memory moves 16 bytes at a time.

constexpr int kPack = 8;

struct Pack {
    float at[kPack];

    __device__ __forceinline__ float& operator[](int i) { return at[i]; }
    __device__ __forceinline__ float operator[](int i) const { return at[i]; }
    __device__ __forceinline__ Pack& operator+=(const Pack& other) {
        for (int i = 0; i < kPack; i++) at[i] += other[i];
        return *this;
    }
};

// A pack as it lies in memory. A thread waits for a load only when it unpacks it, so it should fetch all it can first.
template <class T>
struct Packed {
    uint4 words[sizeof(T) * kPack / sizeof(uint4)];
};

template <class T>
__device__ __forceinline__ Packed<T> fetch(const T* from) {
    const auto* words = reinterpret_cast<const uint4*>(from);
    if constexpr (sizeof(T) == 2) {
        return {{words[0]}};
    } else {
        return {{words[0], words[1]}};
    }
}

__device__ __forceinline__ Pack unpack(const Packed<float>& packed) {
    const auto f = [](uint32_t word) { return __uint_as_float(word); };
    const uint4 a = packed.words[0], b = packed.words[1];
    return {{f(a.x), f(a.y), f(a.z), f(a.w), f(b.x), f(b.y), f(b.z), f(b.w)}};
}

__device__ __forceinline__ Pack unpack(const Packed<bf16>& packed) {
    const auto low = [](uint32_t word) { return __uint_as_float(word << 16); };
    const auto high = [](uint32_t word) { return __uint_as_float(word & 0xffff0000); };
    const uint4 w = packed.words[0];
    return {{low(w.x), high(w.x), low(w.y), high(w.y), low(w.z), high(w.z), low(w.w), high(w.w)}};
}

template <class T>
__device__ __forceinline__ Pack load(const T* from) {
    return unpack(fetch(from));
}

// Calls use(d, the pack at a + at + d * stride) for each d below `Depth` that falls before `end`, with all those loads
// under way together. Given a second array, `use` gets its pack too. Each use has a branch of its own because, within
// straight code, the compiler saves registers by moving a load down to its use.
template <int Depth, class Index, class Use, class T, class... U>
__device__ __forceinline__ void with_packs(Index at, Index end, Index stride, Use use, const T* a, const U*... b) {
    Packed<T> fetched[Depth][1 + sizeof...(U)] = {};
#pragma unroll
    for (int d = 0; d < Depth; d++) {
        if (at + d * stride < end)
            fetched[d][0] = fetch(a + at + d * stride), ((fetched[d][1] = fetch(b + at + d * stride)), ...);
    }
#pragma unroll
    for (int d = 0; d < Depth; d++) {
        if (at + d * stride < end) use(d, unpack(fetched[d][0]), unpack(Packed<U>(fetched[d][1]))...);
    }
}

// Calls use(at, the pack at each array + at), for `at` from `first` up to `end` in steps of `stride`.
template <int Depth, class Index, class Use, class... T>
__device__ __forceinline__ void for_each_pack(Index first, Index end, Index stride, Use use, const T*... arrays) {
#pragma unroll 1
    for (Index at = first; at < end; at += Depth * stride) {
        with_packs<Depth>(
            at, end, stride, [&](int d, const auto&... packs) { use(at + d * stride, packs...); }, arrays...);
    }
}

__device__ __forceinline__ uint32_t two_bf16(float low, float high) {
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
    return pair.x | uint32_t{pair.y} << 16;
}

// Left to itself, the compiler splits some 16-byte stores into four.
__device__ __forceinline__ void store_words(void* to, uint4 words) {
#ifdef __CUDA_ARCH__
    if (__isGlobal(to)) {
        asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to)), "r"(words.x),
                     "r"(words.y), "r"(words.z), "r"(words.w)
                     : "memory");
        return;
    }
#endif
    *static_cast<uint4*>(to) = words;
}

// Stores return the values as they now stand in memory.
__device__ __forceinline__ Pack store(float* to, const Pack& p) {
    const auto bits = [&](int i) { return __float_as_uint(p[i]); };
    for (int i = 0; i < kPack; i += 4) store_words(to + i, {bits(i), bits(i + 1), bits(i + 2), bits(i + 3)});
    return p;
}

__device__ __forceinline__ Pack store(bf16* to, const Pack& p) {
    const uint4 words{two_bf16(p[0], p[1]), two_bf16(p[2], p[3]), two_bf16(p[4], p[5]), two_bf16(p[6], p[7])};
    store_words(to, words);
    return unpack(Packed<bf16>{{words}});
}

// `index` is the global index of p[0].
template <class Noise>
__device__ __forceinline__ void store_stochastically(float* to, const Pack& p, Noise /*noise*/, int64_t /*index*/) {
    store(to, p);
}

__device__ __forceinline__ void store_stochastically(bf16* to, const Pack& p, RoundingKey key, int64_t index) {
    const auto two = [&](int i, uint64_t noise) {
        return round_stochastically(p[i], uint16_t(noise)).bits |
               uint32_t{round_stochastically(p[i + 1], uint16_t(noise >> 16)).bits} << 16;
    };
    const uint64_t first = key.noise(index >> 2), second = key.noise((index >> 2) + 1);
    store_words(to, {two(0, first), two(2, first >> 32), two(4, second), two(6, second >> 32)});
}

__device__ __forceinline__ void store_stochastically(bf16* to, const Pack& p, WeightNoise noise, int64_t index) {
    static_assert(WeightNoise::kRun % kPack == 0);
    const uint32_t position = noise.position(index);
    const auto one = [&](int i) -> uint32_t { return round_stochastically(p[i], noise.at(position + i)).bits; };
    const auto two = [&](int i) { return one(i) | one(i + 1) << 16; };
    store_words(to, {two(0), two(2), two(4), two(6)});
}

// `index` is the place of p[0] among the step's elements.
__device__ __forceinline__ Pack dropped(Pack p, const Dropout& dropout, int64_t index) {
    const float gain = dropout.gain();
    for (int first = 0; first < kPack; first += 4) {
        const uint64_t noise = dropout.key.noise((index + first) >> 2);
        for (int i = 0; i < 4; i++) p[first + i] *= dropout.keeps(uint16_t(noise >> 16 * i)) ? gain : 0;
    }
    return p;
}

// A Grad, in the form that a kernel adds to.
class GradSink {
public:
    GradSink() = default;
    template <int Rank>
    explicit GradSink(const Grad<Rank>& grad)
        : data_(grad.data), dtype_(grad.dtype), key_(grad.key), first_index_(grad.first_index), begins_(grad.begins) {}

    __device__ __forceinline__ bool is_absent() const { return data_ == nullptr; }

    __device__ __forceinline__ void add(int64_t index, const Pack& values) const {
        if (dtype_ == DType::FP32) {
            add_to(static_cast<float*>(data_), index, values);
        } else {
            add_to(static_cast<bf16*>(data_), index, values);
        }
    }

private:
    template <class T>
    __device__ __forceinline__ void add_to(T* data, int64_t index, Pack values) const {
        if (!begins_) values += load(data + index);
        store_stochastically(data + index, values, key_, first_index_ + index);
    }

    void* data_ = nullptr;
    DType dtype_ = DType::FP32;
    RoundingKey key_;
    int64_t first_index_ = 0;
    bool begins_ = false;
};

// 2^x in one instruction. __expf takes five, most of them to keep results below 2^-126, which this makes 0.
constexpr float kLog2e = 1.44269504F;
__device__ __forceinline__ float fast_exp2(float x) {
#ifdef __CUDA_ARCH__
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
#else
    return exp2f(x);
#endif
}

struct FastSigmoid {
    __device__ __forceinline__ float operator()(float x) const { return __fdividef(1, 1 + fast_exp2(-kLog2e * x)); }
};

// ---- Reductions. Every thread that takes part gets the result, in the same order of operations.

struct Sum {
    static constexpr float kIdentity = 0;
    template <class T>
    __device__ __forceinline__ T operator()(T a, T b) const {
        return a + b;
    }
};

struct Max {
    static constexpr float kIdentity = -3.4e38F;  // finite, so that subtracting it from itself gives 0
    __device__ __forceinline__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

struct UnsignedMax {
    static constexpr uint32_t kIdentity = 0;
    __device__ __forceinline__ uint32_t operator()(uint32_t a, uint32_t b) const { return a > b ? a : b; }
};

// Over aligned groups of `Lanes` lanes, among the lanes that lie `Stride` apart. The whole warp must call it.
template <class Op, int Lanes = kWarp, int Stride = 1, class T>
__device__ __forceinline__ T warp_reduce(T value) {
    for (int distance = Lanes / 2; distance >= Stride; distance /= 2) {
        value = Op()(value, __shfl_xor_sync(0xffffffff, value, distance));
    }
    return value;
}

template <int Stride = 1>
__device__ __forceinline__ Pack warp_sum(Pack pack) {
    for (int i = 0; i < kPack; i++) pack[i] = warp_reduce<Sum, kWarp, Stride>(pack[i]);
    return pack;
}

// Several values share one pair of barriers. The whole block must call it.
template <class Op, class T, int Count>
__device__ __forceinline__ void block_reduce(T (&values)[Count]) {
    __shared__ T of_warp[Count][kWarp];
    const int lane = thread_in_block() % kWarp, warp = thread_in_block() / kWarp;
    for (int i = 0; i < Count; i++) {
        const T partial = warp_reduce<Op>(values[i]);
        if (lane == 0) of_warp[i][warp] = partial;
    }
    __syncthreads();
    for (int i = 0; i < Count; i++) {
        values[i] = warp_reduce<Op>(lane < threads_in_block() / kWarp ? of_warp[i][lane] : T(Op::kIdentity));
    }
    __syncthreads();  // the next call writes of_warp again
}

template <class Op, class T>
__device__ __forceinline__ T block_reduce(T value) {
    T values[1] = {value};
    block_reduce<Op>(values);
    return values[0];
}

// The largest magnitude that a thread has seen. As integers, magnitudes keep their order and NaN is the greatest.
class Amax {
public:
    __device__ __forceinline__ Pack see(const Pack& values) {
        for (int i = 0; i < kPack; i++) bits_ = UnsignedMax()(bits_, __float_as_uint(values[i]) & 0x7fffffff);
        return values;
    }

    // Raises *amax, unless that is null. The whole block must call it. A maximum is the same in any order, but atomics
    // on one address take turns, so the grid should be no larger than the card.
    __device__ __forceinline__ void record(float* amax) const {
        if (!amax) return;
        const uint32_t bits = block_reduce<UnsignedMax>(bits_);
        if (thread_in_block() == 0) atomicMax(reinterpret_cast<uint32_t*>(amax), bits);
    }

private:
    uint32_t bits_ = 0;
};

}  // namespace llmc
