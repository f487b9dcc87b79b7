#include "llmc/base/error.h"

#include <cerrno>
#include <cstdio>
#include <system_error>

namespace llmc {
namespace {

bool quiet = false;  // process-wide, like the streams that it silences

}  // namespace

void print_message(const char* label, const std::string& message) {
    fflush(stdout);
    fprintf(stderr, "%s: %s\n", label, printable(message).c_str());
}

void throw_error(fmt::string_view format, fmt::format_args values) { throw Error(fmt::vformat(format, values)); }

void throw_usage_error(fmt::string_view format, fmt::format_args values) {
    throw UsageError(fmt::vformat(format, values));
}

void print_notice(fmt::string_view format, fmt::format_args values) {
    if (!quiet) print_message("notice", fmt::vformat(format, values));
}

void print_result(FILE* stream, fmt::string_view format, fmt::format_args values) {
    if (!quiet) fputs(fmt::vformat(format, values).c_str(), stream);
}

void keep_quiet() { quiet = true; }
bool is_quiet() { return quiet; }

std::string printable(const std::string& text) {
    std::string shown;
    for (const unsigned char c : text)
        shown += c < 0x20 || c == 0x7f ? fmt::format("\\x{:02x}", c) : std::string(1, char(c));
    return shown;
}

std::string errno_text() { return std::generic_category().message(errno); }

Failure current_failure() {
    try {
        throw;
    } catch (const UsageError& error) {
        return {2, error.what()};
    } catch (const std::bad_alloc&) {
        return {1, "out of host memory; free some, or use a smaller model (-e) or batch (-b)"};
    } catch (const std::exception& error) {
        return {1, error.what()};
    }
}

int report_current_error() {
    try {
        throw;
    } catch (const Stopped& stop) {
        if (!quiet) print_message("stopped", stop.what());
        return stop.status;
    } catch (const std::exception&) {
        const Failure failure = current_failure();
        print_message("error", failure.text);
        return failure.status;
    }
}

}  // namespace llmc
