// What this process may use of the host, container limits included, and large host buffers.
#pragma once
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <string>

namespace llmc {

// `root` stands before /proc and /sys, so that tests can supply their own.
int64_t available_host_memory(const std::string& root = "");
int64_t cpu_quota(const std::string& root = "");

// Its name, and which boot of which kernel it is, since hosts may share a name.
std::string host_name();

// The same text for two processes that may run on the same processors.
std::string allowed_processors();

// Raises the limit on open files as far as is allowed.
void allow_many_open_files();

struct FreeHostMemory {
    void operator()(std::byte* memory) const noexcept { free(memory); }
};
using HostMemory = std::unique_ptr<std::byte, FreeHostMemory>;

// Page-aligned, on huge pages where the kernel offers them, and untouched: the thread
// that first writes a page pays for it. `what` names the buffer if memory runs out.
HostMemory allocate_host(int64_t bytes, const char* what);

// "1.50 GiB", "12.0 MiB"
std::string format_bytes(int64_t bytes);

// Seconds on a clock that never jumps.
double now();

}  // namespace llmc
