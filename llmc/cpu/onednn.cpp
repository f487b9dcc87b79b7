// BF16 products through oneDNN 2 or 3, which generates a kernel for each shape. The build may go without the library.
#include "llmc/cpu/gemm.h"

#ifdef LLMC_ONEDNN
#include <dnnl.hpp>

namespace llmc {
namespace {

// The kernel for one shape. It is empty if oneDNN has only its slow reference code.
struct Matmul {
    dnnl::matmul kernel;
    std::unordered_map<int, dnnl::memory> arguments;
    int64_t scratch_bytes = 0;
};

const dnnl::engine& engine() {
    static const dnnl::engine cpu(dnnl::engine::kind::cpu, 0);
    return cpu;
}

dnnl::memory::desc describe(const Matrix& matrix, int64_t rows, int64_t columns) {
    using Memory = dnnl::memory;
    return {{rows, columns},
            matrix.values.dtype == DType::FP32 ? Memory::data_type::f32 : Memory::data_type::bf16,
            matrix.transposed ? Memory::dims{1, matrix.stride} : Memory::dims{matrix.stride, 1}};
}

Matmul make_matmul(const Matrix& result, const Gemm& g) {
    const auto a = describe(g.a, g.m, g.k), b = describe(g.b, g.k, g.n), c = describe(result, g.m, g.n);
    dnnl::post_ops after;
    if (g.adds) after.append_sum();
    dnnl::primitive_attr attributes;
    attributes.set_post_ops(after);
    attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
#if DNNL_VERSION_MAJOR < 3
    const dnnl::matmul::primitive_desc plan({a, b, c}, attributes, engine(), /*allow_empty=*/true);
#else
    const dnnl::matmul::primitive_desc plan(engine(), a, b, c, attributes, /*allow_empty=*/true);
#endif
    if (!plan || strstr(plan.impl_info_str(), "ref")) return {};
    const auto unbound = [](const dnnl::memory::desc& shape) { return dnnl::memory(shape, engine(), nullptr); };
    return {dnnl::matmul(plan),
            {{DNNL_ARG_SRC, unbound(a)},
             {DNNL_ARG_WEIGHTS, unbound(b)},
             {DNNL_ARG_DST, unbound(c)},
             {DNNL_ARG_SCRATCHPAD, unbound(plan.scratchpad_desc())}},
            int64_t(plan.scratchpad_desc().get_size())};
}

}  // namespace

// Unless the CPU has BF16 instructions, widening the factors is faster.
bool onednn_is_fast() {
#ifdef __x86_64__
    constexpr int kNeeded = dnnl_cpu_isa_avx512_core_bf16;
    static const int available = dnnl_get_effective_cpu_isa();
    return widest_simd() == Simd::Avx512 && (available & kNeeded) == kNeeded;
#else
    static const Matrix square(static_cast<bf16*>(nullptr), 64);
    static const bool has_bf16{make_matmul({static_cast<float*>(nullptr), 64}, {square, square, 64, 64, 64}).kernel};
    return has_bf16;
#endif
}

bool onednn_gemm(float* c, int64_t c_stride, const Gemm& g) {
    if (!onednn_is_fast()) return false;
    constexpr size_t kMostShapes = 1024;  // evaluation and generation can meet new ones without end
    thread_local std::map<std::array<int64_t, 9>, Matmul> matmuls;
    thread_local dnnl::stream stream(engine());
    thread_local Scratch scratch;

    if (matmuls.size() > kMostShapes) matmuls.clear();
    const auto [entry, is_new] =
        matmuls.try_emplace({g.m, g.n, g.k, g.adds, c_stride, g.a.stride, g.b.stride, g.a.transposed, g.b.transposed});
    Matmul& matmul = entry->second;
    if (is_new) matmul = make_matmul({c, c_stride}, g);
    if (!matmul.kernel) return false;
    matmul.arguments[DNNL_ARG_SRC].set_data_handle(g.a.values.data);
    matmul.arguments[DNNL_ARG_WEIGHTS].set_data_handle(g.b.values.data);
    matmul.arguments[DNNL_ARG_DST].set_data_handle(c);
    matmul.arguments[DNNL_ARG_SCRATCHPAD].set_data_handle(scratch.get<std::byte>(matmul.scratch_bytes));
    // Some oneDNN kernels point the stack pointer into the heap, where a signal's frame would overwrite other data.
    const HeldSignals held;
    matmul.kernel.execute(stream, matmul.arguments);
    stream.wait();
    return true;
}

}  // namespace llmc

#else

bool llmc::onednn_is_fast() { return false; }
bool llmc::onednn_gemm(float* /*c*/, int64_t /*c_stride*/, const Gemm& /*g*/) { return false; }

#endif
