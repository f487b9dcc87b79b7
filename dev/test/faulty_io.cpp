// A disk that misbehaves on request, for LD_PRELOAD. Set in the environment:
//   FAULT_AT=n      the nth write, fsync, rename or unlink on a checkpoint fails, and says so on stderr
//   FAULT_FROM=n    the nth and all later ones fail
//   FAULT_KILL=1    ... or rather, the process dies there
//   FAULT_TRACE=1   each of those calls is listed on stderr
//   FAULT_WRITE_MS, FAULT_READ_MS   delays
//   FAULT_SHORT=1   reads and writes move a few bytes at a time, and are often interrupted
//   FAULT_NO_DIRECT=1   direct reads fail
//   FAULT_READ_LOG=path   each read's file and size is added to that file
#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <string>

#define REAL(function) reinterpret_cast<decltype(&(function))>(dlsym(RTLD_NEXT, #function))

namespace {

long setting(const char* name) {
    const char* value = getenv(name);
    return value ? strtol(value, nullptr, 10) : 0;
}

std::string path_of(int descriptor) {
    char path[4096];
    const ssize_t length = readlink(("/proc/self/fd/" + std::to_string(descriptor)).c_str(), path, sizeof path);
    return {path, size_t(std::max<ssize_t>(length, 0))};
}

bool is_log(const std::string& path) {
    return path.find("main.log") != std::string::npos || path.find("metrics.jsonl") != std::string::npos;
}

bool fails(const char* call, const std::string& path) {
    static std::atomic<long> calls{0};
    const long number = ++calls, from = setting("FAULT_FROM");
    if (setting("FAULT_TRACE")) fprintf(stderr, "io: %s %s\n", call, path.substr(path.rfind('/') + 1).c_str());
    if (number != setting("FAULT_AT") && (from == 0 || number < from)) return false;
    fprintf(stderr, "injected: %s %s\n", call, path.c_str());
    if (setting("FAULT_KILL")) raise(SIGKILL);
    errno = ENOSPC;
    return true;
}

// Shortens the transfer, or returns true to interrupt it.
bool stutters(size_t& bytes) {
    static std::atomic<long> calls{0};
    if (!setting("FAULT_SHORT")) return false;
    bytes = std::min<size_t>(bytes, 1001);
    errno = EINTR;
    return ++calls % 3 == 0;
}

}  // namespace

extern "C" {

ssize_t pread(int fd, void* buf, size_t nbytes, off_t offset) {
    usleep(1000 * setting("FAULT_READ_MS"));
    if (stutters(nbytes)) return -1;
    const bool direct = (fcntl(fd, F_GETFL) & O_DIRECT) != 0;
    if (direct && setting("FAULT_TRACE")) fprintf(stderr, "io: direct read\n");
    if (direct && setting("FAULT_NO_DIRECT")) {
        errno = EINVAL;
        return -1;
    }
    if (const char* log = getenv("FAULT_READ_LOG")) {
        static const int descriptor = open(log, O_WRONLY | O_CREAT | O_APPEND, 0600);
        const std::string path = path_of(fd);
        dprintf(descriptor, "%s %zu\n", path.substr(path.rfind('/') + 1).c_str(), nbytes);
    }
    return REAL(pread)(fd, buf, nbytes, offset);
}

ssize_t pwrite(int fd, const void* buf, size_t n, off_t offset) {
    if (stutters(n)) return -1;
    if (const std::string path = path_of(fd); !is_log(path)) {
        usleep(1000 * setting("FAULT_WRITE_MS"));
        if (fails("write", path)) return -1;
    }
    return REAL(pwrite)(fd, buf, n, offset);
}

int fsync(int fd) { return fails("fsync", path_of(fd)) ? -1 : REAL(fsync)(fd); }
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): the C library calls one of them "new"
int rename(const char* from, const char* to) noexcept { return fails("rename", to) ? -1 : REAL(rename)(from, to); }
int unlink(const char* name) noexcept {
    return access(name, F_OK) == 0 && fails("unlink", name) ? -1 : REAL(unlink)(name);
}
}
