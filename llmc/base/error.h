// Errors and notices. An error names the cause, the values seen and the remedy.
#pragma once
#include <fmt/core.h>
#if FMT_VERSION >= 110000  // fmt::format has moved to this header, which takes longer to compile
#include <fmt/format.h>
#endif

#include <cstdio>
#include <stdexcept>
#include <string>

namespace llmc {

// Ends the program with exit status 1.
struct Error : std::runtime_error {
    using std::runtime_error::runtime_error;
};

// A mistake on the command line: exit status 2.
struct UsageError : Error {
    using Error::Error;
};

// The run was asked to stop, by a signal or a time limit, and stopped cleanly.
struct Stopped : std::runtime_error {
    Stopped(const std::string& cause, int status) : std::runtime_error(cause), status(status) {}
    int status;
};

// The templates below only pack their values for these, so that a call costs the compiler little.
[[noreturn]] void throw_error(fmt::string_view format, fmt::format_args values);
[[noreturn]] void throw_usage_error(fmt::string_view format, fmt::format_args values);
void print_notice(fmt::string_view format, fmt::format_args values);
void print_result(FILE* stream, fmt::string_view format, fmt::format_args values);

template <class... Values>
[[noreturn]] void fail(fmt::format_string<const Values&...> format, const Values&... values) {
    throw_error(format, fmt::make_format_args(values...));
}

template <class... Values>
[[noreturn]] void fail_usage(fmt::format_string<const Values&...> format, const Values&... values) {
    throw_usage_error(format, fmt::make_format_args(values...));
}

// From now on this process prints errors only. Every rank but rank 0 calls it.
void keep_quiet();
bool is_quiet();

// Prints "label: message" on stderr.
void print_message(const char* label, const std::string& message);

// One line on stderr, about something that does not stop the run.
template <class... Values>
void notice(fmt::format_string<const Values&...> format, const Values&... values) {
    print_notice(format, fmt::make_format_args(values...));
}

// A result, on stdout. A failed write does not throw, because a lost terminal must not end a run unsaved.
template <class... Values>
void say(fmt::format_string<const Values&...> format, const Values&... values) {
    print_result(stdout, format, fmt::make_format_args(values...));
}

// A figure on stderr, for one that scripts which parse stdout do not expect.
template <class... Values>
void say_aside(fmt::format_string<const Values&...> format, const Values&... values) {
    print_result(stderr, format, fmt::make_format_args(values...));
}

// Escapes control characters, so that text from a file or a flag cannot send commands to the terminal.
std::string printable(const std::string& text);

// The C library's message for the current errno.
std::string errno_text();

struct Failure {
    int status;
    std::string text;
};

// The exit status and the message for the exception being handled.
Failure current_failure();

// Prints the exception being handled and returns the exit status for it.
int report_current_error();

}  // namespace llmc
