// Files and folders. Every failure is an Error that names the path. <filesystem> is slow to compile, so only
// file.cpp includes it.
#pragma once
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace llmc {

class File {
public:
    static File open_to_read(const std::string& path);
    static File create(const std::string& path);  // empties an existing file
    static File open_to_append(const std::string& path);

    File(File&& other) noexcept;
    File& operator=(File&& other) noexcept;
    ~File();

    const std::string& path() const { return path_; }
    int64_t size() const;
    int64_t modified() const;     // in nanoseconds
    bool is_at_its_path() const;  // false once it has been removed, renamed or replaced

    // These move all the bytes or fail. Any number of threads may call them at once.
    void read_at(int64_t offset, void* to, int64_t bytes) const;
    void write_at(int64_t offset, const void* from, int64_t bytes) const;

    // For large reads: this file opened with O_DIRECT, if its file system allows that; a single pread, which may
    // be short or return -1; and whether the page cache is known to hold the byte at `offset`.
    std::optional<File> reopen_direct() const;
    int64_t read_once(int64_t offset, void* to, int64_t bytes) const;
    bool is_cached(int64_t offset) const;

    // Starts flushing these bytes in the background, so that sync() has less to wait for.
    void start_writeback(int64_t offset, int64_t bytes) const;

    std::string read_prefix(int64_t at_most) const;
    void append(std::string_view text) const;
    void truncate(int64_t bytes) const;
    void sync() const;

    // False if another process holds the lock. The kernel releases it when the process ends, even by a crash.
    bool try_lock() const;

private:
    friend void sync_folder(const std::string& path);
    File(std::string path, int flags, const char* verb);
    File(std::string path, int descriptor) : path_(std::move(path)), descriptor_(descriptor) {}

    std::string path_;
    int descriptor_;
};

// Written under a temporary name, then flushed and renamed by commit(), so that a crash never leaves half a file.
class AtomicFile {
public:
    static constexpr const char* kSuffix = ".partial";

    explicit AtomicFile(const std::string& path) : path_(path), file_(File::create(path + kSuffix)) {}
    AtomicFile(const AtomicFile&) = delete;
    AtomicFile& operator=(const AtomicFile&) = delete;
    ~AtomicFile();

    const File& file() const { return file_; }
    void commit();

private:
    std::string path_;
    File file_;
};

void write_file(const std::string& path, std::string_view content);  // as an AtomicFile

// Opens /dev/null in place of a closed stdin, stdout or stderr, so that no file of ours takes its descriptor and
// receives printed lines. Reading or writing that stream still fails.
void reserve_standard_descriptors();

bool exists(const std::string& path);
bool is_folder(const std::string& path);
bool same_file(const std::string& a, const std::string& b);
std::string real_path(const std::string& path);  // absolute and without links, or as it is if it does not exist
std::string working_folder();
std::string folder_of(const std::string& path);  // "." for a bare name
std::string file_name_of(const std::string& path);
int64_t free_disk_bytes(const std::string& path);
void make_folders(const std::string& path);
void sync_folder(const std::string& path);
void move_file(const std::string& from, const std::string& to);
void remove_file(const std::string& path);  // a file that is already gone is no error

// These sort by bytes, whatever the locale.
std::vector<std::string> list_folder(const std::string& path);
std::vector<std::string> files_below(const std::string& folder);  // at every depth, each once, and none that is hidden

// `**` stands for any depth of folders. A pattern that is itself an existing path matches only that path.
std::vector<std::string> expand_glob(const std::string& pattern);
std::string escape_glob(const std::string& path);

inline bool starts_with(std::string_view text, std::string_view prefix) {
    return text.substr(0, prefix.size()) == prefix;
}
inline bool ends_with(std::string_view text, std::string_view suffix) {
    return text.size() >= suffix.size() && text.substr(text.size() - suffix.size()) == suffix;
}

}  // namespace llmc
