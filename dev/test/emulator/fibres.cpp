// Runs a kernel's blocks one after another, with real barrier and shuffle semantics.
//
// A warp runs as far ahead as barriers let it before the next one starts, and the direction alternates
// from block to block. A missing barrier therefore reads stale data instead of passing by luck.
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <random>

#include "dev/test/emulator/emulator.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace llmc {
thread_local float4 dynamic_shared_memory[emulator::kMostSharedBytes / sizeof(float4)];
}

namespace emulator {
namespace {

constexpr unsigned kMostBlocksWithAtomics = 64 * kMultiprocessors;
constexpr size_t kStackBytes = size_t{128} * 1024;

enum class Stop { Running, WarpBarrier, BlockBarrier, Waiting, Done };

// swapcontext makes a system call at every switch, and there are millions.
#define SWITCHES_STACKS __attribute__((noinline, no_sanitize("address", "undefined")))

[[noreturn]] void fibre_main();

char* new_stack() {
    return static_cast<char*>(mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
}

#ifdef __x86_64__
struct Registers {
    void *next = nullptr, *stack = nullptr, *frame = nullptr;
};

// The lanes of a warp stop in the same chain of calls. A plain jump between them leaves the processor's predictions of
// the returns intact, which makes it several times as quick as the built-ins below.
SWITCHES_STACKS void switch_stacks(Registers& from, Registers& to) {
    if (!to.next) to = {reinterpret_cast<void*>(fibre_main), new_stack() + kStackBytes - sizeof(void*)};
    Registers *saved = &from, *restored = &to;
    asm volatile(
        "lea 1f(%%rip), %%rax; mov %%rax, (%0); mov %%rsp, 8(%0); mov %%rbp, 16(%0);"
        "mov 8(%1), %%rsp; mov 16(%1), %%rbp; jmp *(%1); 1:"
        : "+D"(saved), "+S"(restored)
        :
        : "rax", "rbx", "r12", "r13", "r14", "r15", "memory");  // the caller saves the others
}
#else
using Registers = std::array<void*, 5>;

SWITCHES_STACKS void jump_to(Registers& to) {
    if (to[0]) __builtin_longjmp(to.data(), 1);
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {new_stack(), 0, kStackBytes};
    makecontext(&context, fibre_main, 0);
    setcontext(&context);
}

SWITCHES_STACKS void switch_stacks(Registers& from, Registers& to) {
    if (__builtin_setjmp(from.data()) == 0) jump_to(to);
}
#endif

struct Fibre {
    Registers registers{};
    Stop stop = Stop::Done;
    const std::function<bool()>* ready = nullptr;  // while it is Waiting
    unsigned shuffles = 0;
    uint64_t offered[2] = {};  // two, since a lane may offer again before its neighbour has read
};

std::array<Fibre, kMostThreads> cluster_fibres[kClusterBlocks];
Fibre* fibres = cluster_fibres[0].data();  // the running block's
Registers scheduler;
const std::function<void()>* kernel_thread = nullptr;
size_t shared_bytes = 0;
int lane_step = 1, end_of_warp = 0;

// Goes on in the warp's first thread from this one that has not ended, or else in the scheduler.
void hand_over(Registers& from, int thread) {
    while (thread != end_of_warp && fibres[thread].stop == Stop::Done) thread += lane_step;
    if (thread != end_of_warp) threadIdx.x = thread;
    switch_stacks(from, thread == end_of_warp ? scheduler : fibres[thread].registers);
}

void pause(Stop stop) {
    Fibre& self = fibres[threadIdx.x];
    self.stop = stop;
    hand_over(self.registers, int(threadIdx.x) + lane_step);
}

// A fibre lives for ever, and runs the thread with its index in every block.
void fibre_main() {
    for (;;) {
        (*kernel_thread)();
        if (has_copies_under_way()) misuse("a thread ended before its copies to shared memory");
        pause(Stop::Done);
    }
}

// Returns where the warp's lanes that have not ended now stand.
Stop run_warp(int warp, bool backwards) {
    Fibre* lanes = &fibres[size_t{kWarp} * warp];
    const auto count = [&](Stop stop) {
        return std::count_if(lanes, lanes + kWarp, [&](const Fibre& lane) { return lane.stop == stop; });
    };
    const int first = warp * kWarp + (backwards ? kWarp - 1 : 0);
    lane_step = backwards ? -1 : 1;
    end_of_warp = first + kWarp * lane_step;
    for (;;) {
        hand_over(scheduler, first);
        if (count(Stop::WarpBarrier) == kWarp) continue;
        if (count(Stop::Done) == kWarp) return Stop::Done;
        if (count(Stop::BlockBarrier) == kWarp) return Stop::BlockBarrier;
        misuse("only some lanes of a warp reached a shuffle or a barrier");
    }
}

void start_fibres(Fibre* first, int count) {
    std::for_each_n(first, count, [](Fibre& fibre) { fibre.stop = Stop::Running, fibre.shuffles = 0; });
}

void run_block(int warps, bool backwards) {
    start_fibres(fibres, warps * kWarp);
    for (int done = 0; done < warps;) {
        for (int i = 0; i < warps; i++) done += int(run_warp(backwards ? warps - 1 - i : i, backwards) == Stop::Done);
        if (done != 0 && done != warps) misuse("only some warps of a block reached a barrier");
    }
}

// If all these stand at `barrier`, lets them go on.
bool release(Fibre* first, int count, Stop barrier) {
    if (!std::all_of(first, first + count, [&](const Fibre& fibre) { return fibre.stop == barrier; })) return false;
    std::for_each_n(first, count, [](Fibre& fibre) { fibre.stop = Stop::Running; });
    return true;
}

// In a cluster, lanes wait for different things, so each is run alone. Returns whether any could go on.
bool step_warp(int warp) {
    bool moved = release(&fibres[size_t{kWarp} * warp], kWarp, Stop::WarpBarrier);
    for (int thread = warp * kWarp; thread < (warp + 1) * kWarp; thread++) {
        const Fibre& lane = fibres[thread];
        if (lane.stop != Stop::Running && !(lane.stop == Stop::Waiting && (*lane.ready)())) continue;
        lane_step = 1, end_of_warp = thread + 1, moved = true;
        hand_over(scheduler, thread);
    }
    return moved;
}

// The first warp of a shuffled list that can go on does, so some run far ahead and others starve. The block barrier
// stands for the cluster's.
void run_cluster(unsigned first_block, int threads) {
    static std::mt19937 shuffler(1);  // NOLINT(cert-msc51-cpp): every run must take the same turns
    std::vector<int> warps(kClusterBlocks * threads / kWarp);
    std::iota(warps.begin(), warps.end(), 0);
    const auto all_at = [&](Stop stop) {
        return std::all_of(cluster_fibres, cluster_fibres + kClusterBlocks, [&](const auto& block) {
            return std::all_of(&block[0], &block[0] + threads, [&](const Fibre& fibre) { return fibre.stop == stop; });
        });
    };
    const auto run_ahead = [&](int warp) {
        blockIdx.x = first_block + warp % kClusterBlocks;
        fibres = cluster_fibres[warp % kClusterBlocks].data();
        int steps = 0;
        while (step_warp(warp / kClusterBlocks)) steps++;
        return steps > 0;
    };
    for (auto& block : cluster_fibres) start_fibres(block.data(), threads);
    for (;;) {
        std::shuffle(warps.begin(), warps.end(), shuffler);
        while (std::any_of(warps.begin(), warps.end(), run_ahead)) continue;
        if (all_at(Stop::Done)) break;
        if (!all_at(Stop::BlockBarrier)) misuse("a cluster's threads wait for each other for ever");
        for (auto& block : cluster_fibres) release(block.data(), threads, Stop::BlockBarrier);
    }
    fibres = cluster_fibres[0].data();
}

}  // namespace

void wait_until(const std::function<bool()>& ready) {
    fibres[threadIdx.x].ready = &ready;
    pause(Stop::Waiting);
}

void run_clusters(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
    gridDim = config.gridDim;
    blockDim = config.blockDim;
    kernel_thread = &thread;
    for (unsigned first = 0; first < gridDim.x; first += kClusterBlocks) {
        begin_cluster(config.dynamicSmemBytes);
        run_cluster(first, int(blockDim.x));
    }
}

uint64_t shuffle_xor(unsigned mask, uint64_t value, int distance) {
    if (mask != 0xffffffff || distance >= kWarp) misuse("a shuffle outside one whole warp");
    const unsigned thread = threadIdx.x, slot = fibres[thread].shuffles++ % 2;
    fibres[thread].offered[slot] = value;
    pause(Stop::WarpBarrier);
    return fibres[thread ^ distance].offered[slot];
}

void require_shared_memory(const void* memory, size_t bytes) {
    const size_t offset =
        reinterpret_cast<uintptr_t>(memory) - reinterpret_cast<uintptr_t>(llmc::dynamic_shared_memory);
    if (offset > shared_bytes || offset + bytes > shared_bytes) misuse("bytes outside the block's shared memory");
}

void run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
    if (config.blockDim.x % kWarp != 0) misuse("a block that is not whole warps");
    gridDim = config.gridDim;
    blockDim = config.blockDim;
    kernel_thread = &thread;
    auto* shared = reinterpret_cast<char*>(llmc::dynamic_shared_memory);
    shared_bytes = config.dynamicSmemBytes;
    ASAN_POISON_MEMORY_REGION(shared + shared_bytes, kMostSharedBytes - shared_bytes);
    static unsigned launches = 0;
    launches++;
    for (unsigned i = 0; i < gridDim.x; i++) {
        blockIdx.x = launches % 2 ? i : gridDim.x - 1 - i;
        memset(shared, 0xff, shared_bytes);  // NaN
        run_block(int(blockDim.x) / kWarp, (launches + i) % 2 == 0);
    }
    ASAN_UNPOISON_MEMORY_REGION(shared, kMostSharedBytes);
}

}  // namespace emulator

// Atomics on one address take turns, so a kernel that has them should have a grid the size of the card.
void atomicMax(unsigned* to, unsigned value) {
    if (gridDim.x > emulator::kMostBlocksWithAtomics) emulator::misuse("atomics from a grid much larger than the card");
    *to = std::max(*to, value);
}

void __syncthreads() { emulator::pause(emulator::Stop::BlockBarrier); }
void __syncwarp() { emulator::pause(emulator::Stop::WarpBarrier); }
