#include "llmc/base/file.h"

#include <fcntl.h>
#include <glob.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <set>
#include <utility>

#include "llmc/base/error.h"

namespace llmc {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail_on(const char* verb, const std::string& path, int code = errno) {
    const char* remedy = "check the path and the disk";
    if (code == ENOENT || code == ENOTDIR || code == ENAMETOOLONG) remedy = "check the path";
    if (code == EACCES || code == EPERM || code == EROFS) remedy = "check its permissions";
    if (code == ENOSPC || code == EDQUOT || code == EFBIG) remedy = "free some space or choose another disk";
    if (code == ENOSYS || code == ENOTSUP || code == EXDEV) remedy = "choose a file system that supports this";
    fail("cannot {} '{}': {}; {}", verb, path, std::generic_category().message(code), remedy);
}

struct stat status_of(int descriptor, const std::string& path) {
    struct stat status {};
    if (fstat(descriptor, &status) != 0) fail_on("examine", path);
    return status;
}

// Calls `transfer(done)` again after a short count or a signal. Returns the bytes moved: fewer if the file ends.
template <class Transfer>
int64_t transfer_all(int64_t bytes, const char* verb, const std::string& path, Transfer transfer) {
    int64_t done = 0;
    while (done < bytes) {
        const ssize_t moved = transfer(done);
        if (moved == 0) break;
        if (moved < 0 && errno != EINTR) fail_on(verb, path);
        done += std::max<ssize_t>(moved, 0);
    }
    return done;
}

// Visits what is below a folder, which ends in a slash or is empty. Links are followed, but to each place only once.
void walk(const std::string& folder, std::set<std::string>& seen, std::vector<std::string>& folders,
          std::vector<std::string>& files) {
    const std::string path = folder.empty() ? "." : folder;
    if (!seen.insert(real_path(path)).second) return;
    folders.push_back(folder);
    for (const std::string& name : list_folder(path)) {
        if (name[0] == '.') continue;
        if (is_folder(folder + name)) {
            walk(folder + name + "/", seen, folders, files);
        } else if (seen.insert(real_path(folder + name)).second) {
            files.push_back(folder + name);
        }
    }
}

void add_matches(const std::string& pattern, std::set<std::string>& paths) {
    const size_t stars = starts_with(pattern, "**") ? 0 : pattern.find("/**");
    if (stars == std::string::npos) {
        glob_t matches{};
        glob(pattern.c_str(), GLOB_NOSORT, nullptr, &matches);
        paths.insert(matches.gl_pathv, matches.gl_pathv + matches.gl_pathc);
        globfree(&matches);
        return;
    }
    const std::string before = pattern.substr(0, pattern.find("**", stars));
    const std::string after = pattern.substr(std::min(pattern.find_first_not_of('*', before.size()), pattern.size()));
    const std::string rest = starts_with(after, "/") && after != "/" ? after.substr(1) : "*" + after;  // as in d/**.txt
    std::set<std::string> tops, seen;
    before.empty() ? void(tops.emplace()) : add_matches(before, tops);
    std::vector<std::string> folders, files;
    for (const std::string& top : tops) {
        if (top.empty() || is_folder(top)) walk(top, seen, folders, files);
    }
    for (const std::string& folder : folders) add_matches(escape_glob(folder) + rest, paths);
}

}  // namespace

// O_NONBLOCK does nothing to a regular file, and keeps a named pipe from blocking the open.
File::File(std::string path, int flags, const char* verb)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), flags | O_CLOEXEC | O_NONBLOCK, 0666)) {
    if (descriptor_ < 0) fail_on(verb, path_);
}

File File::open_to_read(const std::string& path) {
    File file(path, O_RDONLY, "open");
    const mode_t mode = status_of(file.descriptor_, path).st_mode;
    if (S_ISDIR(mode)) fail("'{}' is a folder; name the files in it", path);
    if (!S_ISREG(mode)) fail("'{}' is a pipe or a device; save its content to a file first", path);
    return file;
}

File File::create(const std::string& path) { return {path, O_RDWR | O_CREAT | O_TRUNC, "create"}; }
File File::open_to_append(const std::string& path) { return {path, O_RDWR | O_CREAT | O_APPEND, "write"}; }

File::File(File&& other) noexcept : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}

File& File::operator=(File&& other) noexcept {
    std::swap(path_, other.path_);
    std::swap(descriptor_, other.descriptor_);
    return *this;
}

File::~File() {
    if (descriptor_ >= 0) close(descriptor_);
}

int64_t File::size() const { return status_of(descriptor_, path_).st_size; }

int64_t File::modified() const {
    const timespec time = status_of(descriptor_, path_).st_mtim;
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

bool File::is_at_its_path() const {
    struct stat ours {
    }, named{};
    return fstat(descriptor_, &ours) == 0 && stat(path_.c_str(), &named) == 0 && ours.st_dev == named.st_dev &&
           ours.st_ino == named.st_ino;
}

void File::read_at(int64_t offset, void* to, int64_t bytes) const {
    const int64_t got = transfer_all(bytes, "read", path_, [&](int64_t done) {
        return pread(descriptor_, static_cast<char*>(to) + done, bytes - done, offset + done);
    });
    if (got < bytes) {
        fail("'{}' shrank while it was being read: it has {} bytes and {} are needed; restore it and run again", path_,
             size(), offset + bytes);
    }
}

void File::write_at(int64_t offset, const void* from, int64_t bytes) const {
    const int64_t put = transfer_all(bytes, "write", path_, [&](int64_t done) {
        return pwrite(descriptor_, static_cast<const char*>(from) + done, bytes - done, offset + done);
    });
    if (put < bytes) fail("cannot write '{}': it took {} of {} bytes; check the disk", path_, put, bytes);
}

std::optional<File> File::reopen_direct() const {
    // Opened through /proc, because another file may have replaced this one under its name.
    const int descriptor = open(fmt::format("/proc/self/fd/{}", descriptor_).c_str(), O_RDONLY | O_DIRECT | O_CLOEXEC);
    return descriptor < 0 ? std::nullopt : std::optional(File(path_, descriptor));
}

int64_t File::read_once(int64_t offset, void* to, int64_t bytes) const { return pread(descriptor_, to, bytes, offset); }

bool File::is_cached(int64_t offset) const {
    // cachestat starts no read-ahead, and unlike mincore it needs no mapping, which would stall the other threads.
    constexpr long kCachestat = 451;
    const uint64_t range[2] = {uint64_t(offset), 1};
    uint64_t pages[5] = {};
    if (syscall(kCachestat, descriptor_, range, pages, 0) == 0 && pages[0] > 0) return true;

    // It sees nothing on overlayfs, or before Linux 6.5. mincore does, but calls every page of another user's file
    // resident, which a page past the file's end exposes.
    const auto is_resident = [&](int64_t at) {
        void* page = mmap(nullptr, 1, PROT_READ, MAP_SHARED, descriptor_, at - at % getpagesize());
        if (page == MAP_FAILED) return false;
        unsigned char resident = 0;
        mincore(page, 1, &resident);
        munmap(page, 1);
        return (resident & 1) != 0;
    };
    return is_resident(offset) && !is_resident(size() + (int64_t{1} << 30));
}

void File::start_writeback(int64_t offset, int64_t bytes) const {
    sync_file_range(descriptor_, offset, bytes, SYNC_FILE_RANGE_WRITE);  // sync() reports any failure
}

std::string File::read_prefix(int64_t at_most) const {
    std::string text(std::min(at_most, size()), '\0');
    read_at(0, text.data(), int64_t(text.size()));
    return text;
}

void File::append(std::string_view text) const { write_at(size(), text.data(), int64_t(text.size())); }

void File::truncate(int64_t bytes) const {
    if (ftruncate(descriptor_, bytes) != 0) fail_on("shorten", path_);
}

void File::sync() const {
    // A file system without fsync must not stop the run.
    if (fsync(descriptor_) != 0 && errno != EINVAL && errno != ENOTSUP && errno != ENOSYS) fail_on("flush", path_);
}

bool File::try_lock() const {
    // A file system without locks must not stop the run.
    return flock(descriptor_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

AtomicFile::~AtomicFile() { unlink(file_.path().c_str()); }

void AtomicFile::commit() {
    file_.sync();
    move_file(file_.path(), path_);
    sync_folder(folder_of(path_));
}

void write_file(const std::string& path, std::string_view content) {
    AtomicFile output(path);
    output.file().append(content);
    output.commit();
}

void reserve_standard_descriptors() {
    for (const int descriptor : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
        // open() returns the lowest free descriptor, which is this one.
        if (fcntl(descriptor, F_GETFD) < 0) open("/dev/null", descriptor == STDIN_FILENO ? O_WRONLY : O_RDONLY);
    }
}

// A path that cannot be examined counts as absent, so these three ignore the error.
bool exists(const std::string& path) {
    std::error_code error;
    return fs::exists(path, error);
}

bool is_folder(const std::string& path) {
    std::error_code error;
    return fs::is_directory(path, error);
}

bool same_file(const std::string& a, const std::string& b) {
    std::error_code error;
    return fs::equivalent(a, b, error);
}

std::string real_path(const std::string& path) {
    std::error_code error;
    const fs::path real = fs::canonical(path, error);
    return error ? path : real.string();
}

std::string working_folder() {
    std::error_code error;
    const fs::path folder = fs::current_path(error);
    return error ? "." : folder.string();
}

std::string folder_of(const std::string& path) {
    const fs::path folder = fs::path(path).parent_path();
    return folder.empty() ? "." : folder.string();
}

std::string file_name_of(const std::string& path) { return fs::path(path).filename(); }

int64_t free_disk_bytes(const std::string& path) try {
    return int64_t(fs::space(path).available);
} catch (const fs::filesystem_error& error) {
    fail_on("examine", path, error.code().value());
}

void make_folders(const std::string& path) try {
    fs::create_directories(path);
} catch (const fs::filesystem_error& error) {
    for (fs::path part = path; part.has_relative_path(); part = part.parent_path()) {
        if (exists(part.string()) && !is_folder(part))
            fail("'{}' is a file, and a folder is needed there; choose another path", part.string());
    }
    fail_on("create the folder", path, error.code().value());
}

void sync_folder(const std::string& path) { File(path, O_RDONLY | O_DIRECTORY, "flush the folder").sync(); }

void move_file(const std::string& from, const std::string& to) {
    if (rename(from.c_str(), to.c_str()) != 0) fail_on("move a file to", to);
}

void remove_file(const std::string& path) {
    if (unlink(path.c_str()) != 0 && errno != ENOENT) fail_on("remove", path);
}

std::vector<std::string> list_folder(const std::string& path) try {
    std::vector<std::string> names;
    for (const fs::directory_entry& entry : fs::directory_iterator(path)) names.push_back(entry.path().filename());
    std::sort(names.begin(), names.end());
    return names;
} catch (const fs::filesystem_error& error) {
    fail_on("list the folder", path, error.code().value());
}

std::vector<std::string> files_below(const std::string& folder) {
    std::set<std::string> seen;
    std::vector<std::string> folders, files;
    walk(ends_with(folder, "/") ? folder : folder + "/", seen, folders, files);
    std::sort(files.begin(), files.end());
    return files;
}

std::vector<std::string> expand_glob(const std::string& pattern) {
    if (exists(pattern)) return {pattern};
    std::set<std::string> paths;
    add_matches(pattern, paths);
    return {paths.begin(), paths.end()};
}

std::string escape_glob(const std::string& path) {
    std::string escaped;
    for (const char c : path)
        escaped += std::string_view("*?[\\").find(c) == std::string::npos ? std::string{c} : std::string{'\\', c};
    return escaped;
}

}  // namespace llmc
