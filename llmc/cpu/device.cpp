// On the CPU the "device" is the host: memory is the heap, and nothing is ever queued.
#include "llmc/device.h"

#include <cstring>
#include <fstream>

#include "llmc/base/error.h"
#include "llmc/base/file.h"
#include "llmc/base/host.h"
#include "llmc/base/parallel.h"

namespace llmc {
namespace {

std::string processor_name() {
    std::ifstream info("/proc/cpuinfo");
    for (std::string line; std::getline(info, line);) {
        const size_t colon = line.find(": ");
        if (starts_with(line, "model name") && colon != std::string::npos) return line.substr(colon + 2);
    }
    return "CPU";
}

}  // namespace

struct Device::State {
    std::string name = processor_name();
};

bool Device::is_host() { return true; }

Device::Device(int64_t /*local_rank*/) : state_(std::make_unique<State>()) {}
Device::~Device() = default;

const std::string& Device::name() const { return state_->name; }
int64_t Device::capacity_bytes() const { return available_host_memory(); }
int64_t Device::free_bytes() { return available_host_memory(); }
int64_t Device::free_bytes_beside_libraries(bool /*with_cudnn*/) { return free_bytes(); }
int64_t Device::reserved_bytes() { return 0; }
bool Device::shares_host_memory() const { return true; }
void Device::require_fp8() const {
    fail(
        "--fp8 needs a GPU of compute capability 8.9 or later, and this is the CPU build; use ./train_gpt2cu, or "
        "--fp8=0");
}
std::string Device::telemetry() { return ""; }

std::byte* Device::allocate(int64_t bytes, const char* what) { return allocate_host(bytes, what).release(); }
void Device::release(std::byte* memory) noexcept { FreeHostMemory()(memory); }

void Device::zero(void* memory, int64_t bytes) {
    parallel_ranges(bytes, 16 * kMiB, [&](int64_t begin, int64_t end) {
        memset(static_cast<std::byte*>(memory) + begin, 0, end - begin);
    });
}

void Device::upload(void* to, const void* host, int64_t bytes) { memcpy(to, host, bytes); }

void Device::download(void* host, const void* from, int64_t bytes) {
    parallel_ranges(bytes, 16 * kMiB, [&](int64_t begin, int64_t end) {
        memcpy(static_cast<std::byte*>(host) + begin, static_cast<const std::byte*>(from) + begin, end - begin);
    });
}

void Device::synchronize() {}

const char* Device::pin(std::byte* /*host*/, int64_t /*bytes*/) { return nullptr; }
void Device::unpin(std::byte* /*host*/) noexcept {}

struct StreamEvent::State {};

StreamEvent::StreamEvent(Device& /*device*/) {}
StreamEvent::~StreamEvent() = default;
void Device::record(StreamEvent& /*event*/) {}
void Device::wait_for(const StreamEvent& /*event*/) {}

struct CopyStream::State {};

CopyStream::CopyStream(Device& /*device*/) {}
CopyStream::~CopyStream() = default;
void CopyStream::upload(void* to, const void* host, int64_t bytes) { memcpy(to, host, bytes); }
void CopyStream::download(void* host, const void* from, int64_t bytes) { memcpy(host, from, bytes); }
void CopyStream::copy_on_host(void* to, const void* from, int64_t bytes) { memcpy(to, from, bytes); }
void CopyStream::record(StreamEvent& /*event*/) {}
void CopyStream::wait_for(const StreamEvent& /*event*/) {}
void CopyStream::wait() {}

ProfiledRange::ProfiledRange(const char* /*name*/) {}
ProfiledRange::~ProfiledRange() = default;

}  // namespace llmc
